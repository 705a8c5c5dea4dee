"""`eagle3pipe clean`: what each result is, and its removal."""

import filecmp
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from eagle3pipe.data.snapshot import Snapshot
from eagle3pipe.manage.deleted_logs import Deleted
from eagle3pipe.manage.erase import erase
from eagle3pipe.pipeline.changes import OF_DRAFT, OF_SHARDS, diff
from eagle3pipe.pipeline.retention import reasons_to_keep
from eagle3pipe.pipeline.run_folder import RunFolder, StoredShards, StoredTraining, count_answers
from eagle3pipe.store.answers import turns_path
from eagle3pipe.store.lost_answers import loss_mark
from eagle3pipe.store.manifest import manifest_path, result_name
from eagle3pipe.store.record import RunRecord
from eagle3pipe.store.samples import REJECTED, SampleSet
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import PARTIAL, discard, remove, size_of
from eagle3pipe.system.units import counted, show_duration

_WHAT_IT_IS = {
    "samples": "prepared samples",
    "target": "a model's tokenizer, embedding and head",
    "evaluations": "an evaluation",
    "snapshot": "a copy of logs that no run needs",
    "index": "an index of shards that are gone",
}


class Cleaning:
    def __init__(self, record: RunRecord) -> None:
        self.folder = RunFolder(record)
        self._record = record
        self._reasons = reasons_to_keep(self.folder)
        root = self.folder.root
        indexes = self.folder.results("index")
        self._leftovers = [index for index in indexes if not (root / "shards" / index.stem).exists()]
        partial = {*root.glob(f"*{PARTIAL}"), *root.glob(f"*/*{PARTIAL}")}
        self._leftovers += sorted(partial | Snapshot(root).spare_copies)
        self._leftovers += _stray_rejections(root)
        unused = self.folder.unused()
        self.kept = [result for result in unused if result in self._reasons]  # these go only when named
        self.superseded = [result for result in unused if result not in self._reasons] + self._leftovers

    def named(self, names: list[str]) -> list[Path]:
        """Find results by their paths, from the run folder or from here."""
        run_dir = self._record.folder
        by_path = {result.resolve(): result for result in self.folder.all_results() + self._leftovers}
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
        """Return two lines: what it is, and then its age and what keeps it."""
        age = show_duration(max(time.time() - result.lstat().st_mtime, 0))
        notes = [f"{age} old"]
        if result_name(result) in self._record.current:
            notes.append("in use")
        if result in self._reasons:
            notes.append(self._reasons[result])
        return f"{result.relative_to(self.folder.root)}  {self._what(result)}", "; ".join(notes)

    def _what(self, result: Path) -> str:
        kind = result.parent.name
        if result.suffix == PARTIAL:
            return "what is left of work that was cut short"
        if result.name == REJECTED:
            return "the rejected rows of data that gave no samples, or is gone"
        if kind == "answers":
            store = next((store for store in self.folder.stores if store.answers == result), None)
            return counted(count_answers(result), "answer") + (self._purpose(store) if store else "")
        if kind == "shards":
            store = StoredShards(result)
            return f"the states of about {counted(store.samples, 'sample')}{self._purpose(store)}"
        if kind == "checkpoints":
            step = StoredTraining.read(result).cursor.step
            return f"a training{self._other_settings(result)}, at step {step:,}"
        if kind == "drafts":
            return f"a draft{self._other_settings(result)}"
        return _WHAT_IT_IS[kind]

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
        commands = [self.folder.manifest(each).command for each in (latest, result)]
        overrides = diff(commands[0], commands[1], OF_SHARDS if is_store else OF_DRAFT).new_overrides()
        return f" with {' '.join(overrides.values())}" if overrides else ""

    def remove(self, results: list[Path], deleted: Deleted) -> None:
        with suppress(OSError):  # the disk may be full
            self.folder.store_missing_records()
        self._remove(results)
        remaining = [samples for samples in deleted.sets if samples.folder.exists()]
        erase(RunFolder(self._record), replace(deleted, sets=remaining))
        self._remove([samples.folder for samples in remaining if not SampleSet(samples.folder).all_ids()])
        self._remove(_stray_rejections(self.folder.root))

    def _remove(self, results: list[Path]) -> None:
        """Remove them, and see that `status` and the `draft` link tell of nothing that is gone."""
        for result in results:
            _remove(result)
        names, stages = set(map(result_name, results)), self._record.stages
        for name, stage in stages.items():
            is_needed = name != "extract" or stages["train"].status != "done"
            if is_needed and not names.isdisjoint(stage.artifacts.values()):
                stage.status = "pending"
        link = self.folder.root / "draft"
        if not link.exists():
            link.unlink(missing_ok=True)
        with suppress(OSError):  # the disk may still be full
            self._record.save()


def _stray_rejections(root: Path) -> list[Path]:
    """Return the run folder's list of rejected rows, which quotes them, unless it is that of a sample set."""
    shown = root / REJECTED
    listings = root.glob(f"samples/*/{REJECTED}")
    is_stray = size_of(shown) and not any(filecmp.cmp(shown, each, shallow=False) for each in listings)
    return [shown] if is_stray else []


def _remove(result: Path) -> None:
    if result.suffix == PARTIAL or result.name == REJECTED:
        remove(result)
        return
    discard(result)
    manifest_path(result).unlink(missing_ok=True)
    if result.parent.name == "shards":
        discard(result.parents[1] / "index" / f"{result.name}.npz")
    if result.parent.name == "answers":
        loss_mark(result).unlink(missing_ok=True)
        turns_path(result).unlink(missing_ok=True)
