"""Listens to one request and its reply, adds the options for token ids, and takes out what those add."""

import json
import time
from collections.abc import Callable, Mapping
from functools import partial

from eagle3pipe.recorder.rows import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    Json,
    add_chunk,
    is_complete,
    rows_of,
)

_TOKEN_IDS, _RAW_MESSAGES = "return_token_ids", "enable_response_messages"
_INPUT_IDS, _OUTPUT_IDS = "return_input_ids_in_sglext", "return_output_ids_in_sglext"
# By recorded route. Each server ignores the other's options.
ID_OPTIONS = {
    CHAT: {_TOKEN_IDS, _INPUT_IDS, _OUTPUT_IDS},
    COMPLETIONS: {_TOKEN_IDS},
    RESPONSES: {_RAW_MESSAGES},
    MESSAGES: set(),
}
_AS_HEADER = {_INPUT_IDS: "x-sglext-return-input-ids", _OUTPUT_IDS: "x-sglext-return-output-ids"}
_ADDED_FIELDS = {
    _TOKEN_IDS: {"prompt_token_ids", "token_ids", "response_token_ids"},
    _RAW_MESSAGES: {"input_messages", "output_messages"},
    _INPUT_IDS: {"input_ids"},
    _OUTPUT_IDS: {"output_ids"},
}


class Tap:
    """Whatever it cannot understand passes unchanged, and costs only the row."""

    def __init__(self, route: str, body: bytes, headers: Mapping[str, str]) -> None:
        self._route = route
        self._body = body
        self._headers = headers
        self._began = time.time()
        self._request: Json = {}
        self._reply: Json = {}
        self._unreadable = False
        self.unfinished_line = b""
        self._after_removed_chunk = False
        self.added: set[str] = set()  # options that we add to the client's request
        self.refused: set[str] = set()
        try:
            self._request = {**json.loads(body)}
            self.added = _missing_options(route, self._request, headers)
        except Exception:
            self._unreadable = True
        self._unwanted = _unwanted_fields(self.added, self._request)

    @property
    def kind(self) -> tuple[str, bool]:
        """Requests of one kind take the same options."""
        return self._route, bool(self._request.get("stream"))

    def take_back(self, options: set[str]) -> None:
        """No longer add these options, which the server does not take."""
        self.refused |= options
        self.added -= options
        self._unwanted = _unwanted_fields(self.added, self._request)

    def request_body(self) -> bytes:
        if not self.added:
            return self._body
        return _as_json(self._request | dict.fromkeys(sorted(self.added), True))

    def pass_body(self, body: bytes) -> bytes:
        """Take note of an unstreamed reply, and return it as the client is to get it."""
        return self._pass_json(body, self._reply.update) or body

    def pass_events(self, data: bytes) -> bytes:
        """Take note of the next bytes of a stream, and return those for the client."""
        *lines, self.unfinished_line = (self.unfinished_line + data).split(b"\n")
        return b"".join(map(self._pass_line, lines))

    def _pass_line(self, line: bytes) -> bytes:
        ends_removed_chunk = self._after_removed_chunk and not line.strip()
        self._after_removed_chunk = False
        if ends_removed_chunk:
            return b""
        payload = line.removeprefix(b"data:").strip()
        if not line.startswith(b"data:") or payload in (b"", b"[DONE]"):
            return line + b"\n"
        shown = self._pass_json(payload, partial(add_chunk, self._reply))
        if not shown:
            self._after_removed_chunk = True
            return b""
        return line.replace(payload, shown) + b"\n"

    def _pass_json(self, text: bytes, note: Callable[[Json], None]) -> bytes:
        """Return a reply or chunk without what our options added. Empty, if they added all of it."""
        passed = text
        try:
            original = json.loads(text)
            shown = _without_fields(original, self._unwanted)
            if shown != original:
                passed = _as_json(shown) if shown else b""
            note(original)
        except Exception:
            self._unreadable = True
        return passed

    def rows(self) -> list[Json]:
        """Return the rows to record: none if the reply is incomplete. Raises if it cannot be read."""
        if self._unreadable:
            raise ValueError("the request or its reply is not what the API describes")
        if not is_complete(self._reply):
            return []
        times = {"began": round(self._began, 3), "ended": round(time.time(), 3)}
        return [times | row for row in rows_of(self._route, self._request, self._headers, self._reply)]


def _as_json(value: Json) -> bytes:
    """Written as the servers write it. Half of a surrogate pair becomes the escape that it came as."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def _missing_options(route: str, request: Json, headers: Mapping[str, str]) -> set[str]:
    """Return the options that the client has not set, and that can be added without changing its answer."""
    if route == COMPLETIONS and request.get("echo"):  # with ids, vLLM leaves the prompt out of the text
        return set()
    if request.get("background"):  # the client fetches the reply later, on another route
        return set()
    in_headers = {option for option, header in _AS_HEADER.items() if headers.get(header) == "1"}
    return {option for option in ID_OPTIONS[route] - in_headers if not request.get(option)}


def _unwanted_fields(added: set[str], request: Json) -> set[str]:
    """Return the fields that a reply has only because of the `added` options."""
    fields = {field for option in added for field in _ADDED_FIELDS[option]}
    if request.get("return_prompt_token_ids"):  # SGLang's option for the prompt alone
        fields.discard("prompt_token_ids")
    return fields


def _without_fields(reply: Json, unwanted: set[str]) -> Json | None:
    """Return a reply or chunk as the server would have sent it without our options, or None if not at all."""
    shown = _cleared(reply, unwanted)
    if reply.get("response"):  # an event of the Responses API
        shown["response"] = _cleared(reply["response"], unwanted)
    if reply.get("choices"):
        shown["choices"] = [_cleared(choice, unwanted) for choice in reply["choices"]]
    if reply.get("sglext"):
        shown["sglext"] = {name: value for name, value in reply["sglext"].items() if name not in unwanted}
        if not shown["sglext"]:
            del shown["sglext"]
    if shown != reply and _is_empty_chunk(shown):
        return None
    return shown


def _cleared(fields: Json, unwanted: set[str]) -> Json:
    if "matched_stop" in fields:  # SGLang's choices leave out what vLLM's set to null
        return {name: value for name, value in fields.items() if name not in unwanted}
    return fields | dict.fromkeys(unwanted & fields.keys())


def _is_empty_chunk(chunk: Json) -> bool:
    match chunk.get("choices"):
        case []:
            return not chunk.get("sglext") and not chunk.get("usage")
        case [{"delta": delta} as choice]:
            return not delta and not choice.get("finish_reason") and not choice.get("logprobs")
    return False
