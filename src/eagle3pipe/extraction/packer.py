"""Samples into shards, in the order in which they arrive."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from eagle3pipe.extraction.work import Work, disk_bytes
from eagle3pipe.store.shard_file import Sequence, ShardWriter
from eagle3pipe.store.shards import Shard

_SHARDS_BETWEEN_INDEXES = 500  # so that `status` stays quick during an extraction of days
_MOST_SEALING = 4  # full shards that wait for the disk, before the stream waits for them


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
        if (writer := self._open) is not None:
            self._open, self._open_tokens = None, 0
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
