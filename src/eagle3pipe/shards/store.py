"""A folder of shards, with one small record beside each that says what it holds and its state.

The record is written after the shard and outlives it: which samples a shard holds is fixed once,
so a lost or retired shard can be prefilled again from the stored answers.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from eagle3pipe.files import PARTIAL, read_json, write_json
from eagle3pipe.shards.file import DamagedShard, Sequence, ShardReader, ShardWriter

LAYER_CONVENTION = "id i is the input of layer i; the last id is the final output before the final norm"


@dataclass(frozen=True)
class Shard:
    name: str
    state: Literal["pending", "ready", "retired"]
    sample_ids: list[str]  # one for each sequence, in the file's order
    lengths: list[int]  # tokens, likewise
    checksum: str
    size: int
    checked_mtime: int  # of the file when it was last known to be whole
    damage: str | None = None  # why it is pending


@dataclass(frozen=True)
class Location:
    """Where one sequence lies."""

    shard: Shard
    index: int

    @property
    def length(self) -> int:
        return self.shard.lengths[self.index]


class ShardStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.about = read_json(folder / "store.json")
        self.hidden_size: int = self.about["hidden_size"]
        self.layer_ids: list[int] = self.about["layer_ids"]  # all four

    @staticmethod
    def create(
        folder: Path, target: str, revision: str, layer_ids: list[int], hidden_size: int, **more: Any
    ) -> "ShardStore":
        """Open the store, making it if it is new."""
        if not (folder / "store.json").exists():
            about = {"target": target, "revision": revision, "layer_ids": layer_ids}
            write_json(folder / "store.json", {**about, "hidden_size": hidden_size, **more})
        return ShardStore(folder)

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def shards(self) -> list[Shard]:
        """Every recorded shard, oldest first."""
        return [self.shard(path.stem) for path in sorted(self.folder.glob("shard-*.json"))]

    def shard(self, name: str) -> Shard:
        return Shard(**read_json(self.folder / f"{name}.json"))

    def locate(self, sample_ids: Collection[str]) -> dict[str, list[Location]]:
        """The sequences of those of the samples that some shard is recorded to hold."""
        wanted = set(sample_ids)
        found: dict[str, list[Location]] = {}
        for shard in self.shards():
            for index, sample_id in enumerate(shard.sample_ids):
                if sample_id in wanted:
                    found.setdefault(sample_id, []).append(Location(shard, index))
        return found

    def reader(self, shard: Shard) -> ShardReader:
        return ShardReader(self.path(shard.name), shard.checksum, shard.size)

    def sequences(self, sample_ids: list[str]) -> Iterator[Sequence]:
        """The samples' sequences in the order given, one in memory at a time."""
        located, reader = self.locate(sample_ids), None
        for sample_id in sample_ids:
            for at in located.get(sample_id, []):
                if reader is None or reader.path != self.path(at.shard.name):
                    reader = self.reader(at.shard)
                yield reader.read(at.index)

    def next_number(self) -> int:
        return 1 + max((int(path.stem[6:]) for path in self.folder.glob("shard-*.json")), default=-1)

    def writer(self, shard: int | Shard) -> ShardWriter:
        """Begin the shard of that number, or a recorded one anew."""
        metadata: Mapping[str, str] = {
            "target": self.about["target"],
            "revision": self.about["revision"],
            "layer_ids": str(self.layer_ids),
            "layer_convention": LAYER_CONVENTION,
        }
        name = shard.name if isinstance(shard, Shard) else f"shard-{shard:06d}"
        return ShardWriter(self.path(name), self.hidden_size, metadata)

    def commit(self, writer: ShardWriter) -> Shard:
        checksum, stat = writer.finish(), writer.path.stat()
        name = writer.path.stem
        return self._record(
            Shard(name, "ready", writer.sample_ids, writer.lengths, checksum, stat.st_size, stat.st_mtime_ns)
        )

    def retire(self, shard: Shard) -> Shard:
        """Free a shard's space on purpose."""
        retired = self._record(replace(shard, state="retired", damage=None))
        self.path(shard.name).unlink(missing_ok=True)
        return retired

    def condemn(self, shard: Shard, damage: str) -> Shard:
        """Mark a damaged shard, so that the next extraction prefills it again."""
        return self._record(replace(shard, state="pending", damage=damage))

    def damage(self, shard: Shard) -> str | None:
        """Read the whole file, and say what is wrong with it."""
        try:
            reader = self.reader(shard)
            for index in range(len(reader)):
                reader.read(index)
        except DamagedShard as damaged:
            return damaged.reason
        return None

    def untouched(self, shard: Shard) -> bool:
        """Whether the file has the size and time that it had when it was last known to be whole."""
        try:
            stat = self.path(shard.name).stat()
        except FileNotFoundError:
            return False
        return (stat.st_size, stat.st_mtime_ns) == (shard.size, shard.checked_mtime)

    def check(self, shard: Shard) -> Shard:
        """Read the file. Record the shard as ready if it is whole, and condemn it if not."""
        try:
            stat = self.path(shard.name).stat()
        except FileNotFoundError:
            return self.condemn(shard, shard.damage or "it is missing")
        if damage := self.damage(shard):
            return self.condemn(shard, damage)
        whole = replace(shard, state="ready", damage=None, checked_mtime=stat.st_mtime_ns)
        return shard if whole == shard else self._record(whole)

    def sweep(self) -> None:
        """Delete what a killed writer left: partial files, and shards that are unrecorded or retired."""
        kept = {self.path(shard.name) for shard in self.shards() if shard.state != "retired"}
        for path in [*self.folder.glob(f"*{PARTIAL}"), *self.folder.glob("shard-*.safetensors")]:
            if path not in kept:
                path.unlink()

    def _record(self, shard: Shard) -> Shard:
        write_json(self.folder / f"{shard.name}.json", asdict(shard))
        return shard
