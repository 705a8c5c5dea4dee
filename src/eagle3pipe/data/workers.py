"""Work on rows: in this process for the first few, then on all cores."""

import ctypes
import gc
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, TypeVar

from eagle3pipe.data.convert import Converter, Task
from eagle3pipe.system.cores import usable_cores
from eagle3pipe.system.errors import Explained, StageFailure

ROWS_BEFORE_POOL = 2000
_BATCH_ROWS = 128
_BATCH_CHARACTERS = 1_000_000
_MAX_WORKERS = 32  # one process that reads and stores cannot feed more
_PR_SET_PDEATHSIG = 1

Result = TypeVar("Result")


class Workers:
    def __init__(self, converter: Converter) -> None:
        self._converter = converter
        self._count = min(usable_cores(), _MAX_WORKERS)
        self._done_here = 0
        self._pool: ProcessPoolExecutor | None = None

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def map(
        self, method: Callable[[Converter, Task], Result], tasks: Iterator[Task]
    ) -> Iterator[tuple[Task, Result]]:
        """Yield each task with its result, in input order."""
        while self._count == 1 or self._done_here < ROWS_BEFORE_POOL:
            task = next(tasks, None)
            if task is None:
                return
            self._done_here += 1
            yield task, method(self._converter, task)
        if self._pool is None:
            # Forked workers share the loaded tokenizer; new interpreters would each load their own.
            context = multiprocessing.get_context("fork")
            self._pool = ProcessPoolExecutor(self._count, context, _start, (self._converter, os.getpid()))
        pending: deque[tuple[list[Task], Future[list[Result]]]] = deque()
        unreadable = None
        try:
            while True:
                while unreadable is None and len(pending) < 2 * self._count:
                    batch, unreadable = _next_batch(tasks)
                    if not batch:
                        break
                    pending.append((batch, self._pool.submit(_work, method, batch)))
                if not pending:
                    break
                batch, future = pending.popleft()
                yield from zip(batch, future.result(), strict=True)
        except BrokenProcessPool as error:
            raise StageFailure(
                "A tokenizing process died, most likely for lack of memory.",
                "Free some memory, or give the run fewer cores with `taskset`.",
            ) from error
        if unreadable is not None:  # only now: damage past data.max_samples must not matter
            raise unreadable


def _next_batch(tasks: Iterator[Task]) -> tuple[list[Task], Exception | None]:
    """Return the next tasks, and the error if the reading broke off after them."""
    batch: list[Task] = []
    size = 0
    try:
        for task in tasks:
            batch.append(task)
            size += task.row.size
            if len(batch) == _BATCH_ROWS or size > _BATCH_CHARACTERS:
                break
    except Explained as error:
        return batch, error
    return batch, None


_converter: Converter


def _start(converter: Converter, parent: int) -> None:
    global _converter
    _converter = converter
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it died before that call
        os._exit(1)
    _let_go_of_files()
    gc.freeze()  # collecting would touch, and so copy, every object of the parent
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"


def _let_go_of_files() -> None:
    """A fork shares the parent's open files and sockets, and with them the lock on the run folder.

    They are replaced, not closed, because inherited objects still know their numbers.
    """
    with Path(os.devnull).open("r+b") as nothing:
        for entry in list(Path("/proc/self/fd").iterdir()):
            if int(entry.name) > 2 and (entry.is_file() or entry.is_socket()):
                os.dup2(nothing.fileno(), int(entry.name))


def _work(method: Callable[[Converter, Task], Any], batch: list[Task]) -> list[Any]:
    return [method(_converter, task) for task in batch]
