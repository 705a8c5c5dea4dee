"""The user's running servers in `engine.answer_urls`: examining one, and having them write answers."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Self

from eagle3pipe.engine.client import Answered, Client, EmptyAnswer, NotReached, Request, RequestFailed
from eagle3pipe.engine.pool import ATTEMPTS, Limit, Pool
from eagle3pipe.system.errors import Refusal, one_line
from eagle3pipe.system.files import fingerprint
from eagle3pipe.system.redaction import hide

log = logging.getLogger(__name__)

TokenizerProbe = tuple[str, list[int]]  # a text with chat markers, and the run's ids for it

_OWN_ADDRESS = "Give the address of the vLLM or SGLang server itself in engine.answer_urls."
_SGLANG_RESERVE = 64  # tokens of its context that it may keep for a draft
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0
_POLL_SECONDS = 0.05  # for a free server
_QUIET_SECONDS = 600  # between two warnings about one server
_BUSY = (429, 503)
_BAD_REQUEST = (200, 400, 413, 422)


@dataclass(frozen=True)
class ServedModel:
    name: str  # for the `model` field of a request
    source: str  # the folder or hub id that it was loaded from, if the server tells; else the name
    context: int | None
    reserve: int = 0  # tokens of the context that a request cannot use
    architectures: list[str] = field(default_factory=list)  # only SGLang tells


def server_name(url: str) -> str:
    """What is stored with a server's answers. A short hash tells apart the servers behind one gateway."""
    return url if hide(url) == url else f"{hide(url)}{fingerprint(url)[:4]}"


def is_named_after(source: str, model_path: str) -> bool:
    """Whether a folder or hub id has the model's name in it, as `nvidia/Kimi-K2.5-NVFP4` has Kimi-K2.5."""

    def plain(text: str) -> str:
        return "".join(filter(str.isalnum, text.lower()))

    parts = model_path.rstrip("/").split("/snapshots/")[0].replace("--", "/").split("/")
    return plain(parts[-1]) in plain(source)


async def examine(
    client: Client, model_path: str, probe: TokenizerProbe, has_worked: bool = False
) -> ServedModel:
    """Find the model and point the client at it. Raises Refusal, or RequestFailed where waiting may help.

    A server that `has_worked` is waited for whatever it replies: it may be restarting behind a gateway.
    """
    try:
        model = await _find_model(client, model_path)
        client.model = model.name
        await _check_tokenizer(client, probe)
        await _try_an_answer(client, probe[1])
    except RequestFailed as error:
        if error.status in (401, 403):
            fix = "Set VLLM_API_KEY to the key that it was started with."
            raise Refusal(f"{client.url} refuses our key.", fix) from None
        if has_worked or error.status in (None, 408, 429) or error.is_the_servers:
            raise
        raise Refusal(
            f"{client.url} cannot write answers: {one_line(error)}.",
            f"{_OWN_ADDRESS} Its /v1/completions must know `return_token_ids`; upgrade it if it does not.",
        ) from None
    return model


async def _find_model(client: Client, model_path: str) -> ServedModel:
    """Entries with a `parent` are LoRA adapters, and those with the same `root` are names of one model."""
    cards: dict[str, dict[str, Any]] = {}
    for each in await client.models():
        if not each.get("parent"):
            cards.setdefault(str(each.get("root") or each["id"]), each)
    found = [source for source in cards if len(cards) == 1 or is_named_after(source, model_path)]
    if len(found) != 1:
        raise Refusal(
            f"{client.url} lists {len(cards)} models ({one_line(', '.join(cards), 200)}), and their names do "
            f"not tell which is {model_path}.",
            _OWN_ADDRESS,
        )
    card = cards[found[0]]
    name = str(card["id"])
    context = card["max_model_len"] if isinstance(card.get("max_model_len"), int) else None
    if card.get("owned_by") != "sglang":
        return ServedModel(name, found[0], context)
    info = await client.model_info()
    source = str(info.get("model_path") or name)
    return ServedModel(name, source, context, _SGLANG_RESERVE, info.get("architectures") or [])


async def _check_tokenizer(client: Client, probe: TokenizerProbe) -> None:
    text, ours = probe
    try:
        theirs = await client.tokenize(text)
    except RequestFailed as error:
        if not error.lacks_route:  # a gateway may pass on only the routes below /v1
            raise
        theirs = (await client.prompt_tokens(text))[-len(ours) :]  # SGLang puts a start token before them
    if theirs != ours:
        raise Refusal(
            f"{client.url} tokenizes {text!r} as {theirs}, and the run's tokenizer as {ours}.",
            "Give a server of the model in model.path, with the same tokenizer.",
        )


async def _try_an_answer(client: Client, prompt: list[int]) -> None:
    """The second request stops at the first one's token, and must still give that token."""
    first = await client.answer(Request(prompt, 2))
    try:
        await client.answer(Request(prompt, 2, stop_token_ids=(first.answer[0],)))
    except EmptyAnswer as empty:
        if empty.reason != "stop":
            raise
        raise Refusal(
            f"{client.url} leaves out the token that ends an answer, which a draft has to learn.",
            _OWN_ADDRESS,
        ) from None


@dataclass
class _Server:
    recovery: asyncio.Task[None]  # it gets no request until this is done
    model: ServedModel | None = None
    needs_examining: bool = True
    pause: float = 0  # the next; it doubles until an answer comes
    quiet_until: float = 0  # no further warning about it before then


class AnswerPool(Pool):
    """A pool that gives up on no server. Use it in `async with`, which also closes its clients.

    A busy server gets a pause. One that is down is waited for, and then examined again, since it may have
    come back with another model. That raises Refusal.
    """

    def __init__(
        self,
        clients: list[Client],
        concurrency: int,
        model_path: str,
        probe: TokenizerProbe,
        on_answer: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(clients, probe[1], on_answer)
        self.latest_failure = ""  # if no answer has come since
        self._concurrency = concurrency
        self._model_path = model_path
        self._probe = probe

    async def __aenter__(self) -> Self:
        self._servers = {each: _Server(asyncio.create_task(self._recover(each))) for each in self.in_flight}
        return self

    async def __aexit__(self, *_: object) -> None:
        for client, server in self._servers.items():
            server.recovery.cancel()
            await asyncio.gather(server.recovery, client.close(), return_exceptions=True)

    def limit(self, *_: object) -> Limit:
        """It is fixed, since their metrics count other traffic too."""
        return nullcontext(lambda: self._concurrency * len(self._servers))

    async def answer(self, request: Request) -> Answered:
        return await self._serve(lambda client: self._whole_answer(client, request))

    async def _whole_answer(self, client: Client, request: Request) -> Answered:
        """If a server cuts answers at a limit of its own, it is asked to continue them."""
        model = self._servers[client].model
        assert model is not None
        answer: list[int] = []
        cut_off = True
        while cut_off and len(answer) < request.max_tokens:
            prompt = request.prompt + answer
            most = request.max_tokens - len(answer)
            if model.context:
                most = min(most, model.context - model.reserve - len(prompt))
            if most < 1:
                raise RequestFailed(f"its context of {model.context} tokens is too short", 400)
            reply = await client.answer(replace(request, prompt=prompt, max_tokens=most))
            self._after_answer(client)
            cut_off = reply.cut_off or len(reply.answer) > most
            for token in reply.answer[:most]:  # a draft's last step may go beyond the limit or the stop token
                answer.append(token)
                if token in request.stop_token_ids:
                    cut_off = False
                    break
        return Answered(answer, [], cut_off, f"{server_name(client.url)} ({model.source})")

    def _after_answer(self, client: Client) -> None:
        super()._after_answer(client)
        self._servers[client].pause = _FIRST_PAUSE
        self.latest_failure = ""

    async def _usable(self) -> list[Client]:
        while True:
            ready = [client for client, server in self._servers.items() if server.recovery.done()]
            for client in ready:
                self._servers[client].recovery.result()  # raises the refusal of a wrong server
            if free := [client for client in ready if self.in_flight[client] < self._concurrency]:
                return free
            await asyncio.sleep(_POLL_SECONDS)

    async def _after_failure(self, client: Client, error: RequestFailed, failed_on: list[Client]) -> None:
        server = self._servers[client]
        if error.status not in _BAD_REQUEST:
            self._warn(client, error)
            if error.status != 429:
                server.needs_examining = True
            if server.recovery.done():  # so requests that fail together count once
                server.recovery.result()
                server.recovery = asyncio.create_task(self._recover(client))
        if error.status in _BUSY or isinstance(error, NotReached):
            return
        failed_on.append(client)  # also a lost connection: this request may be what crashes it
        refused_by_all = error.status in _BAD_REQUEST and len(failed_on) >= len(self._servers)
        if refused_by_all or len(failed_on) == ATTEMPTS:
            raise RequestFailed(f"{client.url}: {error}", error.status) from error

    async def _recover(self, client: Client) -> None:
        """Return once the server has had its pause, and has passed an examination if it needs one."""
        server = self._servers[client]
        while True:
            await asyncio.sleep(server.pause)
            server.pause = min(max(2 * server.pause, _FIRST_PAUSE), _LONGEST_PAUSE)
            if not server.needs_examining:
                return
            try:
                model = await examine(client, self._model_path, self._probe, has_worked=bool(server.model))
                break
            except RequestFailed as error:
                self._warn(client, error)
        if server.model and server.model.source != model.source:
            raise Refusal(
                f"{client.url} served {server.model.source}, and now serves {model.source}.",
                f"If that is {self._model_path} too, repeat the command. The answers so far are kept.",
            )
        server.model = model
        server.needs_examining = False

    def _warn(self, client: Client, error: RequestFailed) -> None:
        self.latest_failure = f"{client.url}: {one_line(error)}"
        server = self._servers[client]
        if time.monotonic() >= server.quiet_until:
            server.quiet_until = time.monotonic() + _QUIET_SECONDS
            log.warning("%s. It is asked again after a pause.", self.latest_failure)
