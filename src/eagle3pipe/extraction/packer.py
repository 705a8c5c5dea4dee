"""Samples into shards, in the order in which they arrive."""

from eagle3pipe.extraction.work import Work, disk_bytes
from eagle3pipe.store.shard_file import Sequence, ShardWriter
from eagle3pipe.store.shards import Shard

_SHARDS_BETWEEN_INDEXES = 500  # so that `status` stays quick during an extraction of days


class Packer:
    """New samples fill one open shard. A recorded shard is open until all of its own samples are back."""

    def __init__(self, work: Work, max_tokens: int) -> None:
        self.room = work.room
        self.committed: list[str] = []  # the shards' names
        self._split = work.split
        self._store = work.split.store.create()
        self._max_tokens = max_tokens
        self._number = self._store.next_number()
        self._open: ShardWriter | None = None
        self._open_tokens = 0
        self._rebuilding: dict[str, tuple[ShardWriter, set[str]]] = {}

    def add(self, sequences: list[Sequence]) -> bool:
        """False if the room does not hold the sample."""
        lengths = [len(sequence.input_ids) for sequence in sequences]
        if self._open_tokens + sum(lengths) > self._max_tokens:
            self.seal()
        size = disk_bytes(lengths, self._store.layout, own_shard=self._open is None)
        if size > self.room:
            return False
        self.room -= size
        if self._open is None:
            self._open = self._store.writer(self._number)
            self._number += 1
        for sequence in sequences:
            self._open.add(sequence)
        self._open_tokens += sum(lengths)
        return True

    def restore(self, shard: Shard, sample_id: str, sequences: list[Sequence]) -> None:
        """Without sequences, the shard goes on without that sample."""
        if shard.name not in self._rebuilding:
            self._store.path(shard.name).unlink(missing_ok=True)  # a damaged file takes room too
            self._rebuilding[shard.name] = self._store.writer(shard), set(shard.sample_ids)
        writer, awaited = self._rebuilding[shard.name]
        for sequence in sequences:
            writer.add(sequence)
        awaited.remove(sample_id)
        if not awaited:
            if writer.sample_ids:
                self._commit(writer)
            else:
                writer.abandon()
                self._store.retire(self._store.shard(shard.name))
            del self._rebuilding[shard.name]

    def seal(self) -> None:
        if self._open is not None:
            self._commit(self._open)
            self._open, self._open_tokens = None, 0

    def abandon(self) -> None:
        """Drop the shards that are not finished."""
        for writer in [self._open, *(writer for writer, _ in self._rebuilding.values())]:
            if writer is not None:
                writer.abandon()

    def _commit(self, writer: ShardWriter) -> None:
        self._split.answers.flush()  # first, so that every shard can be rebuilt
        self.committed.append(self._store.commit(writer).name)
        if len(self.committed) % _SHARDS_BETWEEN_INDEXES == 0:
            self._split.index.save()
