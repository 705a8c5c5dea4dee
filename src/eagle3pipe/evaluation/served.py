"""The draft in a real vLLM: its drafts beside the replay's, and the speed with and without it.

vLLM cannot turn speculation off for a request, so the target is loaded twice. Each load's result is
stored, and a failure leaves the server up, so a further attempt repeats neither.
"""

import asyncio
import logging
import time
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from eagle3pipe.drafts.acceptance import before_loop
from eagle3pipe.engine.client import Answered, Client, Request
from eagle3pipe.engine.installed import INSTALL_FIX, engine_python, find_vllm
from eagle3pipe.engine.launch import Launch, serving_launch
from eagle3pipe.engine.registry import Resident, list_engines
from eagle3pipe.engine.resident import find_engine, release, use_engine
from eagle3pipe.engine.stalls import supervising
from eagle3pipe.engine.vllm_args import Speculation
from eagle3pipe.evaluation.agreement import PROBE_TOKENS, compare, probe_starts, without_tokens
from eagle3pipe.evaluation.figures import Figures, Replayed
from eagle3pipe.samples import Turn
from eagle3pipe.settings import Settings
from eagle3pipe.store.record import loads_of
from eagle3pipe.store.split import Split
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import fingerprint, read_if_whole, write_json
from eagle3pipe.system.interrupts import run_async
from eagle3pipe.system.progress import track
from eagle3pipe.system.watchdog import Watch
from eagle3pipe.target.facts import Target
from eagle3pipe.target.weights import download_weights

log = logging.getLogger(__name__)

_STREAMS = (1, 8, 32)  # those below engine.concurrency are timed as well as that
_FEWEST_TIMED = 8  # requests


@dataclass(frozen=True)
class Trial:
    """What is asked of one server: whole answers, probes of its drafts, and its speed."""

    requests: list[Request]
    probes: list[Request]
    concurrency: int


def measure_served(
    settings: Settings,
    target: Target,
    draft: Speculation,
    split: Split,
    replayed: list[Replayed],
    folders: tuple[Path, Path],
) -> Figures:
    """`served` of evaluation.json. A disagreement is logged and recorded; raising would only reload.

    `folders` keep what the server did with this draft, and what it did without any.
    """
    if find_vllm(settings.engine) is None:
        raise Refusal(f"evaluate.serve=true, and {engine_python(settings.engine)} has no vLLM.", INSTALL_FIX)
    download_weights(target)
    turns = list(split.turns())
    trial = _trial(split, turns, replayed, settings.engine.fixed_concurrency)

    def measured(name: str, launch: Launch, trial: Trial, folder: Path) -> dict[str, Any]:
        inputs = [launch.command, launch.env, trial.concurrency, [each.digest for each in replayed]]
        path = folder / f"trial-{fingerprint(inputs)}.json"
        found = read_if_whole(path) or _measure(name, launch, settings, target, trial)
        if "answer" in found["replies"][0]:  # as it is measured, and as earlier releases stored it
            found = without_tokens(found, turns, replayed)
            write_json(path, found)
        return found

    drafted = measured("with the draft", serving_launch(settings, target, draft), trial, folders[0])
    unprobed = replace(trial, probes=[])
    plain = measured("without the draft", serving_launch(settings, target, None), unprobed, folders[1])
    served = compare(drafted, plain, replayed, settings.evaluate.draft_tokens, split.sampling.temperature)
    for warning in served["warnings"]:
        log.log(logging.ERROR if served["agreement"]["verdict"] == "disagrees" else logging.WARNING, warning)
    return served


def _trial(split: Split, turns: list[Turn], replayed: list[Replayed], concurrency: int) -> Trial:
    sampling = split.sampling
    ask = partial(Request, stop_token_ids=tuple(split.samples.stop_token_ids))
    requests = [
        ask(prompt, sampling.room_after(prompt), sampling.temperature, sampling.top_p) for prompt, _ in turns
    ]
    probes = []
    for turn, start in probe_starts(replayed):
        prompt, answer = turns[turn]
        probes.append(ask(prompt + answer[:start], min(PROBE_TOKENS, len(answer) - start)))
    return Trial(requests, probes, concurrency)


def _measure(name: str, launch: Launch, settings: Settings, target: Target, trial: Trial) -> dict[str, Any]:
    log.info("Serving the target in vLLM %s.", name)
    engine = settings.engine
    wanted = find_engine(launch, target)
    for other in list_engines():  # such as the one that engine.keep left after extraction
        if other != wanted and other.id in loads_of(settings.run_dir):
            release(other)

    async def ask(resident: Resident, watch: Watch) -> dict[str, Any]:
        async with Client(resident.url, resident.key, engine.request_timeout) as client:
            return await run_trial(client, trial, watch)

    with (
        use_engine(launch, target, engine, settings.run_dir) as resident,
        supervising(resident, engine, f"while serving {name}", f"the measurement {name}") as watch,
    ):
        measured = run_async(ask(resident, watch))
    release(resident)
    require_drafts(trial, measured)
    return measured


def require_drafts(trial: Trial, measured: dict[str, Any]) -> None:
    if trial.probes and not any(each["accepted"] for each in measured["replies"]):
        raise Refusal(
            "vLLM reported no drafts.", "Remove whatever in engine.args turns speculation or its metrics off."
        )


def rate_of_a_stream(timed: list[tuple[list[int], float]]) -> float:
    """From answers and their seconds. Those that loop would flatter a draft, and count only if all do."""
    timed = [(answer, seconds) for answer, seconds in timed if before_loop(answer) == len(answer)] or timed
    return sum(len(answer) for answer, _ in timed) / sum(seconds for _, seconds in timed)


async def run_trial(client: Client, trial: Trial, watch: Watch) -> dict[str, Any]:
    """Timing comes last, when all kernels have been compiled."""
    streams = [each for each in _STREAMS if each < trial.concurrency] + [trial.concurrency]
    total = len(trial.requests) + len(trial.probes) + sum(max(each, _FEWEST_TIMED) for each in streams)
    slots = asyncio.Semaphore(trial.concurrency)

    async def ask(request: Request) -> Answered:
        reply = await client.answer(request)
        watch.moved(pace="steady")
        return reply

    async def in_turn(request: Request) -> dict[str, Any]:
        async with slots:
            reply = await ask(request)
        progress.advance()
        return {"answer": reply.answer, "accepted": reply.accepted}

    async def rate(at_once: int) -> float:
        """Tokens a second, prefill included. More requests keep all streams busy until the timed end."""
        wanted = max(at_once, _FEWEST_TIMED)
        numbers = count()
        timed: list[tuple[list[int], float]] = []

        async def stream() -> None:
            while len(timed) < wanted:
                number = next(numbers)
                started = time.monotonic()
                reply = await ask(trial.requests[number % len(trial.requests)])
                if number < wanted:
                    timed.append((reply.answer, time.monotonic() - started))
                    progress.advance()

        tasks = [asyncio.create_task(stream()) for _ in range(at_once)]
        try:
            await next(asyncio.as_completed(tasks))
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        return at_once * rate_of_a_stream(timed)

    with track("serve", total, "requests") as progress:
        return {
            "replies": await asyncio.gather(*map(in_turn, trial.requests)),
            "probes": await asyncio.gather(*map(in_turn, trial.probes)),
            "rates": {str(each): await rate(each) for each in streams},
        }
