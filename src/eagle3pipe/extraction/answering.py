"""Plain servers write the missing answers, without states. Extraction then only has to prefill them."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Protocol

from eagle3pipe.engine.client import Answered, Request, RequestFailed
from eagle3pipe.engine.pool import FAILURES_IN_A_ROW, require_soundness
from eagle3pipe.extraction.dialogue import Dialogue, NextPrompt
from eagle3pipe.extraction.token_meter import TokenMeter
from eagle3pipe.store.ids import SampleIds
from eagle3pipe.store.split import Split
from eagle3pipe.store.turns import WrittenTurn
from eagle3pipe.store.unanswered import unanswered, with_own_answers
from eagle3pipe.system.errors import StageFailure
from eagle3pipe.system.progress import Progress, track

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 5.0  # until then, the journal of turns keeps what is finished
_LOOK_SECONDS = 0.25  # between looks at the limit and the tokens, while no answer comes


class Writers(Protocol):
    """Servers that try a failed request again by themselves, such as a `Pool`."""

    async def answer(self, request: Request) -> Answered: ...

    async def require_an_answer(self) -> None: ...


class Answering:
    """One pass over the splits, the evaluation prompts first.

    `limit()` is how many conversations may be in flight now. Samples that the servers always fail on are
    left for the engine to answer, up to the share `max_failed` of a split.
    """

    def __init__(
        self,
        writers: Writers,
        splits: list[Split],
        next_prompt: NextPrompt,
        limit: Callable[[], int],
        max_failed: float,
        meter: TokenMeter | None = None,  # where the servers report their tokens to one
    ) -> None:
        self._meter = meter or TokenMeter(splits[0].sampling.max_new_tokens)
        self._writers, self._next_prompt = writers, next_prompt
        self._limit, self._max_failed = limit, max_failed
        self._splits = with_own_answers(splits)
        self._flying: dict[asyncio.Task[None], tuple[Split, str]] = {}
        self._failed: dict[Split, dict[str, str]] = {split: {} for split in self._splits}
        self._failures_in_a_row = 0
        self._tokens = 0  # that the servers have written in this pass

    async def run(self) -> None:
        """Whatever ends it, even SIGKILL, no finished turn is asked for again."""
        missing = {split: _still_to_write(split) for split in self._splits}
        if not (count := sum(map(len, missing.values()))):
            return
        total = sum(int(split.generated.sum()) for split in self._splits)
        try:
            with track("answer", total, "samples", done=total - count) as progress:
                await self._pump(((split, each) for split, ids in missing.items() for each in ids), progress)
        finally:
            for task in self._flying:
                task.cancel()
            await asyncio.gather(*self._flying, return_exceptions=True)
            with suppress(OSError):  # a full disk is reported below, unless an error is on its way
                self._flush()
        self._flush()
        if self._failures_in_a_row:  # the last samples may have met a server that had just broken
            await require_soundness(self._writers.require_an_answer)
        for split, failed in self._failed.items():
            split.answers.leave_to_the_engine(failed)

    async def _pump(self, items: Iterator[tuple[Split, str]], progress: Progress) -> None:
        item, flushed = next(items, None), time.monotonic()
        flushing = asyncio.create_task(asyncio.sleep(0))  # in a thread, so that requests go on meanwhile
        try:
            while item is not None or self._flying:
                while item is not None and len(self._flying) < max(self._limit(), 1):
                    self._flying[asyncio.create_task(self._converse(*item))] = item
                    item = next(items, None)
                done, _ = await asyncio.wait(
                    self._flying, timeout=_LOOK_SECONDS, return_when="FIRST_COMPLETED"
                )
                for task in sorted(done, key=lambda task: task.exception() is not None):
                    await self._land(task, *self._flying.pop(task))
                    self._show(progress, finished=1)
                if not done:
                    self._show(progress)
                if flushing.done() and time.monotonic() - flushed > _FLUSH_SECONDS:
                    flushing.result()
                    flushing, flushed = asyncio.create_task(asyncio.to_thread(self._flush)), time.monotonic()
        finally:
            await asyncio.gather(flushing, return_exceptions=True)  # the last flush meets its error again

    def _show(self, progress: Progress, finished: int = 0) -> None:
        progress.counts["written"] = self._tokens
        self._meter.show(progress, len(self._flying), finished)

    def _flush(self) -> None:
        for split in self._splits:
            split.answers.flush()

    async def _converse(self, split: Split, sample_id: str) -> None:
        dialogue, written = Dialogue(split, split.samples.get(sample_id), self._next_prompt), 0
        while request := dialogue.request:
            if (turn := dialogue.earlier_turn) is None:
                reply = await self._writers.answer(request)
                turn = WrittenTurn(reply.answer, reply.cut_off, reply.server)
                split.answers.turns.add(sample_id, request.prompt, turn)
                self._tokens += len(turn.answer)
                written += len(turn.answer)
            dialogue.add(turn)
        self._meter.count_finished(written)

    async def _land(self, task: asyncio.Task[None], split: Split, sample_id: str) -> None:
        try:
            task.result()
        except RequestFailed as error:
            await self._leave(split, sample_id, str(error))
        else:
            self._failures_in_a_row = 0

    async def _leave(self, split: Split, sample_id: str, reason: str) -> None:
        """Nothing is recorded if this fails, so the next attempt tries every sample again."""
        failed, total = self._failed[split], len(split.ids)
        failed[sample_id] = reason
        self._failures_in_a_row += 1
        too_many = len(failed) > math.ceil(self._max_failed * total)
        if too_many or self._failures_in_a_row % FAILURES_IN_A_ROW == 0:
            await require_soundness(self._writers.require_an_answer)
        if too_many:
            raise StageFailure(
                f"The server that writes the answers failed on {len(failed):,} of {total:,} samples, which "
                f"is more than engine.max_set_aside={self._max_failed}. The last failure: {reason}.",
                "Fix the server, or raise the setting: the engine then answers such samples as it extracts.",
            )
        log.warning("Sample %s is left for the engine to answer as it extracts: %s.", sample_id, reason)


def _still_to_write(split: Split) -> SampleIds:
    """The samples without an answer, after reusing any that were written under another data.max_length."""
    if split.other_limits:
        for number, sample_id in enumerate(unanswered(split), 1):
            split.take_over_answer(split.samples.get(sample_id))
            if number % 1024 == 0:
                split.answers.flush()
        split.answers.flush()
    # A kill may have left the turns of finished answers in the journal.
    split.answers.turns.drop(list(filter(split.answers.get, split.answers.turns.sample_ids())))
    return unanswered(split)
