"""Unfinished work that a command would leave behind. One mistyped setting is enough for that."""

from collections.abc import Iterator

from eagle3pipe.pipeline.artifacts import Artifacts, training_inputs
from eagle3pipe.pipeline.changes import (
    CAUSES,
    FINETUNE,
    INIT_FROM,
    OF_SAMPLES,
    OF_STATES,
    OF_TARGET,
    OF_WEIGHTS,
    RECIPE,
    Changes,
    Values,
    as_override,
    changed_by_user,
    changed_files,
    describe_changes,
    values_of,
)
from eagle3pipe.pipeline.inventory import Inventory, StoredStates, StoredTraining, count_answers
from eagle3pipe.pipeline.reruns import SETTINGS
from eagle3pipe.store.answers import are_generated
from eagle3pipe.store.record import RunRecord
from eagle3pipe.store.samples import SampleSet
from eagle3pipe.system.files import fingerprint
from eagle3pipe.system.redaction import hide_in
from eagle3pipe.system.units import counted, show_duration

_COMPARED = (*OF_TARGET, *OF_SAMPLES, *OF_STATES, *OF_WEIGHTS, *CAUSES)

_Found = tuple[Changes, list[str]]  # settings, and the paths whose contents changed


def slips(at: Artifacts, record: RunRecord) -> list[str]:
    """A warning for each unfinished training or extraction, until newer work has taken longer than it."""
    stock = Inventory(record)
    if not stock.stores or not at.trains:
        return []
    return list(_Comparison(at, stock).warnings())


class _Comparison:
    def __init__(self, at: Artifacts, stock: Inventory) -> None:
        self._at, self._stock = at, stock
        self._store_inputs = at.store_inputs("training", at.settings.model.layer_ids)
        self._store = fingerprint(self._store_inputs)
        self._training = at.training_folder if SampleSet.exists(at.samples_folder) else None
        self._stores = {
            each.folder.name: each for each in stock.stores if each.inputs.get("for") == "training"
        }
        self._now = values_of(hide_in(at.settings.model_dump(mode="json")), _COMPARED)

    def warnings(self) -> Iterator[str]:
        stock, stores = self._stock, self._stores
        # A training that `redo` has set aside has a longer name.
        unfinished = [
            each
            for each in stock.trainings
            if each.cursor.step and not each.cursor.finished and each.folder.name == fingerprint(each.inputs)
        ]
        left: list[tuple[StoredTraining | None, StoredStates | None]] = [
            (each, stores.get(each.inputs["the shards"]))
            for each in unfinished
            if each.folder != self._training
        ]
        left += [
            (None, each)
            for name, each in stores.items()
            if name != self._store
            and all(each != other for _, other in left)
            and self._samples(each)
            and not stock.was_trained_on(each)
        ]
        for training, store in left:
            store = None if store is None or store.folder.name == self._store else store
            seconds = (training.seconds if training else 0) + self._engine_seconds(store)
            worked_at = max(each.folder.stat().st_mtime for each in (training, store) if each)
            if seconds >= self._since(worked_at, training, store):
                yield from self._warning(training, store, seconds)

    def _since(self, moment: float, training: StoredTraining | None, store: StoredStates | None) -> float:
        """The seconds of the longest work that was preferred to it: this command's, or any newer one."""
        others = [
            (each.seconds, self._stores.get(each.inputs.get("the shards", "")))
            for each in self._stock.trainings
            if each != training and (each.folder == self._training or each.folder.stat().st_mtime > moment)
        ]
        others.append((0, self._stores.get(self._store)))
        return max(
            steps + (self._engine_seconds(its) if store and its != store else 0) for steps, its in others
        )

    def _samples(self, store: StoredStates | None) -> int:
        return max(store.samples, count_answers(store.answers)) if store else 0

    def _engine_seconds(self, store: StoredStates | None) -> float:
        return self._samples(store) * self._stock.seconds_per_sample

    def _warning(
        self, training: StoredTraining | None, store: StoredStates | None, seconds: float
    ) -> Iterator[str]:
        then = self._settings_of(training, store)
        changes, files = self._of_store(store, then) if store else ({}, [])
        reused = changes.keys() == {"data.max_length"} and not files
        if training:
            more, more_files = self._of_training(training, then)
            changes, files = changes | more, files + more_files
        if not changes and not files:  # its samples are being prepared again, from the same files
            return
        work = [f"a training at step {training.cursor.step:,}"] if training else []
        work += [counted(self._samples(store), "extracted sample")] if store else []
        cost = f", about {show_duration(max(seconds, 1))} of work" if seconds else ""
        kept = ", and the answers that neither limit cuts need only a prefill" if reused else ""
        yield (
            f"WARNING: this command leaves unfinished work behind: {' and '.join(work)}{cost}. That is "
            f"because {'; '.join(describe_changes(changes, files))}. Nothing is deleted{kept}. "
            f"To go back, stop this run, {_way_back(changes, files)}."
        )

    def _settings_of(self, training: StoredTraining | None, store: StoredStates | None) -> Values:
        """Those that the work was begun with, as far as they are still known."""
        if training and (settings := training.job.get("settings")):
            return values_of(settings, _COMPARED)
        record = self._stock.record
        if store and record.artifact("shards") == store.folder:
            return dict(record.stages["extract"].inputs.get(SETTINGS, {}))
        return {}

    def _of_store(self, store: StoredStates, settings: Values) -> _Found:
        """Its inputs tell which settings matter. They hold resolved values, so `settings` go before them."""
        then, now, target = store.inputs, self._store_inputs, self._at.target
        old, files = Values(), []
        if then["model"] != now["model"]:
            if store.about["target"] != target.path:
                old["model.path"] = store.about["target"]
            elif target.local:
                files.append(self._now["model.path"])
            else:
                old["model.revision"] = store.about["revision"]
        if are_generated(then) != are_generated(now):
            responses = "generate" if are_generated(then) else "keep"
            old |= store.about.get("responses", {"data.responses": responses, "data.general_share": 0.0})
        greedy = 0 in (then.get("data.temperature"), now.get("data.temperature"))
        unused = ("data.top_p", "data.seed") if greedy else ()
        old |= {
            name: then[name]
            for name in then
            if "." in name and name in now and name not in unused and then[name] != now[name]
        }
        return changed_by_user(self._now | old | settings, self._now, old), files

    def _of_training(self, training: StoredTraining, then: Values) -> _Found:
        at = self._at
        own = training_inputs(at.settings.train, at.settings.draft, at.root)
        same_start = own.get(f"{INIT_FROM} contents") == training.inputs.get(f"{INIT_FROM} contents")
        names = [name for name in OF_WEIGHTS if own.get(name) != training.inputs.get(name)]
        changes = changed_by_user(then, self._now, names + ([] if same_start else [INIT_FROM]))
        files = changed_files(training.inputs, own, self._now, changes)
        if self._training is None or at.training.ids.fingerprint != training.inputs["the training samples"]:
            of_samples = changed_by_user(then, self._now, OF_SAMPLES)
            changes, files = changes | of_samples, files + ([] if of_samples else self._changed_data())
        return changes, list(dict.fromkeys(files))

    def _changed_data(self) -> list[str]:
        """Once the new contents have been prepared, run.json no longer tells which file it was."""
        then, now = self._stock.record.stages["prepare"].inputs, self._at.sample_inputs
        data = {name: each for name, each in now.items() if name.startswith("data.")}
        paths = [each.path or "the bundled prompts" for each in self._at.settings.data.sources]
        return changed_files(then, data, self._now, {}) or ([" or ".join(paths)] if self._training else [])


def _way_back(changes: Changes, files: list[str]) -> str:
    old = {name: then for name, (then, _) in changes.items()}
    overrides = " ".join(as_override(name, then) for name, then in old.items() if name != FINETUNE or then)
    how = [f" without {RECIPE}"] if old.get(FINETUNE) is False else []
    how += [f" with {overrides}"] if overrides else []
    restore = "".join(f"restore {path}, " for path in files)
    earlier = "earlier " * (
        FINETUNE in old
    )  # this one may also override what the recipe sets, which is not listed
    return f"{restore}and repeat the {earlier}command{' and'.join(how)}"
