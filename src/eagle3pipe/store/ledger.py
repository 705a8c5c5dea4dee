"""What a store's shard records say about one split, as arrays that can be queried in milliseconds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from eagle3pipe.states import Layout
from eagle3pipe.store.ids import Mask, SampleIds
from eagle3pipe.store.shard_file import shard_bytes
from eagle3pipe.store.shards import Shard, ShardStore

_STATES = ["unrecorded", "pending", "ready", "retired"]
UNRECORDED, PENDING, READY, RETIRED = range(len(_STATES))
SHARD = np.dtype(
    [("state", "i1"), ("size", "i8"), ("checked_mtime", "i8"), ("inode", "u8"), ("record_stamp", "i8", 2)]
)
SEQUENCE = np.dtype([("shard", "i4"), ("sample", "i4"), ("length", "i4")])
_RECORDS_AT_ONCE = 4096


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
        shards, lost, numbers = self.shards.copy(), self.where(PENDING, RETIRED), self.sequences["shard"]
        tokens = np.bincount(numbers, self.sequences["length"], len(shards))
        shards["size"][lost] = shard_bytes(tokens, np.bincount(numbers, minlength=len(shards)), layout)[lost]
        return replace(self, shards=shards)

    @property
    def record_bytes(self) -> int:
        return int(self.shards["record_stamp"][:, 0].sum())

    def updated(self, store: ShardStore, ids: Callable[[], SampleIds], careful: bool) -> "Ledger":
        """The ledger of the store as it is now. Only records whose size or time has changed are read.

        Records are written by renaming, so one with the same inode is taken to be the same. That saves
        asking for its time. Unless `careful`, it misses an edit by hand, and another process's
        write that got the old inode.
        """
        written, listing = store.take_written(), store.listing()
        shards = np.zeros(max(len(self.shards), 1 + max(listing, default=-1)), SHARD)
        shards[: len(self.shards)] = self.shards
        inodes, numbers = np.zeros_like(shards["inode"]), np.fromiter(listing, int)
        inodes[numbers] = np.fromiter(listing.values(), inodes.dtype)
        stamps = np.zeros_like(shards["record_stamp"])
        stamps[numbers] = shards["record_stamp"][numbers]
        doubtful = numbers[careful | (inodes != shards["inode"])[numbers] | np.isin(numbers, written)]
        stamps[doubtful] = np.array(store.stamps(doubtful.tolist())).reshape(-1, 2).clip(min=0)
        changed = (stamps != shards["record_stamp"]).any(axis=1)
        changed[np.intersect1d(numbers, written).astype(int)] = True
        if not changed.any() and (inodes == shards["inode"]).all():
            return self
        was_recorded = changed & (shards["state"] != UNRECORDED)
        parts = [self.sequences[~changed[self.sequences["shard"]]] if was_recorded.any() else self.sequences]
        shards[changed], shards["inode"], shards["record_stamp"] = 0, inodes, stamps
        to_read = np.flatnonzero(changed & stamps.any(axis=1)).tolist()
        for start in range(0, len(to_read), _RECORDS_AT_ONCE):
            read = {number: store.shard(number) for number in to_read[start : start + _RECORDS_AT_ONCE]}
            for number, shard in read.items():
                shards[["state", "size", "checked_mtime"]][number] = (
                    _STATES.index(shard.state),
                    shard.size,
                    shard.checked_mtime,
                )
            parts.append(_sequences(read, ids()))
        return Ledger(self.samples, shards, np.concatenate(parts))


def _sequences(shards: dict[int, Shard], ids: SampleIds) -> np.ndarray:
    counts = [len(shard.sample_ids) for shard in shards.values()]
    sequences = np.zeros(sum(counts), SEQUENCE)
    sequences["shard"] = np.repeat(list(shards), counts)
    sequences["sample"] = ids.places(chain.from_iterable(shard.sample_ids for shard in shards.values()))
    # The first release could retire a shard with more lengths than ids.
    lengths = (shard.lengths[:count] for shard, count in zip(shards.values(), counts, strict=True))
    sequences["length"] = list(chain.from_iterable(lengths))
    return sequences[sequences["sample"] >= 0]
