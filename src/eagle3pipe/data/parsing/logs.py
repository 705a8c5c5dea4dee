"""The request and the response in a row of a log, however they are wrapped.

Loggers differ in their envelopes far more than the APIs do in what is inside. So both are searched for by
their own keys, in a row's objects and in objects that it holds as JSON text. `_find_request` and `_response`
know those keys, and `replies.py` knows where a reply has its token ids.
"""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime
from itertools import chain
from typing import Any

from eagle3pipe.data.parsing.columns import (
    ROLE_KEYS,
    USUAL_NAMES,
    Columns,
    by_plain_name,
    first_of,
    is_blank,
    parse_if_json,
    plain_name,
    values_along,
)
from eagle3pipe.data.rows import BadRow
from eagle3pipe.replies import SESSION_FIELDS, SGLANG_PROMPT, ServedAnswer, served_answers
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
_OPTIONS = (
    *("extra_body", "model_parameters", "optional_params", "config", "generation_config"),
    *("sampling", "sampling_params"),
)
_TOP_P = ("top_p", "topp")
_TIMES = ("began", "timestamp", "ts", "time", "start_time", "created_at", "created", "date")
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
_AMONG_OPTIONS = {"tools", "system_instruction", "temperature", *_TOP_P}
_AMONG_OPTIONS |= {path.partition(".")[0] for path in _SWITCHES}
_LISTS_OF_REPLY = ("choices", "prompt_token_ids", "token_ids")  # which a table holds as JSON text
# At SGLang's log level 2, this mark stands between the first and the last 1,024 items of a long value.
_CUT_MARK = "..."
_CUT_AT = 1024


@dataclass(frozen=True)
class Response:
    entries: list[Any]  # a message, or the items that make one
    cut: bool
    whole: Fields  # with its other choices and all else


@dataclass(frozen=True)
class Exchange:
    columns: Columns  # the row's, with those of its request among them
    response: Response | None
    cut: bool  # the answer ended at a limit
    logged: bool  # the row is a request that was really served
    failed: bool  # the server gave an error in place of a response


def is_cut(fields: Mapping[str, Any]) -> bool:
    endings = [str(fields[key]).lower() for key in _ENDINGS if key in fields]
    return any(ending.rpartition(".")[2] in _UNFINISHED for ending in endings)


def read_exchange(row: Fields, named: Mapping[RowPart, str]) -> Exchange:
    """Find the request and the response in a row.

    `named` is data.columns. The value at a dotted path becomes a column of that name.
    """
    top = by_plain_name(row)
    names = {part: plain_name(name) for part, name in named.items()}
    paths = {part: _path_to(top, name) for part, name in names.items()}
    given = {names[part]: path[-1] for part, path in paths.items() if path}
    if path := paths.get("messages") or paths.get("prompt"):
        request = _find_request({"": path[-1]}) if paths.get("messages") else None
        if request:  # the name is that of the whole request
            given[names["messages"]] = first_of(request, ("messages", "contents", "input"))
        elif isinstance(path[-2], dict) and path[-2] is not top:
            request = path[-2]
    else:
        request = _detect_request(top)
    if "answer" in paths:
        response = _find_response({"choices": paths["answer"][-1]}) if paths["answer"] else None
    else:
        response = _unnamed_response(top, beside_request=bool(request))
    logged = bool(request or response)
    if request:  # the envelope's own `input` or `user` is no prompt
        top = {name: value for name, value in top.items() if name not in _PROMPTS}
    fields = _in_usual_columns(top | (request or {}), logged) | given
    holders = [top, *(each for each in paths.get("answer", []) if isinstance(each, dict))]
    if response:
        holders += _objects(top)
    cut = any(map(is_cut, holders)) or bool(response and response.cut)
    failed = not response and _failed(top, logged)
    return Exchange(Columns(fields, names), response, cut, logged, failed)


def _path_to(row: Fields, name: str) -> list[Any]:
    """A column's own name may have dots."""
    return [row, row[name]] if name in row else values_along(row, name)


def logged_ids(exchange: Exchange) -> list[ServedAnswer]:
    """Return the row's answers as token ids, if it has them."""
    columns = exchange.columns
    if exchange.response:
        reply = exchange.response.whole
    elif columns.named:  # the user has chosen the text
        return []
    else:
        reply = {"text": first_of(columns.fields, USUAL_NAMES["answer"])} | columns.fields
    in_cells = {name: parse_if_json(reply[name]) for name in _LISTS_OF_REPLY if name in reply}
    try:
        return served_answers(reply | in_cells)
    except ValueError as error:
        raise BadRow("bad tokens", f"{error}; log whole replies, as `eagle3pipe record` does") from None


def _has_plain_prompt(row: Fields) -> bool:
    """Whether the prompt is plain text. It may then quote a request without the row being a log."""
    prompts = (row.get(name) for name in USUAL_NAMES["prompt"] if name != "user")
    is_text = any(isinstance(prompt, str) and prompt.strip() for prompt in prompts)
    return is_text and not _has_text(row, USUAL_NAMES["messages"])


def _detect_request(row: Fields) -> Fields | None:
    filled = {name: row[name] for name in _PROMPTS if name != "user" and not is_blank(row.get(name))}
    return None if _has_plain_prompt(row) or _has_text(filled, _PROMPTS) else _find_request(filled or row)


def _unnamed_response(row: Fields, beside_request: bool) -> Response | None:
    """Find a response that data.columns does not name.

    Without a request beside it, only columns named like one are searched: others may hold a judge's response.
    """
    flat = _response(row)
    if flat or _has_text(row, USUAL_NAMES["answer"]):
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
        values = values_along(fields, path) if path.partition(".")[0] in fields else []
        switch = values[-1] if values else None
        if switch in off:
            return False
        if switch is True or switch == "enabled":
            return True
    return None


def session_of(fields: Fields) -> str | None:
    holders = [fields, _as_object(fields.get("metadata"))]
    if "run_type" in fields:  # LangSmith's own `session_id` names the whole project
        holders = [*holders[1:], _as_object((_as_object(fields.get("extra")) or {}).get("metadata"))]
    for holder in filter(None, holders):
        name = first_of(holder, SESSION_FIELDS)
        if isinstance(name, str | int) and not is_blank(name):
            return str(name)
    return None


def sampling_of(fields: Fields) -> tuple[float | None, float | None]:
    """Return the request's temperature and top_p, as far as it has valid ones."""
    temperature, top_p = _number(fields.get("temperature")), _number(first_of(fields, _TOP_P))
    return temperature if 0 <= temperature <= 2 else None, top_p if 0 < top_p <= 1 else None


def day_of(exchange: Exchange) -> str | None:
    """Return the request's day, from a date or from seconds or milliseconds since 1970."""
    for holder in (exchange.columns.fields, exchange.response.whole if exchange.response else {}):
        value = first_of(holder, _TIMES)
        for seconds in (_number(value), _number(value) / 1000):
            if 10**9 < seconds < 10**10:
                return datetime.fromtimestamp(seconds, UTC).date().isoformat()
        with suppress(ValueError):
            return date.fromisoformat(str(value)[:10]).isoformat()
    return None


def _number(value: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        return float(value)
    return math.nan


def _in_usual_columns(fields: Fields, logged: bool) -> Fields:
    for options in filter(None, (_as_object(fields.get(name)) for name in _OPTIONS)):
        for name in _AMONG_OPTIONS & options.keys():
            if is_blank(fields.get(name)):
                fields[name] = options[name]
    contents = parse_if_json(fields.get("contents"))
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
    value = parse_if_json(value)
    return {plain_name(key): entry for key, entry in value.items()} if isinstance(value, dict) else None


def _has_text(fields: Fields, names: tuple[str, ...]) -> bool:
    """Whether one of these columns holds content, and not just another envelope."""
    values = (fields[name] for name in names if name in fields and name != "user")
    return any(not is_blank(value) and not _is_envelope(parse_if_json(value)) for value in values)


def _is_envelope(value: object) -> bool:
    """Whether it is an object that is neither a message nor a conversation's speakers and texts."""
    return isinstance(value, dict) and ("stop_reason" in value or value.keys().isdisjoint(ROLE_KEYS))


def _has_parts(contents: object) -> bool:
    first = contents[0] if isinstance(contents, list) and contents else contents
    return isinstance(first, dict) and "parts" in first


def _objects(fields: Fields) -> Iterator[Fields]:
    """Yield the objects nested in a row, the shallowest first."""
    level = [fields]
    for _ in range(_DEPTH):
        level = list(filter(None, (_as_object(value) for each in level for value in each.values())))
        yield from level


def _find_request(row: Fields) -> Fields | None:
    """Return the nested request. An `input` counts only beside a `model` or in a `request`."""
    found = list(_objects(row))
    for each in found:
        if isinstance(parse_if_json(each.get("messages")), list) or _has_parts(each.get("contents")):
            return each
    candidates = [_as_object(row.get(name)) for name in ("request", "body")]
    candidates += [each for each in found if "model" in each]
    return next((each for each in candidates if each and _has_text(each, ("input", "contents"))), None)


def _find_response(row: Fields) -> Response | None:
    return next(filter(None, map(_response, chain([row], _objects(row)))), None)


def _response(fields: Fields) -> Response | None:
    """Return the response that these fields are, in any API's layout."""
    listed = parse_if_json(first_of(fields, ("choices", "candidates")))
    choice = (_as_object(listed[0]) if isinstance(listed, list) and listed else None) or fields
    message, content = choice.get("message"), choice.get("content")
    output = parse_if_json(fields.get("output"))
    if isinstance(message, dict) and (choice is not fields or message.get("role") == "assistant"):  # chat
        entries = [message]
    elif choice is not fields and ("finish_reason" in choice or _has_parts(content)):  # completions, Gemini
        entries = [content if isinstance(content, dict) else {"content": choice.get("text")}]
    elif isinstance(output, list) and output and all(map(_is_output_item, output)):  # Responses
        entries = output
    elif "content" in fields and ("stop_reason" in fields or fields.get("type") == "message"):  # Anthropic
        entries = [{"content": content}]
    else:
        return None
    return Response(entries, is_cut(choice) or is_cut(fields), fields)


def _is_output_item(item: object) -> bool:
    kind = str(item.get("type")) if isinstance(item, dict) else ""
    return kind in ("message", "reasoning") or kind.endswith("_call")


def sglang_reply(event: Fields) -> Fields | None:
    """Return an event of SGLang's log as a reply. None if it was aborted, a health check or a warm-up."""
    request, result = event.get("obj") or {}, event.get("out") or {}
    facts = result.get("meta_info") or {}
    reason = (facts.get("finish_reason") or {}).get("type")
    is_health_check = str(event.get("rid")).startswith("HEALTH_CHECK")
    if reason == "abort" or is_health_check or facts.get("completion_tokens") == 0:
        return None
    if (request.get("sampling_params") or {}).get("max_new_tokens") == 0:
        return None
    prompt = request.get("input_ids") or result.get("prompt_token_ids") or request.get("text")
    answer = result.get("output_ids")
    if not isinstance(prompt, list | str) or not isinstance(answer, list):
        raise _cut_by_sglang("lacks the prompt or the answer's token ids")
    if _is_abridged(prompt) or _is_abridged(answer) or len(answer) < (facts.get("completion_tokens") or 0):
        raise _cut_by_sglang("has only a part of the prompt or the answer")
    return {
        SGLANG_PROMPT if isinstance(prompt, str) else "prompt_token_ids": prompt,
        "token_ids": answer,
        "text": result.get("text"),
        "session_id": request.get("session_id"),
        "sampling": request.get("sampling_params"),
        "timestamp": event.get("timestamp"),
    }


def _is_abridged(value: list[Any] | str) -> bool:
    return value[_CUT_AT:-_CUT_AT] in (_CUT_MARK, [_CUT_MARK])


def _cut_by_sglang(finding: str) -> BadRow:
    return BadRow(
        "cut by SGLang",
        f"SGLang's log {finding}; start SGLang with --log-requests-level 3 and without "
        "--incremental-streaming-output, or put `eagle3pipe record` in front of it",
    )
