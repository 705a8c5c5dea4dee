"""Answering first: a plain vLLM of our own writes all answers, and then gives way to the extraction."""

from eagle3pipe.engine import canary
from eagle3pipe.engine.appetite import following
from eagle3pipe.engine.client import Client
from eagle3pipe.engine.own_servers import taking_turns
from eagle3pipe.engine.pool import Pool
from eagle3pipe.engine.registry import Resident
from eagle3pipe.engine.stalls import working_with
from eagle3pipe.extraction.answering import Answering
from eagle3pipe.extraction.dialogue import NextPrompt
from eagle3pipe.extraction.token_meter import TokenMeter
from eagle3pipe.settings import Settings
from eagle3pipe.settings.engine import EngineSettings
from eagle3pipe.store.split import Split
from eagle3pipe.system.interrupts import run_async
from eagle3pipe.system.watchdog import Watch
from eagle3pipe.target.facts import Target


def answer_first(settings: Settings, target: Target, splits: list[Split], next_prompt: NextPrompt) -> None:
    """The server is resident like any engine, so a failure leaves it up."""
    with taking_turns(settings, target, answering=True) as server:
        answer_on(server, settings.engine, splits, next_prompt)


def answer_on(server: Resident, engine: EngineSettings, splits: list[Split], next_prompt: NextPrompt) -> None:
    async def answer(watch: Watch) -> None:
        def on_answer() -> None:
            watch.moved("answering", "steady")
            server.note_answer()

        probe, longest = splits[0].samples.tokenizer_probe, splits[0].sampling.max_length
        async with Client(server.url, server.key, engine.request_timeout) as client:
            await canary.check_tokenizer(client, probe)
            pool = Pool([client], probe[1][: longest - 1], on_answer)
            watch.moved("answering")  # the first batch may compile kernels
            meter = TokenMeter(splits[0].sampling.max_new_tokens, watch.moved)
            async with following(pool.in_flight, engine.concurrency, longest, meter.count_generated) as limit:
                await Answering(pool, splits, next_prompt, limit, engine.max_set_aside, meter).run()

    with working_with(server, engine, "while it answered") as watch:
        run_async(answer(watch))
