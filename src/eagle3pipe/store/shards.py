"""A folder of shards, with one small record beside each that says what it holds and its state.

The record is written after the shard and outlives it: which samples a shard holds is fixed once,
so a lost or retired shard can be prefilled again from the stored answers.
"""

import os
from collections.abc import Container, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from eagle3pipe.states import Dtype, Layout
from eagle3pipe.store.ids import SampleIds
from eagle3pipe.store.shard_file import DamagedShard, Sequence, ShardReader, ShardWriter, format_of
from eagle3pipe.system.files import FP8_FORMAT, PARTIAL, read_if_whole, read_json, size_of, write_json

_PREFIX = "shard-"
_RECORD = ".json"
SHARD_FILE = ".safetensors"
REDO_ASKED = "redo=extract asked for it"  # why a whole shard is to be prefilled again
DISTRUSTED = "the engine that wrote it failed on a later sample"  # its answers may be forgotten too


def shard_name(number: int) -> str:
    return f"{_PREFIX}{number:06d}"


def read_about(folder: Path) -> dict[str, Any] | None:
    """A store's `store.json`, if that is whole."""
    return read_if_whole(folder / "store.json", FP8_FORMAT)


@dataclass(frozen=True)
class Shard:
    """A shard's record."""

    name: str
    state: Literal["pending", "ready", "retired"]
    sample_ids: list[str]  # one for each sequence, in the file's order
    lengths: list[int]  # tokens, likewise
    checksum: str
    size: int
    checked_mtime: int  # of the file when it was last known to be whole
    damage: str | None = None  # why it is pending
    dtype: Dtype = "bfloat16"

    @property
    def number(self) -> int:
        return int(self.name.removeprefix(_PREFIX))


@dataclass(frozen=True)
class Location:
    """Where one sequence lies."""

    shard: Shard
    index: int

    @property
    def length(self) -> int:
        return self.shard.lengths[self.index]


class ShardStore:
    """A folder of shards. Nothing is written before `create`, so it can be queried before it exists.

    `layout.dtype` applies to new shards only: each stored shard has a dtype of its own.
    """

    def __init__(self, folder: Path, layout: Layout, about: dict[str, Any]) -> None:
        self.folder = folder
        self.layout = layout
        self.written: list[int] = []  # records that this process wrote, and that its ledger is yet to read
        self.about = about  # `target`, its `revision`, and the `inputs` of the folder's fingerprint

    @staticmethod
    def open(folder: Path) -> "ShardStore":
        about = read_json(folder / "store.json", FP8_FORMAT)
        layout = {each.name: about.pop(each.name) for each in fields(Layout) if each.name in about}
        return ShardStore(folder, Layout(**layout), about)

    @staticmethod
    def of(folder: Path, layout: Layout, target: str, revision: str, **more: Any) -> "ShardStore":
        """The store that is there, or else the one that `create` would make."""
        if read_about(folder):
            stored = ShardStore.open(folder)
            return ShardStore(folder, replace(stored.layout, dtype=layout.dtype), stored.about)
        return ShardStore(folder, layout, {"target": target, "revision": revision, **more})

    def create(self, to_write: bool = False) -> "ShardStore":
        """Write `store.json` if it is missing. With `to_write`, also if it names another dtype."""
        stored = read_about(self.folder)
        if not stored or (to_write and stored.get("dtype", "bfloat16") != self.layout.dtype):
            about = {"format": format_of(self.layout.dtype), **self.about, **asdict(self.layout)}
            write_json(self.folder / "store.json", about)
        return self

    def path(self, name: str) -> Path:
        return self.folder / f"{name}{SHARD_FILE}"

    @property
    def set_aside_path(self) -> Path:
        return self.folder / "set_aside.json"

    def listing(self, suffix: str = _RECORD) -> dict[int, int]:
        """The number and inode of each record, or of each shard file with `suffix=SHARD_FILE`."""
        if not self.folder.exists():
            return {}
        inodes = {}
        start, stop = len(_PREFIX), -len(suffix)
        with os.scandir(self.folder) as entries:
            for entry in entries:
                name = entry.name
                if name.endswith(suffix) and name.startswith(_PREFIX) and name[start:stop].isdecimal():
                    inodes[int(name[start:stop])] = entry.inode()
        return inodes

    def bytes_besides_records(self) -> int:
        """The size of the whole `shards` folder without this store's records, which its ledger has."""
        paths = [path for path in self.folder.parent.glob("*") if path != self.folder]
        if self.folder.exists():
            for name in os.listdir(self.folder):  # noqa: PTH208, since Path is slow
                if not (name.endswith(_RECORD) and name.startswith(_PREFIX)):
                    paths.append(self.folder / name)
        return sum(map(size_of, paths))

    def take_written(self) -> list[int]:
        written, self.written = self.written, []
        return written

    def stamps(self, numbers: list[int], suffix: str = _RECORD) -> list[tuple[int, int]]:
        """The size and time of these shards' records or files. Both are 0 for one that is not there."""
        if not numbers:
            return []
        found = []
        folder = os.open(self.folder, os.O_RDONLY)
        try:
            for number in numbers:
                try:
                    status = os.stat(shard_name(number) + suffix, dir_fd=folder)
                    found.append((status.st_size, status.st_mtime_ns))
                except FileNotFoundError:
                    found.append((0, 0))
        finally:
            os.close(folder)
        return found

    def shards(self) -> list[Shard]:
        """Every recorded shard, oldest first. This reads every record, which a split's ledger avoids."""
        return list(map(self.shard, sorted(self.listing())))

    def some_shards(self) -> list[Shard]:
        """Up to about 64 shards with whole records, spread from the first to the last."""
        numbers = sorted(self.listing())
        spread = [*numbers[:: len(numbers) // 64 + 1], *numbers[-1:]]
        records = [read_if_whole(self._record_path(number), FP8_FORMAT) for number in dict.fromkeys(spread)]
        return [Shard(**record) for record in records if record]

    def shard(self, which: int | str) -> Shard:
        """The record of the shard with that number or name."""
        return Shard(**read_json(self._record_path(which), FP8_FORMAT))

    def locate(self, sample_ids: Iterable[str]) -> dict[str, list[Location]]:
        """Where each sample's sequences lie. Samples that no shard is recorded to hold are left out."""
        wanted = set(sample_ids)
        found: dict[str, list[Location]] = {}
        # Under a disk budget few shards are on disk, and they are the ones that a round needs.
        on_disk = self.listing(SHARD_FILE)
        numbers = sorted(self.listing(), key=lambda number: (number not in on_disk, number))
        for shard in map(self.shard, numbers):
            for index, sample_id in enumerate(shard.sample_ids):
                if sample_id in wanted:
                    found.setdefault(sample_id, []).append(Location(shard, index))
            if len(found) == len(wanted):
                break
        return found

    def reader(self, shard: Shard) -> ShardReader:
        return ShardReader(self.path(shard.name), shard.checksum, shard.size)

    def sequences(self, sample_ids: list[str] | SampleIds) -> Iterator[Sequence]:
        """The samples' sequences in the order given, one in memory at a time."""
        located = self.locate(sample_ids)
        reader = None
        for sample_id in sample_ids:
            for at in located.get(sample_id, []):
                if reader is None or reader.path != self.path(at.shard.name):
                    reader = self.reader(at.shard)
                yield reader.read(at.index)

    def next_number(self) -> int:
        return 1 + max(self.listing() | self.listing(SHARD_FILE), default=-1)

    def writer(self, shard: int | Shard, dtype: Dtype | None = None) -> ShardWriter:
        """Begin the shard of that number, or a recorded one anew."""
        metadata = {
            "target": self.about["target"],
            "revision": self.about["revision"],
            "layer_ids": str(self.layout.layer_ids),
            "layer_convention": self.layout.layer_convention,
        }
        name = shard.name if isinstance(shard, Shard) else shard_name(shard)
        return ShardWriter(self.path(name), replace(self.layout, dtype=dtype or self.layout.dtype), metadata)

    def commit(self, writer: ShardWriter) -> Shard:
        """Finish a shard, and record it as ready."""
        checksum = writer.finish()
        return self.record(_ready(writer, checksum))

    def retire(self, shard: Shard) -> Shard:
        """Free a shard's space on purpose."""
        retired = self.record(replace(shard, state="retired", damage=None))
        self.path(shard.name).unlink(missing_ok=True)
        return retired

    def retire_all(self, numbers: list[int]) -> None:
        """Retire shards in parallel, since writing each record waits for the disk."""
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(lambda number: self.retire(self.shard(number)), numbers))

    def invalidate(self, shard: Shard, damage: str) -> Shard:
        """Mark a damaged shard, so that the next extraction prefills it again."""
        return self.record(replace(shard, state="pending", damage=damage))

    def damage(self, shard: Shard) -> str | None:
        """Read the whole file, and say what is wrong with it."""
        try:
            reader = self.reader(shard)
            for index in range(len(reader)):
                reader.read_as_stored(index)
        except DamagedShard as damaged:
            return damaged.reason
        return None

    def check(self, shard: Shard) -> Shard:
        """Read the file. Record the shard as ready if it is whole, and invalidate it if not."""
        try:
            stat = self.path(shard.name).stat()
        except FileNotFoundError:
            return self.invalidate(shard, shard.damage or "it is missing")
        if damage := self.damage(shard):
            return self.invalidate(shard, damage)
        whole = replace(shard, state="ready", damage=None, checked_mtime=stat.st_mtime_ns)
        return shard if whole == shard else self.record(whole)

    def drop_damaged_records(self) -> None:
        for path in map(self._record_path, self.listing()):
            if read_if_whole(path, FP8_FORMAT) is None:
                path.unlink()

    def unrecorded(self) -> Iterator[Shard]:
        """The records that whole files without one would have."""
        for name in map(shard_name, sorted(self.listing(SHARD_FILE).keys() - self.listing().keys())):
            with suppress(DamagedShard, ValueError, LookupError, TypeError):  # its header has no checksum
                reader = ShardReader(self.path(name), None, self.path(name).stat().st_size)
                shard = _ready(reader, reader.checksum)
                if len(shard.sample_ids) == len(shard.lengths) == len(reader) and self.damage(shard) is None:
                    yield shard

    def record(self, shard: Shard) -> Shard:
        """Write a shard's record."""
        write_json(self._record_path(shard.name), {"format": format_of(shard.dtype), **vars(shard)})
        self.written.append(shard.number)
        return shard

    def forget(self, shard: Shard) -> None:
        """Delete a shard and its record, so that its samples count as never extracted."""
        self.path(shard.name).unlink(missing_ok=True)
        self._record_path(shard.name).unlink()

    def erase(self, shard: Shard, sample_ids: Container[str]) -> None:
        """Take these samples out of a shard's file and record. It needs room for a copy of the others."""
        kept = [index for index, sample_id in enumerate(shard.sample_ids) if sample_id not in sample_ids]
        if not kept:
            self.forget(shard)
            return
        if shard.state == "ready":
            try:
                self._rewrite(shard, kept)
                return
            except DamagedShard as damaged:
                shard = replace(shard, state="pending", damage=damaged.reason)
        self.path(shard.name).unlink(missing_ok=True)
        kept_ids = [shard.sample_ids[index] for index in kept]
        self.record(replace(shard, sample_ids=kept_ids, lengths=[shard.lengths[index] for index in kept]))

    def _rewrite(self, shard: Shard, indexes: list[int]) -> None:
        reader = self.reader(shard)
        writer = self.writer(shard, shard.dtype)
        try:
            for index in indexes:
                writer.add(reader.read_as_stored(index))
            # After a kill, a file without a record gets a new one. One with the wrong record is damaged.
            self._record_path(shard.name).unlink()
            self.commit(writer)
        finally:
            writer.abandon()

    def sweep(self, retired: Iterable[int] = ()) -> None:
        """Delete what a killed run left: partial files, and shards that are unrecorded or retired."""
        kept = self.listing().keys() - retired
        for number in self.listing(SHARD_FILE).keys() - kept:
            self.path(shard_name(number)).unlink()
        for path in list(self.folder.glob(f"*{PARTIAL}")):
            path.unlink()

    def _record_path(self, which: int | str) -> Path:
        name = which if isinstance(which, str) else shard_name(which)
        return self.folder / f"{name}{_RECORD}"


def _ready(file: ShardWriter | ShardReader, checksum: str) -> Shard:
    """The record of a whole shard file."""
    stat = file.path.stat()
    content = file.sample_ids, file.lengths, checksum
    return Shard(file.path.stem, "ready", *content, stat.st_size, stat.st_mtime_ns, dtype=file.dtype)
