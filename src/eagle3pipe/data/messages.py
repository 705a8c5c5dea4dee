"""Messages in their many spellings, brought into the form that templates get."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from eagle3pipe.data.calls import CALL_IDS, Call, calls_in_text, read_calls
from eagle3pipe.data.columns import (
    ROLE_KEYS,
    as_fields,
    as_list,
    as_text,
    by_plain_name,
    first_of,
    is_blank,
    plain_name,
)
from eagle3pipe.data.logs import is_cut
from eagle3pipe.data.rows import BadRow, quoted

# Beside what a template reads, an answer may have these two marks.
Message = dict[str, Any]
CUT = "cut"  # the target had not finished it
CONTEXT = "context"  # it is not to be supervised

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "function_call"),
}
MEDIA = ("image", "video", "audio")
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
_ITEMS = {"reasoning": "assistant", "function_call": "assistant", "function_call_output": "tool"}
_THOUGHT_BEFORE_CALL = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)
_TAGGED_RESULT = re.compile(
    r"\s*<tool_response>\n?((?:(?!</?tool_response>).)*?)\n?</tool_response>\s*", re.S
)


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


def read_messages(value: object, roles: Mapping[str, str], joint: str) -> list[Message]:
    """Read a list of messages in any spelling. `joint` goes between the text parts of one message."""
    if isinstance(value, dict) and len(value) != 1 and all(isinstance(each, list) for each in value.values()):
        if len({len(column) for column in value.values()}) != 1:
            raise BadRow("wrong type", "the lists of speakers and texts differ in length")
        value = [dict(zip(value, cells, strict=True)) for cells in zip(*value.values(), strict=True)]
    messages: list[Message] = []
    after_item = False  # of the Responses API, where one answer is several
    for entry in as_list(value, "the list of messages"):
        fields = as_fields(entry, "a message")
        for message in _read_message(fields, roles, joint):
            only_calls = "tool_calls" in message and not message["content"]
            if is_answer(message) and messages and is_answer(messages[-1]) and (after_item or only_calls):
                message = _joined(messages.pop(), message, joint)
            messages.append(message)
        after_item = fields.get("type") in ("message", *_ITEMS)
    return messages


def read_answer(entries: list[Any], cut: bool, joint: str) -> Message:
    """A logged response as one message. A call that was cut off within its arguments is left out."""
    answer: Message = {"role": "assistant", "content": ""}
    for entry in entries:
        fields = as_fields(entry, "the response")
        fields = fields if _item_role(fields) else fields | {"role": "assistant"}
        try:
            parts = list(_read_message(fields, {}, joint))
        except BadRow as error:
            if not cut or error.reason != "broken JSON":
                raise
            texts = {key: fields.get(key) for key in ("content", *_REASONING_KEYS)}
            parts = list(_read_message(texts | {"role": "assistant"}, {}, joint))
        for part in filter(is_answer, parts):
            answer = _joined(answer, part, joint)
    return answer


def read_text(value: object, what: str, joint: str) -> str:
    """Plain text from a string, a list of parts or a message."""
    if isinstance(value, dict) and is_message(value):
        value = first_of(by_plain_name(value), _CONTENT_KEYS)
    return joint.join(_read_content(value, joint).texts) if isinstance(value, list) else as_text(value, what)


def _joined(first: Message, second: Message, joint: str) -> Message:
    """Join the two pieces of one turn."""
    joined = first | second | {"content": joint.join(filter(None, [first["content"], second["content"]]))}
    for key in ("reasoning_content", "tool_calls"):
        if key in first and key in second:
            joined[key] = first[key] + second[key]
    return joined


def _item_role(fields: Mapping[str, Any]) -> str | None:
    """The role of a Responses API item: it lists reasoning, calls and results beside the messages."""
    return _ITEMS.get(str(fields.get("type")))


def _role(fields: dict[str, Any], roles: Mapping[str, str]) -> str:
    speaker = as_text(first_of(fields, ROLE_KEYS), "a role").strip() or "user" * ("parts" in fields)
    if not speaker:
        raise BadRow("no role", f"a message needs `role` or `from`, and has {quoted(list(fields))}")
    role = roles.get(speaker.lower()) or ROLES.get(speaker.lower())
    if role is None:
        name = speaker if speaker.isidentifier() and len(speaker) < 40 else "NAME"
        raise BadRow(
            "unknown role",
            f"say what {quoted(speaker)} is with data.roles, as in +data.roles.{name}=assistant",
        )
    return role


def _read_message(fields: dict[str, Any], roles: Mapping[str, str], joint: str) -> Iterator[Message]:
    """Results that stand among a message's parts come first, as messages of their own."""
    if is_blank(first_of(fields, ROLE_KEYS)) and (item := _item_role(fields)):
        fields, roles = {"role": item, "content": [fields]}, {}
    role, value = _role(fields, roles), first_of(fields, _CONTENT_KEYS)
    calls = first_of(fields, ("tool_calls", "function_call"))
    if role == "function_call":
        role, value, calls = "assistant", None, value
        if isinstance(calls, str) and (thought := _THOUGHT_BEFORE_CALL.match(calls)):
            value, calls = thought[0], calls[thought.end() :]
    content = _read_content(_as_result(value) if role == "tool" else value, joint)
    yield from content.results
    message: Message = {"role": role, "content": joint.join(content.texts)}
    if role != "assistant":
        kept = ("name", "tool_call_id") if role == "tool" else ("name",)
        if content.texts or not content.results:
            yield message | {key: as_text(fields[key], key) for key in kept if not is_blank(fields.get(key))}
        return
    if reasoning := "".join(content.thoughts) or as_text(first_of(fields, _REASONING_KEYS), "reasoning"):
        message["reasoning_content"] = reasoning
    if calls := read_calls(calls) or content.calls:
        message["tool_calls"] = calls
    if any(fields.get(key) in (0, "0") for key in _WEIGHT_KEYS) or True in (
        fields.get("mask"),
        fields.get("masked"),
    ):
        message[CONTEXT] = True
    if is_cut(fields):
        message[CUT] = True
    yield message


def _as_result(value: object) -> object:
    """A tool's result as content. Any JSON value that is not a list of content parts becomes text."""
    if not isinstance(value, dict | list):
        return value
    parts = [part if isinstance(part, dict) else {} for part in as_list(value, "content")]
    kinds = [
        part.get("type") or next((key for key in _GEMINIS_RESULT if key in part), None) for part in parts
    ]
    known = ("text", "input_text", "image_url", "input_image", "tool-result", *_GEMINIS_RESULT, *MEDIA)
    if kinds and all(kind in known or _PARTS.get(str(kind)) == "result" for kind in kinds):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)


def _read_content(value: object, joint: str) -> _Content:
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
                inner = _read_content(thought, joint)
                content.thoughts += inner.texts + inner.thoughts
            case "call":
                content.calls += read_calls(first_of(fields, (name, *_CONTENT_KEYS)) or fields)
            case "result":
                content.results.append(_read_result(fields.get(name) or fields, joint))
            case _:
                medium = next(
                    (each for each in MEDIA if each in f"{name} {fields.get(name)}"[:80]), "unknown"
                )
                raise BadRow(f"{medium} content", f"only text can be used, and a part is {quoted(name)}")
    return content


def _read_result(value: object, joint: str) -> Message:
    fields = as_fields(value, "a tool's result")
    text = joint.join(_read_content(_as_result(first_of(fields, _RESULT_KEYS)), joint).texts)
    identifier = as_text(first_of(fields, CALL_IDS), "a result's id")
    return {"role": "tool", "content": text} | ({"tool_call_id": identifier} if identifier else {})


def pair_calls_with_results(messages: list[Message]) -> bool:
    """Give calls and results matching ids, in place. Returns whether any call had an id of its own.

    Results without ids follow their calls in order. A call that is written as text gets its fields.
    """
    waiting: list[str] = []
    count, made_up, tagged = 0, set(), False
    for index, message in enumerate(messages):
        if is_answer(message):
            tagged = _gives_calls_from_text(message, messages[index + 1 : index + 2])
            for call in message.get("tool_calls", []):
                if not call["id"]:
                    call["id"] = f"call{count:05}"  # some templates insist on nine characters
                    made_up.add(call["id"])
                count += 1
            waiting = [call["id"] for call in message.get("tool_calls", [])]
        elif message["role"] == "tool" and waiting:
            if tagged and (result := _TAGGED_RESULT.fullmatch(message["content"])):
                message["content"] = result[1]
            if waiting[0] in made_up and message.get("tool_call_id") not in waiting:
                message["tool_call_id"] = waiting[0]
            answered = message.setdefault("tool_call_id", waiting[0])
            waiting = [identifier for identifier in waiting if identifier != answered]
    return count > len(made_up)


def _gives_calls_from_text(answer: Message, following: list[Message]) -> bool:
    if "tool_calls" in answer or not following or following[0]["role"] != "tool":
        return False
    text, calls = calls_in_text(answer["content"])
    if calls:
        answer.update(content=text, tool_calls=calls)
    return bool(calls)
