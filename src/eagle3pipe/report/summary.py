"""The closing summary as labelled lines, and the findings that it shares with the report page."""

import shlex
from collections import Counter
from contextlib import suppress
from functools import cached_property
from typing import Any

from eagle3pipe.data.tally import describe
from eagle3pipe.drafts.eagle3.draft import speculation_of
from eagle3pipe.drafts.eagle3.kinds import kind_reading
from eagle3pipe.drafts.eagle3.layer_ids import read_layer_ids, sglang_layer_ids, vllm_layer_ids
from eagle3pipe.drafts.eagle3.window import length_warning
from eagle3pipe.engine.serve_commands import serve_command, served_length, sglang_command
from eagle3pipe.evaluation.speed import speed_of
from eagle3pipe.pipeline.evaluating import measurements
from eagle3pipe.pipeline.run import Run
from eagle3pipe.pipeline.verdicts import judge, last_contest
from eagle3pipe.report.ranking import Ranking
from eagle3pipe.report.verdict import (
    caveats,
    describe_measurement,
    describe_rates,
    describe_speed,
    too_slow,
    verdict,
)
from eagle3pipe.store.answers import CutOff
from eagle3pipe.store.record import loads_of
from eagle3pipe.store.samples import SampleSet
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import read_json
from eagle3pipe.system.redaction import as_quote
from eagle3pipe.system.units import counted

UNKNOWN_SPEED = "Not known. evaluate.serve=true measures it, and hardware.step_costs gives an estimate."
_SOURCES = 6  # that are shown
# By reason: what ended early, and the rest of the clause.
_ENDED_EARLY = {
    CutOff.BY_LENGTH: ("answer", "stopped at data.max_new_tokens or data.max_length (still used)"),
    CutOff.AT_MAX_NEW_TOKENS: ("answer", "stopped at data.max_new_tokens={max_new_tokens} (still used)"),
    CutOff.AT_MAX_LENGTH: ("answer", "stopped at data.max_length={max_length} (still used)"),
    CutOff.NO_ROOM: ("conversation", "ended early at data.max_length={max_length}"),
    CutOff.BY_TEMPLATE: ("conversation", "ended early, since the chat template refused the target's answer"),
}


class EvaluationSummary:
    """What a finished evaluation comes to."""

    def __init__(self, run: Run) -> None:
        self._settings = run.settings
        self._target = run.artifacts.target
        self._root = run.artifacts.root
        self.standing = Ranking(run.record)
        folder = self.standing.folder
        self.ranking = Ranking(run.record, judge(folder, last_contest(folder)))  # of this command's drafts
        self._measured_name = measurements(run.artifacts)[0].name  # which may be a copy's
        self.measured = self.ranking.named(self._measured_name)  # that of evaluation.json
        self.best = self.standing.ranked[0]
        self.verdict = verdict(self.ranking, self.standing)

    @cached_property
    def speed(self) -> dict[str, Any] | None:
        """Of the best draft."""
        score = self.best.score
        return speed_of(score.figures, self._settings.hardware.step_costs) if score else None

    @property
    def draft_tokens(self) -> int:
        """That `speed` is for."""
        return int(self.best.score.figures["draft_tokens"]) if self.best.score else 0

    @property
    def served_rates(self) -> str | None:
        """The tokens per second in vLLM with this run's draft, unless `speed` shows them already."""
        served = self.measured.score and self.measured.score.figures.get("served")
        if not served or (self.measured == self.best and "agreement" in served):
            return None
        return describe_rates(served)

    @property
    def serve_label(self) -> str:
        return "To try it anyway" if too_slow(self.best, self.standing) else "Serve it"

    @property
    def serve_command(self) -> str:
        config = self.best.origin.config
        kind = kind_reading(config)
        layers = read_layer_ids(config, self._target)
        if vllm_layer_ids(config, self._target) != layers or kind.corrected_for_vllm(config) != config:
            export = shlex.join(["eagle3pipe", "export", str(self._root), "DEST", "--draft", self.best.name])
            return f"{export}  # and serve that: vLLM would misread the config in its own folder"
        speculation = kind.speculation(kind.read_shape(config, self._target), self.best.folder, self._target)
        return serve_command(self._settings, self._target, speculation)

    @property
    def sglang_command(self) -> str | None:
        """If the best draft is an export for SGLang. Only its card tells, since vLLM reads its config too."""
        drafts = self.ranking.folder
        name = self._measured_name if self.measured.name == self.best.name else self.best.name
        config, folder = drafts.all_origins[name].config, drafts.folder_of(name)
        with suppress(OSError, Refusal):
            for_sglang = b"sglang serve" in (folder / "README.md").read_bytes()
            if for_sglang and sglang_layer_ids(config, self._target) == read_layer_ids(config, self._target):
                shape = kind_reading(config).read_shape(config, self._target)
                return sglang_command(self._settings, self._target, folder, shape.uses_mla, shape.window)
        return None

    @property
    def length_warnings(self) -> list[str]:
        """Of the draft that `serve_command` serves."""
        origin = self.best.origin
        shape = kind_reading(origin.config).read_shape(origin.config, self._target)
        found = length_warning(shape, origin.trained_length, served_length(self._settings, self._target))
        return [" ".join(found)] if found else []


def samples_of(run: Run) -> SampleSet:
    return SampleSet(run.artifacts.samples_folder if run.artifacts.trains else run.artifacts.prompts_folder)


def summary_lines(run: Run) -> list[tuple[str, str]]:
    artifacts, ran = run.artifacts, run.stage_names
    lines = []
    if "prepare" in ran:
        lines.append(("Data", describe(samples_of(run))))
    if run.is_behind_its_data:
        lines.append(("Note", "An unfinished run kept the data as it was then. The next one takes today's."))
    if "extract" in ran:
        lines.append(("Extracted", describe_extraction(run)))
    if "export" in ran:
        lines.append(("Draft", f"{artifacts.root / 'draft'} (now {artifacts.draft_folder.name})"))
    if "evaluate" in ran:
        return lines + _evaluation_lines(run)
    if "export" in ran:
        speculation = speculation_of(artifacts.draft_folder, artifacts.target)
        lines.append(("Serve it", serve_command(run.settings, artifacts.target, speculation)))
    return [*lines, ("Stopped after", f"{ran[-1]}; repeat the command without until= to go on")]


def _evaluation_lines(run: Run) -> list[tuple[str, str]]:
    figures = read_json(run.artifacts.root / "evaluation.json")
    found = EvaluationSummary(run)
    low, high = figures["confidence_interval"]
    details = f"95%: {low:.2f} to {high:.2f}; {describe_measurement(figures)}"
    lines = [("Acceptance length", f"{figures['acceptance_length']:.3f} ({details})")]
    sources = [
        f"{name} {each['acceptance_length']:.2f}" for name, each in figures.get("by_source", {}).items()
    ]
    if len(sources) > _SOURCES:
        sources[_SOURCES:] = ["…"]
    if len(sources) > 1:
        lines.append(("By source", as_quote(", ".join(sources))))
    lines += [("Note", caveat) for caveat in caveats(found.measured)]
    baseline = run.settings.evaluate.baseline
    if baseline and "baseline" not in figures:
        lines.append(("WARNING", f"The baseline, {baseline}, could not be measured; the log says why."))
    if served := figures.get("served"):
        lines.append(("Served by vLLM", _describe_served(served, found.served_rates)))
        lines += [("WARNING", warning) for warning in served["warnings"]]
    lines.append(("Verdict", found.verdict))
    speed = describe_speed(found.speed, found.draft_tokens) if found.speed else [UNKNOWN_SPEED]
    lines.append(("Its speed", "\n  ".join(speed)))
    lines.append(("Report", str(run.artifacts.root / "report.html")))
    lines += [("WARNING", warning) for warning in found.length_warnings]
    lines.append((found.serve_label, found.serve_command))
    if command := found.sglang_command:
        lines.append(("Or in SGLang", command))
    return lines


def _describe_served(served: dict[str, Any], rates: str | None) -> str:
    parts = [f"{served['acceptance_length']:.3f}"]
    agreement = served.get("agreement")
    if agreement and served["agrees"]:
        parts.append(
            f"{agreement['rate']:.1%} of {agreement['drafts']:,} proposals were accepted as in the replay"
        )
    if rates:
        parts.append(rates)
    return "; ".join(parts)


def describe_extraction(run: Run) -> str:
    artifacts = run.artifacts
    samples = tokens = set_aside = 0
    ended_early = Counter[CutOff]()
    training = [artifacts.training_split] if artifacts.trains else []
    for split in (*training, artifacts.evaluation_split):
        extracted, their_tokens = split.index.ledger().extracted()
        samples += int(extracted.sum())
        tokens += their_tokens
        set_aside += int((~split.usable()).sum())
        for reason, ids in split.answers.cut_off_ids().items():
            ended_early[reason] += int((split.ids.among(ids) & extracted).sum())
    parts = [f"{counted(samples, 'sample')}, {counted(tokens, 'token')}"]
    limits = vars(artifacts.evaluation_split.sampling)
    for reason, (noun, clause) in _ENDED_EARLY.items():
        if ended_early[reason]:
            parts.append(f"{counted(ended_early[reason], noun)} {clause.format(**limits)}")
    if set_aside:
        parts.append(f"{counted(set_aside, 'sample')} left out (shards/*/set_aside.json says why)")
    return "; ".join([*parts, f"model loads: {len(loads_of(run.record.folder))} in this folder"])
