"""The user's running servers write the answers, before any engine of ours is loaded."""

import os
from contextlib import AsyncExitStack

from eagle3pipe.engine.answer_pool import AnswerPool
from eagle3pipe.engine.client import Client
from eagle3pipe.engine.pool import EngineStuck
from eagle3pipe.engine.stalls import answer_seconds
from eagle3pipe.extraction.answering import Answering
from eagle3pipe.extraction.dialogue import NextPrompt
from eagle3pipe.settings import Settings
from eagle3pipe.store.split import Split
from eagle3pipe.system.errors import StageFailure, Stalled
from eagle3pipe.system.interrupts import run_async
from eagle3pipe.system.watchdog import Watch, raising


def have_answers_written(settings: Settings, splits: list[Split], next_prompt: NextPrompt) -> None:
    """A server that restarts is waited for as long as a load of our own would be. It is never ended."""
    engine, key = settings.engine, os.environ.get("VLLM_API_KEY")
    clients = [Client(url, key, engine.request_timeout) for url in dict.fromkeys(engine.answer_urls)]
    patience = max(answer_seconds(engine), engine.load_timeout)
    watch = Watch("The server in engine.answer_urls", "answering", "steady", patience, list, lambda: None)
    probe = splits[0].samples.tokenizer_probe
    pool = AnswerPool(clients, engine.answer_concurrency, settings.model.path, probe, watch.moved)

    async def answer() -> None:
        async with AsyncExitStack() as stack:
            for client in clients:
                await stack.enter_async_context(client)
            await stack.enter_async_context(pool)
            await Answering(pool, splits, next_prompt, pool.limit, engine.max_set_aside).run()

    try:
        with raising(watch):
            run_async(answer())
    except EngineStuck as error:
        raise StageFailure(f"The server in engine.answer_urls is stuck: {error}.", "Restart it.") from None
    except Stalled as stall:
        if pool.trouble:
            stall.cause += f" Its last failure: {pool.trouble}."
            stall.fix = "Start it, or remove engine.answer_urls so that the engine writes the other answers."
        raise
