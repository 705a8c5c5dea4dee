"""The closing summary, as labelled lines."""

from collections import Counter

from eagle3pipe.data.prepare import describe
from eagle3pipe.drafts.stored import speculation_of
from eagle3pipe.engine.vllm import serve_command
from eagle3pipe.pipeline.report.findings import UNKNOWN_SPEED, Findings
from eagle3pipe.pipeline.report.verdict import caveats, describe_measurement, describe_speed, verdict
from eagle3pipe.pipeline.run import Run
from eagle3pipe.pipeline.status import extracted_in
from eagle3pipe.store.answers import CutOff
from eagle3pipe.store.record import loads_of
from eagle3pipe.store.samples import SampleSet
from eagle3pipe.system.files import read_json
from eagle3pipe.system.units import counted

_SOURCES = 6  # that are shown
# By reason: what ended early, and the rest of the clause.
_ENDED_EARLY = {
    CutOff.BY_LENGTH: ("answer", "stopped at data.max_new_tokens or data.max_length (still used)"),
    CutOff.AT_MAX_NEW_TOKENS: ("answer", "stopped at data.max_new_tokens={max_new_tokens} (still used)"),
    CutOff.AT_MAX_LENGTH: ("answer", "stopped at data.max_length={max_length} (still used)"),
    CutOff.NO_ROOM: ("conversation", "ended early at data.max_length={max_length}"),
    CutOff.BY_TEMPLATE: ("conversation", "ended early, since the chat template refused the target's answer"),
}


def summary_lines(run: Run) -> list[tuple[str, str]]:
    at, ran = run.artifacts, run.stage_names
    lines = []
    if "prepare" in ran:
        lines.append(("Data", describe(SampleSet(at.samples_folder if at.trains else at.prompts_folder))))
    if "extract" in ran:
        lines.append(("Extracted", describe_extraction(run)))
    if "export" in ran:
        lines.append(("Draft", f"{at.root / 'draft'} (now {at.draft_folder.name})"))
    if "evaluate" in ran:
        return lines + _evaluation_lines(run)
    if "export" in ran:
        lines.append(
            ("Serve it", serve_command(run.settings, at.target, speculation_of(at.draft_folder, at.target)))
        )
    return [*lines, ("Stopped after", f"{ran[-1]}; repeat the command without until= to go on")]


def _evaluation_lines(run: Run) -> list[tuple[str, str]]:
    figures, found = read_json(run.artifacts.root / "evaluation.json"), Findings(run)
    low, high = figures["confidence_interval"]
    length = (
        f"{figures['acceptance_length']:.3f} (95%: {low:.2f} to {high:.2f}; {describe_measurement(figures)})"
    )
    lines = [("Acceptance length", length)]
    if len(sources := figures.get("by_source", {})) > 1:
        shown = [f"{name} {each['acceptance_length']:.2f}" for name, each in sources.items()]
        lines.append(("By source", ", ".join(shown[:_SOURCES] + ["…"] * (len(shown) > _SOURCES))))
    lines += [("Note", caveat) for caveat in caveats(found.measured)]
    if (baseline := run.settings.evaluate.baseline) and "baseline" not in figures:
        lines.append(("WARNING", f"The baseline, {baseline}, could not be measured; the log says why."))
    if served := figures.get("served"):
        agreement = served.get("agreement", {})
        same = (
            f"; {agreement['rate']:.1%} of {agreement['drafts']:,} proposals were accepted as in the replay"
            if served["agrees"] and agreement
            else ""
        )
        rates = f"; {found.served_rates}" if found.served_rates else ""
        lines.append(("Served by vLLM", f"{served['acceptance_length']:.3f}{same}{rates}"))
        lines += [("WARNING", warning) for warning in served["warnings"]]
    speed = describe_speed(found.speed, figures["draft_tokens"]) if found.speed else [UNKNOWN_SPEED]
    sglang = [("Or in SGLang", command)] if (command := found.sglang_command) else []
    return [
        *lines,
        ("Verdict", verdict(found.ranking)),
        ("Its speed", "\n  ".join(speed)),
        ("Report", str(run.artifacts.root / "report.html")),
        *(("WARNING", warning) for warning in found.length_warnings),
        (found.serve_label, found.serve_command),
        *sglang,
    ]


def describe_extraction(run: Run) -> str:
    at = run.artifacts
    splits = [at.training, at.evaluation] if at.trains else [at.evaluation]
    parts = [extracted_in(split.index) for split in splits]
    samples, tokens = sum(int(part.held.sum()) for part in parts), sum(part.tokens for part in parts)
    found = [f"{counted(samples, 'sample')}, {counted(tokens, 'token')}"]
    early, limits = Counter[CutOff](), vars(at.evaluation.sampling)
    for split, part in zip(splits, parts, strict=True):
        for reason, ids in split.answers.cut_off_ids().items():
            early[reason] += int((split.ids.among(ids) & part.held).sum())
    for why, (noun, said) in _ENDED_EARLY.items():
        if early[why]:
            found.append(f"{counted(early[why], noun)} {said.format(**limits)}")
    if set_aside := sum(int((~split.usable()).sum()) for split in splits):
        found.append(f"{counted(set_aside, 'sample')} left out (shards/*/set_aside.json says why)")
    return "; ".join([*found, f"model loads: {len(loads_of(run.record.folder))} in this folder"])
