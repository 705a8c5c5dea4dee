"""The servers of `engine.answer_urls` as one. They serve other traffic too, and we never stop them.

Unlike a `Pool`, it gives up on no server: one that is busy gets a pause, and one that is down is waited for
and then examined again, since it may have come back with another model.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from eagle3pipe.engine.answer_server import ServedModel, TokenizerProbe, examine
from eagle3pipe.engine.client import Answered, Client, NotReached, Request, RequestFailed
from eagle3pipe.system.errors import Refusal, one_line

log = logging.getLogger(__name__)

_ATTEMPTS = 3
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0
_LOOK_SECONDS = 0.05  # for a free server
_QUIET_SECONDS = 600  # between two warnings about one server
_BUSY = (429, 503)
_BAD_REQUEST = (200, 400, 413, 422)


@dataclass(eq=False)
class _Server:
    client: Client
    model: ServedModel | None = None  # as it was first seen
    in_doubt: bool = True  # it must be examined before its next request
    examination: asyncio.Task[None] | None = None
    load: int = 0
    pause: float = 0  # the latest; it doubles until an answer comes
    paused_until: float = 0
    quiet_until: float = 0  # no further warning about it before then


class AnswerPool:
    def __init__(
        self,
        clients: list[Client],
        concurrency: int,
        model_path: str,
        probe: TokenizerProbe,
        on_answer: Callable[[], None] = lambda: None,
    ) -> None:
        self._servers = [_Server(client) for client in clients]
        self._concurrency, self._model_path, self._probe = concurrency, model_path, probe
        self._on_answer = on_answer
        self.trouble = ""  # the latest failure, if no answer has come since

    async def __aenter__(self) -> "AnswerPool":
        return self

    async def __aexit__(self, *_: object) -> None:
        examinations = [each.examination for each in self._servers if each.examination]
        for task in examinations:
            task.cancel()
        await asyncio.gather(*examinations, return_exceptions=True)

    def limit(self) -> int:
        return self._concurrency * len(self._servers)

    async def require_an_answer(self) -> None:
        await self.answer(Request(self._probe[1]))

    async def answer(self, request: Request) -> Answered:
        """Raises RequestFailed if the request is to blame, and Refusal for a wrong server."""
        failed_on: list[_Server] = []
        while True:
            server = await self._free_server(failed_on)
            server.load += 1
            try:
                return await self._whole_answer(server, request)
            except RequestFailed as error:
                if error.status not in _BAD_REQUEST:
                    server.in_doubt |= error.status != 429
                    self._pause(server, error)
                if error.status in _BUSY or isinstance(error, NotReached):
                    continue
                failed_on.append(server)  # also a lost connection: this request may be what crashes it
                refused_by_all = error.status in _BAD_REQUEST and len(failed_on) >= len(self._servers)
                if refused_by_all or len(failed_on) == _ATTEMPTS:
                    raise RequestFailed(f"{server.client.url}: {error}", error.status) from error
            finally:
                server.load -= 1

    async def _whole_answer(self, server: _Server, request: Request) -> Answered:
        """If a server cuts answers at a limit of its own, it is asked to continue them."""
        model = server.model
        assert model is not None
        answer: list[int] = []
        cut_off = True
        while cut_off and (most := request.max_tokens - len(answer)) > 0:
            prompt = request.prompt + answer
            if model.context and (most := min(most, model.context - model.reserve - len(prompt))) < 1:
                raise RequestFailed(f"its context of {model.context} tokens is too short", 400)
            reply = await server.client.answer(replace(request, prompt=prompt, max_tokens=most))
            server.pause, self.trouble = 0, ""
            self._on_answer()
            tokens = reply.answer[:most]  # a draft's last step may go beyond the limit or the stop token
            stop = next((n for n, token in enumerate(tokens, 1) if token in request.stop_token_ids), None)
            answer += tokens[:stop]
            cut_off = stop is None and (reply.cut_off or len(reply.answer) > most)
        return Answered(answer, [], cut_off, f"{server.client.url} ({model.source})")

    async def _free_server(self, failed_on: list[_Server]) -> _Server:
        while not (free := list(filter(self._is_free, self._servers))):
            await asyncio.sleep(_LOOK_SECONDS)
        return min(free, key=lambda each: (failed_on.count(each), each.load))

    def _is_free(self, server: _Server) -> bool:
        """Starts an examination that is due, and raises its refusal."""
        if server.examination and server.examination.done():
            server.examination.result()
            server.examination = None
        if server.examination or time.monotonic() < server.paused_until:
            return False
        if server.in_doubt:
            server.examination = asyncio.create_task(self._examine(server))
        return not server.in_doubt and server.load < self._concurrency

    async def _examine(self, server: _Server) -> None:
        try:
            model = await examine(server.client, self._model_path, self._probe, bool(server.model))
        except RequestFailed as error:
            return self._pause(server, error)
        if server.model and server.model.source != model.source:
            raise Refusal(
                f"{server.client.url} served {server.model.source}, and now serves {model.source}.",
                f"If that is {self._model_path} too, repeat the command. The answers so far are kept.",
            )
        server.model, server.in_doubt = model, False

    def _pause(self, server: _Server, error: RequestFailed) -> None:
        now, self.trouble = time.monotonic(), f"{server.client.url}: {one_line(error)}"
        if now >= server.paused_until:  # requests that fail together count once
            server.pause = min(max(2 * server.pause, _FIRST_PAUSE), _LONGEST_PAUSE)
            server.paused_until = now + server.pause
        if now >= server.quiet_until:
            server.quiet_until = now + _QUIET_SECONDS
            log.warning("%s. It is asked again after a pause.", self.trouble)
