"""Noticing work that has stalled, and ending it so that it can be tried again.

A stage is watched as a whole. While it waits for the trainer or an engine, their own watches take over,
since those know what progress looks like and which processes to end.
"""

import logging
import math
import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import psutil

from eagle3pipe.system.errors import Stalled
from eagle3pipe.system.interrupts import left_when
from eagle3pipe.system.processes import Process, end
from eagle3pipe.system.progress import Progress, on_progress
from eagle3pipe.system.units import show_duration

log = logging.getLogger(__name__)

# steady: progress comes in steps, and only they count.
# slow: a start, a load or a checkpoint has no steps, so time in which its processes work does not count.
# waiting: it is alive, and waits for the stage.
Pace = Literal["steady", "slow", "waiting"]

USUAL_SECONDS = 600.0  # without progress, before it counts as a stall
SLOW_SECONDS = 3600.0  # the limit of a slow phase even if it looks busy, as a hang in NCCL does
_SUSPENDED_SECONDS = 180.0  # long enough to look at it in a debugger
_TICK_SECONDS = 0.5


@dataclass
class _Stage:
    """What the watches of one stage share."""

    seconds: float | None = None  # timeouts.stall
    on_stall: Callable[[Stalled], None] = lambda _: None
    watches: list["Watch"] = field(default_factory=list)


_stages = [_Stage()]  # the last is the one that is running; the first serves watches outside any stage


class Watch:
    """Watches one piece of work during a `with` block.

    On a stall it sets `failure`, and calls `end` from a thread. `seconds` is the limit unless timeouts.stall
    gives one. Until the first progress it is at least `first`. A slow phase may work for `longest`.
    """

    def __init__(
        self,
        who: str,
        doing: str,
        pace: Pace,
        seconds: float,
        processes: Callable[[], list[Process]],
        end: Callable[[], object],
        log_path: Path | None = None,
        longest: float = SLOW_SECONDS,
        first: float = 0,
    ) -> None:
        self._stage = _stages[-1]
        self.seconds = seconds
        if self._stage.seconds is not None:
            self.seconds = self._stage.seconds or math.inf  # 0 is no limit
        self.failure: Stalled | None = None
        self._who = who
        self._doing = doing
        self._pace = pace
        self._processes = processes
        self._end = end
        self._log_path = log_path
        self._longest = longest
        self._first = first
        self._moves = 0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> "Watch":
        self._stage.watches.append(self)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._thread.join()
        self._stage.watches.remove(self)

    def moved(self, doing: str | None = None, pace: Pace | None = None) -> None:
        """Progress was made. `doing` ends the sentence "It stalled while ..."."""
        self._doing = doing or self._doing
        self._pace = pace or self._pace
        self._moves += 1

    def _is_relieved(self) -> bool:
        """Whether another watch has taken over for now."""
        return False

    def _watch(self) -> None:
        moves = self._moves
        last_tick = time.monotonic()
        # The seconds since the last progress: in all, without work on a slow phase, and suspended.
        quiet = idle = frozen = 0.0
        while not self._closed.wait(_TICK_SECONDS) and self.seconds < math.inf:
            # A pause of this process itself, as by Ctrl-Z, is nobody's stall.
            passed = min(time.monotonic() - last_tick, 4 * _TICK_SECONDS)
            last_tick = time.monotonic()
            if moves != self._moves or self._is_relieved():
                moves = self._moves
                quiet = idle = frozen = 0.0
                continue
            quiet += passed
            processes = self._processes() if quiet > 2 else []  # finding them takes a while
            suspended = describe_suspended(processes)
            frozen = frozen + passed if suspended else 0
            if suspended or self._pace != "slow" or not any(each.working for each in processes):
                idle += passed
            limit = self.seconds if moves or suspended else max(self.seconds, self._first)
            if idle > limit or frozen > _SUSPENDED_SECONDS or quiet > max(limit, self._longest):
                return self._fire(quiet, suspended)

    def _fire(self, quiet: float, suspended: str) -> None:
        cause = f"{self._who} stalled while {self._doing}: no progress for {show_duration(quiet)}"
        if suspended:
            self.failure = Stalled(f"{cause}, and {suspended}.", log=self._log_path)
        else:
            self.failure = Stalled(f"{cause}.", "If it is merely slow, raise timeouts.stall.", self._log_path)
        log.warning("%s", self.failure.cause)  # from this thread, since the main one may be stuck
        self._stage.on_stall(self.failure)
        self._end()


def describe_suspended(processes: list[Process]) -> str:
    """Such as "rank 1 (pid 12) is suspended by a signal". Empty if none is."""
    for process in processes:
        with suppress(psutil.Error):
            if process.suspended:
                rank = psutil.Process(process.pid).environ().get("RANK")
                name = f"rank {rank} (pid {process.pid})" if rank else f"its process {process.pid}"
                return f"{name} is suspended by a signal such as SIGSTOP"
    return ""


@contextmanager
def raising(watch: Watch) -> Iterator[Watch]:
    """On a stall the block is unwound, and the stall is raised in place of any error that it has caused."""
    with watch:
        try:
            with left_when(lambda: watch.failure):
                yield watch
        except Exception:
            if watch.failure is None:
                raise
    if watch.failure is not None:
        raise watch.failure


class _StageWatch(Watch):
    def _is_relieved(self) -> bool:
        return any(each is not self and each._pace != "waiting" for each in list(self._stage.watches))


@contextmanager
def watching_stage(
    name: str, seconds: float | None, at_least: float, on_stall: Callable[[Stalled], None]
) -> Iterator[None]:
    """Raise `Stalled` if the stage in the block makes no progress. `on_stall` hears of each stall once.

    `seconds` is timeouts.stall: None for each watch's own limit, and 0 for no limit. The stage's own limit is
    never below `at_least`.
    """

    def workers() -> list[Process]:
        return [Process.of(each.pid) for each in multiprocessing.active_children() if each.pid]

    def note(work: Progress) -> None:
        watch.moved("working" if work.ended else f"at {work.done:,.0f} {work.unit} of `{work.label}`")

    def tell(stall: Stalled) -> None:
        if stall not in told:
            told.append(stall)
            on_stall(stall)

    told: list[Stalled] = []
    _stages.append(_Stage(seconds, tell))
    me = Process.of(os.getpid())
    watch = _StageWatch(
        f"Stage {name}", "working", "slow", USUAL_SECONDS, lambda: [me, *workers()], lambda: end(workers(), 0)
    )
    watch.seconds = max(watch.seconds, at_least)
    try:
        with on_progress(note), raising(watch):
            yield
    except Stalled as stall:  # also one that a timeout has found, and not a watch
        tell(stall)
        raise
    finally:
        _stages.pop()
