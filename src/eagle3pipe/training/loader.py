"""From rows of locations to batches, read ahead on threads. Every byte has passed its checksum."""

import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from eagle3pipe.drafts.eagle3.batch import Batch, collate
from eagle3pipe.store.shard_file import DamagedShard, Sequence, ShardReader
from eagle3pipe.store.shards import ShardStore
from eagle3pipe.training.packing import PackedRow, row_tokens

# At Kimi's width a GPU consumes 3 GB/s, and one thread reads, checks and copies about a third of that.
_THREADS = 6
_Read = Future[tuple[Batch, list[str]]]


@dataclass(frozen=True)
class Loaded:
    """One rank's part of a step."""

    batches: list[Batch]
    sample_ids: list[str]  # as found in the shards, one for each sequence
    damage: dict[str, str]  # shard name to reason; if there is any, the batches are incomplete
    upcoming: Batch | None  # the next step's first, if it is read already: the GPU can fetch it meanwhile


class Loader:
    def __init__(self, store: ShardStore, pinned: bool) -> None:
        self._store = store
        self._pinned = pinned
        self._reader = lru_cache(256)(ShardReader)
        self._scratch = threading.local()  # reused, since fresh pages cost more than the read

    def read(self, row: PackedRow) -> tuple[Batch, list[str]]:
        """A row as a batch, and its sample ids. FP8 states stay FP8 unless the row has bfloat16 too."""
        layout = self._store.layout
        sample_ids = []

        def sequences() -> Iterator[Sequence]:
            for at in row:
                if len(getattr(self._scratch, "states", ())) < at.length:
                    self._scratch.states = np.empty((at.length, *layout.shape), np.uint16)
                reader = self._reader(self._store.path(at.shard.name), at.shard.checksum, at.shard.size)
                sequence = reader.read_as_stored(at.index, self._scratch.states)
                sample_ids.append(sequence.sample_id)
                yield sequence

        fp8 = all(at.shard.dtype == "fp8" for at in row)
        return collate(sequences(), row_tokens(row), layout, fp8, self._pinned), sample_ids

    def stream(self, steps: Iterable[list[PackedRow]]) -> Generator[Loaded, None, None]:
        """Yield the steps in order. The next step, and at least one row for each thread, is read ahead."""
        pool = ThreadPoolExecutor(_THREADS, "loader")
        ahead: deque[list[_Read]] = deque()
        try:
            for rows in steps:
                ahead.append([pool.submit(self.read, row) for row in rows])
                while len(ahead) > 1 and _reads_after_first(ahead) >= _THREADS:
                    yield _collect(ahead)
            while ahead:
                yield _collect(ahead)
        finally:
            pool.shutdown(cancel_futures=True)


def _reads_after_first(ahead: deque[list[_Read]]) -> int:
    """A step without rows for this rank counts as one, or there would be no end to reading ahead."""
    return sum(max(len(reads), 1) for reads in ahead) - len(ahead[0])


def _collect(ahead: deque[list[_Read]]) -> Loaded:
    """Wait for the first of the steps, and take it off."""
    batches = []
    sample_ids = []
    damage = {}
    for read in ahead.popleft():
        try:
            batch, ids = read.result()
        except DamagedShard as damaged:
            damage[damaged.path.stem] = damaged.reason
            continue
        sample_ids += ids
        if batch.lengths:
            batches.append(batch)
    return Loaded(batches, sample_ids, damage, _first_if_ready(ahead[0]) if ahead else None)


def _first_if_ready(reads: list[_Read]) -> Batch | None:
    if not reads or not reads[0].done() or reads[0].exception():
        return None
    batch, _ = reads[0].result()
    return batch if batch.lengths else None
