"""From rows of locations to batches, read ahead on threads. Every byte has passed its checksum."""

import threading
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch

from eagle3pipe.drafts.step.batch import Batch
from eagle3pipe.store.shard_file import DamagedShard, ShardReader
from eagle3pipe.store.shards import ShardStore
from eagle3pipe.training.packing import PackedRow, positions, row_tokens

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
        total, (layers, width) = row_tokens(row), self._store.layout.shape
        narrow = all(at.shard.dtype == "fp8" for at in row)
        bits, dtype = (torch.uint8, torch.float8_e4m3fn) if narrow else (torch.uint16, torch.bfloat16)

        def empty(dtype: torch.dtype, *size: int) -> torch.Tensor:
            return torch.empty(total, *size, dtype=dtype, pin_memory=self._pinned)

        states, last_states = empty(bits, layers - 1, width), empty(bits, width)
        scales = empty(torch.uint16, layers) if narrow else None
        input_ids, loss_mask = empty(torch.int64), empty(torch.bool)
        sample_ids, endings, start = [], [], 0
        for at in row:
            if len(getattr(self._scratch, "states", ())) < at.length:
                self._scratch.states = np.empty((at.length, layers, width), np.uint16)
            reader = self._reader(self._store.path(at.shard.name), at.shard.checksum, at.shard.size)
            sequence = reader.read_as_stored(at.index, self._scratch.states)
            here = slice(start, start + positions(at))
            if scales is not None and sequence.scales is not None:
                scales.numpy()[here, :-1] = sequence.scales[:-1, :-1]
                scales.numpy()[here, -1] = sequence.scales[1:, -1]
            else:
                sequence = sequence.widened()
            states.numpy()[here] = sequence.states[:-1, :-1]
            last_states.numpy()[here] = sequence.states[1:, -1]
            input_ids.numpy()[here] = sequence.input_ids[1:-1]
            loss_mask.numpy()[here] = sequence.loss_mask[1:-1]
            sample_ids.append(sequence.sample_id)
            if positions(at):
                endings.append(int(sequence.input_ids[-1]) if sequence.loss_mask[-1] else -1)
            start = here.stop
        lengths = [positions(at) for at in row if positions(at)]
        flat, last = states.view(dtype).flatten(1), last_states.view(dtype)
        scales = None if scales is None else scales.view(torch.bfloat16)
        return Batch(flat, last, input_ids, loss_mask, lengths, tuple(endings), scales), sample_ids

    def stream(self, steps: Iterable[list[PackedRow]]) -> Generator[Loaded, None, None]:
        """Yield the steps in order. The next step, and at least one row for each thread, is read ahead."""
        pool = ThreadPoolExecutor(_THREADS, "loader")
        ahead: deque[list[_Read]] = deque()
        try:
            for rows in steps:
                ahead.append([pool.submit(self.read, row) for row in rows])
                while len(ahead) > 1 and sum(len(reads) or 1 for reads in ahead) - len(ahead[0]) >= _THREADS:
                    yield _collect(ahead)
            while ahead:
                yield _collect(ahead)
        finally:
            pool.shutdown(cancel_futures=True)


def _collect(ahead: deque[list[_Read]]) -> Loaded:
    """Wait for the first of the steps, and take it off."""
    batches, sample_ids, damage = [], [], {}
    for read in ahead.popleft():
        try:
            batch, ids = read.result()
        except DamagedShard as damaged:
            damage[damaged.path.stem] = damaged.reason
            continue
        sample_ids += ids
        if batch.lengths:
            batches.append(batch)
    following = ahead[0][0] if ahead and ahead[0] else None
    upcoming = following.result()[0] if following and following.done() and not following.exception() else None
    return Loaded(batches, sample_ids, damage, upcoming if upcoming and upcoming.lengths else None)
