"""Unfinished work that a command would leave behind. One mistyped setting is enough for that."""

import json
from collections.abc import Iterator
from typing import Any

from eagle3pipe.files import fingerprint
from eagle3pipe.pipeline.artifacts import Artifacts, Inputs, training_inputs
from eagle3pipe.pipeline.inventory import Inventory, StoredStates, StoredTraining, count_answers
from eagle3pipe.redaction import hide_in
from eagle3pipe.settings.inputs import GENERAL, NEUTRAL, READING, SAMPLES, TOKENIZING
from eagle3pipe.store.answers import are_generated
from eagle3pipe.store.record import RunRecord
from eagle3pipe.store.samples import SampleSet
from eagle3pipe.units import show_duration

Changes = dict[str, tuple[Any, Any]]  # by setting, then and now

_DECIDE_SAMPLES = [f"data.{name}" for name in ("path", "mix", *READING, *SAMPLES, *GENERAL)]
_DECIDE_SAMPLES += [f"model.{name}" for name in TOKENIZING]


def slips(at: Artifacts, record: RunRecord) -> list[str]:
    """A warning for each such piece, until other work has outgrown it."""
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
        self._settings = hide_in(at.settings.model_dump(mode="json"))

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
        changes = (self._of_store(store) if store else {}) | (self._of_training(training) if training else {})
        if not changes:  # its samples are being prepared again, from the same files
            return
        work = [f"a training at step {training.cursor.step:,}"] if training else []
        work += [f"{self._samples(store):,} extracted samples"] if store else []
        cost = f", about {show_duration(max(seconds, 1))} of work" if seconds else ""
        settings = {name: values for name, values in changes.items() if not name.endswith("contents")}
        files = [name.removesuffix(" contents") for name in changes if name not in settings]
        found = [
            f"{name} was {typed(then)} and is now {typed(now)}" for name, (then, now) in settings.items()
        ]
        found += [f"what {name} holds has changed" for name in files]
        overrides = " ".join(f"{name}={typed(then)}" for name, (then, _) in settings.items())
        back = "".join(f"put back what {name} held, " for name in files) + "and repeat the command"
        back += f" with {overrides}" if overrides else ""
        reused = store and self._of_store(store).keys() == {"data.max_length"}
        kept = ", and the answers that neither limit cuts need only a prefill" if reused else ""
        yield (
            f"WARNING: this command leaves unfinished work behind: {' and '.join(work)}{cost}. That is "
            f"because {'; '.join(found)}. Nothing is deleted{kept}. "
            f"To go back, stop this run, {back}."
        )

    def _of_store(self, store: StoredStates) -> Changes:
        then, now = store.inputs, self._store_inputs
        changes, target = Changes(), self._at.target
        if then["model"] != now["model"] and store.about["target"] != target.path:
            changes["model.path"] = store.about["target"], self._at.settings.model.path
        elif then["model"] != now["model"]:
            name = "model.path contents" if target.local else "model.revision"
            changes[name] = store.about["revision"], target.revision
        if are_generated(then) != are_generated(now):
            responses = "generate" if are_generated(then) else "keep"
            first_release = {"data.responses": responses, "data.general_share": 0.0}
            before, after = store.about.get("responses", first_release), self._at.responses
            changes |= {name: (value, after[name]) for name, value in before.items() if value != after[name]}
        unused = (
            ("data.top_p", "data.seed")
            if 0 in (then.get("data.temperature"), now.get("data.temperature"))
            else ()
        )
        return changes | {
            name: (then[name], now[name])
            for name in then
            if "." in name and name in now and name not in unused and then[name] != now[name]
        }

    def _of_training(self, training: StoredTraining) -> Changes:
        settings, then = self._at.settings, training.job.get("settings") or self._settings
        own = training_inputs(settings.train, settings.draft, self._at.root)
        names = [
            name
            for name in own | training.inputs
            if "." in name and own.get(name) != training.inputs.get(name)
        ]
        changes = self._changed(then, names)
        if "train.init_from contents" in names:
            changes |= self._changed(then, ["train.init_from"]) or {"train.init_from contents": (None, None)}
        if (
            self._training is None
            or self._at.training.ids.fingerprint != training.inputs["the training samples"]
        ):
            changes |= self._changed(then, _DECIDE_SAMPLES) or self._changed_files()
        return changes

    def _changed_files(self) -> Changes:
        then, now = self._stock.record.stages["prepare"].inputs, self._at.sample_inputs
        names = [name for name in now if name.endswith("contents") and then.get(name, now[name]) != now[name]]
        return dict.fromkeys(names or ["data.path contents"] * bool(self._training), (None, None))

    def _changed(self, then: Inputs, names: list[str]) -> Changes:
        def value(settings: Inputs, name: str) -> Any:
            section, _, key = name.partition(".")
            return settings.get(section, {}).get(key, NEUTRAL.get(name))

        pairs = {name: (value(then, name), value(self._settings, name)) for name in names}
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def typed(value: Any) -> str:
    """As an override has it."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{typed(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(typed, value)) + "]"
    return value if isinstance(value, str) else json.dumps(value)
