"""The part of vLLM's HTTP protocol that we use. Both backends speak it."""

import asyncio
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import httpx

from eagle3pipe.engine.handover import BadStates, take_states
from eagle3pipe.states import Layout, States
from eagle3pipe.system.redaction import as_quote
from eagle3pipe.system.units import counted

_LOCK_SECONDS = 120.0
# A server fills in what a request leaves out from its model's generation_config.json.
_NEUTRAL = {"top_k": -1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


class RequestFailed(Exception):
    """One request brought no usable result. The server may or may not be well."""

    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(reason)
        self.status = status  # of the reply, if one came

    @property
    def is_the_servers(self) -> bool:
        """Whether the fault is the server's, so that a restart may help. A bad request is not."""
        return isinstance(self, NoAnswer) or (self.status or 0) >= 500

    @property
    def lacks_route(self) -> bool:
        return self.status in (404, 405)


class NoAnswer(RequestFailed):
    """No reply came within engine.request_timeout."""


class NotReached(RequestFailed):
    """No connection was made, so the request itself cannot be to blame."""


class EmptyAnswer(RequestFailed):
    def __init__(self, reason: str) -> None:
        super().__init__(f"the engine ended the answer before its first token with {reason!r}")
        self.reason = reason


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int = 1  # 1 is a plain prefill
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    stop_token_ids: tuple[int, ...] = ()
    logprobs: int | None = None  # of this many candidates for each token


@dataclass(frozen=True)
class Completion:
    answer: list[int]
    cut_off: bool  # by max_tokens
    states: States  # of the prompt and of all of the answer but its last token
    logprobs: list[dict[int, float]]  # for each token of the answer; empty unless asked for and given


@dataclass(frozen=True)
class Answered:
    answer: list[int]
    accepted: list[int]  # draft tokens at each step, if the server speculates and reports them
    cut_off: bool  # by max_tokens
    server: str


def healthy(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", timeout=20, trust_env=False, verify=_tls(url)).status_code == 200
    except httpx.HTTPError:
        return False


def _tls(url: str) -> bool:
    """Loading certificates takes longer than a local request, so do it only where they are used."""
    return url.startswith("https:")


def _require_an_end(answer: list[int], reason: str) -> None:
    if reason not in ("stop", "length"):
        raise RequestFailed(
            f"the engine ended the answer after {counted(len(answer), 'token')} with {reason!r}"
        )
    if not answer:
        raise EmptyAnswer(reason)


class Client:
    def __init__(self, url: str, key: str | None, timeout: float, layout: Layout | None = None) -> None:
        self.url = url
        self.captures = layout is not None
        self.model: str | None = None  # to ask for; by default the first that the server lists
        self._layout = layout  # of the states, if the server captures them
        self._timeout = timeout
        self._http = httpx.AsyncClient(
            base_url=self.url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(timeout, connect=30),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,
            verify=_tls(url),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._http.aclose()

    async def tokenize(self, text: str) -> list[int]:
        reply = await self._ask_model("/tokenize", {"prompt": text, "add_special_tokens": False})
        return list(reply.get("tokens", []))

    async def prompt_tokens(self, text: str) -> list[int]:
        """As `tokenize`, from a server that offers only completions."""
        match await self._completions({"prompt": text, "max_tokens": 1, "add_special_tokens": False}):
            case {"choices": [{"prompt_token_ids": list(tokens)}, *_]}:
                return tokens
        raise RequestFailed("the reply has no token ids", 200)

    async def model_info(self) -> dict[str, Any]:
        """What SGLang tells of its model; empty if the server has no such route."""
        try:
            return await self._call("/model_info")
        except RequestFailed as error:
            if not error.lacks_route:
                raise
            return {}

    async def metrics(self) -> str:
        """In Prometheus' text format; empty if the server has no such route."""
        try:
            return (await self._send("/metrics")).text
        except RequestFailed as error:
            if error.status is None or error.is_the_servers:
                raise
            return ""

    async def describe(self) -> dict[str, Any]:
        """The model that the server offers: its `id` and, from vLLM, its `max_model_len`."""
        return (await self.models())[0]

    async def models(self) -> list[dict[str, Any]]:
        match await self._call("/v1/models"):
            case {"data": [{"id": _}, *_] as listed}:
                return [each for each in listed if isinstance(each, dict) and "id" in each]
        raise RequestFailed("/v1/models names no model", 200)

    async def answer(self, request: Request) -> Answered:
        """An ordinary completion from any server: without states, and without the request's seed.

        A seed makes vLLM take a slower sampler, and kills its CPU build if the prefill is split.
        """
        unseeded = {name: value for name, value in vars(request).items() if name != "seed"}
        reply = await self._completions(unseeded, **_NEUTRAL)
        match reply:
            case {"choices": [{"token_ids": list(answer), "finish_reason": reason} as choice, *_]}:
                if (choice.get("prompt_token_ids") or request.prompt) != request.prompt:
                    raise RequestFailed("the server has cut or changed the prompt", 200)
                _require_an_end(answer, reason)
                drafts = (reply.get("metrics") or {}).get("speculative_decoding") or {}
                return Answered(answer, drafts.get("per_step_accepted") or [], reason == "length", self.url)
        raise RequestFailed("the reply has no token ids", 200)

    async def complete(self, request: Request) -> Completion:
        """Generate an answer and capture its states in the same pass."""
        assert self._layout is not None
        reply = await self._completions(vars(request), kv_transfer_params={"include_output_tokens": True})
        try:
            choice = reply["choices"][0]
            answer = [int(token) for token in choice["token_ids"]]
            reason = choice["finish_reason"]
            logprobs = [
                {int(name.removeprefix("token_id:")): float(value) for name, value in candidates.items()}
                for candidates in (choice.get("logprobs") or {}).get("top_logprobs", [])
            ]
            path = Path(reply["kv_transfer_params"]["hidden_states_path"])
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise RequestFailed("the reply names no hidden states: is this an extraction server?") from error
        if path.suffix != ".safetensors":  # it is about to be deleted
            raise RequestFailed(f"the reply names {path}, which is not a file of hidden states")
        tokens = request.prompt + answer[:-1]
        timeout = min(self._timeout, _LOCK_SECONDS)
        try:
            states = await asyncio.to_thread(take_states, path, tokens, self._layout, timeout)
        except BadStates as error:
            raise RequestFailed(str(error)) from error
        _require_an_end(answer, reason)
        return Completion(answer, reason == "length", states, logprobs)

    async def _completions(self, asked: dict[str, Any], **more: Any) -> dict[str, Any]:
        as_ids = {"return_token_ids": True, "return_tokens_as_token_ids": True}
        return await self._ask_model("/v1/completions", asked | as_ids | more)

    async def _ask_model(self, route: str, body: dict[str, Any]) -> dict[str, Any]:
        if self.model is None:
            self.model = str((await self.describe())["id"])
        return await self._call(route, body | {"model": self.model})

    async def _call(self, route: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        response = await self._send(route, body)
        try:
            return dict(response.json())
        except (ValueError, TypeError) as error:
            raise RequestFailed(f"{route} gave no JSON object", response.status_code) from error

    async def _send(self, route: str, body: dict[str, Any] | None = None) -> httpx.Response:
        try:
            response = await self._http.request("GET" if body is None else "POST", route, json=body)
        except httpx.ReadTimeout as error:
            raise NoAnswer(f"no answer within engine.request_timeout ({self._timeout:.0f} s)") from error
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise NotReached(f"{route} failed: {error!r}") from error
        except httpx.HTTPError as error:
            raise RequestFailed(f"{route} failed: {error!r}") from error
        status = response.status_code
        if status != 200:  # the reply may repeat the prompt or our key
            raise RequestFailed(f"{route} answered {status}: {as_quote(response.text[:300])}", status)
        return response
