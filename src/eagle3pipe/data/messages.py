"""Messages, tool calls and tools in their many spellings, brought into the form that templates get."""

import json
from collections.abc import Mapping
from typing import Any

from eagle3pipe.data.columns import by_plain_name, is_blank
from eagle3pipe.data.rows import BadRow, parse_json, quoted

Message = dict[str, Any]

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "function_call"),
}
ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
MEDIA = ("image", "video", "audio")


def as_text(value: object, what: str) -> str:
    if isinstance(value, str):
        return value
    if is_blank(value):
        return ""
    if isinstance(value, int | float):
        return json.dumps(value)
    raise BadRow("wrong type", f"{what} must be text, and is {quoted(value)}")


def as_list(value: object, what: str) -> list[Any]:
    """Tables often hold a list, or each of its entries, as JSON text."""
    value = parse_json(value, what) if isinstance(value, str) else value
    entries = value if isinstance(value, list) else [value]
    return [
        parse_json(entry, what) if isinstance(entry, str) and entry.startswith('{"') else entry
        for entry in entries
        if entry is not None
    ]


def _as_fields(value: object, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadRow("wrong type", f"{what} must be an object, and is {quoted(value)}")
    return by_plain_name(value)


def _first(fields: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    present = [fields[key] for key in keys if key in fields]
    return next((value for value in present if not is_blank(value)), present[0] if present else None)


def read_messages(value: object, roles: Mapping[str, str], joint: str) -> list[Message]:
    """`joint` goes between the text parts of one message."""
    if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
        if len({len(column) for column in value.values()}) != 1:
            raise BadRow("wrong type", "the lists of speakers and texts differ in length")
        value = [dict(zip(value, cells, strict=True)) for cells in zip(*value.values(), strict=True)]
    messages: list[Message] = []
    for entry in as_list(value, "the list of messages"):
        message = _read_message(_as_fields(entry, "a message"), roles, joint)
        if "tool_calls" in message and not message["content"] and messages[-1:] and is_answer(messages[-1]):
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])  # one turn in two parts
        else:
            messages.append(message)
    _pair_calls_with_results(messages)
    return messages


def is_answer(message: Message) -> bool:
    return bool(message["role"] == "assistant")


def _read_message(fields: dict[str, Any], roles: Mapping[str, str], joint: str) -> Message:
    speaker = as_text(_first(fields, ROLE_KEYS), "a role").strip()
    if not speaker:
        raise BadRow("no role", f"a message needs `role` or `from`, and has {quoted(list(fields))}")
    role = roles.get(speaker.lower()) or ROLES.get(speaker.lower())
    if role is None:
        name = speaker if speaker.isidentifier() and len(speaker) < 40 else "NAME"
        raise BadRow(
            "unknown role",
            f"say what {quoted(speaker)} is with data.roles, as in +data.roles.{name}=assistant",
        )
    content, calls = _first(fields, _CONTENT_KEYS), _first(fields, ("tool_calls", "function_call"))
    if role == "function_call":
        role, content, calls = "assistant", None, content
    if role == "tool" and isinstance(content, dict | list) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    text, reasoning = _read_content(content, joint)
    message: Message = {"role": role, "content": text}
    if role != "assistant":
        kept = ("name", "tool_call_id") if role == "tool" else ("name",)
        return message | {key: as_text(fields[key], key) for key in kept if not is_blank(fields.get(key))}
    if reasoning := reasoning or as_text(_first(fields, _REASONING_KEYS), "reasoning"):
        message["reasoning_content"] = reasoning
    if not is_blank(calls) and (calls := as_list(calls, "a tool call")):
        message["tool_calls"] = [_read_call(_as_fields(call, "a tool call")) for call in calls]
    return message


def _is_parts(content: object) -> bool:
    kinds = [part.get("type") if isinstance(part, dict) else None for part in as_list(content, "content")]
    return bool(kinds) and all(kind in ("text", "image_url", *MEDIA) for kind in kinds)


def _read_content(content: object, joint: str) -> tuple[str, str]:
    """The text and the reasoning."""
    if not isinstance(content, list | dict):
        return as_text(content, "a message's content"), ""
    texts, thoughts = [], []
    for part in content if isinstance(content, list) else [content]:
        fields = by_plain_name(part) if isinstance(part, dict) else {"text": part}
        kind = str(fields.get("type") or ("text" if "text" in fields else " ".join(fields))).lower()
        if kind in ("text", "input_text", "output_text"):
            texts.append(as_text(_first(fields, _CONTENT_KEYS), "a text part"))
        elif kind in _REASONING_KEYS:
            thoughts.append(as_text(_first(fields, _REASONING_KEYS + _CONTENT_KEYS), "reasoning"))
        else:
            medium = next((medium for medium in MEDIA if medium in kind), "unknown")
            raise BadRow(f"{medium} content", f"only text can be used, and a part is {quoted(kind)}")
    return joint.join(texts), "".join(thoughts)


def _read_call(fields: dict[str, Any]) -> dict[str, Any]:
    function = _as_fields(fields.get("function") or fields, "a tool call's function")
    name, arguments = function.get("name"), _first(function, ("arguments", "parameters"))
    if not isinstance(name, str) or not name:
        raise BadRow("wrong type", f"a tool call needs a name, and is {quoted(fields)}")
    if is_blank(arguments):
        arguments = {}
    elif isinstance(arguments, str):  # vLLM, too, parses them before it renders them
        arguments = parse_json(arguments, f"the arguments of {quoted(name)}")
    identifier = as_text(fields.get("id"), "a tool call's id")
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}}


def _pair_calls_with_results(messages: list[Message]) -> None:
    """ShareGPT has no ids: results follow their calls in order."""
    waiting: list[str] = []
    count = 0
    for message in messages:
        for call in message.get("tool_calls", []):
            call["id"] = call["id"] or f"call{count:05}"  # some templates insist on nine characters
            count += 1
        if is_answer(message):
            waiting = [call["id"] for call in message.get("tool_calls", [])]
        elif message["role"] == "tool" and waiting:
            answered = message.setdefault("tool_call_id", waiting[0])
            waiting = [identifier for identifier in waiting if identifier != answered]


def read_tools(value: object) -> list[dict[str, Any]]:
    tools = [] if value is None else as_list(value, "the list of tools")
    for tool in tools:
        if not isinstance(tool, dict):
            raise BadRow("wrong type", f"a tool must be an object, and is {quoted(tool)}")
        function = tool.get("function", tool)
        if not isinstance(function, dict) or is_blank(function.get("name")):
            raise BadRow("wrong type", f"a tool needs a name, and is {quoted(tool)}")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
