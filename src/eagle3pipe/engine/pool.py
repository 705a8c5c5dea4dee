"""One or several servers as one: work goes to whichever is free, and failed requests are tried again."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

from eagle3pipe.engine.client import Answered, Client, Completion, NoAnswer, Request, RequestFailed, healthy
from eagle3pipe.system.errors import StageFailure

log = logging.getLogger(__name__)

T = TypeVar("T")

FAILURES_IN_A_ROW = 20  # of samples; then a prompt that is known to work tells whether a server is to blame
_ATTEMPTS = 3
_PAUSE_SECONDS = 0.5  # after a request's first failure
_BROKEN_AFTER = 20  # failures in a row, for a server that has others beside it


class EngineLost(Exception):
    """No server answers any more."""


class EngineStuck(EngineLost):
    """The last server still answers /health, but does no work. The text says what it fails at."""


class Pool:
    def __init__(
        self, clients: list[Client], known_good: list[int], on_answer: Callable[[], None] = lambda: None
    ) -> None:
        self._known_good = Request(known_good)  # it tells a bad sample from a bad server
        self._on_answer = on_answer
        self._loss = EngineLost()
        self._load = dict.fromkeys(clients, 0)  # requests in flight, for each server that is still there
        self._failures_in_a_row = dict.fromkeys(clients, 0)
        self._checking = asyncio.Lock()

    def __len__(self) -> int:
        return len(self._load)

    @property
    def in_flight(self) -> Mapping[Client, int]:
        """A live view, for each server that is still there."""
        return self._load

    async def complete(self, request: Request) -> Completion:
        return await self._serve(lambda client: client.complete(request))

    async def answer(self, request: Request) -> Answered:
        """From servers that capture no states."""
        return await self._serve(lambda client: client.answer(request))

    async def _serve(self, ask: Callable[[Client], Awaitable[T]]) -> T:
        """Raises RequestFailed only if healthy servers failed every attempt."""
        failed_on: list[Client] = []
        while self._load:
            client = min(self._load, key=lambda each: (failed_on.count(each), self._load[each]))
            self._load[client] += 1
            try:
                reply = await ask(client)
                self._failures_in_a_row[client] = 0
                self._on_answer()
                return reply
            except RequestFailed as error:
                self._failures_in_a_row[client] += 1
                if await self._still_there(client, error):
                    failed_on.append(client)
                    if len(failed_on) == _ATTEMPTS:
                        raise
                    log.warning("A request failed and is tried again: %s", error)
                    await asyncio.sleep(_PAUSE_SECONDS * len(failed_on))
            finally:
                if client in self._load:
                    self._load[client] -= 1
        raise self._loss

    async def require_an_answer(self) -> None:
        """Raises RequestFailed if the servers fail even on a prompt that is known to work."""
        await self._serve(self._ask_known_good)

    async def _ask_known_good(self, client: Client) -> None:
        await (client.complete if client.captures else client.answer)(self._known_good)

    async def _still_there(self, client: Client, error: RequestFailed) -> bool:
        async with self._checking:
            if client in self._load and (loss := await self._loss_of(client, error)):
                self._loss = loss
                del self._load[client]
                if self._load:
                    log.warning("Lost the engine at %s; its work moves to the others.", client.url)
        return client in self._load

    async def _loss_of(self, client: Client, error: RequestFailed) -> EngineLost | None:
        others_work = any(self._failures_in_a_row[each] == 0 for each in self._load)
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


async def require_soundness(require_an_answer: Callable[[], Awaitable[None]]) -> None:
    """After samples have failed: raises if the servers are to blame, and not the samples."""
    try:
        await require_an_answer()
    except RequestFailed as error:
        if error.is_the_servers:
            raise EngineStuck(f"it fails on every sample ({error})") from error
        raise StageFailure(f"The engine fails on every sample: {error}.") from error
