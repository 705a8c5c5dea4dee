"""The part of vLLM's HTTP protocol that extraction uses. Both backends speak it."""

import asyncio
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from eagle3pipe.engine.handover import BadStates, States, take_states

_LOCK_SECONDS = 120.0


class RequestFailed(Exception):
    """One request brought no usable result. The server may or may not be well."""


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


def healthy(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", timeout=20, trust_env=False, verify=_tls(url)).status_code == 200
    except httpx.HTTPError:
        return False


def _tls(url: str) -> bool:
    """Loading certificates takes longer than a local request, so do it only where they are used."""
    return url.startswith("https:")


class Client:
    def __init__(self, url: str, key: str | None, hidden_size: int, timeout: float) -> None:
        self.url = url
        self._hidden_size = hidden_size
        self._timeout = timeout
        self._model: str | None = None
        self._http = httpx.AsyncClient(
            base_url=self.url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(timeout, connect=30),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,
            verify=_tls(url),
        )

    async def close(self) -> None:
        await self._http.aclose()

    async def tokenize(self, text: str) -> list[int]:
        body = {"model": await self.model(), "prompt": text, "add_special_tokens": False}
        return list((await self._call("/tokenize", body)).get("tokens", []))

    async def model(self) -> str:
        if self._model is None:
            self._model = str((await self._call("/v1/models"))["data"][0]["id"])
        return self._model

    async def complete(self, request: Request) -> Completion:
        """Generate an answer and capture its states in the same pass."""
        body = {
            **vars(request),
            "model": await self.model(),
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "kv_transfer_params": {"include_output_tokens": True},
        }
        reply = await self._call("/v1/completions", body)
        try:
            choice = reply["choices"][0]
            answer, reason = [int(token) for token in choice["token_ids"]], choice["finish_reason"]
            logprobs = [
                {int(name.removeprefix("token_id:")): float(value) for name, value in candidates.items()}
                for candidates in (choice.get("logprobs") or {}).get("top_logprobs", [])
            ]
            path = Path(reply["kv_transfer_params"]["hidden_states_path"])
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise RequestFailed("the reply names no hidden states: is this an extraction server?") from error
        if path.suffix != ".safetensors":  # it is about to be deleted
            raise RequestFailed(f"the reply names {path}, which is not a file of hidden states")
        tokens, patience = request.prompt + answer[:-1], min(self._timeout, _LOCK_SECONDS)
        try:
            states = await asyncio.to_thread(take_states, path, tokens, self._hidden_size, patience)
        except BadStates as error:
            raise RequestFailed(str(error)) from error
        if not answer or reason not in ("stop", "length"):
            raise RequestFailed(f"the engine ended the answer after {len(answer)} tokens with {reason!r}")
        return Completion(answer, reason == "length", states, logprobs)

    async def _call(self, route: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        try:
            response = await self._http.request("GET" if body is None else "POST", route, json=body)
            if response.status_code != 200:
                raise RequestFailed(f"{route} answered {response.status_code}: {response.text[:300]}")
            return dict(response.json())
        except httpx.ReadTimeout as error:
            raise RequestFailed(f"no answer within engine.request_timeout ({self._timeout:.0f} s)") from error
        except (httpx.HTTPError, ValueError, TypeError) as error:
            raise RequestFailed(f"{route} failed: {error!r}") from error
