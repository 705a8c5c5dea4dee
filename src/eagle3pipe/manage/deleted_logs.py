"""Which samples come from rows that the user has deleted since.

A row is found by its digest in whichever files the sources match now, so a log that was renamed or
compressed lives on. Where that cannot be told, a sample stays.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

from eagle3pipe.data.readers.files import BUNDLED_NAME
from eagle3pipe.data.readers.locations import NotFound, locate
from eagle3pipe.data.readers.sources import read_source
from eagle3pipe.data.snapshot import Snapshot
from eagle3pipe.pipeline.run_folder import RunFolder
from eagle3pipe.settings.data import Source
from eagle3pipe.store.manifest import result_name
from eagle3pipe.store.samples import SampleSet
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import fingerprint, size_of
from eagle3pipe.system.progress import track
from eagle3pipe.system.units import counted

_ASSUME = "--assume-deleted"
_HELD = "An unfinished run keeps its samples and its copy of the logs, even of deleted ones, until it ends."


@dataclass(frozen=True)
class Deleted:
    sample_ids: set[str] = field(default_factory=set)
    sets: list[SampleSet] = field(default_factory=list)  # that hold any, or quote logs which have changed
    notes: list[str] = field(default_factory=list)  # what stays although its log may be deleted, and why


class _Log:
    """A local source of samples, as it is now."""

    def __init__(self, entry: dict[str, Any], snapshot: Snapshot) -> None:
        self._setting = entry["setting"]
        self._source = Source(**{name: entry["source"][name] for name in Source.model_fields})
        self.path = Path(entry["source"]["path"])
        self._mounts: list[str] = entry["mounts"]  # an unmounted one looks like an emptied folder
        self.trouble: str | None = None  # why it is not known which rows it holds
        self.files: dict[Path, int] = {}
        self.digest: str | None = None
        try:
            self.files = self._list_files()
            self.digest = snapshot.digest_of_files(list(self.files))
        except (Refusal, OSError) as error:
            self._note(error)

    @cached_property
    def folder(self) -> Path:
        """The folder that must be there for a missing file to count as deleted."""
        fixed = Path(*takewhile(lambda part: not re.search(r"[*?\[]", part), self.path.parts))
        is_file = self.path.is_file() or (fixed == self.path and fixed.suffix and not fixed.is_dir())
        return self.path.parent if is_file else fixed

    def _list_files(self) -> dict[Path, int]:
        """Return each file's inode."""
        below = [] if self.folder == self.path.parent else self.folder.glob("**/*/")
        for folder in [self.folder, *below]:  # a search would pass over them in silence
            if folder.name != "lost+found" and not os.access(folder, os.R_OK | os.X_OK):
                raise Refusal(f"{folder} is missing or unreadable.")
        for mount in self._mounts:
            if not os.path.ismount(mount) and not any(Path(mount).glob("*")):
                raise Refusal(f"{mount} is not mounted.")
        try:
            return {file: file.stat().st_ino for file in locate(self._source, self._setting).files}
        except NotFound:
            return {}

    def cross_off(self, row_digests: set[str]) -> None:
        """Remove from the set the rows that it holds."""
        if not self.files:
            return
        try:
            with track("read logs", None, "rows") as progress:
                for row in read_source(self._source, None, self._setting):
                    row_digests.discard(row.digest)
                    progress.advance()
                    if not row_digests:
                        return
            if not self._list_files().items() >= self.files.items():
                raise Refusal("Its files were rotated while they were read.")
        except (Refusal, OSError) as error:
            self._note(error)

    def _note(self, error: Refusal | OSError) -> None:
        self.trouble = error.cause if isinstance(error, Refusal) else f"{error}."


def find_deleted(folder: RunFolder, assume_deleted: bool = False) -> Deleted:
    """With `assume_deleted`, a row that cannot be looked for counts as deleted too."""
    snapshot = Snapshot(folder.root)
    sets = [SampleSet(path) for path in folder.results("samples") if SampleSet.is_readable(path)]
    traced = [each for each in sets if each.local_sources is not None]
    held = _held_sets(sets, folder, snapshot)
    entries = {_key(entry): entry for each in traced for entry in each.local_sources or []}
    logs = {key: _Log(entry, snapshot) for key, entry in entries.items()}

    def has_changed(samples: SampleSet) -> bool:
        own = [(logs[_key(entry)], entry["digest"]) for entry in samples.local_sources or []]
        is_known = assume_deleted or not any(log.trouble for log, _ in own)
        return samples not in held and is_known and any(log.digest != digest for log, digest in own)

    missing_rows = {row for each in filter(has_changed, traced) for _, row in each.origins() if row}
    for log in logs.values():
        if missing_rows:
            log.cross_off(missing_rows)
    changed = list(filter(has_changed, traced))  # reading may have shown more trouble

    dead, doubtful = _of_earlier_releases(sets, logs.values())
    dead |= {id for each in changed for id, row in each.origins() if row in missing_rows}
    for each in {*traced, *held} if dead or doubtful else []:
        if each in changed:
            alive = {id for id, row in each.origins() if row not in missing_rows}
        else:
            alive = set(each.all_ids())
        if each not in held:
            alive.difference_update(id for id, _ in each.untraced())
        dead -= alive
        doubtful -= alive

    notes = [_HELD] if snapshot.held_digests else []
    if assume_deleted:
        dead |= doubtful
    else:
        notes += _notes(logs.values(), len(doubtful - dead))
    quoting = [each for each in changed if size_of(each.rejected_path)]
    holding = [each for each in sets if dead and not dead.isdisjoint(each.all_ids())]
    return Deleted(dead, list(dict.fromkeys(holding + quoting)), notes)


def _held_sets(sets: list[SampleSet], folder: RunFolder, snapshot: Snapshot) -> list[SampleSet]:
    """Return those that an unfinished run or sweep needs to resume."""
    digests = snapshot.held_digests

    def is_held(samples: SampleSet) -> bool:
        if samples.local_sources is None:
            return result_name(samples.folder) in folder.record.current
        return bool(digests & {entry["digest"] for entry in samples.local_sources})

    return list(filter(is_held, sets)) if digests else []


def _key(entry: dict[str, Any]) -> str:
    return fingerprint([entry["setting"], entry["source"]])


def _of_earlier_releases(sets: list[SampleSet], logs: Iterable[_Log]) -> tuple[set[str], set[str]]:
    """Of their samples only the file's name is known. Return those whose file is gone from a folder that
    has been read anew; and those for which only one of the two holds, as for a rotated log.
    """
    read_anew = {
        folder
        for log in logs
        if not log.trouble
        for folder in (log.folder, *(file.parent for file in log.files))
    }
    by_file: dict[str, set[str]] = {}
    for each in sets:
        for id, name in each.untraced():
            by_file.setdefault(name, set()).add(id)
    replaced: set[str] = set()
    doubtful: set[str] = set()
    for name, ids in by_file.items():
        file = Path(name)
        if name == BUNDLED_NAME or not (file.is_absolute() or file.parent.is_dir()):  # or it is on the hub
            continue
        is_gone = not os.path.lexists(file)
        was_read_anew = file.absolute().parent in read_anew
        if is_gone and was_read_anew:
            replaced |= ids
        elif is_gone or was_read_anew:
            doubtful |= ids
    return replaced, doubtful


def _notes(logs: Iterable[_Log], doubtful: int) -> list[str]:
    notes = [
        f"The samples of {log.path} stay. {log.trouble} If those logs were deleted, add {_ASSUME}."
        for log in logs
        if log.trouble
    ]
    if doubtful:
        notes.append(
            f"An earlier release did not record the rows of {counted(doubtful, 'sample')}, so they stay. If "
            f"their logs were deleted, run on the remaining logs first, and then clean with {_ASSUME}."
        )
    return list(dict.fromkeys(notes))
