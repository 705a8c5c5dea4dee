"""One or several servers as one: work goes to whichever is free, and failed requests are tried again."""

import asyncio
import logging

from eagle3pipe.engine.client import Client, Completion, Request, RequestFailed, healthy

log = logging.getLogger(__name__)

_ATTEMPTS = 3
_BROKEN_AFTER = 20  # failures in a row, for a server that has others beside it


class EngineLost(Exception):
    """No server answers any more."""


class Pool:
    def __init__(self, clients: list[Client]) -> None:
        self._load = dict.fromkeys(clients, 0)  # requests in flight, for each server that is still there
        self._failures_in_a_row = dict.fromkeys(clients, 0)
        self._checking = asyncio.Lock()

    def __len__(self) -> int:
        return len(self._load)

    async def complete(self, request: Request) -> Completion:
        """Raises RequestFailed only if healthy servers failed every attempt."""
        failed_on: list[Client] = []
        while self._load:
            client = min(self._load, key=lambda each: (failed_on.count(each), self._load[each]))
            self._load[client] += 1
            try:
                completion = await client.complete(request)
                self._failures_in_a_row[client] = 0
                return completion
            except RequestFailed as error:
                self._failures_in_a_row[client] += 1
                if await self._still_there(client):
                    failed_on.append(client)
                    if len(failed_on) == _ATTEMPTS:
                        raise
                    log.warning("A request failed and is tried again: %s", error)
                    await asyncio.sleep(0.5 * len(failed_on))
            finally:
                if client in self._load:
                    self._load[client] -= 1
        raise EngineLost

    async def _still_there(self, client: Client) -> bool:
        async with self._checking:
            others_work = any(self._failures_in_a_row[each] == 0 for each in self._load)
            broken = others_work and self._failures_in_a_row[client] >= _BROKEN_AFTER
            if client in self._load and (broken or not await asyncio.to_thread(healthy, client.url)):
                del self._load[client]
                if self._load:
                    log.warning("Lost the engine at %s; its work moves to the others.", client.url)
        return client in self._load
