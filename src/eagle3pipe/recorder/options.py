"""The request options that make vLLM and SGLang return token ids, and what they add to a reply."""

from collections.abc import Mapping
from typing import Any

Json = dict[str, Any]

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"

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


def missing_options(route: str, request: Json, headers: Mapping[str, str]) -> set[str]:
    """Return the options that the client has not set, and that can be added without changing its answer."""
    if route == COMPLETIONS and request.get("echo"):  # with ids, vLLM leaves the prompt out of the text
        return set()
    if request.get("background"):  # the client fetches the reply later, on another route
        return set()
    in_headers = {option for option, header in _AS_HEADER.items() if headers.get(header) == "1"}
    return {option for option in ID_OPTIONS[route] - in_headers if not request.get(option)}


def unwanted_fields(added: set[str], request: Json) -> set[str]:
    """Return the fields that a reply has only because of the `added` options."""
    fields = {field for option in added for field in _ADDED_FIELDS[option]}
    if request.get("return_prompt_token_ids"):  # SGLang's option for the prompt alone
        fields.discard("prompt_token_ids")
    return fields


def without_fields(reply: Json, unwanted: set[str]) -> Json | None:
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
