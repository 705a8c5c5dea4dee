"""Interrupting the main thread, whatever it is waiting for: by a signal, or once a condition holds."""

import asyncio
import os
import signal
import threading
import traceback
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.1
_STOPPING = b"\nStopping. If it is training, it saves a checkpoint first; a second signal skips that.\n"


class Stopped(KeyboardInterrupt):
    """The signal of that number has stopped the run."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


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

    with suppress(RuntimeError):  # no loop is running
        asyncio.get_running_loop().call_soon_threadsafe(throw)
        return
    raise interrupt


def stop_on_signals() -> None:
    """Have Ctrl-C, SIGTERM and a closed terminal all raise `Stopped`."""

    def stop(number: int, _frame: FrameType | None) -> None:
        with suppress(OSError):
            os.write(2, _STOPPING)  # a plain write, since the signal may have interrupted one
        raise_from_handler(Stopped(number))

    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup asks to go on
        signal.signal(signal.SIGHUP, stop)


def run_async(work: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, but an interrupt just as the work ends is not hidden by a failing clean-up."""
    try:
        return asyncio.run(work)
    except RuntimeError as error:
        interrupt = error.__context__
        if not isinstance(interrupt, KeyboardInterrupt):
            raise
    raise interrupt


def _leave(_number: int, frame: FrameType | None) -> None:
    # An import that is cut short leaves a broken module behind, on which every retry would fail.
    if any("importlib._bootstrap" in each.f_code.co_filename for each, _ in traceback.walk_stack(frame)):
        return
    while _due:
        closed = _due.pop()
        if not closed.is_set():
            return raise_from_handler(_Interrupt(closed))


@contextmanager
def left_when(condition: Callable[[], object], again: float = 30) -> Iterator[None]:
    """Interrupt the block once `condition`, which a thread polls, holds. The code after it then runs.

    The interrupt is repeated after `again` seconds, in case a library swallows it or the clean-up hangs.
    """
    closed = threading.Event()
    main = threading.get_ident()

    def poll() -> None:
        while not closed.wait(_POLL_SECONDS):
            if condition():
                _due.append(closed)
                while closed in _due and not closed.is_set():
                    signal.pthread_kill(main, signal.SIGUSR2)
                    closed.wait(_POLL_SECONDS)
                closed.wait(again)

    signal.signal(signal.SIGUSR2, _leave)
    try:
        try:
            threading.Thread(target=poll, daemon=True).start()
            yield
        finally:
            closed.set()
    except _Interrupt as interrupt:
        earlier: BaseException | None = interrupt
        while earlier is not None:  # it may have cut into the unwinding for a Ctrl-C, or for an outer block
            if isinstance(earlier, KeyboardInterrupt) and earlier.args != (closed,):
                raise earlier from None
            earlier = earlier.__context__
