"""How many requests to keep in flight, from what each server reports of its cache and its queue.

How much cache a request will take is not known until its answer ends. So the server is left to admit requests
as its cache allows, and we keep a short queue in front of it: long enough that it never lacks one, and short
enough that none waits until it times out.
"""

import asyncio
import resource
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from eagle3pipe.engine.client import Client, RequestFailed
from eagle3pipe.settings.engine import USUAL_CONCURRENCY

POLL_SECONDS = 0.5
_PREFILL_TOKENS = 4 * 8192  # vLLM's steps: two are on the GPU, one is handed over, and one waits
_MOST_PREFILLS = 256  # each takes a socket
_RUNNING, _WAITING, _CACHE = (
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "vllm:cache_config_info",
)


@dataclass(frozen=True)
class ServerLoad:
    cache_tokens: int
    running: int
    waiting: int

    @staticmethod
    def of(metrics: str) -> "ServerLoad | None":
        """From vLLM's /metrics. None if they do not tell, as with --disable-log-stats."""
        wanted = [line for line in metrics.splitlines() if line.startswith((_RUNNING, _WAITING, _CACHE))]
        totals = dict.fromkeys((_CACHE, _RUNNING, _WAITING), 0)  # over data-parallel engines
        with suppress(KeyError, ValueError):
            for family in text_string_to_metric_families("\n".join(wanted)):
                for name, labels, value, *_ in family.samples:
                    if name in totals:
                        totals[name] += int(labels["kv_cache_size_tokens"] if name == _CACHE else value)
        return ServerLoad(*totals.values()) if totals[_CACHE] else None

    def appetite(self, in_flight: int, longest: int) -> int:
        """For a client with so many requests at this server, each of at most `longest` tokens."""
        sure_to_fit, queue = max(self.cache_tokens // longest, 1), self.running // 2 + 2
        # During a long step the figures stand still, and must not make room again and again.
        most = 4 * self.running + sure_to_fit
        return max(min(in_flight - self.waiting + queue, most), min(sure_to_fit, USUAL_CONCURRENCY))


def lacks_prefills(lengths: list[int], servers: int) -> bool:
    """With requests of these lengths in flight.

    A prefill may end in the step that starts it, so the servers' figures hardly show it.
    """
    return sum(lengths) < servers * _PREFILL_TOKENS and len(lengths) < servers * _MOST_PREFILLS


@asynccontextmanager
async def following(
    in_flight: Mapping[Client, int], fixed: int | None, longest: int
) -> AsyncIterator[Callable[[], int]]:
    """Yields the limit for all servers together. `in_flight` is a live view; `fixed` is for each server."""
    # Each request takes a socket, and vLLM runs more of them than the usual limit of 1,024 open files.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    appetites = dict.fromkeys(in_flight, fixed or USUAL_CONCURRENCY)

    async def ask(client: Client) -> bool:
        with suppress(RequestFailed):  # the requests themselves will show what is wrong
            if (load := ServerLoad.of(await client.metrics())) is None:
                return False
            appetites[client] = load.appetite(in_flight.get(client, 0), longest)
        return True

    async def follow(client: Client) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if client not in in_flight or not await ask(client):
                return

    reporting = [] if fixed else [client for client in list(in_flight) if await ask(client)]
    followers = [asyncio.create_task(follow(client)) for client in reporting]
    try:
        yield lambda: max(sum(appetites[client] for client in in_flight), 1)
    finally:
        for follower in followers:
            follower.cancel()
        await asyncio.gather(*followers, return_exceptions=True)
