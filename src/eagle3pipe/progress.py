"""How a stage says how far it is. Whoever runs the stages decides where that is shown."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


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

    def update(self, done: float, total: float | None = None, note: str | None = None) -> None:
        self.done = done
        self.total = self.total if total is None else total
        self.note = self.note if note is None else note
        for watcher in watchers:
            watcher(self)

    def advance(self, amount: float = 1, note: str | None = None) -> None:
        self.update(self.done + amount, note=note)

    @property
    def seconds(self) -> float:
        return (self.ended or time.monotonic()) - self.started

    @property
    def rate(self) -> float:
        return (self.done - self.done_at_start) / max(self.seconds, 1e-9)

    @property
    def seconds_left(self) -> float | None:
        """None at first: of many requests in flight, the few that end early say little about the rate."""
        if not self.total or self.done - self.done_at_start < min(self.total / 20, 50):
            return None
        return max(self.total - self.done, 0) / self.rate


# Called on every update, from any thread, so each must be quick.
watchers: list[Callable[[Progress], None]] = []


@contextmanager
def track(label: str, total: float | None, unit: str, done: float = 0) -> Iterator[Progress]:
    """`done` is what an earlier run finished; it does not count towards the rate."""
    progress = Progress(label, total, unit, done, done_at_start=done)
    progress.update(done)
    try:
        yield progress
    finally:
        progress.ended = time.monotonic()
        progress.update(progress.done)
