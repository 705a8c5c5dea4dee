"""Which sequences make which step. The steps depend neither on the shards' layout, nor on the number of
ranks, nor on the size of a micro-batch: so each of these may change between a checkpoint and its resume."""

import heapq
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

import xxhash

from eagle3pipe.settings.train import TrainSettings
from eagle3pipe.store.rounds import Round
from eagle3pipe.store.shards import Location

PackedRow = list[Location]  # sequences that are packed together

_ROW_TOKENS = 8192  # a larger step is packed as several rows, so that ranks get equal shares
_LOOKAHEAD = 512  # sequences from which a row is filled


def positions(at: Location) -> int:
    """Training positions in a sequence. Each pairs state t with token t + 1 and learns from state t + 1,
    and the last token has no state."""
    return max(at.length - 2, 0)


def row_tokens(row: PackedRow) -> int:
    return sum(map(positions, row))


def shuffled(located: Mapping[str, list[Location]], salt: str) -> list[Location]:
    """Sorted by a hash, which unlike a library's generator is the same in every version."""
    keyed = {
        (xxhash.xxh3_64_intdigest(f"{salt} {sample_id} {number}".encode()), sample_id, number): at
        for sample_id, sequences in located.items()
        for number, at in enumerate(sequences)
    }
    return [keyed[key] for key in sorted(keyed)]


def pack(sequences: list[Location], capacity: int) -> Iterator[PackedRow]:
    """Rows of at most `capacity` positions, nearly in the order given. A longer sequence goes alone.

    A row takes the sequences that have waited longest, until one in the lookahead fills it.
    """
    coming = enumerate(map(positions, sequences))
    waiting: dict[int, int] = {}  # number to size, oldest first
    by_size: list[tuple[int, int]] = []
    row: PackedRow = []
    room = capacity
    while True:
        for number, size in islice(coming, _LOOKAHEAD - len(waiting)):
            waiting[number] = size
            insort(by_size, (size, number))
        fitting = bisect_right(by_size, (room, len(sequences)))
        if row and not fitting:
            yield row
            row, room = [], capacity
        if not waiting:
            return
        if row:
            longest, chosen = by_size[fitting - 1]
            if room - longest > capacity // 200:
                leaving_room = (number for number, size in waiting.items() if size <= room - by_size[0][0])
                chosen = next(leaving_room, chosen)
        else:
            chosen = next(iter(waiting))
        size = waiting.pop(chosen)
        del by_size[bisect_left(by_size, (size, chosen))]
        row.append(sequences[chosen])
        room -= size


@dataclass(frozen=True)
class Step:
    rows: list[PackedRow]
    epoch: int
    start: float  # the share of the whole training that is done before and after it
    stop: float


def row_plan(train: TrainSettings) -> tuple[int, int]:
    """Rows in a step, and positions in a row."""
    rows = -(-train.batch_tokens // _ROW_TOKENS)
    return rows, train.batch_tokens // rows


def plan_steps(
    round_: Round[object], located: Mapping[str, list[Location]], train: TrainSettings
) -> Iterator[Step]:
    """Every sequence of the round once in each of its passes."""
    rows_per_step, capacity = row_plan(train)
    total = round_.passes * sum(map(row_tokens, located.values()))
    per_token, done = (round_.stop - round_.start) / max(total, 1), 0
    for epoch in range(round_.epoch, round_.epoch + round_.passes):
        rows = pack(shuffled(located, f"{train.seed} {round_.index} {epoch}"), capacity)
        while taken := list(islice(rows, rows_per_step)):
            before, done = done, done + sum(map(row_tokens, taken))
            yield Step(taken, epoch, round_.start + before * per_token, round_.start + done * per_token)


def share_of(rows: list[PackedRow], rank: int, ranks: int) -> list[PackedRow]:
    """One rank's rows. Rows that do not go round evenly are dealt anew, so that no rank idles."""
    if len(rows) % ranks:
        dealt: list[PackedRow] = [[] for _ in range(len(rows) + -len(rows) % ranks)]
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
