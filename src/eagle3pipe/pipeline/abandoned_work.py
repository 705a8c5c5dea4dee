"""Warnings of unfinished work that a command would leave behind. One mistyped setting is enough for that."""

from dataclasses import dataclass
from pathlib import Path

from eagle3pipe.pipeline.artifacts import Artifacts
from eagle3pipe.pipeline.changes import OF_DRAFT, OF_SAMPLES, OF_SHARDS, diff
from eagle3pipe.pipeline.run_folder import RunFolder, StoredShards, StoredTraining, count_answers
from eagle3pipe.settings.fields import Affects
from eagle3pipe.store.manifest import Command
from eagle3pipe.store.rates import seconds_per_sample
from eagle3pipe.store.samples import SampleSet
from eagle3pipe.system.files import fingerprint
from eagle3pipe.system.units import counted, show_duration


@dataclass(frozen=True)
class _Job:
    """A training and the store of shards that it reads. Either may be missing."""

    training: StoredTraining | None
    store: StoredShards | None

    @property
    def folders(self) -> list[Path]:
        return [part.folder for part in (self.training, self.store) if part]

    @property
    def samples(self) -> int:
        return max(self.store.samples, count_answers(self.store.answers)) if self.store else 0

    def seconds(self, folder: RunFolder) -> float:
        training = self.training.seconds if self.training else 0
        return training + self.samples * (seconds_per_sample(folder.root) or 0)


def find_abandoned_work(artifacts: Artifacts, folder: RunFolder, command: Command) -> list[str]:
    """Return a warning for each unfinished training or extraction, until newer work has taken longer."""
    stores = {store.folder.name: store for store in folder.stores if store.inputs.get("for") == "training"}
    own_store = stores.get(
        fingerprint(artifacts.store_inputs("training", artifacts.settings.model.layer_ids))
    )
    own_training = artifacts.training_folder if SampleSet.exists(artifacts.samples_folder) else None

    def job_of(training: StoredTraining, without: StoredShards | None) -> _Job:
        store = stores.get(training.inputs.get("the shards", ""))
        return _Job(training, None if store == without else store)

    others = [training for training in folder.trainings if training.folder != own_training]
    left = [job_of(training, without=own_store) for training in others if _is_unfinished(training)]
    for store in stores.values():
        job = _Job(None, store)
        is_listed = any(store == other.store for other in left)
        if store != own_store and not is_listed and job.samples and not folder.was_trained_on(store):
            left.append(job)

    warnings = []
    for job in left:
        worked_at = max(path.stat().st_mtime for path in job.folders)
        preferred = [_Job(None, own_store)]
        for training in folder.trainings:
            is_newer = training != job.training and training.folder.stat().st_mtime > worked_at
            if is_newer or training.folder == own_training:
                preferred.append(job_of(training, without=job.store))
        if job.store is None:  # no extraction is left behind, so none is weighed against it
            preferred = [_Job(other.training, None) for other in preferred]
        if job.seconds(folder) >= max(other.seconds(folder) for other in preferred):
            warnings.append(_warning(job, folder, command))
    return [warning for warning in warnings if warning]


def _is_unfinished(training: StoredTraining) -> bool:
    set_aside = training.folder.name != fingerprint(training.inputs)  # `redo` gives it a longer name
    return training.cursor.step > 0 and not training.cursor.finished and not set_aside


def _warning(job: _Job, folder: RunFolder, command: Command) -> str | None:
    """None if nothing has changed, as when its samples are being prepared again from the same files."""
    earlier = folder.manifest(job.folders[0]).command
    if job.training is None:
        changes = diff(earlier, command, OF_SHARDS)
    else:
        changes = diff(earlier, command, OF_DRAFT if job.store else (*OF_SAMPLES, Affects.WEIGHTS))
    if not changes:
        return None
    work = []
    if job.training:
        work.append(f"a training at step {job.training.cursor.step:,}")
    if job.store:
        work.append(counted(job.samples, "extracted sample"))
    seconds = job.seconds(folder)
    cost = f", about {show_duration(max(seconds, 1))} of work" if seconds else ""
    kept = "Nothing is deleted"
    if job.store and list(diff(earlier, command, OF_SHARDS).settings) == ["data.max_length"]:
        kept += ", and the answers that neither limit cuts need only a prefill"
    return (
        f"WARNING: this command leaves unfinished work behind: {' and '.join(work)}{cost}. That is "
        f"because {'; '.join(changes.clauses())}. {kept}. To go back, stop this run, {changes.way_back()}."
    )
