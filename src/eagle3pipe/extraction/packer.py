"""What is to be extracted for a split, the disk that it takes, and packing it into shards as it arrives."""

import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import numpy as np

from eagle3pipe.samples import Sample, Tokens
from eagle3pipe.states import Layout, States
from eagle3pipe.store.ids import Mask, SampleIds
from eagle3pipe.store.shard_file import Sequence, ShardWriter, shard_bytes
from eagle3pipe.store.shards import Shard
from eagle3pipe.store.split import Split

_SHARDS_BETWEEN_INDEXES = 500  # so that `status` stays quick during an extraction of days
_MOST_SEALING = 4  # full shards that wait for the disk, before the stream waits for them
# Upper bounds on a shard's record, which counts towards a disk budget, as does its copy while rewritten.
_RECORD_BYTES, _RECORD_BYTES_EACH = 600, 100


@dataclass(frozen=True)
class Work:
    """What one visit to the engine is to do for a split."""

    split: Split
    rebuild: list[Shard]  # recorded shards to prefill again
    new: SampleIds  # samples that no shard holds yet
    room: float = math.inf  # bytes for the new ones; those that do not fit are left
    vital: bool = False  # the trainer has been given these samples, so none can be set aside
    tight: bool = False  # a recorded shard has only the room that it had before, so FP8 stays FP8

    @staticmethod
    def of(
        split: Split,
        rebuild: Mask,
        new: Mask,
        room: float = math.inf,
        vital: bool = False,
        tight: bool = False,
    ) -> "Work":
        """`rebuild` is a mask over the split's shards, and `new` one over its samples."""
        shards = []
        usable = np.append(split.usable(), False)  # the last is for place -1
        for shard in map(split.store.shard, np.flatnonzero(rebuild).tolist()):
            # Samples that were set aside or have left the data are dropped: nothing reads them.
            kept = compress(shard.sample_ids, usable[split.ids.places(shard.sample_ids)])
            shards.append(replace(shard, sample_ids=list(kept)))
        return Work(split, shards, split.ids[new], room, vital, tight)

    def __len__(self) -> int:
        return len(self.new) + sum(len(set(shard.sample_ids)) for shard in self.rebuild)


def disk_bytes(lengths: list[int], layout: Layout, own_shard: bool = True) -> int:
    """The most disk that sequences of these lengths take, in a shard of their own or in one that is open."""
    size = shard_bytes(sum(lengths), len(lengths), layout) + _RECORD_BYTES_EACH * len(lengths)
    return size + _RECORD_BYTES if own_shard else size - shard_bytes(0, 0, layout)


def room_for(split: Split, sample: Sample, known: list[Tokens] | None, layout: Layout | None = None) -> int:
    """The bytes to reserve for a sample before it is sent. An unknown answer counts at its longest.

    That is in a shard; or, given the `layout` that the engine captures, in the hand-over folder.
    """
    script = sample.conversation or ""  # its JSON has more characters than the later prompts have tokens
    turns = max(script.count('"assistant"'), 1)
    most = len(sample.input_ids) + len(script) + turns * split.sampling.max_new_tokens
    most = min(most, split.sampling.max_length)
    lengths = [len(tokens.input_ids) for tokens in known] if known else [most]
    return disk_bytes(lengths, layout or split.store.layout)


def as_sequence(sample_id: str, tokens: Tokens, states: States) -> Sequence:
    return Sequence(sample_id, np.array(tokens.input_ids, np.int32), np.array(tokens.loss_mask, bool), states)


class Packer:
    """New samples fill one open shard. A shard that is being rebuilt stays open until all its samples are in.

    Whatever waits for the disk is done in order on a thread of its own, so that the stream goes on meanwhile.
    A failure there is raised by a later call, by `seal` at the latest.
    """

    def __init__(self, work: Work, max_tokens: int) -> None:
        self.room = work.room
        self.committed: list[str] = []  # the shards' names
        self._split = work.split
        self._store = work.split.store.create(to_write=True)
        self._tight = work.tight
        self._max_tokens = max_tokens
        self._number = self._store.next_number()
        self._open: ShardWriter | None = None
        self._open_tokens = 0
        self._rebuilding: dict[str, tuple[ShardWriter, set[str]]] = {}
        self._disk = ThreadPoolExecutor(1, "disk")
        self._pending: deque[Future[None]] = deque()
        self._sealing: deque[ShardWriter] = deque()

    def add(self, sequences: list[Sequence]) -> bool:
        """False if the room does not hold the sample."""
        lengths = [len(sequence.input_ids) for sequence in sequences]
        if self._open_tokens + sum(lengths) > self._max_tokens:
            self._close()
        size = disk_bytes(lengths, self._store.layout, own_shard=self._open is None)
        if size > self.room:
            return False
        self.room -= size
        if self._open is None:
            self._open = self._store.writer(self._number)
            self._number += 1
        self._write(self._open, sequences)
        self._open_tokens += sum(lengths)
        return True

    def restore(self, shard: Shard, sample_id: str, sequences: list[Sequence]) -> None:
        """Put a sample back into a shard that is being rebuilt. Without sequences, the sample is dropped."""
        if shard.name not in self._rebuilding:
            self._store.path(shard.name).unlink(missing_ok=True)  # a damaged file takes room too
            dtype = shard.dtype if self._tight and shard.dtype == "fp8" else None
            self._rebuilding[shard.name] = self._store.writer(shard, dtype), set(shard.sample_ids)
        writer, awaited = self._rebuilding[shard.name]
        self._write(writer, sequences)
        awaited.remove(sample_id)
        if not awaited:
            if writer.sample_ids:
                self._begin_sealing(writer)
            else:
                self._later(partial(self._drop, writer))
            del self._rebuilding[shard.name]

    def seal(self) -> None:
        """Finish the open shard, and wait until all that are finished are on the disk."""
        self._close()
        while self._pending:
            self._pending.popleft().result()

    def abandon(self) -> None:
        """Drop the shards that are not finished."""
        self._disk.shutdown()
        for writer in [self._open, *self._sealing, *(writer for writer, _ in self._rebuilding.values())]:
            if writer is not None:
                writer.abandon()

    def _write(self, writer: ShardWriter, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            writer.add(sequence)
        self._later(writer.write_back)

    def _close(self) -> None:
        if writer := self._open:
            self._open = None
            self._open_tokens = 0
            self._begin_sealing(writer)

    def _begin_sealing(self, writer: ShardWriter) -> None:
        self._sealing.append(writer)
        self._later(partial(self._commit, writer))

    def _later(self, task: Callable[[], None]) -> None:
        self._pending.append(self._disk.submit(task))
        while self._pending and (self._pending[0].done() or len(self._sealing) > _MOST_SEALING):
            self._pending.popleft().result()

    def _drop(self, writer: ShardWriter) -> None:
        writer.abandon()
        self._store.retire(self._store.shard(writer.path.stem))

    def _commit(self, writer: ShardWriter) -> None:
        self._split.answers.flush()  # first, so that every shard can be rebuilt
        self.committed.append(self._store.commit(writer).name)
        self._sealing.remove(writer)
        if len(self.committed) % _SHARDS_BETWEEN_INDEXES == 0:
            self._split.index.save()
