"""Messages, tool calls and tool definitions in their many spellings, in the form that templates get."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from eagle3pipe.data.parsing.columns import (
    ROLE_KEYS,
    as_fields,
    as_list,
    as_text,
    by_plain_name,
    first_of,
    is_blank,
    plain_name,
)
from eagle3pipe.data.parsing.logs import is_cut
from eagle3pipe.data.rows import BadRow, parse_json, quoted
from eagle3pipe.system.redaction import as_quote

Message = dict[str, Any]
Call = dict[str, Any]

# Beside what a template reads, an answer may have these two marks.
CUT = "cut"  # the target had not finished it
CONTEXT = "context"  # it is not to be supervised

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "function_call"),
}
MEDIA = ("image", "video", "audio")
MESSAGES_AS_TEXT = re.compile(r'\s*\[\s*\{\s*"(role|from|content|value)"\s*:', re.IGNORECASE)
_CONTENT_KEYS = ("content", "value", "text", "parts")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_WEIGHT_KEYS = ("weight", "loss", "loss_mask", "train", "training", "trainable")
_RESULT_KEYS = (*_CONTENT_KEYS, "output", "response", "result")
_PARTS = {  # by the `type` of a part, or by its key where it has none
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), "text"),
    **dict.fromkeys((*_REASONING_KEYS, "reasoning_text", "summary_text", "redacted_thinking"), "reasoning"),
    **dict.fromkeys(("tool_call", "tool_use", "function_call"), "call"),
    **dict.fromkeys(("tool_result", "function_response", "function_call_output"), "result"),
}
_GEMINIS_RESULT = ("functionResponse", "function_response")
_RESULT_PARTS = ("text", "input_text", "image_url", "input_image", "tool-result", *_GEMINIS_RESULT, *MEDIA)
_ITEMS = {"reasoning": "assistant", "function_call": "assistant", "function_call_output": "tool"}
_THOUGHT_BEFORE_CALL = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)
_TAGGED_RESULT = re.compile(
    r"\s*<tool_response>\n?((?:(?!</?tool_response>).)*?)\n?</tool_response>\s*", re.S
)
_CALL_IDS = ("call_id", "tool_call_id", "tool_use_id", "id")
_CALL_NAMES = ("name", "tool_name")
_ARGUMENTS = ("arguments", "parameters", "args", "input", "params")
_BESIDE_ARGUMENTS = {
    *_CALL_NAMES,
    *_CALL_IDS,
    "type",
    "index",
    "status",
    "cache_control",
    "thought_signature",
}
_SCHEMAS = ("input_schema", "parameters_json_schema")
_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


@dataclass
class _Content:
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)


def is_answer(message: Message) -> bool:
    return bool(message["role"] == "assistant")


def is_message(value: object) -> bool:
    """Items of the Responses API and Gemini's turns count too, though they may have no role."""
    if not isinstance(value, dict):
        return False
    return any(key.lower() in (*ROLE_KEYS, "parts") for key in value) or _item_role(value) is not None


def holds_messages(value: object) -> bool:
    """Whether it is a message, a list of them, or such a list as JSON text."""
    if isinstance(value, str):
        return bool(MESSAGES_AS_TEXT.match(value)) and value.rstrip().endswith("]")
    return is_message(value[0] if isinstance(value, list) and value else value)


def read_messages(value: object, roles: Mapping[str, str], separator: str) -> list[Message]:
    """Read a list of messages in any spelling. `separator` goes between the text parts of one message."""
    if isinstance(value, dict) and len(value) != 1 and all(isinstance(each, list) for each in value.values()):
        if len({len(column) for column in value.values()}) != 1:
            raise BadRow("wrong type", "the lists of speakers and texts differ in length")
        value = [dict(zip(value, cells, strict=True)) for cells in zip(*value.values(), strict=True)]
    messages: list[Message] = []
    after_item = False  # of the Responses API, where one answer is several
    for entry in as_list(value, "the list of messages"):
        fields = as_fields(entry, "a message")
        for message in _read_message(fields, roles, separator):
            only_calls = "tool_calls" in message and not message["content"]
            if is_answer(message) and messages and is_answer(messages[-1]) and (after_item or only_calls):
                message = _joined(messages.pop(), message, separator)
            messages.append(message)
        after_item = fields.get("type") in ("message", *_ITEMS)
    return messages


def read_answer(entries: list[Any], cut: bool, separator: str) -> Message:
    """Return a logged response as one message. A call that was cut off within its arguments is left out."""
    answer: Message = {"role": "assistant", "content": ""}
    for entry in entries:
        fields = as_fields(entry, "the response")
        fields = fields if _item_role(fields) else fields | {"role": "assistant"}
        try:
            parts = list(_read_message(fields, {}, separator))
        except BadRow as error:
            if not cut or error.reason != "broken JSON":
                raise
            texts = {key: fields.get(key) for key in ("content", *_REASONING_KEYS)}
            parts = list(_read_message(texts | {"role": "assistant"}, {}, separator))
        for part in filter(is_answer, parts):
            answer = _joined(answer, part, separator)
    return answer


def read_text(value: object, what: str, separator: str) -> str:
    """Return the text of a string, a list of parts or a message."""
    if isinstance(value, dict) and is_message(value):
        value = first_of(by_plain_name(value), _CONTENT_KEYS)
    return (
        separator.join(_read_content(value, separator).texts)
        if isinstance(value, list)
        else as_text(value, what)
    )


def _joined(first: Message, second: Message, separator: str) -> Message:
    """Join the two pieces of one turn."""
    joined = first | second | {"content": separator.join(filter(None, [first["content"], second["content"]]))}
    for key in ("reasoning_content", "tool_calls"):
        if key in first and key in second:
            joined[key] = first[key] + second[key]
    return joined


def _item_role(fields: Mapping[str, Any]) -> str | None:
    """Return the role of a Responses API item: it lists reasoning, calls and results beside the messages."""
    return _ITEMS.get(str(fields.get("type")))


def _role(fields: dict[str, Any], roles: Mapping[str, str]) -> str:
    speaker = as_text(first_of(fields, ROLE_KEYS), "a role").strip()
    if not speaker and "parts" in fields:  # Gemini's default
        speaker = "user"
    if not speaker:
        raise BadRow("no role", f"a message needs `role` or `from`, and has {quoted(list(fields))}")
    role = roles.get(speaker.lower()) or _ROLES.get(speaker.lower())
    if role is None:
        name = speaker if speaker.isidentifier() and len(speaker) < 40 else "NAME"
        override = as_quote(f"+data.roles.{name}=assistant")
        fix = f"say what {quoted(speaker)} is with data.roles, as in {override}"
        raise BadRow("unknown role", fix)
    return role


def _read_message(fields: dict[str, Any], roles: Mapping[str, str], separator: str) -> Iterator[Message]:
    """Results that stand among a message's parts come first, as messages of their own."""
    if is_blank(first_of(fields, ROLE_KEYS)) and _item_role(fields):
        fields = {"role": _item_role(fields), "content": [fields]}
        roles = {}
    role = _role(fields, roles)
    value = first_of(fields, _CONTENT_KEYS)
    calls = first_of(fields, ("tool_calls", "function_call"))
    if role == "function_call":
        role = "assistant"
        value, calls = _thought_and_calls(value)
    content = _read_content(_as_result(value) if role == "tool" else value, separator)
    yield from content.results
    message: Message = {"role": role, "content": separator.join(content.texts)}
    if role != "assistant":
        kept = ("name", "tool_call_id") if role == "tool" else ("name",)
        if content.texts or not content.results:
            yield message | {key: as_text(fields[key], key) for key in kept if not is_blank(fields.get(key))}
        return
    if reasoning := "".join(content.thoughts) or as_text(first_of(fields, _REASONING_KEYS), "reasoning"):
        message["reasoning_content"] = reasoning
    if calls := _read_calls(calls) or content.calls:
        message["tool_calls"] = calls
    is_masked = True in (fields.get("mask"), fields.get("masked"))
    if is_masked or any(fields.get(key) in (0, "0") for key in _WEIGHT_KEYS):
        message[CONTEXT] = True
    if is_cut(fields):
        message[CUT] = True
    yield message


def _thought_and_calls(value: Any) -> tuple[str | None, Any]:
    """Split ShareGPT's `function_call` turn, which may start with reasoning."""
    thought = _THOUGHT_BEFORE_CALL.match(value) if isinstance(value, str) else None
    return (thought[0], value[thought.end() :]) if thought else (None, value)


def _as_result(value: object) -> object:
    """Return a tool's result as content. Any JSON value that is not a list of content parts becomes text."""
    if not isinstance(value, dict | list):
        return value
    parts = as_list(value, "content")
    if parts and all(isinstance(part, dict) and _is_part_of_result(part) for part in parts):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)


def _is_part_of_result(part: dict[str, Any]) -> bool:
    if part.get("type"):
        return part["type"] in _RESULT_PARTS or _PARTS.get(str(part["type"])) == "result"
    return any(key in part for key in _GEMINIS_RESULT)


def _read_content(value: object, separator: str) -> _Content:
    if not isinstance(value, list | dict):
        return _Content([as_text(value, "a message's content")])
    content = _Content()
    for part in value if isinstance(value, list) else [value]:
        fields = by_plain_name(part) if isinstance(part, dict) else {"text": part}
        keys = [key for key in fields if key in _PARTS and fields[key] is not None]
        name = plain_name(str(fields.get("type") or (keys[0] if keys else " ".join(fields))))
        match "reasoning" if fields.get("thought") is True else _PARTS.get(name):
            case "text":
                content.texts.append(as_text(first_of(fields, (*_CONTENT_KEYS, "refusal")), "a text part"))
            case "reasoning":
                thought = first_of(fields, (*_REASONING_KEYS, *_CONTENT_KEYS, "summary"))
                inner = _read_content(thought, separator)
                content.thoughts += inner.texts + inner.thoughts
            case "call":
                content.calls += _read_calls(first_of(fields, (name, *_CONTENT_KEYS)) or fields)
            case "result":
                content.results.append(_read_result(fields.get(name) or fields, separator))
            case _:
                start = f"{name} {fields.get(name)}"[:80]
                medium = next((each for each in MEDIA if each in start), "unknown")
                raise BadRow(f"{medium} content", f"only text can be used, and a part is {quoted(name)}")
    return content


def _read_result(value: object, separator: str) -> Message:
    fields = as_fields(value, "a tool's result")
    text = separator.join(_read_content(_as_result(first_of(fields, _RESULT_KEYS)), separator).texts)
    identifier = as_text(first_of(fields, _CALL_IDS), "a result's id")
    return {"role": "tool", "content": text} | ({"tool_call_id": identifier} if identifier else {})


def pair_calls_with_results(messages: list[Message]) -> bool:
    """Give calls and results matching ids, in place. Returns whether any call had an id of its own.

    Results without ids follow their calls in order. A call that is written as text gets its fields.
    """
    waiting: list[str] = []
    made_up: set[str] = set()
    count = 0
    tagged = False  # the calls stood in the answer's text, so their results may be in tags too
    for index, message in enumerate(messages):
        if is_answer(message):
            tagged = _take_calls_from_text(message, messages[index + 1 : index + 2])
            for call in message.get("tool_calls", []):
                if not call["id"]:
                    call["id"] = f"call{count:05}"  # some templates insist on nine characters
                    made_up.add(call["id"])
                count += 1
            waiting = [call["id"] for call in message.get("tool_calls", [])]
        elif message["role"] == "tool" and waiting:
            result = _TAGGED_RESULT.fullmatch(message["content"]) if tagged else None
            if result:
                message["content"] = result[1]
            if waiting[0] in made_up and message.get("tool_call_id") not in waiting:
                message["tool_call_id"] = waiting[0]
            answered = message.setdefault("tool_call_id", waiting[0])
            waiting = [identifier for identifier in waiting if identifier != answered]
    return count > len(made_up)


def _take_calls_from_text(answer: Message, following: list[Message]) -> bool:
    """If a result follows, turn the answer's `<tool_call>` tags into calls. Returns whether it had any."""
    if "tool_calls" in answer or not following or following[0]["role"] != "tool":
        return False
    before, *tagged = answer["content"].split(_OPEN)
    pieces = [each.partition(_CLOSE) for each in tagged]
    try:
        calls = [call for inside, _, _ in pieces for call in _read_calls(inside)]
    except BadRow:  # the tags hold some other notation, which stays text
        return False
    if calls:
        answer["content"] = before.rstrip() + "".join(after.rstrip() for _, _, after in pieces)
        answer["tool_calls"] = calls
    return bool(calls)


def _read_calls(value: object) -> list[Call]:
    if is_blank(value):
        return []
    if isinstance(value, str) and value.lstrip().startswith(_OPEN):
        value = [parse_json(text.partition(_CLOSE)[0], "a tool call") for text in value.split(_OPEN)[1:]]
    return [_read_call(as_fields(call, "a tool call")) for call in as_list(value, "a tool call")]


def _read_call(fields: dict[str, Any]) -> Call:
    function = as_fields(fields.get("function") or fields, "a tool call's function")
    name = first_of(function, _CALL_NAMES)
    arguments = first_of(function, _ARGUMENTS)
    if not isinstance(name, str) or not name:
        raise BadRow("wrong type", f"a tool call needs a name, and is {quoted(fields)}")
    if arguments is None:  # an unknown field may hold them, and the call must not pass for one without any
        for key, value in (fields | function).items():
            if key not in _BESIDE_ARGUMENTS and key != "function" and not is_blank(value):
                raise BadRow("unknown content", f"a tool call has {quoted(key)}; name it `arguments`")
    if is_blank(arguments):
        arguments = {}
    elif isinstance(arguments, str):  # vLLM, too, parses them before it renders them
        arguments = parse_json(arguments, f"the arguments of {quoted(name)}")
    identifier = as_text(first_of(fields, _CALL_IDS), "a tool call's id")
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}}


def read_tools(value: object) -> list[dict[str, Any]]:
    tools = []
    for tool in as_list(value, "the list of tools"):
        declared = as_fields(tool, "a tool").get("function_declarations")  # Gemini groups them
        tools += [_read_tool(each) for each in as_list(declared or tool, "a tool")]
    return tools


def _read_tool(tool: Any) -> dict[str, Any]:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or is_blank(function.get("name")):
        raise BadRow("wrong type", f"a tool needs a name, and is {quoted(tool)}")
    if "function" in tool:
        return dict(tool)
    function = {}
    for key, entry in tool.items():
        is_null_schema = entry is None and plain_name(key) in ("parameters", *_SCHEMAS)
        is_usual_type = key == "type" and entry in ("function", "custom")
        if not (is_null_schema or is_usual_type or key == "cache_control"):
            function["parameters" if plain_name(key) in _SCHEMAS else key] = entry
    return {"type": "function", "function": function}
