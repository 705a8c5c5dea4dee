"""Keep the engines saturated, within the bounds of memory and disk, and pack what comes back."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from eagle3pipe.engine.canary import Canary
from eagle3pipe.engine.client import Completion, Request
from eagle3pipe.engine.concurrency import lacks_prefills
from eagle3pipe.engine.pool import Pool
from eagle3pipe.extraction.audit import Audit, WrongAnswers, WrongStates, is_audited
from eagle3pipe.extraction.dialogue import Dialogue, NextPrompt
from eagle3pipe.extraction.packer import Packer, Work, as_sequence, disk_bytes, room_for
from eagle3pipe.extraction.request_loop import RequestLoop
from eagle3pipe.samples import Sample, Tokens
from eagle3pipe.settings.engine import EngineSettings
from eagle3pipe.states import Layout, States
from eagle3pipe.store.answers import WrittenTurn
from eagle3pipe.store.shard_file import Sequence
from eagle3pipe.store.shards import DISTRUSTED, Shard
from eagle3pipe.store.split import Split
from eagle3pipe.system.errors import Refusal, StageFailure, StatesInDoubt
from eagle3pipe.system.units import counted

log = logging.getLogger(__name__)

Complete = Callable[[Request], Awaitable[Completion]]


@dataclass(frozen=True)
class _Item:
    split: Split
    sample: Sample
    known: list[Tokens] | None  # None if its answers are still to be generated
    shard: Shard | None  # that is being rebuilt
    vital: bool  # it cannot be set aside
    shard_bytes: int  # where answers are to be generated, the most that one sequence takes
    handover_bytes: int  # likewise, in the hand-over folder


class Extractor(RequestLoop[_Item, list[Sequence]]):
    """Does the `works` in order. `captured` is the layout of the states that the engines give."""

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
        super().__init__(pool, [work.split for work in works], engine, next_prompt, on_tokens)
        self._works = works
        self._starting = self._start_in_order()
        self._captured = captured
        self._audit = Audit(pool, canary)
        self._packers = {work.split: Packer(work, max_tokens) for work in works}
        self._writer = ThreadPoolExecutor(1)  # so that requests go on while the disk works
        self._full: set[Split] = set()
        self._answers_took = self._answers_might_take = 0  # bytes of the generated samples so far
        self._answered: dict[Split, list[str]] = {split: [] for split in self._splits}

    async def run(self) -> None:
        """Whatever ends it, finished shards and answers are kept, unless the engine proved wrong."""
        try:
            await self._extract()
        except WrongStates as fault:
            raise self._distrust(fault) from fault
        for split, failed in self._failed.items():
            if failed:
                split.record_set_aside(split.set_aside() | failed)
        if self._audit.figures:
            log.info("%s", self._audit.figures)

    async def _extract(self) -> None:
        try:
            await self._run("extract", sum(map(len, self._works)))
        finally:
            self._writer.shutdown()
            for packer in self._packers.values():
                packer.abandon()

    def _distrust(self, fault: WrongStates) -> Refusal:
        """Only a share of the samples is checked, so a wrong one stands for others that were not seen."""
        for split, packer in self._packers.items():
            for shard in map(split.store.shard, packer.committed):
                split.store.invalidate(shard, DISTRUSTED)
                split.store.path(shard.name).unlink()  # or `verify` would find it whole
        count = sum(len(packer.committed) for packer in self._packers.values())
        again = "prefilled"
        if isinstance(fault, WrongAnswers):
            again = "answered"
            for split, sample_ids in self._answered.items():
                split.answers.forget(sample_ids)
        return StatesInDoubt(
            f"The engine failed the canary on a real sample: {fault}. What it has just written "
            f"({counted(count, 'shard')}) will be {again} again; redo=extract also prefills earlier "
            "shards anew.",
            "Use the tested vLLM (scripts/install-engine), or lower engine.concurrency so that no request "
            "is preempted.",
        )

    def _items(self) -> Iterator[_Item]:
        for work in self._works:
            for shard in work.rebuild:
                for sample_id in dict.fromkeys(shard.sample_ids):
                    yield self._item(work, sample_id, shard)
            for sample_id in work.new:
                if work.split in self._full:
                    break
                yield self._item(work, sample_id, None)

    def _item(self, work: Work, sample_id: str, shard: Shard | None) -> _Item:
        split = work.split
        sample = split.samples.get(sample_id)
        split.take_over_answer(sample)
        known = split.known_tokens(sample)
        sizes = room_for(split, sample, known), room_for(split, sample, known, self._captured)
        return _Item(split, sample, known, shard, work.vital, *sizes)

    def _start_more(self) -> None:
        waiting = next(self._starting, None)
        unfinished = {item.split for item in (waiting, *self._in_flight.values()) if item}
        for split in self._packers.keys() - unfinished:
            self._packers[split].seal()

    def _start_in_order(self) -> Iterator[_Item]:
        """Start samples until one has to wait for others in flight, and yield that one."""
        items = self._items()
        item = next(items, None)
        has_room = False
        started = 0
        while item is not None:
            has_room = has_room or self._has_room(item)
            if has_room and self._engines_take(item):
                # Look one sample ahead: the last one is always audited, which must be known as it starts.
                following = next(items, None)
                has_room = following is not None and self._has_room(following, item)
                started += 1
                audited = is_audited(started, last=not has_room)
                self._in_flight[asyncio.create_task(self._capture(item, audited))] = item
                item = following
            elif self._in_flight:
                yield item
            else:
                self._full.add(item.split)
                item = next(items, None)

    def _has_room(self, item: _Item, *besides: _Item) -> bool:
        """Whether the disk budget holds it, if the answers in flight turn out as long as those so far.

        Reserving their greatest length would leave the engine half idle at the end of each round. An answer
        that turns out not to fit is stored, and costs the next round a prefill.
        """
        coming = (*self._in_flight.values(), *besides, item)
        new = [each for each in coming if each.split is item.split and each.shard is None]
        unknown = sum(each.shard_bytes for each in new if each.known is None)
        share = (self._answers_took + unknown) / max(self._answers_might_take + unknown, 1)
        promised = sum(each.shard_bytes for each in new) - (1 - share) * unknown
        return item.shard is not None or promised <= self._packers[item.split].room

    def _engines_take(self, item: _Item) -> bool:
        servers = max(len(self._pool.in_flight), 1)
        handover_bytes = sum(each.handover_bytes for each in (*self._in_flight.values(), item))
        if self._in_flight and handover_bytes > self._engine.handover_size * servers:
            return False
        if self._engine.concurrency:
            return len(self._in_flight) < self._limit()
        token = self._captured.bytes_per_token
        lengths = [each.handover_bytes // token for task, each in self._in_flight.items() if not task.done()]
        is_prefill = item.known is not None
        return len(lengths) < self._limit() or (is_prefill and lacks_prefills(lengths, servers))

    async def _capture(self, item: _Item, audited: bool) -> list[Sequence]:
        complete = self._audit.complete if audited else self._pool.complete
        if item.known is None:
            self._answered[item.split].append(item.sample.id)
            sequences = await generate(complete, item.split, item.sample, self._next_prompt)
        else:
            sequences = [await _prefill(complete, item.sample.id, tokens) for tokens in item.known]
        stored = item.split.store.layout
        if stored.layer_ids == self._captured.layer_ids:
            return sequences
        places = self._captured.places_of(stored)
        return [replace(each, states=each.states.take(places, axis=1)) for each in sequences]

    async def _take_result(self, item: _Item, result: list[Sequence]) -> None:
        lengths = [len(sequence.input_ids) for sequence in result]
        written = 0
        if item.known is None:
            written = sum(int(sequence.loss_mask.sum()) for sequence in result)
            self._meter.count_finished(written)
            self._answers_took += disk_bytes(lengths, item.split.store.layout)
            self._answers_might_take += item.shard_bytes
        self._tokens.update(read=sum(lengths) - written, written=written)
        packer = self._packers[item.split]
        if item.shard is not None:
            await asyncio.wrap_future(self._writer.submit(packer.restore, item.shard, item.sample.id, result))
        elif result and not await asyncio.wrap_future(self._writer.submit(packer.add, result)):
            self._full.add(item.split)  # its answer is stored, so the next round only prefills it

    async def _take_failure(self, item: _Item, reason: str) -> None:
        """Set the sample aside. Nothing is recorded if this raises, so the next attempt tries all again."""
        split = item.split
        if item.vital:
            await self._pool.require_working_servers()
            raise StageFailure(
                f"The engine now fails on sample {item.sample.id}, which training has begun on: {reason}.",
                "If it keeps failing, redo=train starts the training again without it.",
            )
        earlier = int((~split.usable()).sum())
        too_many = await self._note_failure(split, item.sample.id, reason, earlier)
        count = len(self._failed[split]) + earlier
        if count == len(split.ids):
            raise StageFailure(f"The engine fails on every sample: {reason}.")
        if too_many:
            raise StageFailure(
                f"The engine failed on {count:,} of {len(split.ids):,} samples, which is more than "
                f"engine.max_set_aside={self._engine.max_set_aside}. The last failure: {reason}."
            )
        log.warning("Set sample %s aside: %s. See %s", item.sample.id, reason, split.store.set_aside_path)
        await self._take_result(item, [])

    def _generating(self) -> int:
        return sum(item.known is None for item in self._in_flight.values())


async def _prefill(complete: Complete, sample_id: str, tokens: Tokens) -> Sequence:
    completion = await complete(Request(tokens.input_ids[:-1]))
    return as_sequence(sample_id, tokens, completion.states)


async def generate(
    complete: Complete, split: Split, sample: Sample, next_prompt: NextPrompt
) -> list[Sequence]:
    """Have the target answer a sample turn by turn. The answers also go to the split's store."""
    dialogue = Dialogue(split, sample, next_prompt)
    states: dict[int, States] = {}  # for each sequence, of its latest turn
    while request := dialogue.request:
        turn = dialogue.earlier_turn
        completion = await complete(Request(request.prompt + turn.answer[:-1]) if turn else request)
        dialogue.add(turn or WrittenTurn(completion.answer, completion.cut_off))
        # Mapped states would keep their space in the hand-over folder during the next turn.
        states[len(dialogue.sequences)] = completion.states.copy() if dialogue.request else completion.states
        del completion
    return [as_sequence(sample.id, *each) for each in zip(dialogue.sequences, states.values(), strict=True)]
