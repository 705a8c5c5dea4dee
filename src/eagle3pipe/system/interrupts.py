"""Leaving a block of the main thread early, whatever it is waiting for."""

import asyncio
import signal
import threading
import traceback
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

_LOOK_SECONDS = 0.1


class _Interrupt(KeyboardInterrupt):
    """A KeyboardInterrupt, because asyncio and our `finally` blocks already handle that one properly."""


_due: list[threading.Event] = []  # blocks that are to be left, each known by the event that closes it


def raise_from_handler(interrupt: KeyboardInterrupt) -> None:
    """Raise from a signal handler.

    A running event loop is asked to raise it between its tasks, since a task group would wrap it in an
    exception group.
    """

    def throw() -> None:
        raise interrupt

    try:
        later = asyncio.get_running_loop().call_soon_threadsafe
    except RuntimeError:
        later = None
    if later is None:
        raise interrupt
    later(throw)


def run_async(work: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, but an interrupt just as the work ends is not hidden by a failing clean-up."""
    try:
        return asyncio.run(work)
    except RuntimeError as error:
        if not isinstance(interrupt := error.__context__, KeyboardInterrupt):
            raise
    raise interrupt


def _leave(_number: int, frame: FrameType | None) -> None:
    # An import that is cut short leaves a broken module behind, on which every retry would fail.
    if any("importlib._bootstrap" in each.f_code.co_filename for each, _ in traceback.walk_stack(frame)):
        return
    while _due:
        if not (closed := _due.pop()).is_set():
            return raise_from_handler(_Interrupt(closed))


@contextmanager
def left_when(condition: Callable[[], object], again: float = 30) -> Iterator[None]:
    """Interrupt the block once `condition`, which a thread polls, holds. The code after it then runs.

    The interrupt is repeated after `again` seconds, in case a library swallows it or the clean-up hangs.
    """
    closed, main = threading.Event(), threading.get_ident()

    def look() -> None:
        while not closed.wait(_LOOK_SECONDS):
            if condition():
                _due.append(closed)
                while closed in _due and not closed.is_set():
                    signal.pthread_kill(main, signal.SIGUSR2)
                    closed.wait(_LOOK_SECONDS)
                closed.wait(again)

    signal.signal(signal.SIGUSR2, _leave)
    try:
        try:
            threading.Thread(target=look, daemon=True).start()
            yield
        finally:
            closed.set()
    except _Interrupt as interrupt:
        earlier: BaseException | None = interrupt
        while earlier is not None:  # it may have cut into the unwinding for a Ctrl-C, or for an outer block
            if isinstance(earlier, KeyboardInterrupt) and earlier.args != (closed,):
                raise earlier from None
            earlier = earlier.__context__
