"""Which sequences make which step. The steps depend neither on the shards' layout, nor on the number of
ranks, nor on the size of a micro-batch: so each of these may change between a checkpoint and its resume."""

import heapq
import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

import xxhash

from eagle3pipe.drafts.eagle3.shape import UNTRAINED_TOKENS
from eagle3pipe.settings.train import TrainSettings
from eagle3pipe.store.rounds import Round
from eagle3pipe.store.shards import Location

PackedRow = list[Location]  # sequences that are packed together

_BATCH_TOLERANCE = 0.1  # of train.batch_tokens, by which the mean step may miss it
_ROW_TOKENS = 8192  # a larger step is packed as several rows, so that ranks get equal shares
_LOOKAHEAD = 512  # sequences from which a row is filled
_STEPS_AT_ONCE = 4  # whose rows are sorted by size, so that a step's rows are alike even if none is full


def positions(at: Location) -> int:
    """Training positions in a sequence."""
    return max(at.length - UNTRAINED_TOKENS, 0)


def row_tokens(row: PackedRow) -> int:
    return sum(map(positions, row))


def shuffled(located: Mapping[str, list[Location]], salt: str) -> list[Location]:
    """Shuffle by sorting on a hash, which unlike a library's generator is the same in every version."""
    keyed = {
        (xxhash.xxh3_64_intdigest(f"{salt} {sample_id} {number}".encode()), sample_id, number): at
        for sample_id, sequences in located.items()
        for number, at in enumerate(sequences)
    }
    return [keyed[key] for key in sorted(keyed)]


class _Queue:
    """Sequences that wait for a row, and leave nearly in the order given."""

    def __init__(self, sequences: list[Location]) -> None:
        self._sequences = sequences
        self._coming = enumerate(map(positions, sequences))
        self._waiting: dict[int, int] = {}  # number to size, oldest first
        self._by_size: list[tuple[int, int]] = []

    def take_row(self, capacity: int) -> PackedRow:
        """The next row: the oldest sequences, and last one that fills it well. Empty if none is left."""
        waiting, by_size = self._waiting, self._by_size
        room = capacity
        row: PackedRow = []
        while True:
            for number, size in islice(self._coming, _LOOKAHEAD - len(waiting)):
                waiting[number] = size
                insort(by_size, (size, number))
            fitting = bisect_right(by_size, (room, len(self._sequences)))
            if not waiting or (row and not fitting):
                return row
            if row:
                longest, chosen = by_size[fitting - 1]
                if room - longest > capacity // 200:
                    leaving_room = (each for each, size in waiting.items() if size <= room - by_size[0][0])
                    chosen = next(leaving_room, chosen)
            else:
                chosen = next(iter(waiting))
            size = waiting.pop(chosen)
            del by_size[bisect_left(by_size, (size, chosen))]
            row.append(self._sequences[chosen])
            room -= size


def pack(sequences: list[Location], capacity: int) -> Iterator[PackedRow]:
    """Rows of at most `capacity` positions. A longer sequence goes alone."""
    queue = _Queue(sequences)
    while row := queue.take_row(capacity):
        yield row


@dataclass(frozen=True)
class Step:
    rows: list[PackedRow]
    epoch: int
    start: float  # the share of the whole training that is done before and after it
    stop: float


def pack_steps(
    sequences: list[Location], batch_tokens: int, fixed_rows: bool = False
) -> Iterator[list[PackedRow]]:
    """The rows of each step of one pass. They have a fixed size where the sequences fill that well.

    `fixed_rows` asks for that size however badly they do, as a checkpoint of the first release needs it.
    """
    longest = max(map(positions, sequences), default=0)
    count = math.ceil(batch_tokens / _ROW_TOKENS)
    capacity = batch_tokens // count
    if fixed_rows or count == 1 or longest <= capacity:
        rows = list(pack(sequences, capacity))
        well_filled = (1 - _BATCH_TOLERANCE) * capacity * (len(rows) - 1)
        if fixed_rows or sum(map(row_tokens, rows[:-1])) >= well_filled:
            return _in_steps(rows, count)
    return _fitted_steps(sequences, batch_tokens, longest)


def _fitted_steps(sequences: list[Location], batch_tokens: int, longest: int) -> Iterator[list[PackedRow]]:
    """Steps of equal rows that can hold the longest sequence. Later steps make up for short ones."""
    most = max(batch_tokens // max(longest, _ROW_TOKENS), 1)
    count = 2 ** (most.bit_length() - 1)  # as ranks usually are
    queue = _Queue(sequences)
    at_once = count * _STEPS_AT_ONCE
    allowed = asked = batch_tokens * _STEPS_AT_ONCE
    while rows := list(filter(None, (queue.take_row(allowed // at_once) for _ in range(at_once)))):
        rows.sort(key=row_tokens, reverse=True)
        yield from _in_steps(rows, count)
        allowed = asked + max(allowed - sum(map(row_tokens, rows)), 0)


def _in_steps(rows: list[PackedRow], count: int) -> Iterator[list[PackedRow]]:
    return (rows[start : start + count] for start in range(0, len(rows), count))


def plan_steps(
    round_: Round[object],
    located: Mapping[str, list[Location]],
    train: TrainSettings,
    fixed_rows: bool = False,
) -> Iterator[Step]:
    """Every sequence of the round once in each of its passes."""
    total = round_.passes * sum(map(row_tokens, located.values()))
    per_token = (round_.stop - round_.start) / max(total, 1)
    done = 0
    for epoch in range(round_.epoch, round_.epoch + round_.passes):
        sequences = shuffled(located, f"{train.seed} {round_.index} {epoch}")
        for rows in pack_steps(sequences, train.batch_tokens, fixed_rows):
            before = done
            done += sum(map(row_tokens, rows))
            yield Step(rows, epoch, round_.start + before * per_token, round_.start + done * per_token)


def share_of(rows: list[PackedRow], rank: int, ranks: int) -> list[PackedRow]:
    """One rank's rows. Rows that do not go round evenly are dealt anew, so that no rank idles."""
    if len(rows) % ranks:
        dealt: list[PackedRow] = [[] for _ in range(math.ceil(len(rows) / ranks) * ranks)]
        lightest = [(0, number) for number in range(len(dealt))]
        for at in sorted((at for row in rows for at in row), key=positions, reverse=True):
            load, number = lightest[0]
            dealt[number].append(at)
            heapq.heapreplace(lightest, (load + positions(at), number))
        if max(map(row_tokens, dealt)) <= max(map(row_tokens, rows)):
            rows = dealt
    return [row for row in rows[rank::ranks] if row]


def micro_batches(rows: list[PackedRow], limit: int) -> list[PackedRow]:
    """The rows, cut or joined into batches of at most `limit` positions. A longer sequence goes alone."""
    batches: list[PackedRow] = []
    for row in rows:
        for part in pack(row, limit) if row_tokens(row) > limit else [row]:
            if batches and row_tokens(batches[-1]) + row_tokens(part) <= limit:
                part = batches.pop() + part
            batches.append(part)
    return batches


def learning_rate(train: TrainSettings, width: int, progress: float) -> float:
    """A linear rise and a linear fall. It follows the share done, because the number of steps is
    unknown while answers remain to be generated."""
    if progress < train.warmup:
        return train.peak_lr(width) * progress / train.warmup
    return train.peak_lr(width) * max(1 - progress, 0) / (1 - train.warmup)
