"""One invocation on a run folder: decide what remains, and run a stage with its bookkeeping."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial

from eagle3pipe.extraction.answer_urls import have_answers_written
from eagle3pipe.extraction.plain_engine import answer_first
from eagle3pipe.pipeline.artifacts import Artifacts
from eagle3pipe.pipeline.cleaning import superseded
from eagle3pipe.pipeline.explaining import explaining
from eagle3pipe.pipeline.naming import with_drafts
from eagle3pipe.pipeline.preflighting import case_of, mend_for_the_plan, require_passed
from eagle3pipe.pipeline.reruns import SETTINGS, note_missing_settings, reasons_to_rerun, settings_to_note
from eagle3pipe.pipeline.rounds import OverBudget
from eagle3pipe.pipeline.slips import slips
from eagle3pipe.pipeline.stage import Stage
from eagle3pipe.pipeline.stages import STAGE_TYPES
from eagle3pipe.preflight.case import PreflightContext
from eagle3pipe.preflight.check import Check
from eagle3pipe.preflight.pace import answers_first
from eagle3pipe.preflight.runner import FROM_SAMPLES, check_prepared, run_preflight
from eagle3pipe.preflight.taken_cards import require_free_cards, waits_for_cards
from eagle3pipe.settings import Settings
from eagle3pipe.stage_names import STAGES, StageName
from eagle3pipe.store.answering_progress import noting_answers
from eagle3pipe.store.rates import timing_servers
from eagle3pipe.store.record import KEEPS_DEFAULTS, RunRecord, StageRecord
from eagle3pipe.store.unanswered import lack_answers
from eagle3pipe.system.errors import Explained, GpusTaken, Refusal, Stalled, UpstreamDamaged
from eagle3pipe.system.files import read_if_whole, write_json
from eagle3pipe.system.hub import HubTrouble, with_retries
from eagle3pipe.system.redaction import hide_in
from eagle3pipe.system.watchdog import watching_stage

log = logging.getLogger(__name__)

# These stages also wait for children to exit and for W&B, which a short timeouts.stall is not meant for.
_OWN_WAITS = dict.fromkeys(("extract", "train", "evaluate"), 120)


class Run:
    """With `named` drafts, it measures those and trains nothing."""

    def __init__(self, settings: Settings, record: RunRecord, named: Sequence[str] = ()) -> None:
        stages = [name for name in STAGES if not (named and name in ("train", "export"))]
        for setting, stage in (("until", settings.until), ("redo", settings.redo)):
            if stage and stage not in stages:
                raise Refusal(
                    f"{setting}={stage} names a stage that `evaluate` does not have.", "Leave it out."
                )
        self._patience = settings.retries.get("preflight", 0), settings.retry_delay
        self.settings = settings = with_retries(partial(with_drafts, settings, named), *self._patience)
        if not named:
            _warn_of_general_prompts(settings)
        self._unprepared: list[StageName] = []  # the stages that preflight planned from the first rows alone
        self._tidied: set[StageName] = set()  # stages that need no further `tidy` before they begin
        self._put_off = False  # preflight skipped its GPU trials, because the user's server held the GPUs
        self._answered = False  # that server has written answers since the GPUs were last checked
        self.record = record
        self.on_stall: Callable[[Stalled], None] = lambda _: None
        self.artifacts = Artifacts(settings, named)
        self.stage_names = stages[: stages.index(settings.until) + 1]
        self._stages = {name: STAGE_TYPES[name](self.artifacts) for name in stages[1:]}
        self.entries = dict(record.stages)
        if named and record.artifact(
            "shards"
        ):  # `status` and `clean` must keep showing the folder's training
            self.entries |= {name: StageRecord() for name in ("prepare", "fetch", "extract")}
        note_missing_settings(record, read_if_whole(record.folder / "settings.json") or {})
        write_json(
            record.folder / "settings.json",
            hide_in(settings.model_dump(mode="json")) | {KEEPS_DEFAULTS: True},
        )

    @cached_property
    def slips(self) -> list[str]:
        """Warnings of unfinished work that these settings leave behind. Ask before anything runs."""
        with suppress(Refusal, HubTrouble):  # preflight or the stage will say why
            # Samples that are to be prepared anew must not stay open in the run's own artifacts.
            return slips(self.artifacts.afresh() if self.settings.redo else self.artifacts, self.record)
        return []

    @cached_property
    def checks(self) -> list[Check]:
        """Preflight, for what the remaining stages need."""
        with suppress(Refusal, HubTrouble):  # preflight or the stage will say why
            if not self._is_new and not self._redo_is_due("prepare") and self.artifacts.is_prepared:
                self._stages["extract"].tidy()  # a damaged shard means that the engine is needed
                self._tidied = {"extract"}
            elif (self.record.folder / "shards").exists():
                mend_for_the_plan(self.artifacts.afresh())
        foreseen = self.foresee()
        remaining = self.remaining_stages(foreseen)
        for name, done in foreseen.items():
            self.entries[name].status = "done" if done else "pending"
            if done or (name in ("extract", "train") and foreseen["prepare"]):
                with suppress(Refusal):
                    self.note_artifacts(name)
        self.entries["preflight"].status = "running"
        self.record.save()
        if self.settings.until != "preflight":
            remaining = [name for name in remaining if name in self.stage_names]
        if self.settings.redo == "preflight":
            remaining = list(self._stages)
        if remaining:
            log.info("preflight: checking what %s will need", ", ".join(remaining))
        started = time.monotonic()
        checks = with_retries(partial(self._run_preflight, remaining), *self._patience)
        self._unprepared = remaining if "prepare" in remaining else []
        if checks:
            self.entries["preflight"].seconds = time.monotonic() - started
        return checks

    def _run_preflight(self, remaining: list[StageName]) -> list[Check]:
        case = self._case(remaining)
        checks = run_preflight(case)
        self._put_off = not any(check.status == "fail" for check in checks) and waits_for_cards(case)
        return checks

    def run_stage(self, name: StageName) -> bool:
        """Returns whether there was work to do."""
        entry = self.entries[name]
        try:
            with explaining(self.settings):
                worked = self._preflight() if name == "preflight" else self._stage_work(name)
                entry.status = "done"
                if name == self.stage_names[-1] and (self.artifacts.trains or self.settings.redo):
                    self.record.redoing = None
                self.record.save()
        except BaseException as error:
            entry.status = "pending" if isinstance(error, GpusTaken) else "failed"
            with suppress(OSError):
                self.record.save()
            raise
        return worked

    def _preflight(self) -> bool:
        require_passed(self.checks)
        return bool(self.checks)

    def _check_prepared(self) -> None:
        """Preflight saw only the first rows. Now all are known, and nothing is downloaded or loaded yet."""
        with suppress(Refusal):  # the extract stage will say why
            mend_for_the_plan(self.artifacts.afresh())
        before, self.checks = self.checks, check_prepared(self._case(self._unprepared), self.checks)
        repeated = [check for check in self.checks if check.id in FROM_SAMPLES]
        for check in repeated:
            if check.status != "fail" and not any(map(check.is_about, before)):
                said = f"{check.id}, by the prepared samples: {check.message} {check.fix}".strip()
                log.log(logging.WARNING if check.status == "warn" else logging.INFO, "%s", said)
        require_passed(repeated, "That showed once all samples were prepared. Nothing was loaded.")
        self._unprepared = []

    def saved(self, name: StageName) -> tuple[int, ...]:
        """See `Stage.saved`. Empty if that cannot be told."""
        with suppress(Explained, OSError):
            return self._stages[name].saved() if name in self._stages else ()
        return ()

    def _stage_work(self, name: StageName) -> bool:
        answered = name == "extract" and self._have_answers_written()
        if (self._answered or self._put_off) and name in ("extract", "train", "evaluate"):
            self._check_cards()  # outside the stage's watch, as preflight is
        with self._watched(name):
            if not (done := self._begin(name)):
                with self._running(name):
                    self._work_to_the_end(self._stages[name])
            self._stages[name].present()
        return answered or not done

    def _have_answers_written(self) -> bool:
        """Ask the servers of engine.answer_urls for the missing answers. Returns whether there were any."""
        if not self.settings.engine.answer_urls:
            return False
        with self._watched("extract"):
            if due := not self._begin("extract") and self.artifacts.answers_due:
                self._answered = True
                with self._running("extract"):
                    have_answers_written(self.settings, self.artifacts.to_answer, self.artifacts.next_prompt)
        self._tidied.add("extract")
        return due

    def _check_cards(self) -> None:
        """Now that the answers are there: end the run if the GPUs are taken, or else do what was put off."""
        remaining = self._still_to_run()
        require_free_cards(self._case(remaining))
        if self._put_off and remaining:
            log.info("preflight: the GPUs are free, so it now runs the checks that it put off")
            self.checks = with_retries(
                lambda: run_preflight(self._case(remaining), self.checks), *self._patience
            )
            require_passed(self.checks, "The answers are kept, and nothing was loaded.")
        self._answered = self._put_off = False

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
                if any(each.path.parent.name == "shards" for each in superseded(self.record)):
                    refusal.fix += " `eagle3pipe clean` can remove shards that no training needs any more."
                raise

    def _begin(self, name: StageName) -> bool:
        """Returns whether the stage is done already."""
        entry, stage = self.entries[name], self._stages[name]
        if name == "fetch" and self._unprepared:
            self._check_prepared()
        self._reset_if_due(name)
        if name == "extract" and "train" in self.stage_names:  # it makes the training's first round
            self._reset_if_due("train")
        if name not in self._tidied:
            stage.tidy()
        self._tidied.discard(name)
        inputs = hide_in(stage.inputs()) | {SETTINGS: settings_to_note(name, self.artifacts)}
        done = stage.done()
        if inputs != entry.inputs | {SETTINGS: inputs[SETTINGS]}:
            entry.seconds = 0.0
        if not done and (reasons := reasons_to_rerun(name, entry.inputs, inputs)):
            log.info("%s runs again, since %s.", name, " and ".join(reasons))
        entry.inputs = inputs
        self.note_artifacts(name)
        return done

    @contextmanager
    def _running(self, name: StageName) -> Iterator[None]:
        entry = self.entries[name]
        entry.status = "running"
        self.record.save()
        started = time.monotonic()
        try:
            yield
        finally:
            entry.seconds += time.monotonic() - started

    def _reset_if_due(self, name: StageName) -> None:
        if self._redo_is_due(name):
            self._stages[name].reset()
            self._tidied.clear()
            self.record.redoing = name  # so that repeating the command after a failure resumes
            self.record.save()

    def _work_to_the_end(self, stage: Stage) -> None:
        try:
            if stage is self._stages["extract"]:
                self._answer_first()
            stage.work()
        except UpstreamDamaged as lacking:
            log.warning("%s So %s runs again.", lacking.cause, lacking.stage)
            self._stages[lacking.stage].work()
            stage.work()

    def _answer_first(self) -> None:
        """Generate the answers on a plain vLLM before the engine loads, if the plan finds that quicker."""
        at = self.artifacts
        if (
            self.settings.engine.backend == "vllm"
            and lack_answers(at.to_answer)
            and answers_first(self._case(self._still_to_run()))
        ):
            answer_first(self.settings, at.target, at.to_answer, at.next_prompt)

    def _still_to_run(self) -> list[StageName]:
        return [name for name in self.remaining_stages(self.foresee()) if name in self.stage_names]

    def note_artifacts(self, name: StageName) -> None:
        """Record the stage's outputs as its current ones, for `status` and `clean`."""
        outputs = self._stages[name].outputs().items()
        self.entries[name].artifacts = {
            role: str(path.relative_to(self.record.folder)) for role, path in outputs
        }

    def _redo_is_due(self, name: StageName) -> bool:
        return self.settings.redo == name and self.record.redoing != name

    def remaining_stages(self, done: dict[StageName, bool]) -> list[StageName]:
        """The stages that will work, by what `foresee` gave; `extract` if the engine will."""
        later = done["extract"] and self.artifacts.trains and self.artifacts.schedule().engine_later
        return [name for name in done if not done[name] or (name == "extract" and later)]

    def foresee(self) -> dict[StageName, bool]:
        """Whether each stage is done. One whose inputs have yet to be made counts as not done."""
        done: dict[StageName, bool] = {}
        for name, stage in self._stages.items():
            unknown = self._is_new or not done.get("prepare", True)
            unknown |= name in ("export", "evaluate") and not done.get("train", True)
            try:
                done[name] = not unknown and not self._redo_is_due(name) and stage.done()
            except (Refusal, HubTrouble) as refusal:
                log.debug("Taking %s as not done: %s", name, refusal)  # preflight or the stage will say why
                done[name] = False
        return done

    @property
    def _is_new(self) -> bool:
        """Nothing is asked of a new folder's target, so that preflight alone waits for a silent hub."""
        return not (self.record.folder / "target").exists()

    def _case(self, remaining: list[StageName]) -> PreflightContext:
        # Samples that are yet to be prepared anew must not stay open in the run's own artifacts.
        return case_of(self.artifacts.afresh() if "prepare" in remaining else self.artifacts, remaining)


def _warn_of_general_prompts(settings: Settings) -> None:
    data = settings.data
    if data.general_share and data.holds_general and not data.mix:
        log.warning(
            "The data is the general prompts alone, so none are added, and the draft learns nothing of your "
            "own traffic. Give your prompts as data.path."
        )
