"""One invocation on a run folder: decide what remains, and run a stage with its bookkeeping."""

import errno
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial

from eagle3pipe.errors import Refusal, StageFailure
from eagle3pipe.files import write_json
from eagle3pipe.hub import HubTrouble, patiently
from eagle3pipe.pipeline.artifacts import Artifacts, Inputs
from eagle3pipe.pipeline.record import RunRecord
from eagle3pipe.pipeline.stages import STAGE_TYPES, Extract, Stage
from eagle3pipe.preflight.check import Check
from eagle3pipe.redaction import hide_in
from eagle3pipe.settings import STAGES, Settings, StageName
from eagle3pipe.target.resolve import resolve_target
from eagle3pipe.training.warm_start import layer_ids_of

log = logging.getLogger(__name__)


class Run:
    def __init__(self, settings: Settings, record: RunRecord) -> None:
        self._patience = settings.retries.get("preflight", 0), settings.retry_delay
        self.settings = settings = patiently(partial(with_layers_of_warm_start, settings), *self._patience)
        self._unprepared: list[StageName] = []  # what preflight planned for before the samples were there
        self.record = record
        self.artifacts = Artifacts(settings)
        self.stage_names = STAGES[: STAGES.index(settings.until) + 1]
        self._stages = {name: kind(self.artifacts) for name, kind in STAGE_TYPES.items()}
        write_json(record.folder / "settings.json", hide_in(settings.model_dump(mode="json")))

    @cached_property
    def checks(self) -> list[Check]:
        """Preflight, for what the remaining stages need."""
        from eagle3pipe.preflight.runner import run_preflight

        remaining = self.remaining_stages()
        if self.settings.until != "preflight":
            remaining = [name for name in remaining if name in self.stage_names]
        if self.settings.redo == "preflight":
            remaining = list(STAGES[1:])
        if remaining:
            log.info("preflight: checking what %s will need", ", ".join(remaining))
        started = time.monotonic()
        checks = patiently(partial(run_preflight, self.settings, remaining), *self._patience)
        self._unprepared = remaining if "prepare" in remaining else []
        if checks:
            self.record.stages["preflight"].seconds = time.monotonic() - started
        return checks

    def run_stage(self, name: StageName) -> bool:
        """Returns whether there was work to do."""
        entry = self.record.stages[name]
        try:
            with explaining(self.settings):
                worked = self._preflight() if name == "preflight" else self._work(name, self._stages[name])
                entry.status = "done"
                if name == self.stage_names[-1]:
                    self.record.redoing = None
                self.record.save()
        except BaseException:
            entry.status = "failed"
            with suppress(OSError):
                self.record.save()
            raise
        return worked

    def _preflight(self) -> bool:
        if failed := [check.id for check in self.checks if check.status == "fail"]:
            raise Refusal(
                f"Preflight failed: {', '.join(failed)}. Nothing was loaded. Apply the fixes above. "
                "If you know a check to be wrong, go past it with 'preflight.waive=[ITS_ID]'."
            )
        return bool(self.checks)

    def _check_prepared(self) -> None:
        """Preflight saw only the first rows. Now all are known, and nothing is downloaded or loaded yet."""
        from eagle3pipe.preflight.runner import FROM_SAMPLES, check_prepared

        self.checks = check_prepared(self.settings, self._unprepared, self.checks)
        for check in self.checks:
            if check.id in FROM_SAMPLES:
                said = f"{check.id}, by the prepared samples: {check.message} {check.fix}".strip()
                if check.status == "fail":
                    raise Refusal(f"Preflight failed: {said} Nothing was loaded.")
                log.log(logging.WARNING if check.status == "warn" else logging.INFO, "%s", said)
        self._unprepared = []

    def _work(self, name: StageName, stage: Stage) -> bool:
        entry = self.record.stages[name]
        if name == "fetch" and self._unprepared:
            self._check_prepared()
        if self._redo_is_due(name):
            stage.reset()
            self.record.redoing = name  # so that repeating the command after a failure resumes
        inputs, done = hide_in(stage.inputs()), stage.done()
        if inputs != entry.inputs:
            if entry.inputs and not done:
                log.info("%s runs again, since %s.", name, _changes(entry.inputs, inputs))
            entry.inputs, entry.seconds = inputs, 0.0
        self.note_artifacts(name)
        if not done:
            entry.status = "running"
            self.record.save()
            started = time.monotonic()
            try:
                stage.work()
            finally:
                entry.seconds += time.monotonic() - started
        stage.present()
        return not done

    def note_artifacts(self, name: StageName) -> None:
        """Make them the stage's current ones, for `status` and `clean`."""
        outputs = self._stages[name].outputs().items()
        self.record.stages[name].artifacts = {
            role: str(path.relative_to(self.record.folder)) for role, path in outputs
        }

    def _redo_is_due(self, name: StageName) -> bool:
        return self.settings.redo == name and self.record.redoing != name

    def remaining_stages(self) -> list[StageName]:
        """The stages that will work, as far as can be told beforehand; `extract` if the engine will."""
        remaining: list[StageName] = []
        new = not (self.record.folder / "target").exists()  # so preflight alone waits for a silent hub
        for name, stage in self._stages.items():
            try:
                unknown = new or "prepare" in remaining
                unknown |= name in ("export", "evaluate") and "train" in remaining
                done = not unknown and not self._redo_is_due(name) and stage.done()
                engine_later = done and isinstance(stage, Extract) and stage.needs_engine()
            except (Refusal, HubTrouble) as refusal:
                log.debug("Taking %s as not done: %s", name, refusal)  # preflight or the stage will say why
                done = engine_later = False
            if not done or engine_later:
                remaining.append(name)
            self.record.stages[name].status = "done" if done else "pending"
        self.record.stages["preflight"].status = "running"
        self.record.save()
        return remaining


def _changes(before: Inputs, now: Inputs) -> str:
    def change(name: str) -> str:
        old, new = before.get(name), now.get(name)
        if any(isinstance(value, (str, list, dict)) and len(str(value)) >= 16 for value in (old, new)):
            return f"{name} changed"
        return f"{name} changed from {old} to {new}"

    return " and ".join(change(name) for name in before | now if before.get(name) != now.get(name))


def explained(error: Exception, settings: Settings) -> Refusal | StageFailure:
    """Any error as one that can be shown. Its traceback goes to the run's log."""
    log.debug("The cause:", exc_info=error)
    if isinstance(error, (Refusal, StageFailure)):
        return error
    full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    if not full and not any(words in str(error) for words in ("No space left", "disk is full")):
        return StageFailure(f"{type(error).__name__}: {error}")
    where = getattr(error, "filename", None) or settings.run_dir
    return StageFailure(
        f"The disk is full: no space is left for {where}. Finished work is intact. Free some space "
        "(`eagle3pipe clean` lists superseded artifacts), or set shards.disk_budget."
    )


@contextmanager
def explaining(settings: Settings) -> Iterator[None]:
    try:
        yield
    except (Refusal, StageFailure):
        raise
    except Exception as error:
        raise explained(error, settings) from error


def with_layers_of_warm_start(settings: Settings) -> Settings:
    """A draft can only go on learning from the layers that it was made for."""
    source, folder = settings.train.init_from, settings.run_dir
    if source is None:
        return settings
    layer_ids = layer_ids_of(source, resolve_target(settings.model, folder), folder, settings.model.layer_ids)
    return settings.model_copy(update={"model": settings.model.model_copy(update={"layer_ids": layer_ids})})
