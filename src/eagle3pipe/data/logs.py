"""The request and the response in a row of a log, however they are wrapped.

Loggers differ in their envelopes far more than the APIs do in what is inside. So both are searched for by
their own keys, in a row's objects and in objects that it holds as JSON text.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

from eagle3pipe.data.columns import (
    ROLE_KEYS,
    USUAL_NAMES,
    along,
    by_plain_name,
    first_of,
    is_blank,
    opened,
    plain_name,
)
from eagle3pipe.replies import SESSION_FIELDS
from eagle3pipe.settings.data import RowPart

Fields = dict[str, Any]

_DEPTH = 3
_PROMPTS = (*USUAL_NAMES["messages"], *USUAL_NAMES["prompt"], *USUAL_NAMES["context"])
_ABOUT_RESPONSE = re.compile(r"^(raw_|llm_|api_|model_)?(resp|res$|result|output|completion|reply|answer)")
_ENDINGS = ("finish_reason", "stop_reason", "done_reason", "status")
_UNFINISHED = {
    *("length", "max_tokens", "model_context_window_exceeded", "incomplete", "stop_sequence"),
    *("abort", "error", "content_filter", "safety", "recitation"),
}
_OPTIONS = ("extra_body", "model_parameters", "optional_params", "config", "generation_config")
_SWITCHES = {  # of thinking: where each API has it, and the values that turn it off
    "chat_template_kwargs.thinking": (False,),
    "chat_template_kwargs.enable_thinking": (False,),
    "enable_thinking": (False,),
    "thinking.type": ("disabled",),
    "thinking": (False,),
    "reasoning.enabled": (False,),
    "reasoning.effort": ("none",),
    "reasoning_effort": ("none",),
    "thinking_config.thinking_budget": (0,),
}
_AMONG_OPTIONS = {"tools", "system_instruction", *(path.partition(".")[0] for path in _SWITCHES)}


@dataclass(frozen=True)
class Response:
    entries: list[Any]  # a message, or the items that make one
    cut: bool
    whole: Fields  # with its other choices and all else


@dataclass(frozen=True)
class Exchange:
    fields: Fields  # the row's columns, with those of its request among them
    response: Response | None
    cut: bool  # the answer ended at a limit
    logged: bool  # the row is a request that was really served
    failed: bool  # the server gave an error in place of a response


def is_cut(fields: Mapping[str, Any]) -> bool:
    return any(
        str(fields[key]).lower().rpartition(".")[2] in _UNFINISHED for key in _ENDINGS if key in fields
    )


def read_exchange(row: Fields, named: Mapping[RowPart, str]) -> Exchange:
    """Find the request and the response in a row.

    `named` is data.columns. The value at a dotted path becomes a column of that name.
    """
    top = by_plain_name(row)
    names = {part: plain_name(name) for part, name in named.items()}
    ways = {part: [top, top[name]] if name in top else along(top, name) for part, name in names.items()}
    given = {names[part]: way[-1] for part, way in ways.items() if way}
    if way := ways.get("messages") or ways.get("prompt"):
        inner = _find_request({"": way[-1]}) if ways.get("messages") else None
        request = inner or (way[-2] if isinstance(way[-2], dict) and way[-2] is not top else None)
        if inner:
            given[names["messages"]] = first_of(inner, ("messages", "contents", "input"))
    else:
        request = _unnamed_request(top)
    if "answer" in ways:
        response = _find_response({"choices": ways["answer"][-1]}) if ways["answer"] else None
    else:
        response = _unnamed_response(top, beside_request=bool(request))
    logged = bool(request or response)
    if request:  # the envelope's own `input` or `user` is no prompt
        top = {name: value for name, value in top.items() if name not in _PROMPTS}
    fields = _in_usual_columns(top | (request or {}), logged) | given
    holders = [top, *(each for each in ways.get("answer", []) if isinstance(each, dict))]
    holders += _objects(top) if response else []
    cut = any(map(is_cut, holders)) or bool(response and response.cut)
    return Exchange(fields, response, cut, logged, not response and _failed(top, logged))


def _has_plain_prompt(row: Fields) -> bool:
    """Whether the prompt is plain text. It may then quote a request without the row being a log."""
    prompts = (row.get(name) for name in USUAL_NAMES["prompt"] if name != "user")
    is_text = any(isinstance(prompt, str) and prompt.strip() for prompt in prompts)
    return is_text and not _has_text(row, USUAL_NAMES["messages"])


def _unnamed_request(row: Fields) -> Fields | None:
    filled = {name: row[name] for name in _PROMPTS if name != "user" and not is_blank(row.get(name))}
    return None if _has_plain_prompt(row) or _has_text(filled, _PROMPTS) else _find_request(filled or row)


def _unnamed_response(row: Fields, beside_request: bool) -> Response | None:
    """Find a response that data.columns does not name.

    Without a request beside it, only columns named like one are searched: others may hold a judge's response.
    """
    if (flat := _response(row)) or _has_text(row, USUAL_NAMES["answer"]):
        return flat
    names = [name for name in row if beside_request or _ABOUT_RESPONSE.search(name)]
    plain = _has_plain_prompt(row)
    return _find_response({name: row[name] for name in names if not (plain and isinstance(row[name], str))})


def _failed(row: Fields, logged: bool) -> bool:
    """Whether the server answered with an error. In a dataset, an error's text may be a real answer."""
    answer = first_of(row, USUAL_NAMES["answer"])
    body = (_as_object(answer) if logged or isinstance(answer, dict) else None) or {}
    codes = [each.get("status_code") or each.get("status") for each in (row, body) if logged]
    is_error = bool(body.get("error") or body.get("object") == "error" or body.keys() == {"detail"})
    return is_error or any(str(code).isdecimal() and str(code)[0] in "45" for code in codes)


def thinking_of(fields: Fields) -> bool | None:
    """Whether the request turns thinking on or off. None leaves it to the model, as an effort does."""
    for path, off in _SWITCHES.items():
        if path.partition(".")[0] in fields and (way := along(fields, path)):
            if way[-1] in off:
                return False
            if way[-1] is True or way[-1] == "enabled":
                return True
    return None


def session_of(fields: Fields) -> str | None:
    for holder in filter(None, [fields, _as_object(fields.get("metadata"))]):
        if isinstance(name := first_of(holder, SESSION_FIELDS), str | int) and not is_blank(name):
            return str(name)
    return None


def _in_usual_columns(fields: Fields, logged: bool) -> Fields:
    for options in filter(None, (_as_object(fields.get(name)) for name in _OPTIONS)):
        fields |= {
            name: options[name] for name in _AMONG_OPTIONS & options.keys() if is_blank(fields.get(name))
        }
    contents = opened(fields.get("contents"))
    if _has_parts(contents) and is_blank(fields.get("messages")):
        fields["messages"] = contents
    elif logged and isinstance(contents, str):
        fields.setdefault("input", contents)
    if "input" in fields and (logged or ("model" in fields and "assistant" not in fields)):
        fields.pop("user", None)  # there it names whoever sent the request
    instructions = fields.get("instructions")
    system = fields.get("system_instruction") or (instructions if isinstance(instructions, str) else None)
    if system and is_blank(first_of(fields, USUAL_NAMES["system"])):
        fields["system"] = system
    return fields


def _as_object(value: object) -> Fields | None:
    value = opened(value)
    return {plain_name(key): entry for key, entry in value.items()} if isinstance(value, dict) else None


def _has_text(fields: Fields, names: tuple[str, ...]) -> bool:
    """Whether one of these columns holds content, and not just another envelope."""
    values = (fields[name] for name in names if name in fields and name != "user")
    return any(not is_blank(value) and not _is_envelope(opened(value)) for value in values)


def _is_envelope(value: object) -> bool:
    """Whether it is an object that is neither a message nor a conversation's speakers and texts."""
    return isinstance(value, dict) and ("stop_reason" in value or value.keys().isdisjoint(ROLE_KEYS))


def _has_parts(contents: object) -> bool:
    first = contents[0] if isinstance(contents, list) and contents else contents
    return isinstance(first, dict) and "parts" in first


def _objects(fields: Fields) -> Iterator[Fields]:
    """The objects nested in a row, the shallowest first."""
    level = [fields]
    for _ in range(_DEPTH):
        level = [found for each in level for value in each.values() if (found := _as_object(value))]
        yield from level


def _find_request(row: Fields) -> Fields | None:
    """The nested object that is a request. An `input` counts only beside a `model` or in a `request`."""
    found = list(_objects(row))
    listing = (
        each
        for each in found
        if isinstance(opened(each.get("messages")), list) or _has_parts(each.get("contents"))
    )
    named = filter(None, (_as_object(row.get(name)) for name in ("request", "body")))
    others = chain(named, (each for each in found if "model" in each))
    return next(chain(listing, (each for each in others if _has_text(each, ("input", "contents")))), None)


def _find_response(row: Fields) -> Response | None:
    return next(filter(None, map(_response, chain([row], _objects(row)))), None)


def _response(fields: Fields) -> Response | None:
    listed = opened(first_of(fields, ("choices", "candidates")))
    choice = (_as_object(listed[0]) if isinstance(listed, list) and listed else None) or fields
    output, message, content = opened(fields.get("output")), choice.get("message"), choice.get("content")
    if isinstance(message, dict) and (choice is not fields or message.get("role") == "assistant"):
        entries = [message]
    elif choice is not fields and ("finish_reason" in choice or _has_parts(content)):
        entries = [content if isinstance(content, dict) else {"content": choice.get("text")}]
    elif isinstance(output, list) and output and all(map(_is_output_item, output)):
        entries = output
    elif "content" in fields and ("stop_reason" in fields or fields.get("type") == "message"):
        entries = [{"content": content}]
    else:
        return None
    return Response(entries, is_cut(choice) or is_cut(fields), fields)


def _is_output_item(item: object) -> bool:
    kind = str(item.get("type")) if isinstance(item, dict) else ""
    return kind in ("message", "reasoning") or kind.endswith("_call")
