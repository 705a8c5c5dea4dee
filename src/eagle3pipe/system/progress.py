"""How a stage says how far it is. Whoever runs the stages decides where that is shown."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

# A time estimate needs a share of the work, or for work of days, so many units over so many seconds.
_ENOUGH_SHARE = 0.1
_ENOUGH_UNITS = 50
_ENOUGH_SECONDS = 300
_SHORTEST_SECONDS = 20


@dataclass
class Progress:
    """One piece of long work. `total` is None while unknown."""

    label: str
    total: float | None
    unit: str
    done: float = 0
    note: str = ""
    ended: float | None = None
    started: float = field(default_factory=time.monotonic)
    done_at_start: float = 0
    counts: Counter[str] = field(default_factory=Counter)  # for `store/rates.py`, such as tokens `written`
    in_flight: int = 0  # units that are begun and not done
    partly_done: float = 0  # how many whole units the work on those amounts to

    def update(self, done: float, total: float | None = None, note: str | None = None) -> None:
        self.done = done
        if total is not None:
            self.total = total
        if note is not None:
            self.note = note
        for watcher in watchers:
            watcher(self)

    def advance(self, amount: float = 1) -> None:
        self.update(self.done + amount)

    @property
    def seconds(self) -> float:
        return (self.ended or time.monotonic()) - self.started

    @property
    def position(self) -> float:
        """Where a bar stands."""
        return self.done + self.partly_done

    @property
    def rate(self) -> float:
        """Units a second. It is 0 while the work goes on after its last unit, as a load does in warm-up."""
        if self.done == self.total and not self.ended:
            return 0
        return (self.position - self.done_at_start) / max(self.seconds, 1e-9)

    @property
    def seconds_left(self) -> float | None:
        """None until the rate rests on enough work, and in the last second."""
        if not self.total or self.rate <= 0 or self.seconds < _SHORTEST_SECONDS:
            return None
        finished = self.done - self.done_at_start
        enough_share = finished >= _ENOUGH_SHARE * (self.total - self.done_at_start)
        enough_time = finished >= _ENOUGH_UNITS and self.seconds >= _ENOUGH_SECONDS
        # Of many requests in flight the short ones end first, and say little about the rest.
        if not (enough_share or enough_time) or finished < 2 * self.in_flight:
            return None
        left = (self.total - self.position) / self.rate
        return left if left >= 1 else None


watchers: list[Callable[[Progress], None]] = []


@contextmanager
def on_progress(watcher: Callable[[Progress], None]) -> Iterator[None]:
    """During the block, `watcher` is called on every update. That is from any thread, so it must be quick."""
    watchers.append(watcher)
    try:
        yield
    finally:
        watchers.remove(watcher)


@contextmanager
def track(label: str, total: float | None, unit: str, done: float = 0) -> Iterator[Progress]:
    """Report on the block's work. `done` is what an earlier run finished, and is no part of the rate."""
    progress = Progress(label, total, unit, done, done_at_start=done)
    progress.update(done)
    try:
        yield progress
    finally:
        progress.ended = time.monotonic()
        progress.in_flight = progress.partly_done = 0
        progress.update(progress.done)
