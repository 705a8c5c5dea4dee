"""`eagle3pipe clean`: what each result is and would cost to make again, and its removal."""

import time
from contextlib import suppress
from pathlib import Path

from eagle3pipe.pipeline.changes import OF_DRAFT, OF_SHARDS, diff
from eagle3pipe.pipeline.retention import reasons_to_keep
from eagle3pipe.pipeline.run_folder import RunFolder, StoredShards, StoredTraining, count_answers
from eagle3pipe.store.answers import turns_path
from eagle3pipe.store.lost_answers import loss_mark
from eagle3pipe.store.manifest import manifest_path, result_name
from eagle3pipe.store.record import RunRecord
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import PARTIAL, discard, remove
from eagle3pipe.system.units import counted, show_duration

# What the other kinds of result hold, and the stage that makes them.
_PLAIN = {
    "samples": ("prepared samples", "prepare"),
    "target": ("a model's tokenizer, embedding and head", "fetch"),
    "evaluations": ("an evaluation", "evaluate"),
}


class Cleaning:
    def __init__(self, record: RunRecord) -> None:
        self._folder = RunFolder(record)
        self._record = record
        self._reasons = reasons_to_keep(self._folder)
        root = self._folder.root
        indexes = self._folder.results("index")
        self._leftovers = [index for index in indexes if not (root / "shards" / index.stem).exists()]
        self._leftovers += sorted(root.glob(f"*/*.old{PARTIAL}"))
        unused = self._folder.unused()
        self.kept = [result for result in unused if result in self._reasons]  # these go only when named
        self.superseded = [result for result in unused if result not in self._reasons] + self._leftovers

    def named(self, names: list[str]) -> list[Path]:
        """Find results by their paths, from the run folder or from here."""
        run_dir = self._record.folder
        by_path = {result.resolve(): result for result in self._folder.all_results() + self._leftovers}
        chosen = []
        for name in names:
            result = by_path.get((run_dir / name).resolve()) or by_path.get(Path(name).resolve())
            if result is None:
                raise Refusal(
                    f"{name} is no artifact of {run_dir}, so nothing was removed.",
                    f"Name it as `eagle3pipe clean {run_dir}` lists it, such as shards/0123456789abcdef.",
                )
            chosen.append(result)
        return list(dict.fromkeys(chosen))

    def describe(self, result: Path) -> tuple[str, str]:
        """Return two lines: what it is, and then its age, its cost and what keeps it."""
        what, cost = self._what_and_cost(result)
        age = show_duration(max(time.time() - result.lstat().st_mtime, 0))
        notes = [f"{age} old", f"to make again: {cost}"]
        if result_name(result) in self._record.current:
            notes.append("in use")
        if result in self._reasons:
            notes.append(self._reasons[result])
        return f"{result_name(result)}  {what}", "; ".join(notes)

    def _what_and_cost(self, result: Path) -> tuple[str, str]:
        folder, kind = self._folder, result.parent.name
        if result.suffix == PARTIAL:
            return "what is left of a removal that was cut short", "nothing"
        if kind == "index":
            return "an index of shards that are gone", _time(1)
        if kind == "answers":
            count = count_answers(result)
            store = next((store for store in folder.stores if store.answers == result), None)
            purpose = self._purpose(store) if store else ""
            return counted(count, "answer") + purpose, _time(folder.engine_seconds(count))
        if kind == "shards":
            store = StoredShards(result)
            what = f"the states of about {counted(store.samples, 'sample')}{self._purpose(store)}"
            return what, _time(folder.engine_seconds(store.samples), "up to")  # a prefill is faster
        if kind == "checkpoints":
            stored = StoredTraining.read(result)
            what = f"a training{self._other_settings(result)}, at step {stored.cursor.step:,}"
            return what, _time(stored.seconds)
        if kind == "drafts":
            training = folder.training_of(result)
            cost = f"{_time(training.seconds)} of training" if training else "a whole training"
            return f"a draft{self._other_settings(result)}", cost
        what, stage = _PLAIN[kind]
        return what, _time(self._record.stages[stage].seconds)

    def _purpose(self, store: StoredShards) -> str:
        if store.inputs.get("for") == "evaluation":
            return " for evaluation"
        return self._other_settings(store.folder)

    def _other_settings(self, result: Path) -> str:
        """Return the words for what sets it apart from the latest result of its kind, if anything does."""
        is_store = result.parent.name == "shards"
        latest = self._record.artifact("shards" if is_store else "training")
        if latest is None:
            return ""
        commands = [self._folder.manifest(each).command for each in (latest, result)]
        overrides = diff(commands[0], commands[1], OF_SHARDS if is_store else OF_DRAFT).new_overrides()
        return f" with {' '.join(overrides.values())}" if overrides else ""

    def remove(self, results: list[Path]) -> None:
        """Remove them, and see that `status` and the `draft` link tell of nothing that is gone."""
        with suppress(OSError):  # the disk may be full
            self._folder.store_missing_records()
        for result in results:
            _remove(result)
        names, stages = set(map(result_name, results)), self._record.stages
        for name, stage in stages.items():
            is_needed = name != "extract" or stages["train"].status != "done"
            if is_needed and not names.isdisjoint(stage.artifacts.values()):
                stage.status = "pending"
        link = self._folder.root / "draft"
        if not link.exists():
            link.unlink(missing_ok=True)
        with suppress(OSError):  # the disk may still be full
            self._record.save()


def _remove(result: Path) -> None:
    if result.suffix == PARTIAL:
        remove(result)
        return
    discard(result)
    manifest_path(result).unlink(missing_ok=True)
    if result.parent.name == "shards":
        discard(result.parents[1] / "index" / f"{result.name}.npz")
    if result.parent.name == "answers":
        loss_mark(result).unlink(missing_ok=True)
        turns_path(result).unlink(missing_ok=True)


def _time(seconds: float, how: str = "about") -> str:
    return f"{how} {show_duration(max(seconds, 1))}" if seconds else "an unknown time"
