"""The loop that keeps servers busy with samples, for answering and for extraction, and its progress."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

from eagle3pipe.engine.client import RequestFailed
from eagle3pipe.engine.pool import Pool
from eagle3pipe.extraction.dialogue import NextPrompt
from eagle3pipe.settings.engine import EngineSettings
from eagle3pipe.store.split import Split
from eagle3pipe.system.progress import Progress, track
from eagle3pipe.system.redaction import storable
from eagle3pipe.system.units import counted

Item = TypeVar("Item")
Result = TypeVar("Result")

_POLL_SECONDS = 0.25  # between looks at the limit and the tokens, while no request ends
_FLUSH_SECONDS = 2.0
_FAILURES_IN_A_ROW = 20  # of samples; then a prompt that is known to work tells whether a server is to blame


class TokenMeter:
    """Shows progress while answers are being generated, by the servers' count of generated tokens.

    Many requests may end together after minutes, so finished samples alone would show nothing for that long.
    `on_tokens` is called for new tokens that can be ours, which show that our requests are not stuck.
    """

    def __init__(self, max_new_tokens: int, on_tokens: Callable[[], None] = lambda: None) -> None:
        self._max_new_tokens = max_new_tokens
        self._on_tokens = on_tokens
        self._reported = 0  # by the servers; it includes the tokens of any other run that shares them
        self._samples = self._tokens = 0  # of the answers that are finished
        self._generating = 0  # requests in flight
        self._furthest = 0.0  # that the bar has been

    def count_generated(self, tokens: int) -> None:
        self._reported += tokens
        if self._reported - self._tokens <= self._generating * self._max_new_tokens:
            self._on_tokens()

    def count_finished(self, tokens: int) -> None:
        """A sample's answers are complete, and have this many tokens."""
        self._samples += 1
        self._tokens += tokens

    def show(self, progress: Progress, generating: int, finished: int = 0) -> None:
        """Adds `finished` samples to the progress. `generating` more are in flight."""
        self._generating = generating
        done = progress.done + finished
        unfinished = max(self._reported - self._tokens, 0) if generating else 0
        # Short answers end first, so those in flight are expected to be as long as they may be.
        expected = (self._tokens + generating * self._max_new_tokens) / max(self._samples + generating, 1)
        self._furthest = max(self._furthest, done + min(unfinished / max(expected, 1), generating))
        progress.in_flight = generating
        progress.partly_done = min(self._furthest - done, generating)
        tokens = progress.counts["read"] + max(progress.counts["written"], self._tokens + unfinished)
        note = f"{counted(tokens, 'token')}, {tokens / progress.seconds:,.0f} tokens/s"
        progress.update(done, note=note if tokens else "")  # some servers report none until an answer ends


class RequestLoop(ABC, Generic[Item, Result]):
    """Runs a task for each sample. A subclass starts the tasks, and takes their results and failures."""

    def __init__(
        self,
        pool: Pool,
        splits: list[Split],
        engine: EngineSettings,
        next_prompt: NextPrompt,
        on_tokens: Callable[[], None] = lambda: None,
    ) -> None:
        self._pool = pool
        self._splits = splits
        self._engine = engine
        self._next_prompt = next_prompt
        self._meter = TokenMeter(max(split.sampling.max_new_tokens for split in splits), on_tokens)
        self._in_flight: dict[asyncio.Task[Result], Item] = {}
        self._failed: dict[Split, dict[str, str]] = {split: {} for split in splits}  # with the reasons
        self._failures_in_a_row = 0
        self._tokens = Counter[str]()  # `read` and `written` in this pass

    @abstractmethod
    def _start_more(self) -> None:
        """Add tasks to `_in_flight`, as `_limit()` allows. The loop ends once there are none."""

    @abstractmethod
    async def _take_result(self, item: Item, result: Result) -> None: ...

    @abstractmethod
    async def _take_failure(self, item: Item, reason: str) -> None: ...

    def _generating(self) -> int:
        """Return how many of the tasks are writing answers."""
        return len(self._in_flight)

    async def _run(self, label: str, total: int, done: int = 0) -> None:
        """Run all tasks, under a progress bar. Whatever ends it, finished answers are kept."""
        longest = max(split.sampling.max_length for split in self._splits)
        async with self._pool.limit(self._engine.concurrency, longest, self._meter.count_generated) as limit:
            self._limit = limit
            with track(label, total, "samples", done) as progress:
                progress.counts = self._tokens
                await self._loop(progress)
        if self._failures_in_a_row:  # the last samples may have met a server that had just broken
            await self._pool.require_working_servers()

    async def _loop(self, progress: Progress) -> None:
        flushing = asyncio.create_task(self._keep_flushing())
        try:
            self._start_more()
            while self._in_flight:
                await self._take_finished(progress)
                if flushing.done():
                    flushing.result()
            self._flush()
        finally:
            for task in (flushing, *self._in_flight):
                task.cancel()
            with suppress(OSError):  # a full disk must not hide the error that is on its way
                self._flush()
            await asyncio.gather(flushing, *self._in_flight, return_exceptions=True)

    async def _take_finished(self, progress: Progress) -> None:
        done, _ = await asyncio.wait(self._in_flight, timeout=_POLL_SECONDS, return_when="FIRST_COMPLETED")
        for task in sorted(done, key=lambda task: task.exception() is not None):
            item = self._in_flight.pop(task)
            try:
                result = task.result()
            except RequestFailed as error:
                await self._take_failure(item, str(error))
            else:
                self._failures_in_a_row = 0
                await self._take_result(item, result)
            self._meter.show(progress, self._generating(), finished=1)
            self._start_more()  # the servers must not run dry while a whole batch is written
        if not done:
            self._start_more()
            self._meter.show(progress, self._generating())

    async def _note_failure(self, split: Split, sample_id: str, reason: str, earlier: int = 0) -> bool:
        """Return whether, with the `earlier` ones, too many samples have failed. Raise if a server is why."""
        self._failed[split][sample_id] = storable(reason)
        self._failures_in_a_row += 1
        allowed = math.ceil(self._engine.max_set_aside * len(split.ids))
        too_many = len(self._failed[split]) + earlier > allowed
        if too_many or self._failures_in_a_row % _FAILURES_IN_A_ROW == 0:
            await self._pool.require_working_servers()
        return too_many

    async def _keep_flushing(self) -> None:
        while True:
            await asyncio.sleep(_FLUSH_SECONDS)
            await asyncio.to_thread(self._flush)  # so that requests go on meanwhile

    def _flush(self) -> None:
        for split in self._splits:
            split.answers.flush()
