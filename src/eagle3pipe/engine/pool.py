"""One or several servers as one: a request goes to the least busy, and is tried again if it fails."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

from eagle3pipe.engine.client import Answered, Client, Completion, NoAnswer, Request, RequestFailed, healthy
from eagle3pipe.engine.concurrency import adaptive_limit
from eagle3pipe.system.errors import StageFailure

log = logging.getLogger(__name__)

Reply = TypeVar("Reply")
Limit = AbstractAsyncContextManager[Callable[[], int]]

ATTEMPTS = 3
_PAUSE_SECONDS = 0.5  # after a request's first failure
_BROKEN_AFTER = 20  # failures in a row, for a server that has others beside it


class EngineLost(Exception):
    """No server answers any more."""


class EngineStuck(EngineLost):
    """The last server still answers /health, but does no work. The text says what it fails at."""


class Pool:
    """Drops a server that is lost, and gives its work to the others.

    That policy lies in `_usable` and `_after_failure`, which a pool of the user's servers replaces.
    """

    def __init__(
        self, clients: list[Client], known_good: list[int], on_answer: Callable[[], None] = lambda: None
    ) -> None:
        self.in_flight = dict.fromkeys(clients, 0)  # requests, for each server that is still there
        self._failures_in_a_row = dict.fromkeys(clients, 0)
        self._known_good = Request(known_good)  # it tells a bad sample from a bad server
        self._on_answer = on_answer
        self._latest_loss = EngineLost()
        self._checking = asyncio.Lock()

    def limit(self, fixed: int | None, longest: int, on_tokens: Callable[[int], None]) -> Limit:
        """Return the limit on requests in flight, as `adaptive_limit` does."""
        return adaptive_limit(self.in_flight, fixed, longest, on_tokens)

    async def complete(self, request: Request) -> Completion:
        """Return an answer with its states. Raises RequestFailed only if the request may be to blame."""
        return await self._serve(lambda client: client.complete(request))

    async def answer(self, request: Request) -> Answered:
        """As `complete`, from servers that capture no states."""
        return await self._serve(lambda client: client.answer(request))

    async def require_working_servers(self) -> None:
        """After samples have failed: raise if the servers are to blame, and not the samples."""
        try:
            await self._serve(self._ask_known_good)
        except RequestFailed as error:
            if error.is_the_servers:
                raise EngineStuck(f"it fails on every sample ({error})") from error
            raise StageFailure(f"The engine fails on every sample: {error}.") from error

    async def _ask_known_good(self, client: Client) -> None:
        ask = client.complete if client.captures else client.answer
        await ask(self._known_good)

    async def _serve(self, ask: Callable[[Client], Awaitable[Reply]]) -> Reply:
        failed_on: list[Client] = []
        while True:
            client = min(await self._usable(), key=lambda each: (failed_on.count(each), self.in_flight[each]))
            self.in_flight[client] += 1
            try:
                reply = await ask(client)
                self._after_answer(client)
                return reply
            except RequestFailed as error:
                self._failures_in_a_row[client] += 1
                await self._after_failure(client, error, failed_on)
            finally:
                if client in self.in_flight:
                    self.in_flight[client] -= 1

    def _after_answer(self, client: Client) -> None:
        self._failures_in_a_row[client] = 0
        self._on_answer()

    async def _usable(self) -> list[Client]:
        """Return the servers that can take a request now, at least one."""
        if not self.in_flight:
            raise self._latest_loss
        return list(self.in_flight)

    async def _after_failure(self, client: Client, error: RequestFailed, failed_on: list[Client]) -> None:
        """Deal with the server. Add it to `failed_on` if the request may be to blame; raise to give up."""
        async with self._checking:
            if client not in self.in_flight:
                return
            if loss := await self._loss_of(client, error):
                self._latest_loss = loss
                del self.in_flight[client]
                if self.in_flight:
                    log.warning("Lost the engine at %s; its work moves to the others.", client.url)
                return
        failed_on.append(client)
        if len(failed_on) == ATTEMPTS:
            raise error
        log.warning("A request failed and is tried again: %s", error)
        await asyncio.sleep(_PAUSE_SECONDS * len(failed_on))

    async def _loss_of(self, client: Client, error: RequestFailed) -> EngineLost | None:
        others_work = any(self._failures_in_a_row[each] == 0 for each in self.in_flight)
        broken = others_work and self._failures_in_a_row[client] >= _BROKEN_AFTER
        if broken or not await asyncio.to_thread(healthy, client.url):
            return EngineLost()
        if isinstance(error, NoAnswer):
            try:
                await self._ask_known_good(client)
                self._on_answer()
            except NoAnswer as silence:
                return EngineStuck(f"it answers /health, but no request ({silence})")
            except RequestFailed as failure:
                log.debug("The engine answers, though with an error: %s", failure)
        return None
