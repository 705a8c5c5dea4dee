"""What a store's shard records say about one split, as arrays that can be queried in milliseconds."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np

from eagle3pipe.states import Layout
from eagle3pipe.store.ids import Mask, SampleIds
from eagle3pipe.store.samples import SampleSet
from eagle3pipe.store.shard_file import shard_bytes
from eagle3pipe.store.shards import ShardStore
from eagle3pipe.system.files import FORMAT, atomic

_STATES = ["unrecorded", "pending", "ready", "retired"]
UNRECORDED, PENDING, READY, RETIRED = range(len(_STATES))
SHARD = np.dtype(
    [("state", "i1"), ("size", "i8"), ("checked_mtime", "i8"), ("inode", "u8"), ("record_stamp", "i8", 2)]
)
SEQUENCE = np.dtype([("shard", "i4"), ("sample", "i4"), ("length", "i4")])
_RECORDS_AT_ONCE = 4096
_CLOCK_TICK_NS = 2 * 10**9  # the coarsest resolution of any file system's times


@dataclass(frozen=True)
class Ledger:
    """A set of shards is a mask over their numbers, and a set of samples one over their places."""

    samples: int
    shards: np.ndarray  # of SHARD, by number
    sequences: np.ndarray  # of SEQUENCE, without those of samples that are not the split's

    @staticmethod
    def empty(samples: int) -> "Ledger":
        return Ledger(samples, np.zeros(0, SHARD), np.zeros(0, SEQUENCE))

    def where(self, *states: int) -> Mask:
        return np.isin(self.shards["state"], states)

    def bytes_of(self, shards: Mask) -> int:
        return int(self.shards["size"][shards].sum())

    def tokens_in(self, shards: Mask) -> int:
        return int(self.sequences["length"].sum(where=shards.take(self.sequences["shard"])))

    def held_by(self, shards: Mask) -> Mask:
        """The samples in these shards."""
        held = np.zeros(self.samples, np.bool_)
        held[self.sequences["sample"][shards.take(self.sequences["shard"])]] = True
        return held

    def extracted(self) -> tuple[Mask, int]:
        """The samples that have been extracted, and their tokens. Retired shards count."""
        shards = self.where(READY, RETIRED)
        return self.held_by(shards), self.tokens_in(shards)

    def holding(self, samples: Mask) -> Mask:
        """The shards that hold any of these samples."""
        holding = np.zeros(len(self.shards), np.bool_)
        holding[self.sequences["shard"][samples.take(self.sequences["sample"])]] = True
        return holding

    def unrecorded(self, samples: Mask) -> Mask:
        """Those of the samples that no shard has held yet."""
        return samples & ~self.held_by(~self.where(UNRECORDED))

    def lost(self, samples: Mask) -> Mask:
        """The shards of these samples that were retired or found damaged."""
        return self.holding(samples) & self.where(PENDING, RETIRED)

    def as_rebuilt_in(self, layout: Layout) -> "Ledger":
        """A copy in which lost shards have the size that they will have when rebuilt in `layout`."""
        shards = self.shards.copy()
        tokens = np.bincount(self.sequences["shard"], self.sequences["length"], minlength=len(shards))
        sequences = np.bincount(self.sequences["shard"], minlength=len(shards))
        lost = self.where(PENDING, RETIRED)
        shards["size"][lost] = shard_bytes(tokens, sequences, layout)[lost]
        return replace(self, shards=shards)

    @property
    def record_bytes(self) -> int:
        return int(self.shards["record_stamp"][:, 0].sum())


class Index:
    """A split's ids and ledger. `save` keeps them in `index/`, so that no later process reads every record.

    The samples and the records stay the truth. The stored index is compared with them whenever it is used,
    so one that is stale, damaged or missing costs only time.
    """

    def __init__(self, samples: SampleSet, held_out: bool, store: ShardStore) -> None:
        self.samples = samples
        self.store = store
        self._held_out = held_out
        self._path = store.folder.parent.parent / "index" / f"{store.folder.name}.npz"
        self._ledger: Ledger | None = None
        self._is_saved = True  # until the ids or the ledger prove to differ from the stored ones
        self._folder_time: int | None = None  # at the last look; None if a write now might not change it

    @cached_property
    def ids(self) -> SampleIds:
        """The evaluation prompts in input order, or the training samples in the order of their ids.

        Ids are hashes, so in their order each round under a disk budget is a fair draw.
        """
        if stored := self._load("ids"):
            return SampleIds(*stored)
        self._is_saved = False
        return SampleIds.of(self.samples.ids(True)) if self._held_out else self.samples.training_ids()

    def ledger(self, careful: bool = False) -> Ledger:
        """The current ledger. Records are looked at only if their folder has changed, or if `careful`."""
        if self._ledger is None:
            stored = self._load("samples", "shards", "sequences")
            self._ledger = Ledger(int(stored[0]), *stored[1:]) if stored else Ledger.empty(len(self.ids))
        folder_time = self.store.folder.stat().st_mtime_ns if self.store.folder.exists() else 0
        if careful or self.store.written or folder_time != self._folder_time:
            is_settled = time.time_ns() - folder_time > _CLOCK_TICK_NS
            self._ledger = self._updated(self._ledger, careful)
            self._folder_time = folder_time if is_settled else None
        return self._ledger

    def save(self) -> None:
        ledger = self.ledger()
        keys = self.ids.keys
        if len(ledger.shards) and not self._is_saved:
            with suppress(OSError), atomic(self._path) as temporary, temporary.open("wb") as file:
                np.savez(file, allow_pickle=False, key=self._key, ids=keys, **vars(ledger))
            self._is_saved = True

    def _updated(self, ledger: Ledger, careful: bool) -> Ledger:
        """Return the ledger of the store as it is now. Only records whose size or time has changed are read.

        Records are written by renaming, so one with the same inode is taken to be the same. That saves
        asking for its time. Unless `careful`, it misses an edit by hand, and another process's
        write that got the old inode.
        """
        written = self.store.take_written()
        listing = self.store.listing()
        numbers = np.fromiter(listing, int)
        shards = np.zeros(max(len(ledger.shards), 1 + max(listing, default=-1)), SHARD)
        shards[: len(ledger.shards)] = ledger.shards

        inodes = np.zeros_like(shards["inode"])
        inodes[numbers] = np.fromiter(listing.values(), inodes.dtype)
        replaced = inodes != shards["inode"]
        rewritten = np.isin(np.arange(len(shards)), written)
        doubtful = numbers if careful else numbers[(replaced | rewritten)[numbers]]

        stamps = np.zeros_like(shards["record_stamp"])  # they stay zero for records that are gone
        stamps[numbers] = shards["record_stamp"][numbers]
        stamps[doubtful] = np.array(self.store.stamps(doubtful.tolist())).reshape(-1, 2)
        changed = rewritten | (stamps != shards["record_stamp"]).any(axis=1)
        if not changed.any() and not replaced.any():
            return ledger

        self._is_saved = False
        kept = ledger.sequences
        if (shards["state"][changed] != UNRECORDED).any():
            kept = kept[~changed[kept["shard"]]]
        shards[changed] = 0
        shards["inode"] = inodes
        shards["record_stamp"] = stamps
        to_read = np.flatnonzero(changed & stamps.any(axis=1)).tolist()
        read = [
            self._read_records(to_read[start : start + _RECORDS_AT_ONCE], shards)
            for start in range(0, len(to_read), _RECORDS_AT_ONCE)
        ]
        return Ledger(ledger.samples, shards, np.concatenate([kept, *read]))

    def _read_records(self, numbers: list[int], shards: np.ndarray) -> np.ndarray:
        """Enter these records in `shards`, and return their sequences."""
        records = [self.store.shard(number) for number in numbers]
        shards["state"][numbers] = [_STATES.index(each.state) for each in records]
        shards["size"][numbers] = [each.size for each in records]
        shards["checked_mtime"][numbers] = [each.checked_mtime for each in records]
        counts = [len(each.sample_ids) for each in records]
        sequences = np.zeros(sum(counts), SEQUENCE)
        sequences["shard"] = np.repeat(numbers, counts)
        sequences["sample"] = self.ids.places(chain.from_iterable(each.sample_ids for each in records))
        # The first release could retire a shard with more lengths than ids.
        lengths = (each.lengths[: len(each.sample_ids)] for each in records)
        sequences["length"] = list(chain.from_iterable(lengths))
        return sequences[sequences["sample"] >= 0]

    def _load(self, *names: str) -> list[np.ndarray] | None:
        with suppress(Exception), np.load(self._path) as stored:  # a damaged archive raises almost anything
            if str(stored["key"]) == self._key:
                return [stored[name] for name in names]
        return None

    @cached_property
    def _key(self) -> str:
        return f"format {FORMAT}, {self.samples.folder.name} {self.samples.stamp}, held out {self._held_out}"
