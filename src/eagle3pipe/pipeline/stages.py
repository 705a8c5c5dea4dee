"""What a stage is, and the short ones: prepare, fetch, extract and export. No stage calls another."""

import json
import logging
import secrets
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar

from eagle3pipe.data.readers.locations import NotFound
from eagle3pipe.data.snapshot import NamedSource, Snapshot
from eagle3pipe.drafts.eagle3.draft import CONFIG_FILE, DRAFT_FILES
from eagle3pipe.drafts.io.export import export_draft
from eagle3pipe.engine.serve_commands import serve_command
from eagle3pipe.extraction.authorship import discards_refuted, forget_refuted
from eagle3pipe.extraction.packer import Work
from eagle3pipe.extraction.session import Engines
from eagle3pipe.pipeline.artifacts import Artifacts, Inputs, draft_inputs
from eagle3pipe.pipeline.changes import OF_SAMPLES, OF_SHARDS
from eagle3pipe.pipeline.origins import origin_of_trained, read_origin, write_origin
from eagle3pipe.pipeline.rounds import OverBudget
from eagle3pipe.pipeline.run_folder import RunFolder
from eagle3pipe.settings.fields import Affects
from eagle3pipe.store.ledger import READY
from eagle3pipe.store.lost_answers import recover_answers
from eagle3pipe.store.manifest import read_manifest, result_name, write_manifest
from eagle3pipe.store.record import RunRecord
from eagle3pipe.store.samples import SampleSet
from eagle3pipe.store.shards import REDO_ASKED
from eagle3pipe.system.files import PARTIAL, discard, has_content, link, remove, size_of
from eagle3pipe.target.resolve import require_unchanged
from eagle3pipe.target.weights import copy_tensors, download_weights, missing_weights

log = logging.getLogger(__name__)


class Stage(ABC):
    """The main step of a stage, which makes its results."""

    effects: ClassVar[tuple[Affects, ...]] = ()  # of the settings that make it run again

    def __init__(self, artifacts: Artifacts) -> None:
        self.artifacts = artifacts
        self.settings = artifacts.settings

    @abstractmethod
    def inputs(self) -> Inputs:
        """What decides its result, by name."""

    @abstractmethod
    def outputs(self) -> dict[str, Path]:
        """Its results, by role."""

    def parents(self) -> dict[Path, list[Path]]:
        """Each of its results with those that it is made from, for their manifests."""
        return {result: [] for result in self.outputs().values()}

    def repair(self) -> None:  # noqa: B027
        """Repair what a kill, a copy or the user has left behind, so that `done` can trust the records."""

    @abstractmethod
    def done(self) -> bool:
        """Must open no shard or checkpoint, and make or delete no artifact."""

    @abstractmethod
    def work(self) -> None:
        """Goes on from wherever an earlier attempt ended."""

    def progress_counters(self) -> tuple[int, ...]:
        """Counters of its saved work. When an attempt has raised them, the retries are counted anew."""
        return ()

    @abstractmethod
    def reset(self, record: RunRecord) -> None:
        """Discard its result, for `redo`."""

    def publish(self) -> None:  # noqa: B027
        """Make the fixed names in the run folder show this result, whether it is new or reused."""


def copy_sources(artifacts: Artifacts, sources: list[NamedSource]) -> None:
    """A log may have grown since it was hashed, and the samples are named after what is read."""
    snapshot = Snapshot(artifacts.root)
    for source, setting in sources:
        with suppress(NotFound):  # whoever needs to read it says so
            if snapshot.locate(source, setting).files:
                snapshot.take(source, setting)
    artifacts.hash_again()


class Prepare(Stage):
    effects = (*OF_SAMPLES, Affects.PROMPTS)

    def inputs(self) -> Inputs:
        return self.artifacts.prompt_inputs

    def outputs(self) -> dict[str, Path]:
        return self.artifacts.sample_sets | {"target": self.artifacts.target.folder}

    def done(self) -> bool:
        return self.artifacts.is_prepared

    def work(self) -> None:
        from eagle3pipe.data.prepare import prepare_samples
        from eagle3pipe.data.prompts import prepare_evaluation
        from eagle3pipe.data.seen import load_seen, store_earlier_seen

        artifacts, data, model = self.artifacts, self.settings.data, self.settings.model
        store_earlier_seen(artifacts.root, model, artifacts.target)
        if artifacts.reads_data and not SampleSet.exists(artifacts.samples_folder):
            copy_sources(artifacts, artifacts.data_sources)
            prepare_samples(data, model, artifacts.target, artifacts.samples_folder)
        if not SampleSet.exists(artifacts.prompts_folder):
            copy_sources(artifacts, artifacts.prompt_sources)
            samples = SampleSet(artifacts.samples_folder) if artifacts.reads_data else None
            seen: set[int] = set()
            for draft in artifacts.drafts_with_sessions:
                seen |= load_seen(draft, artifacts.root, model, artifacts.target)
            evaluate = self.settings.evaluate
            prepare_evaluation(
                evaluate, data, model, artifacts.target, samples, artifacts.prompts_folder, seen
            )

    def publish(self) -> None:
        from eagle3pipe.data.prepare import check_rejections, follow_sources

        for folder in self.artifacts.sample_sets.values():
            follow_sources(SampleSet(folder), self.artifacts.sources, Snapshot(self.artifacts.root))
        if self.artifacts.reads_data:
            check_rejections(SampleSet(self.artifacts.samples_folder), self.settings.data)

    def reset(self, record: RunRecord) -> None:
        for source, setting in self.artifacts.sources:
            Snapshot(self.artifacts.root).renew(source, setting)
        self.artifacts.hash_again()
        for folder in self.artifacts.sample_sets.values():
            discard(folder)
        self.artifacts.hash_again()


class Fetch(Stage):
    effects = (Affects.TARGET,)

    def inputs(self) -> Inputs:
        return {"model": self.artifacts.target.fingerprint}

    def outputs(self) -> dict[str, Path]:
        return {"target": self.artifacts.target.folder}

    def done(self) -> bool:
        target = self.artifacts.target
        return target.has_tensors and (target.local or not missing_weights(target) or not self._loads())

    def work(self) -> None:
        download_weights(self.artifacts.target, whole=not self.settings.engine.urls)
        if not self.artifacts.target.has_tensors:
            require_unchanged(self.artifacts.target)
            copy_tensors(self.artifacts.target, self.settings.model.trust_remote_code)

    def progress_counters(self) -> tuple[int, ...]:
        return (-len(missing_weights(self.artifacts.target)),)

    def reset(self, record: RunRecord) -> None:
        self.artifacts.target.tensors.unlink(missing_ok=True)

    def _loads(self) -> bool:
        if self.settings.engine.urls:
            return False
        return not self.artifacts.is_prepared or self.artifacts.needs_engine


class Extract(Stage):
    """Under a disk budget this makes the first round, and the train stage asks for the others."""

    effects = (*OF_SHARDS, Affects.EVALUATION_ANSWERS)

    def inputs(self) -> Inputs:
        self.artifacts.require_both_splits()
        evaluation = self.artifacts.evaluation_split
        if not self.artifacts.trains:
            return {**evaluation.store.about["inputs"], "the evaluation prompts": evaluation.ids.fingerprint}
        training = self.artifacts.training_split
        return {
            **evaluation.store.about["inputs"],
            **training.store.about["inputs"],
            "data.responses": self.settings.data.responses,
            "the training samples": training.ids.fingerprint,
            "the evaluation prompts": evaluation.ids.fingerprint,
        }

    def outputs(self) -> dict[str, Path]:
        found = {}
        if self.artifacts.trains:
            training = self.artifacts.training_split
            found = {"shards": training.store.folder, "answers": training.answers.path}
        prompts = self.artifacts.evaluation_split
        return found | {"evaluation_shards": prompts.store.folder, "evaluation_answers": prompts.answers.path}

    def parents(self) -> dict[Path, list[Path]]:
        artifacts = self.artifacts
        parents = {}
        for split in artifacts.splits:
            parents[split.store.folder] = [split.samples.folder, artifacts.target.folder]
            parents[split.answers.path] = [split.samples.folder]  # which tells `clean` whose they are
        return parents

    def repair(self) -> None:
        self.artifacts.repair()
        if discards_refuted(self.settings):  # not in `reset`, since a resumed redo skips that
            forget_refuted(self.artifacts.splits)

    def done(self) -> bool:
        artifacts = self.artifacts
        return not (
            artifacts.unscheduled()
            or (artifacts.trains and artifacts.schedule().waits_for_engine)
            or artifacts.answers_due
        )

    def work(self) -> None:
        with self.artifacts.engines() as engines:
            # One by one: the first answers, and the others only prefill.
            for work in self.artifacts.unscheduled():
                self._within_budget(work, engines)
            if self.artifacts.trains:
                self.artifacts.rounds.advance(engines)
                self.artifacts.rounds.free(engines)
            elif not self._training_is_extracting():
                engines.finish()

    def _training_is_extracting(self) -> bool:
        """Then the engine stays, so that resuming the folder's training needs no load."""
        entry = RunRecord.load(self.artifacts.root).stages["extract"]
        return "shards" in entry.artifacts and entry.status == "failed"

    def _within_budget(self, work: Work, engines: Engines) -> None:
        budget, shards = self.settings.shards.disk_budget, self.artifacts.root / "shards"
        engines.extract([work if budget is None else replace(work, room=budget - size_of(shards))])
        work.split.index.save()
        if budget is not None and any(each.split is work.split for each in self.artifacts.unscheduled()):
            raise OverBudget.of(budget, shards, "the evaluation prompts")

    def progress_counters(self) -> tuple[int, ...]:
        return extraction_counters(self.artifacts)

    def reset(self, record: RunRecord) -> None:
        for split in self.artifacts.splits:
            split.check_shards()
            recover_answers(split, give_up=True)
            split.record_set_aside({})
            for shard in split.store.shards():
                if shard.state == "ready":
                    split.store.invalidate(shard, REDO_ASKED)
        if record.distrusted:
            self._discard_what_was_made_from_them(RunFolder(record))
            record.distrusted = not self.artifacts.trains  # `evaluate` has not redone the training shards

    def _discard_what_was_made_from_them(self, folder: RunFolder) -> None:
        log.warning("The canary has doubted these states, so what was trained or measured on them is redone.")
        stores = {result_name(split.store.folder) for split in self.artifacts.splits}
        for evaluation in folder.results("evaluations"):
            if stores & set(folder.manifest(evaluation).parents):
                discard(evaluation)
        if self.artifacts.trains:
            for training in folder.trainings_on(self.artifacts.training_split.store.folder):
                set_training_aside(training.folder)


def extraction_counters(artifacts: Artifacts) -> tuple[int, int]:
    """The count of answers and extracted sequences; and that of shards on disk, which a repair raises."""
    new = on_disk = 0
    for split in artifacts.splits:
        ledger = split.index.ledger()
        new += split.answers.count() + len(ledger.sequences)
        on_disk += int(ledger.where(READY).sum())
    return new, on_disk


def set_training_aside(training: Path) -> None:
    """Give a training a name that no run looks for. It stays until `eagle3pipe clean` removes it."""
    if training.exists():
        aside = training.with_name(f"{training.name}-{secrets.token_hex(3)}")
        if manifest := read_manifest(training):
            write_manifest(aside, manifest)
        training.rename(aside)


class Export(Stage):
    def inputs(self) -> Inputs:
        return draft_inputs(self.artifacts.training_folder)

    def outputs(self) -> dict[str, Path]:
        return {"draft": self.artifacts.draft_folder}

    def parents(self) -> dict[Path, list[Path]]:
        return {self.artifacts.draft_folder: [self.artifacts.target.folder]}  # `eagle3pipe export` reads it

    def repair(self) -> None:
        for leftover in list(self.artifacts.root.glob(f"drafts/*{PARTIAL}")):
            remove(leftover)

    def done(self) -> bool:
        return all(has_content(self.artifacts.draft_folder / name) for name in (*DRAFT_FILES, "README.md"))

    def work(self) -> None:
        artifacts = self.artifacts
        command = partial(serve_command, self.settings, artifacts.target)
        export_draft(artifacts.training_folder, artifacts.target, artifacts.draft_folder, command)

    def publish(self) -> None:
        artifacts = self.artifacts
        if read_origin(artifacts.root, artifacts.draft_folder.name) is None:
            config = json.loads((artifacts.draft_folder / CONFIG_FILE).read_bytes())
            origin = origin_of_trained(artifacts.training_folder, config, artifacts.training_split.samples)
            write_origin(artifacts.root, artifacts.draft_folder.name, origin)
        link(artifacts.root / "draft", artifacts.draft_folder)

    def reset(self, record: RunRecord) -> None:
        discard(self.artifacts.draft_folder)
        discard(self.artifacts.root / "origins" / f"{self.artifacts.draft_folder.name}.json")
