"""How many requests to keep in flight, from what each server reports of its cache and its queue.

How much cache a request will take is not known until its answer ends. So the server is left to admit requests
as its cache allows, and we keep a short queue in front of it: long enough that it never lacks one, and short
enough that none waits until it times out.

The same reports count the generated tokens, which is how progress shows before any answer has ended.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from eagle3pipe.engine.client import Client, RequestFailed
from eagle3pipe.engine.metrics import GENERATED_TOKENS, metric_samples
from eagle3pipe.settings.engine import USUAL_CONCURRENCY
from eagle3pipe.system.processes import raise_open_file_limit

_POLL_SECONDS = 0.5
_PREFILL_TOKENS = 4 * 8192  # four of vLLM's steps: two on the GPU, one being handed over, one waiting
_MOST_PREFILLS = 256  # each takes a socket
_RUNNING, _WAITING = "vllm:num_requests_running", "vllm:num_requests_waiting"
_CACHE = "vllm:cache_config_info"


def _totals(metrics: str, *names: str) -> Counter[str]:
    """These figures from /metrics, summed over data-parallel engines. That of the cache is its tokens."""
    totals = Counter[str]()
    with suppress(KeyError, ValueError):
        for name, labels, value, *_ in metric_samples(metrics, *names):
            totals[name] += int(labels["kv_cache_size_tokens"] if name == _CACHE else value)
    return totals


@dataclass(frozen=True)
class ServerLoad:
    cache_tokens: int
    running: int
    waiting: int

    @staticmethod
    def of(metrics: str) -> "ServerLoad | None":
        """From vLLM's /metrics. None if they do not tell, as with --disable-log-stats."""
        totals = _totals(metrics, _CACHE, _RUNNING, _WAITING)
        return ServerLoad(totals[_CACHE], totals[_RUNNING], totals[_WAITING]) if totals[_CACHE] else None

    def concurrency(self, in_flight: int, longest: int) -> int:
        """How many requests to have at this server, given those `in_flight`, of at most `longest` tokens."""
        sure_to_fit = max(self.cache_tokens // longest, 1)
        queue = self.running // 2 + 2
        # The metrics do not change during a long step, so without this cap each look would add a queue.
        most = 4 * self.running + sure_to_fit
        least = min(sure_to_fit, USUAL_CONCURRENCY)
        return max(min(in_flight - self.waiting + queue, most), least)


def lacks_prefills(lengths: list[int], servers: int) -> bool:
    """Whether the servers need more prefills than those in flight, which have these lengths.

    A prefill may end in the step that starts it, so the servers' metrics hardly show it.
    """
    return sum(lengths) < servers * _PREFILL_TOKENS and len(lengths) < servers * _MOST_PREFILLS


@asynccontextmanager
async def adaptive_limit(
    in_flight: Mapping[Client, int], fixed: int | None, longest: int, on_tokens: Callable[[int], None]
) -> AsyncIterator[Callable[[], int]]:
    """Yields a function that gives the limit on requests for all servers together.

    `in_flight` is a live view, and `fixed` is engine.concurrency. `on_tokens` gets each count of new tokens.
    """
    raise_open_file_limit()
    limits = dict.fromkeys(in_flight, fixed or USUAL_CONCURRENCY)
    generated: dict[Client, int] = {}  # at the last look

    async def ask(client: Client) -> bool:
        """False if this server reports nothing of use."""
        try:
            metrics = await client.metrics()
        except RequestFailed:  # the requests themselves will show what is wrong
            return True
        load = ServerLoad.of(metrics)
        if load and not fixed:
            limits[client] = load.concurrency(in_flight.get(client, 0), longest)
        count = _totals(metrics, GENERATED_TOKENS).get(GENERATED_TOKENS)
        if count is not None:
            if count > generated.get(client, count):
                on_tokens(count - generated[client])
            generated[client] = count
        return load is not None or count is not None

    async def follow(client: Client) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if client not in in_flight or not await ask(client):
                return

    reporting = [client for client in list(in_flight) if await ask(client)]
    followers = [asyncio.create_task(follow(client)) for client in reporting]
    try:
        yield lambda: max(sum(limits[client] for client in in_flight), 1)
    finally:
        for follower in followers:
            follower.cancel()
        await asyncio.gather(*followers, return_exceptions=True)
