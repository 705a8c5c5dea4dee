"""The evaluate stage: every draft of the command on the same answers."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from eagle3pipe.drafts.eagle3.draft import Draft, speculation_of
from eagle3pipe.drafts.io.copies import for_vllm, write_links
from eagle3pipe.drafts.io.given import GivenDraft, find_draft
from eagle3pipe.evaluation.figures import (
    Figures,
    Replayed,
    acceptance_length,
    by_source,
    load_replayed,
    save_replayed,
    summarise,
)
from eagle3pipe.evaluation.replay import replay_devices, replay_draft
from eagle3pipe.evaluation.served import measure_served
from eagle3pipe.evaluation.speed import speed_of
from eagle3pipe.pipeline.artifacts import Artifacts, Inputs, answers_id, measures_start
from eagle3pipe.pipeline.duplicates import original_of
from eagle3pipe.pipeline.named_drafts import BASELINE_TROUBLES, warn_of_absence
from eagle3pipe.pipeline.origins import origin_of_given, own_name, read_origin, write_origin
from eagle3pipe.pipeline.run_folder import RunFolder, Score
from eagle3pipe.pipeline.stages import Stage
from eagle3pipe.pipeline.verdicts import Contest, record_verdict
from eagle3pipe.settings import Settings
from eagle3pipe.settings.fields import Affects
from eagle3pipe.store.evaluations import StoredEvaluation, evaluation_id_inputs
from eagle3pipe.store.record import RunRecord
from eagle3pipe.store.samples import SampleSet
from eagle3pipe.store.shard_file import DamagedShard
from eagle3pipe.store.split import Split
from eagle3pipe.system.errors import Damaged, Refusal, UpstreamDamaged
from eagle3pipe.system.files import discard, fingerprint, read_if_whole, write_json
from eagle3pipe.training.tracking import log_evaluation

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Measurement:
    """Of one draft."""

    name: str
    given: GivenDraft | None  # None for the one that this command trains
    split: Split
    inputs: Inputs
    stored: StoredEvaluation

    @property
    def about(self) -> Inputs:
        states = self.inputs["the evaluation prompts"]
        return {"draft": self.name, "states": states, "answers": answers_id(self.split, ~self.split.choosing)}

    @property
    def chosen_by(self) -> str | None:
        """An id of the choosing prompts and their answers, if there are any."""
        return answers_id(self.split, self.split.choosing) if self.split.choosing.any() else None

    @property
    def is_scored(self) -> bool:
        """The choosing prompts are no part of its id, so a score may be of others."""
        return bool(read_if_whole(self.stored.replayed)) and self.chosen_by in (None, self.score().chosen_by)

    def score(self) -> Score:
        return Score(self.stored, self.about, self.stored.figures() or {})


def measurements(artifacts: Artifacts) -> list[Measurement]:
    """The first is the one in evaluation.json, a fine-tune's start the second, and the baseline the last."""
    trained = [_measurement(artifacts, None)] if artifacts.trains else []
    return trained + [_measurement(artifacts, given) for given in artifacts.given_drafts]


def _measurement(artifacts: Artifacts, given: GivenDraft | None) -> Measurement:
    if given is None:
        name = artifacts.draft_folder.name
        split = artifacts.evaluation_split
    else:
        name = own_name(given.source, artifacts.root) or given.digest
        layers = given.layer_ids(artifacts.target)
        split = next(each for each in artifacts.evaluation_splits if each.store.layout.draft_layers == layers)
    states = fingerprint([split.store.folder.name, list(split.ids[~split.choosing])])
    inputs = evaluation_id_inputs(name, states, artifacts.settings.evaluate.draft_tokens)
    return Measurement(name, given, split, inputs, StoredEvaluation.of(artifacts.root, inputs))


def drafts_to_read(artifacts: Artifacts) -> list[GivenDraft]:
    """The given drafts whose weights will be needed."""
    with suppress(Refusal):  # for preflight's `data` to report
        if artifacts.is_prepared and artifacts.settings.redo != "evaluate":
            serves_given = artifacts.settings.evaluate.serve and not artifacts.trains
            served = artifacts.given_drafts[0] if serves_given else None
            return [
                each
                for each in artifacts.given_drafts
                if each is served or not _is_replayed(_measurement(artifacts, each))
            ]
    return artifacts.given_drafts


def _is_replayed(measurement: Measurement) -> bool:
    return measurement.is_scored and bool(read_if_whole(measurement.stored.depths))


def sources_of(samples: SampleSet, settings: Settings) -> dict[str, str]:
    """As `SampleSet.sources`, but the files of one entry of data.mix count as one source."""
    names = samples.sources()
    labelled = samples.labels()
    entries = [] if settings.evaluate.path else [each.path for each in settings.data.mix]
    for sample in samples if entries else []:
        if sample.id not in labelled and sample.source not in entries:
            holders = (each for each in entries if _holds(each, Path(sample.source)))
            names[sample.id] = next(holders, names[sample.id])
    return names


def _holds(entry: str, file: Path) -> bool:
    """Whether a folder or a glob covers the file. By name alone, since the data may be gone."""
    path = Path(entry).expanduser()
    patterns = str(path), str(path).replace("**/", "")  # which also stands for no folder
    return file != path and any(
        each == path or fnmatchcase(str(each), pattern)
        for each in (file, *file.parents)
        for pattern in patterns
    )


class Evaluate(Stage):
    effects = (Affects.SCORES,)

    def inputs(self) -> Inputs:
        every = measurements(self.artifacts)
        inputs = every[0].inputs | {"evaluate.serve": self.settings.evaluate.serve}
        if self.settings.evaluate.baseline:
            inputs["the baseline"] = every[-1].name
        if measures_start(self.settings):
            inputs["the start"] = every[1].name
        return inputs

    def outputs(self) -> dict[str, Path]:
        return {"evaluation": measurements(self.artifacts)[0].stored.folder}

    def parents(self) -> dict[Path, list[Path]]:
        return {each.stored.folder: [each.split.store.folder] for each in measurements(self.artifacts)}

    def done(self) -> bool:
        first, *others = measurements(self.artifacts)
        if self.settings.evaluate.serve and not read_if_whole(first.stored.served):
            return False
        # With nothing to compare, the figures for each prompt are not needed.
        if self.artifacts.trains and not others:
            return first.is_scored
        return all(map(_is_replayed, (first, *others)))

    def progress_counters(self) -> tuple[int, ...]:
        return (len(list(self.artifacts.root.glob("evaluations/*/*.json"))),)

    def work(self) -> None:
        every = measurements(self.artifacts)
        for each in every:
            if _is_replayed(each):
                continue
            try:
                self._replay(each)
            except BASELINE_TROUBLES as trouble:
                optional = each is every[-1] and self.settings.evaluate.baseline_is_optional
                if not optional or isinstance(trouble, Damaged):
                    raise
                warn_of_absence(trouble)
        if self.settings.evaluate.serve and not read_if_whole(every[0].stored.served):
            self._serve(every[0])
        if self.artifacts.trains:
            figures = self._figures()
            figures.pop("by_source", None)  # its labels come from the data
            log_evaluation(self.artifacts.training_folder, figures)

    def _loader(self, given: GivenDraft | None) -> Callable[[], Draft]:
        if given is None:
            return partial(Draft.load, self.artifacts.draft_folder)
        if find_draft(given.source, self.artifacts.root).digest != given.digest:
            raise Refusal(
                f"{given.title} has changed since the run began.",
                "Repeat the command to measure it as it is now.",
            )
        return partial(given.load, self.artifacts.target)

    def _replay(self, measurement: Measurement) -> list[Replayed]:
        split = measurement.split
        count = self.settings.evaluate.draft_tokens
        devices = replay_devices(self.settings)
        load = self._loader(measurement.given)
        sample_ids = list(split.usable_ids())
        try:
            replayed = replay_draft(load, self.artifacts.target, split.store, sample_ids, count, devices)
        except DamagedShard as damaged:
            split.check_shards(thorough=True)
            raise UpstreamDamaged(
                "extract", f"{damaged}.", "Repeat the command: it prefills that shard again."
            ) from damaged
        choosing = split.samples.choosing()
        answers = [each for each in replayed if each.sample_id not in choosing]
        figures = summarise(answers, count)
        sampling = {"temperature": split.sampling.temperature, "top_p": split.sampling.top_p}
        self._record(measurement)
        save_replayed(measurement.stored.depths, answers)
        if measurement.chosen_by:
            length = acceptance_length([each for each in replayed if each.sample_id in choosing], count)
            write_json(
                measurement.stored.choosing, {"answers": measurement.chosen_by, "acceptance_length": length}
            )
        write_json(measurement.stored.replayed, figures | sampling)
        title = measurement.given.title if measurement.given else "The trained draft"
        log.info("%s has an acceptance length of %.3f.", title, figures["acceptance_length"])
        return answers

    def _record(self, measurement: Measurement) -> None:
        given, root, target = measurement.given, self.artifacts.root, self.artifacts.target
        if given and measurement.name == given.digest:
            known = read_origin(root, given.digest)
            copy_of = known.copy_of if known else original_of(given, RunFolder(RunRecord(root)), target)
            write_origin(root, given.digest, replace(origin_of_given(given, target), copy_of=copy_of))
        if read_if_whole(measurement.stored.about) != measurement.about:
            write_json(measurement.stored.about, measurement.about)

    def _serve(self, measurement: Measurement) -> None:
        artifacts = self.artifacts
        split = measurement.split
        answers = load_replayed(measurement.stored.depths) or []
        if [each.digest for each in answers] != [fingerprint(answer) for _, answer in split.turns()]:
            answers = self._replay(measurement)  # the answers were lost, and have been generated again
        folder = artifacts.draft_folder
        if measurement.given:  # as it would be exported, so that vLLM feeds it the layers that were replayed
            folder = measurement.stored.folder / "draft"
            write_links(folder, for_vllm(measurement.given, artifacts.target))
        folders = measurement.stored.folder, self._without_draft()
        served = measure_served(
            self.settings, artifacts.target, speculation_of(folder, artifacts.target), split, answers, folders
        )
        write_json(measurement.stored.served, served)

    def _without_draft(self) -> Path:
        """Where the timing of the target alone is kept. All drafts share it, which saves a load for each."""
        answers = measurements(self.artifacts)[0].about["answers"]
        return StoredEvaluation.of(self.artifacts.root, evaluation_id_inputs(None, answers, None)).folder

    def _figures(self) -> Figures:
        every = measurements(self.artifacts)
        evaluate = self.settings.evaluate
        ours = every[0].score()
        figures = dict(ours.figures)
        if answers := load_replayed(ours.evaluation.depths):
            figures["by_source"] = by_source(
                answers, sources_of(every[0].split.samples, self.settings), evaluate.draft_tokens
            )
        if evaluate.baseline and _is_replayed(every[-1]):
            theirs = every[-1].score()
            own = {name: theirs.figures[name] for name in ("acceptance_length", "confidence_interval")}
            figures["baseline"] = {"name": every[-1].name, **own, **ours.lead_over(theirs)}
        if speed := speed_of(figures, self.settings.hardware.step_costs):
            figures["speed"] = speed
        return figures

    def publish(self) -> None:
        every = measurements(self.artifacts)
        for each in every:
            if each.stored.figures():  # an optional baseline may have none
                self._record(each)
        artifacts, inputs = self.artifacts, self.inputs()
        write_json(artifacts.root / "evaluation.json", self._figures())
        samples = artifacts.samples_folder.name if artifacts.trains else None
        contest = Contest(
            every[0].stored.folder.name, inputs.get("the baseline"), inputs.get("the start"), samples
        )
        record_verdict(RunFolder(RunRecord.load(artifacts.root)), contest)

    def reset(self, record: RunRecord) -> None:
        for each in measurements(self.artifacts):
            discard(each.stored.folder)
        discard(self._without_draft())
