"""What is asked of one vLLM server: whole answers, probes of its drafts, and its speed."""

import asyncio
import time
from dataclasses import dataclass
from itertools import count
from typing import Any

from eagle3pipe.drafts.acceptance import before_loop
from eagle3pipe.engine.client import Answered, Client, Request
from eagle3pipe.system.progress import track
from eagle3pipe.system.watchdog import Watch

_STREAMS = (1, 8, 32)  # those below engine.concurrency are timed as well as that
_FEWEST_TIMED = 8  # requests


@dataclass(frozen=True)
class Trial:
    requests: list[Request]
    probes: list[Request]
    concurrency: int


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
        wanted, numbers, timed = max(at_once, _FEWEST_TIMED), count(), list[tuple[list[int], float]]()

        async def stream() -> None:
            while len(timed) < wanted:
                number, started = next(numbers), time.monotonic()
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
