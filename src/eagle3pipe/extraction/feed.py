"""Keep the engines saturated, within the bounds of memory and disk, and pack what comes back."""

import asyncio
import itertools
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace

from eagle3pipe.engine.appetite import POLL_SECONDS, following, lacks_prefills
from eagle3pipe.engine.canary import Canary
from eagle3pipe.engine.client import RequestFailed
from eagle3pipe.engine.pool import FAILURES_IN_A_ROW, Pool, require_soundness
from eagle3pipe.extraction.audit import Audit, WrongAnswers, WrongStates, is_audited
from eagle3pipe.extraction.capture import generate, prefill
from eagle3pipe.extraction.dialogue import NextPrompt
from eagle3pipe.extraction.packer import Packer
from eagle3pipe.extraction.token_meter import TokenMeter
from eagle3pipe.extraction.work import Work, disk_bytes, room_for
from eagle3pipe.samples import Sample, Tokens
from eagle3pipe.settings.engine import EngineSettings
from eagle3pipe.states import Layout
from eagle3pipe.store.shard_file import Sequence
from eagle3pipe.store.shards import DISTRUSTED, Shard
from eagle3pipe.store.split import Split
from eagle3pipe.system.errors import Refusal, StageFailure
from eagle3pipe.system.progress import Progress, track
from eagle3pipe.system.units import counted

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 2.0


@dataclass(frozen=True)
class _Item:
    split: Split
    sample: Sample
    known: list[Tokens] | None  # None if its answers are still to be generated
    shard: Shard | None  # that is being rebuilt
    vital: bool  # it cannot be set aside
    size: int  # in bytes; where answers are to be generated, the most that one sequence takes
    handed: int  # likewise, in the hand-over folder


def _item(work: Work, sample_id: str, shard: Shard | None, captured: Layout) -> _Item:
    sample = work.split.samples.get(sample_id)
    work.split.take_over_answer(sample)
    known = work.split.known_tokens(sample)
    size, handed = room_for(work.split, sample, known), room_for(work.split, sample, known, captured)
    return _Item(work.split, sample, known, shard, work.vital, size, handed)


class Feed:
    def __init__(
        self,
        pool: Pool,
        works: list[Work],
        engine: EngineSettings,
        max_tokens: int,
        next_prompt: NextPrompt,
        canary: Canary,
        captured: Layout,
        on_tokens: Callable[[], None] = lambda: None,
    ) -> None:
        self._meter = TokenMeter(max(work.split.sampling.max_new_tokens for work in works), on_tokens)
        self._captured = captured
        self._audit = Audit(pool, canary)
        self._pool = pool
        self._works = works
        self._engine = engine
        self._next_prompt = next_prompt
        self._packers = {work.split: Packer(work, max_tokens) for work in works}
        self._full: set[Split] = set()
        self._flying: dict[asyncio.Task[list[Sequence]], _Item] = {}
        self._failed: dict[Split, dict[str, str]] = {work.split: {} for work in works}
        self._failures_in_a_row = 0
        self._answers_took = self._answers_might_take = 0  # bytes of the generated samples that have landed
        self._answered: dict[Split, list[str]] = {work.split: [] for work in works}
        self._writer = ThreadPoolExecutor(1)  # so that requests go on while the disk works

    async def run(self) -> None:
        """Whatever ends it, finished shards and answers are kept, unless the engine proved wrong."""
        try:
            await self._run()
        except WrongStates as fault:
            raise self._distrust(fault) from fault
        if self._audit.figures:
            log.info("%s", self._audit.figures)

    def _distrust(self, fault: WrongStates) -> Refusal:
        """Only a share of the samples is checked, so a wrong one stands for others that were not seen."""
        for split, packer in self._packers.items():
            for shard in map(split.store.shard, packer.committed):
                split.store.invalidate(shard, DISTRUSTED)
                split.store.path(shard.name).unlink()  # or `verify` would find it whole
        count, again = sum(len(packer.committed) for packer in self._packers.values()), "prefilled"
        if isinstance(fault, WrongAnswers):
            again = "answered"
            for split, sample_ids in self._answered.items():
                split.answers.forget(sample_ids)
        return Refusal(
            f"The engine failed the canary on a real sample: {fault}. What it has just written "
            f"({counted(count, 'shard')}) will be {again} again; redo=extract also prefills earlier "
            "shards anew.",
            "Use the tested vLLM (scripts/install-engine), or lower engine.concurrency so that no request "
            "is preempted.",
        )

    async def _run(self) -> None:
        try:
            longest = max(work.split.sampling.max_length for work in self._works)
            in_flight, fixed = self._pool.in_flight, self._engine.concurrency
            async with following(in_flight, fixed, longest, self._meter.count_generated) as limit:
                with track("extract", sum(map(len, self._works)), "samples") as progress:
                    await self._pump(progress, limit)
            for packer in self._packers.values():
                packer.seal()
            if self._failures_in_a_row:  # the last samples may have met an engine that had just broken
                await self._require_a_sound_engine()
            for split, failed in self._failed.items():
                if failed:
                    split.record_set_aside(split.set_aside() | failed)
        finally:
            for task in self._flying:
                task.cancel()
            self._writer.shutdown()
            for split, packer in self._packers.items():
                packer.abandon()
                with suppress(OSError):  # a full disk is already being reported
                    split.answers.flush()
            await asyncio.gather(*self._flying, return_exceptions=True)

    def _items(self) -> Iterator[_Item]:
        for work in self._works:
            for shard in work.rebuild:
                for sample_id in dict.fromkeys(shard.sample_ids):
                    yield _item(work, sample_id, shard, self._captured)
            for sample_id in work.new:
                if work.split in self._full:
                    break
                yield _item(work, sample_id, None, self._captured)

    async def _pump(self, progress: Progress, limit: Callable[[], int]) -> None:
        admitting, flushed = self._admitting(limit), time.monotonic()
        while (waiting := next(admitting, None)) is not None or self._flying:
            done, _ = await asyncio.wait(self._flying, timeout=POLL_SECONDS, return_when="FIRST_COMPLETED")
            for number, task in enumerate(sorted(done, key=lambda task: task.exception() is not None)):
                if number:  # the engine must not run dry while a whole batch is written
                    waiting = next(admitting, None)
                await self._land(task, self._flying.pop(task), progress.counts)
                self._show(progress, finished=1)
            if not done:
                self._show(progress)
            for split in self._packers.keys() - {
                each.split for each in (waiting, *self._flying.values()) if each
            }:
                self._packers[split].seal()
            if time.monotonic() - flushed > _FLUSH_SECONDS:
                flushed = time.monotonic()
                for split in self._packers:
                    split.answers.flush()

    def _show(self, progress: Progress, finished: int = 0) -> None:
        self._meter.show(progress, sum(each.known is None for each in self._flying.values()), finished)

    def _admitting(self, limit: Callable[[], int]) -> Iterator[_Item]:
        """Starts samples until one has to wait for others in flight, and yields that one."""
        items, numbers = self._items(), itertools.count(1)
        item, has_room = next(items, None), False
        while item is not None:
            has_room = has_room or self._has_room(item)
            if has_room and self._engines_take(item, limit()):
                admitted, item = item, next(items, None)
                # Look one sample ahead: the last one is always audited, which must be known as it starts.
                has_room = item is not None and self._has_room(item, admitted)
                audited = is_audited(next(numbers), last=not has_room)
                self._flying[asyncio.create_task(self._capture(admitted, audited))] = admitted
            elif self._flying:
                yield item
            else:
                self._full.add(item.split)
                item = next(items, None)

    def _has_room(self, item: _Item, *besides: _Item) -> bool:
        """Whether the disk budget holds it, if the answers in flight turn out as long as those so far.

        Reserving their greatest length would leave the engine half idle at the end of each round. An answer
        that turns out not to fit is stored, and costs the next round a prefill.
        """
        coming = (*self._flying.values(), *besides, item)
        new = [each for each in coming if each.split is item.split and each.shard is None]
        unknown = sum(each.size for each in new if each.known is None)
        share = (self._answers_took + unknown) / max(self._answers_might_take + unknown, 1)
        promised = sum(each.size for each in new) - (1 - share) * unknown
        return item.shard is not None or promised <= self._packers[item.split].room

    def _engines_take(self, item: _Item, limit: int) -> bool:
        flying, engine, servers = self._flying, self._engine, max(len(self._pool), 1)
        if flying and sum(each.handed for each in (*flying.values(), item)) > engine.handover_size * servers:
            return False
        if engine.concurrency:
            return len(flying) < limit
        token = self._captured.bytes_per_token
        lengths = [each.handed // token for task, each in flying.items() if not task.done()]
        return len(lengths) < limit or (item.known is not None and lacks_prefills(lengths, servers))

    async def _capture(self, item: _Item, audited: bool) -> list[Sequence]:
        complete = self._audit.complete if audited else self._pool.complete
        if item.known is not None:
            sequences = await prefill(complete, item.sample.id, item.known)
        else:
            self._answered[item.split].append(item.sample.id)
            sequences = await generate(complete, item.split, item.sample, self._next_prompt)
        if (stored := item.split.store.layout).layer_ids == self._captured.layer_ids:
            return sequences
        places = self._captured.places_of(stored)
        return [replace(each, states=each.states.take(places, axis=1)) for each in sequences]

    async def _land(self, task: asyncio.Task[list[Sequence]], item: _Item, tokens: Counter[str]) -> None:
        try:
            sequences = task.result()
        except RequestFailed as error:
            await self._set_aside(item, str(error))
            sequences = []
        else:
            self._failures_in_a_row = 0
        lengths = [len(sequence.input_ids) for sequence in sequences]
        written = sum(int(each.loss_mask.sum()) for each in sequences) if item.known is None else 0
        tokens.update(read=sum(lengths) - written, written=written)
        if item.known is None:
            self._meter.count_finished(written)
            self._answers_took += disk_bytes(lengths, item.split.store.layout)
            self._answers_might_take += item.size
        packer, loop = self._packers[item.split], asyncio.get_running_loop()
        if item.shard is not None:
            await loop.run_in_executor(self._writer, packer.restore, item.shard, item.sample.id, sequences)
        elif sequences and not await loop.run_in_executor(self._writer, packer.add, sequences):
            self._full.add(item.split)  # its answer is stored, so the next round only prefills it

    async def _set_aside(self, item: _Item, reason: str) -> None:
        """Nothing is recorded if this fails, so the next attempt tries every sample again."""
        if item.vital:
            await self._require_a_sound_engine()
            raise StageFailure(
                f"The engine now fails on sample {item.sample.id}, which training has begun on: {reason}.",
                "If it keeps failing, redo=train starts the training again without it.",
            )
        failed = self._failed[item.split]
        failed[item.sample.id] = reason
        self._failures_in_a_row += 1
        count, total = len(failed) + int((~item.split.usable()).sum()), len(item.split.ids)
        too_many = count > math.ceil(self._engine.max_set_aside * total)
        if too_many or self._failures_in_a_row % FAILURES_IN_A_ROW == 0:
            await self._require_a_sound_engine()
        if count == total:
            raise StageFailure(f"The engine fails on every sample: {reason}.")
        if too_many:
            raise StageFailure(
                f"The engine failed on {count:,} of {total:,} samples, which is more than "
                f"engine.max_set_aside={self._engine.max_set_aside}. The last failure: {reason}."
            )
        log.warning("Set sample %s aside: %s. See %s", item.sample.id, reason, item.split.set_aside_path)

    async def _require_a_sound_engine(self) -> None:
        await require_soundness(self._pool.require_an_answer)
