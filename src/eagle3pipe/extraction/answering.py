"""Plain servers write the missing answers, without states. Extraction then only has to prefill them."""

import asyncio
import logging
import os
from itertools import islice

from eagle3pipe.engine.answer_server import AnswerPool
from eagle3pipe.engine.canary import check_tokenizer
from eagle3pipe.engine.client import Client
from eagle3pipe.engine.pool import EngineStuck, Pool
from eagle3pipe.engine.registry import Resident
from eagle3pipe.engine.resident import use_own_server
from eagle3pipe.engine.stalls import answer_seconds, supervising
from eagle3pipe.extraction.dialogue import Dialogue, NextPrompt
from eagle3pipe.extraction.request_loop import RequestLoop
from eagle3pipe.settings import Settings
from eagle3pipe.settings.engine import EngineSettings
from eagle3pipe.store.answers import WrittenTurn
from eagle3pipe.store.ids import SampleIds
from eagle3pipe.store.split import Split, unanswered, with_own_answers
from eagle3pipe.system.errors import StageFailure, Stalled
from eagle3pipe.system.interrupts import run_async
from eagle3pipe.system.watchdog import Watch, raising
from eagle3pipe.target.facts import Target

log = logging.getLogger(__name__)


def answer_from_urls(settings: Settings, splits: list[Split], next_prompt: NextPrompt) -> None:
    """Have the user's servers answer. One that restarts is waited for as long as a load of ours would be."""
    engine = settings.engine
    key = os.environ.get("VLLM_API_KEY")
    clients = [Client(url, key, engine.request_timeout) for url in dict.fromkeys(engine.answer_urls)]
    seconds = max(answer_seconds(engine), engine.load_timeout)
    watch = Watch("The server in engine.answer_urls", "answering", "steady", seconds, list, lambda: None)
    probe = splits[0].samples.tokenizer_probe
    pool = AnswerPool(clients, engine.answer_concurrency, settings.model.path, probe, watch.moved)

    async def answer() -> None:
        async with pool:
            await Answerer(pool, splits, engine, next_prompt).run()

    try:
        with raising(watch):
            run_async(answer())
    except EngineStuck as error:
        raise StageFailure(f"The server in engine.answer_urls is stuck: {error}.", "Restart it.") from None
    except Stalled as stall:
        if pool.latest_failure:
            stall.cause += f" Its last failure: {pool.latest_failure}."
            stall.fix = "Start it, or remove engine.answer_urls so that the engine writes the other answers."
        raise


def answer_first(settings: Settings, target: Target, splits: list[Split], next_prompt: NextPrompt) -> None:
    """Have a plain vLLM of our own answer. It is resident like any engine, so a failure leaves it up."""
    with use_own_server(settings, target, answering=True) as server:
        answer_on(server, settings.engine, splits, next_prompt)


def answer_on(server: Resident, engine: EngineSettings, splits: list[Split], next_prompt: NextPrompt) -> None:
    probe = splits[0].samples.tokenizer_probe
    longest = splits[0].sampling.max_length

    def on_answer() -> None:
        watch.moved("answering", "steady")
        server.note_answer()

    async def answer() -> None:
        async with Client(server.url, server.key, engine.request_timeout) as client:
            await check_tokenizer(client, probe)
            pool = Pool([client], probe[1][: longest - 1], on_answer)
            watch.moved("answering")  # the first batch may compile kernels
            await Answerer(pool, splits, engine, next_prompt, watch.moved).run()

    with supervising(server, engine, "while it answered") as watch:
        run_async(answer())


class Answerer(RequestLoop[tuple[Split, str], int]):
    """One pass over the splits, the evaluation prompts first.

    Whatever ends it, even SIGKILL, no finished turn is asked for again. Samples that the servers always fail
    on are left for the engine to answer.
    """

    async def run(self) -> None:
        self._splits = with_own_answers(self._splits)
        missing = {split: _still_to_write(split) for split in self._splits}
        count = sum(map(len, missing.values()))
        if not count:
            return
        self._waiting = ((split, sample_id) for split, ids in missing.items() for sample_id in ids)
        total = sum(int(split.generated.sum()) for split in self._splits)
        await self._run("answer", total, done=total - count)
        for split, failed in self._failed.items():
            split.answers.leave_to_the_engine(failed)

    def _start_more(self) -> None:
        free = max(self._limit() - len(self._in_flight), 0)
        for item in islice(self._waiting, free):
            self._in_flight[asyncio.create_task(self._converse(*item))] = item

    async def _converse(self, split: Split, sample_id: str) -> int:
        """Return the number of tokens that the servers wrote."""
        dialogue = Dialogue(split, split.samples.get(sample_id), self._next_prompt)
        written = 0
        while request := dialogue.request:
            turn = dialogue.earlier_turn
            if turn is None:
                reply = await self._pool.answer(request)
                turn = WrittenTurn(reply.answer, reply.cut_off, reply.server)
                split.answers.turns.add(sample_id, request.prompt, turn)
                self._tokens["written"] += len(turn.answer)
                written += len(turn.answer)
            dialogue.add(turn)
        return written

    async def _take_result(self, item: tuple[Split, str], result: int) -> None:
        self._meter.count_finished(result)

    async def _take_failure(self, item: tuple[Split, str], reason: str) -> None:
        """Nothing is recorded if this raises, so the next attempt tries every sample again."""
        split, sample_id = item
        if await self._note_failure(split, sample_id, reason):
            raise StageFailure(
                f"The server that writes the answers failed on {len(self._failed[split]):,} of "
                f"{len(split.ids):,} samples, which is more than "
                f"engine.max_set_aside={self._engine.max_set_aside}. The last failure: {reason}.",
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
