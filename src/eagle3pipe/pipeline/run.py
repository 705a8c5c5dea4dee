"""One command on a run folder: its steps in their order, what remains of them, and their bookkeeping."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial

from eagle3pipe.data.snapshot import Snapshot
from eagle3pipe.drafts.io.given import INIT_FROM, find_warm_start
from eagle3pipe.extraction.answering import answer_first, answer_from_urls
from eagle3pipe.pipeline.abandoned_work import find_abandoned_work
from eagle3pipe.pipeline.artifacts import Artifacts
from eagle3pipe.pipeline.changes import reasons_to_rerun
from eagle3pipe.pipeline.evaluating import Evaluate
from eagle3pipe.pipeline.named_drafts import with_drafts
from eagle3pipe.pipeline.origins import is_draft_link
from eagle3pipe.pipeline.preflight import Preflight, repair_for_the_plan
from eagle3pipe.pipeline.retention import superseded
from eagle3pipe.pipeline.rounds import OverBudget
from eagle3pipe.pipeline.run_folder import RunFolder
from eagle3pipe.pipeline.stages import Export, Extract, Fetch, Prepare, Stage, copy_sources
from eagle3pipe.pipeline.starts import named_start, record_starts, store_missing_starts
from eagle3pipe.pipeline.training import Train
from eagle3pipe.pipeline.verdicts import store_missing_verdict
from eagle3pipe.preflight.checks.gpus import require_free_gpus
from eagle3pipe.preflight.checks.plan import answers_first
from eagle3pipe.preflight.findings import CheckResult, require_passed
from eagle3pipe.settings import Settings
from eagle3pipe.stage_names import STAGES, StageName
from eagle3pipe.store.answers import noting_answers
from eagle3pipe.store.manifest import Command, Manifest, result_name, write_manifest
from eagle3pipe.store.migrate import KEEPS_DEFAULTS
from eagle3pipe.store.rates import timing_servers
from eagle3pipe.store.record import RunRecord, StageRecord
from eagle3pipe.store.split import lack_answers
from eagle3pipe.system.errors import (
    Explained,
    GpusTaken,
    Refusal,
    Stalled,
    StatesInDoubt,
    UpstreamDamaged,
    explaining,
)
from eagle3pipe.system.files import write_json
from eagle3pipe.system.hub import HubTrouble, with_retries
from eagle3pipe.system.watchdog import watching_stage

log = logging.getLogger(__name__)

STAGE_TYPES: dict[StageName, type[Stage]] = {
    "prepare": Prepare,
    "fetch": Fetch,
    "extract": Extract,
    "train": Train,
    "export": Export,
    "evaluate": Evaluate,
}
# These stages also wait for children to exit and for W&B, which a short timeouts.stall is not meant for.
_OWN_WAITS = dict.fromkeys(("extract", "train", "evaluate"), 120)


@dataclass(frozen=True)
class Step:
    stage: StageName  # under whose name it is shown, retried and timed
    is_due: Callable[[], bool]
    work: Callable[[], None]
    is_check: bool = False  # it makes nothing, and sees to its own time limit


class Run:
    """With `named` drafts, it measures those and trains nothing.

    From extraction on, it holds its snapshot of the data for any command that follows. It lets go of that
    when it has finished, unless its `sweep_goes_on`.
    """

    def __init__(
        self, settings: Settings, record: RunRecord, named: Sequence[str] = (), sweep_goes_on: bool = False
    ) -> None:
        stages = _stages_of(settings, trains=not named)
        self.stage_names = stages[: stages.index(settings.until) + 1]
        self.record = record
        folder = RunFolder(record)
        folder.store_missing_records()
        store_missing_verdict(folder)
        store_missing_starts(record.folder)
        self._snapshot = Snapshot(record.folder)
        self._snapshot.release()
        self._sweep_goes_on = sweep_goes_on
        self._asked = settings
        retries = settings.retries.get("preflight", 0)
        self.settings = with_retries(partial(with_drafts, settings, named), retries, settings.retry_delay)
        self.artifacts = Artifacts(self.settings, named)
        self.is_behind_its_data = settings.redo != "prepare" and any(
            self._snapshot.is_behind(source, setting) for source, setting in self.artifacts.sources
        )
        if self.is_behind_its_data:
            log.info("An unfinished run keeps the data as it was then. For today's, add redo=prepare.")
        self.on_stall: Callable[[Stalled], None] = lambda _: None
        self._stages = {name: STAGE_TYPES[name](self.artifacts) for name in stages[1:]}
        self._preflight = Preflight(self.artifacts)
        self._repaired: set[StageName] = set()  # by preflight, so that a first attempt need not do it again
        self.stage_records = dict(record.stages)
        if named and record.artifact("shards"):  # `status` and `clean` keep showing the folder's training
            self.stage_records |= {name: StageRecord() for name in ("prepare", "fetch", "extract")}

    def _steps(self) -> list[Step]:
        """Return all that follows preflight, in order."""
        preflight = self._preflight
        return [
            self._main_step("prepare"),
            Step("fetch", preflight.saw_only_first_rows, self._check_all_samples, is_check=True),
            self._main_step("fetch"),
            Step("extract", lambda: self.artifacts.answers_due, self._ask_the_users_servers),
            Step("extract", preflight.has_put_off_checks, self._check_gpus, is_check=True),
            Step("extract", self._plain_engine_is_due, self._ask_a_plain_engine),
            self._main_step("extract"),
            self._main_step("train"),
            self._main_step("export"),
            self._main_step("evaluate"),
        ]

    def _main_step(self, name: StageName) -> Step:
        return Step(name, lambda: not self._stages[name].done(), partial(self._work, name))

    def _work(self, name: StageName) -> None:
        try:
            self._stages[name].work()
        except UpstreamDamaged as damage:
            log.warning("%s So %s runs again.", damage.cause, damage.stage)
            self._stages[damage.stage].work()
            self._stages[name].work()

    def _ask_the_users_servers(self) -> None:
        answer_from_urls(self.settings, self.artifacts.to_answer, self.artifacts.next_prompt)
        require_free_gpus(self._preflight.context(self._still_to_run()))

    def _check_all_samples(self) -> None:
        with self._watched("fetch"):
            self._preflight.check_all_samples()

    def _check_gpus(self) -> None:
        self._preflight.check_gpus(self._still_to_run())

    def _plain_engine_is_due(self) -> bool:
        if self.settings.engine.backend != "vllm" or self._stages["extract"].done():
            return False
        if not lack_answers(self.artifacts.to_answer):
            return False
        return answers_first(self._preflight.context(self._still_to_run()))

    def _ask_a_plain_engine(self) -> None:
        artifacts = self.artifacts
        answer_first(self.settings, artifacts.target, artifacts.to_answer, artifacts.next_prompt)

    def run_stage(self, name: StageName) -> bool:
        """Run a stage's steps. Returns whether there was work to do."""
        stage_record = self.stage_records[name]
        try:
            with explaining(self.settings.run_dir):
                if name == "preflight":
                    require_passed(self.checks)
                    worked = bool(self.checks)
                else:
                    worked = self._run_steps(name)
                stage_record.status = "done"
                if name == self.stage_names[-1] and (self.artifacts.trains or self.settings.redo):
                    self.record.redoing = None
                self.record.save()
                write_json(
                    self.record.folder / "settings.json", self.settings.public() | {KEEPS_DEFAULTS: True}
                )
                if name == "evaluate" and not self._sweep_goes_on:
                    self._snapshot.release(["train", "evaluate"] if self.artifacts.trains else ["evaluate"])
        except BaseException as error:
            stage_record.status = "pending" if isinstance(error, GpusTaken) else "failed"
            if isinstance(error, StatesInDoubt):
                self.record.distrusted = True
            with suppress(OSError):
                self.record.save()
            raise
        return worked

    def _run_steps(self, name: StageName) -> bool:
        with self._watched(name):
            self._begin(name)
        worked = False
        for step in self._steps():
            if step.stage == name:
                worked |= self._run_step(step)
        with self._watched(name):
            if name == "prepare":  # a log may have grown before it was copied
                self._note_inputs(name)
            self._stages[name].publish()
            self._write_manifests(name)
        return worked

    def _run_step(self, step: Step) -> bool:
        """Returns whether it made anything."""
        with self._watched(step.stage):
            if not step.is_due():
                return False
            if not step.is_check:
                with self._running(step.stage):
                    step.work()
                return True
        step.work()
        return False

    def _begin(self, name: StageName) -> None:
        stage_record, stage = self.stage_records[name], self._stages[name]
        self._reset_if_due(name)
        if name == "prepare" and self._will_hold_prepared_data():
            copy_sources(self.artifacts, self.artifacts.sources)
        if name == "extract" and self.artifacts.trains:
            record_starts(self._asked, self.artifacts)
        if name == "extract" and "train" in self.stage_names:  # it makes the training's first round
            self._reset_if_due("train")
        if name not in self._repaired:
            stage.repair()
        self._repaired.discard(name)
        now = StageRecord(inputs=stage.inputs(), command=self._command(self.artifacts))
        reasons = reasons_to_rerun(stage_record, now, stage.effects)
        if reasons and not stage.done():
            log.info("%s runs again, since %s.", name, " and ".join(reasons))
        if now.inputs != stage_record.inputs:
            stage_record.seconds = 0.0
        self._note_inputs(name)
        if name == "extract":
            self._snapshot.hold("train" if self.artifacts.trains else "evaluate", self.artifacts.sources)
        if name in ("extract", "train"):  # their results exist long before they are finished
            self._write_manifests(name)

    def _will_hold_prepared_data(self) -> bool:
        """Then it needs copies although it reads none: the next command may prepare them otherwise."""
        if self._snapshot.held_digests or "extract" not in self.stage_names or not self.artifacts.is_prepared:
            return False
        return self._sweep_goes_on or not all(self.done_by_stage().values())

    def _note_inputs(self, name: StageName) -> None:
        self.stage_records[name].inputs = self._stages[name].inputs()
        self.stage_records[name].command = self._command(self.artifacts)
        self.note_artifacts(name)

    def _reset_if_due(self, name: StageName) -> None:
        if self._redo_is_due(name):
            self._stages[name].reset(self.record)
            self._repaired.clear()
            self.record.redoing = name  # so that repeating the command after a failure resumes
            self.record.save()

    def _redo_is_due(self, name: StageName) -> bool:
        return self.settings.redo == name and self.record.redoing != name

    def _command(self, artifacts: Artifacts) -> Command:
        asked, contents = self._asked, artifacts.contents()
        start = named_start(asked) if contents.pop(INIT_FROM, None) else None
        if start:  # as it was named, although it may stand for the winner
            setting = INIT_FROM if asked.train.init_from else "model.public_draft"
            is_link = is_draft_link(start, artifacts.root)
            source = str(artifacts.settings.train.init_from) if is_link else start
            contents[setting] = find_warm_start(source, artifacts.root).digest
        return Command(asked.public(), asked.overrides, asked.presets, contents)

    def _write_manifests(self, name: StageName) -> None:
        command = self._command(self.artifacts)
        for result, parents in self._stages[name].parents().items():
            write_manifest(result, Manifest(command, list(map(result_name, parents))))

    def note_artifacts(self, name: StageName) -> None:
        """Record the stage's outputs as its current ones, for `status` and `clean`."""
        outputs = self._stages[name].outputs()
        self.stage_records[name].artifacts = {role: result_name(path) for role, path in outputs.items()}

    @contextmanager
    def _watched(self, name: StageName) -> Iterator[None]:
        seconds = self.settings.timeouts.get("stall")
        with (
            watching_stage(name, seconds, _OWN_WAITS.get(name, 0), self.on_stall),
            timing_servers(self.settings),
            noting_answers(self.record.folder),
        ):
            try:
                yield
            except OverBudget as refusal:
                if any(result.parent.name == "shards" for result in superseded(RunFolder(self.record))):
                    refusal.fix += " `eagle3pipe clean` can remove shards that no training needs any more."
                raise

    @contextmanager
    def _running(self, name: StageName) -> Iterator[None]:
        stage_record = self.stage_records[name]
        stage_record.status = "running"
        self.record.save()
        started = time.monotonic()
        try:
            yield
        finally:
            stage_record.seconds += time.monotonic() - started

    def progress_counters(self, name: StageName) -> tuple[int, ...]:
        """See `Stage.progress_counters`. Empty if that cannot be told."""
        with suppress(Explained, OSError):
            return self._stages[name].progress_counters() if name in self._stages else ()
        return ()

    @cached_property
    def abandoned_work(self) -> list[str]:
        """Warnings of unfinished work that these settings leave behind. Ask before anything runs."""
        folder = RunFolder(self.record)
        if not (self.artifacts.trains and folder.stores):
            return []
        # Samples that are to be prepared anew must not stay open in the run's own artifacts.
        artifacts = self.artifacts.afresh() if self.settings.redo else self.artifacts
        with suppress(Refusal, HubTrouble):  # preflight or the stage will say why
            return find_abandoned_work(artifacts, folder, self._command(artifacts))
        return []

    @property
    def checks(self) -> list[CheckResult]:
        """What preflight has found. It runs when this is first asked for, which may be before the flow."""
        if not self._preflight.has_run:
            self._check_what_remains()
        return self._preflight.checks

    def _check_what_remains(self) -> None:
        with suppress(Refusal, HubTrouble):  # preflight or the stage will say why
            if not self._is_new and not self._redo_is_due("prepare") and self.artifacts.is_prepared:
                self._stages["extract"].repair()  # a damaged shard means that the engine is needed
                self._repaired.add("extract")
            elif (self.record.folder / "shards").exists():
                repair_for_the_plan(self.artifacts.afresh())
        done = self.done_by_stage()
        for name in done:
            self.stage_records[name].status = "done" if done[name] else "pending"
            if done[name] or (name in ("extract", "train") and done["prepare"]):
                with suppress(Refusal):
                    self.note_artifacts(name)
        self.stage_records["preflight"].status = "running"
        self.record.save()

        if self.settings.redo == "preflight":
            remaining = list(self._stages)
        elif self.settings.until == "preflight":
            remaining = self.remaining_stages(done)
        else:
            remaining = [name for name in self.remaining_stages(done) if name in self.stage_names]
        if remaining:
            log.info("preflight: checking what %s will need", ", ".join(remaining))
        started = time.monotonic()
        self._preflight.check(remaining)
        if self._preflight.checks:
            self.stage_records["preflight"].seconds = time.monotonic() - started

    def done_by_stage(self) -> dict[StageName, bool]:
        """Return whether each stage is done. One whose inputs have yet to be made counts as not done."""
        done: dict[StageName, bool] = {}
        for name, stage in self._stages.items():
            needs: list[StageName] = ["prepare", "train"] if name in ("export", "evaluate") else ["prepare"]
            if self.record.distrusted and self._redo_is_due("extract"):  # what follows it is redone too
                needs.append("extract")
            is_known = not self._is_new and all(done.get(earlier, True) for earlier in needs)
            try:
                done[name] = is_known and not self._redo_is_due(name) and stage.done()
            except (Refusal, HubTrouble) as refusal:
                log.debug("Taking %s as not done: %s", name, refusal)  # preflight or the stage will say why
                done[name] = False
        return done

    def remaining_stages(self, done: dict[StageName, bool]) -> list[StageName]:
        """Return the stages that will work, by what `done_by_stage` gave; `extract` if the engine will."""
        later = done["extract"] and self.artifacts.trains and self.artifacts.schedule().engine_later
        return [name for name in done if not done[name] or (name == "extract" and later)]

    def _still_to_run(self) -> list[StageName]:
        return [name for name in self.remaining_stages(self.done_by_stage()) if name in self.stage_names]

    @property
    def _is_new(self) -> bool:
        """Nothing is asked of a new folder's target, so that preflight alone waits for a silent hub."""
        return not (self.record.folder / "target").exists()


def _stages_of(settings: Settings, trains: bool) -> list[StageName]:
    stages = [name for name in STAGES if trains or name not in ("train", "export")]
    for setting, stage in (("until", settings.until), ("redo", settings.redo)):
        if stage and stage not in stages:
            raise Refusal(f"{setting}={stage} names a stage that `evaluate` does not have.", "Leave it out.")
    return stages
