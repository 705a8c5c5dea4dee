"""One or several servers as one: work goes to whichever is free, and failed requests are tried again."""

import asyncio
import logging

from eagle3pipe.engine.client import Client, Completion, Request, RequestFailed, healthy

log = logging.getLogger(__name__)

_ATTEMPTS = 3


class EngineLost(Exception):
    """No server answers any more."""


class Pool:
    def __init__(self, clients: list[Client]) -> None:
        self._load = dict.fromkeys(clients, 0)  # requests in flight, for each server that is still there
        self._checking = asyncio.Lock()

    def __len__(self) -> int:
        return len(self._load)

    async def complete(self, request: Request) -> Completion:
        """Raises RequestFailed only if healthy servers failed every attempt."""
        failures = 0
        while self._load:
            client = min(self._load, key=self._load.__getitem__)
            self._load[client] += 1
            try:
                return await client.complete(request)
            except RequestFailed as error:
                if await self._still_there(client):
                    failures += 1
                    if failures == _ATTEMPTS:
                        raise
                    log.warning("A request failed and is tried again: %s", error)
                    await asyncio.sleep(0.5 * failures)
            finally:
                if client in self._load:
                    self._load[client] -= 1
        raise EngineLost

    async def _still_there(self, client: Client) -> bool:
        async with self._checking:
            if client in self._load and not await asyncio.to_thread(healthy, client.url):
                del self._load[client]
                if self._load:
                    log.warning("Lost the engine at %s; its work moves to the others.", client.url)
        return client in self._load
