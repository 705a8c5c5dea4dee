"""From a row of any usual shape to a conversation, or to tokens if it holds them already."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from eagle3pipe.data.calls import read_tools
from eagle3pipe.data.columns import USUAL_NAMES, Columns, as_list, as_text, first_of, is_blank, opened
from eagle3pipe.data.logs import Exchange, read_exchange, session_of, thinking_of
from eagle3pipe.data.messages import (
    CUT,
    MEDIA,
    Message,
    is_answer,
    is_message,
    pair_calls_with_results,
    read_answer,
    read_messages,
    read_text,
)
from eagle3pipe.data.omissions import unread_fields
from eagle3pipe.data.rows import BadRow, Row, parse_json, quoted
from eagle3pipe.replies import ServedAnswer, served_answers
from eagle3pipe.samples import Tokens
from eagle3pipe.settings.data import RowPart, Source
from eagle3pipe.system.redaction import printable

MESSAGES_AS_TEXT = re.compile(r'\s*\[\s*\{\s*"(role|from|content|value)"\s*:', re.IGNORECASE)
_RESPONSE_AS_TEXT = re.compile(r'\s*(\{|data:|event:).*?"(choices|candidates|object|usage)"\s*:', re.DOTALL)
# In some datasets a column named `reasoning` or `thinking` holds only the mode that wrote the answer.
_MODES = ["true", "false", "on", "off", "none", "low", "medium", "high"]
_LONGEST_LABEL = 100
_LISTS_OF_REPLY = ("choices", "prompt_token_ids", "token_ids")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]]
    thinking: bool | None = None  # the row's own switch

    @property
    def answers(self) -> list[int]:
        """Indexes of the assistant's turns. A greeting before the first prompt is only context."""
        first = [message["role"] for message in self.messages].index("user")
        return [index for index in range(first, len(self.messages)) if is_answer(self.messages[index])]


@dataclass(frozen=True)
class Reading:
    """How to understand the rows of one source."""

    source: Source
    answers: bool  # whether the data's answers are wanted; if not, nothing in their columns can spoil a row
    joint: str = "\n"  # between the text parts of a message
    borrowed: bool = False  # the column names were given for another dataset, so rows may lack them


Content = Conversation | Tokens | list[ServedAnswer]


class Record(NamedTuple):
    content: Content
    label: str | None  # the row's own name for where it comes from
    session: str | None  # and for its session
    logged: bool  # it is a request that was really served
    identified: bool  # its tool calls have ids of their own, as served ones do
    unread: Sequence[str]  # fields with text that is not in the content
    hides_reasoning: bool  # the client had the server leave it out of the response


def read_row(row: Row, reading: Reading, checked: bool = True) -> Record:
    """Read a row of any usual shape. With `checked`, also list the fields whose text was not read."""
    value = _fields(row)
    exchange, columns = _columns(value, reading)
    names = (columns.fields.get(name) for name in ("source", "category"))
    label = next((str(each) for each in names if isinstance(each, str | int) and not is_blank(each)), None)
    label = label and printable(" ".join(label.split()))[:_LONGEST_LABEL]
    content, unread = _content(exchange, columns, reading), []
    identified = isinstance(content, Conversation) and pair_calls_with_results(content.messages)
    if checked and isinstance(content, Conversation):
        read: list[object] = [content.messages, content.tools]
        read += [each for name in columns.names("reasoning") if _is_switch(each := columns.fields[name])]
        if not reading.answers:
            read += [columns.fields[name] for name in columns.names("answer") + columns.names("reasoning")]
            read.append(exchange.response and exchange.response.whole)
        unread = unread_fields(value, read)
    hides_reasoning = columns.fields.get("include_reasoning") is False
    session = session_of(columns.fields)
    logged = exchange.logged or isinstance(content, list)
    return Record(content, label, session, logged, identified, unread, hides_reasoning)


def _content(exchange: Exchange, columns: Columns, reading: Reading) -> Content:
    has_text = any(columns.names(part) for part in ("messages", "prompt", "context"))
    has_input_ids = not is_blank(columns.fields.get("input_ids")) and not columns.named
    if has_input_ids and "loss_mask" in columns.fields:
        return _tokens(columns.fields)
    # Where the target answers anew, text is better than ids: it may come from any model's log.
    if (reading.answers or not has_text) and (answers := _served(exchange, columns)):
        return answers
    if has_input_ids and not has_text:
        return _tokens(columns.fields)
    if not is_blank(columns.fields.get("previous_response_id")):
        raise BadRow(
            "history not in the row",
            "with previous_response_id the server holds the earlier turns; log each request's whole input",
        )
    for medium in MEDIA:
        if not all(is_blank(columns.fields.get(name)) for name in (medium, medium + "s")):
            raise BadRow(f"{medium} content", f"only text can be used, and the row has a column of {medium}s")
    messages = _messages(exchange, columns, reading)
    if not any(message["role"] == "user" for message in messages):
        raise BadRow("no prompt", "no message is the user's")
    if any(message["role"] == "user" and is_blank(message["content"]) for message in messages):
        raise BadRow("empty prompt", "a message of the user has no text")
    if exchange.cut and is_answer(messages[-1]):
        messages[-1][CUT] = True
    messages = [message for message in messages if message["role"] != "system" or message["content"].strip()]
    # In a dataset, a column of system text gives way to a message. A server shows the model both.
    if (exchange.logged or messages[0]["role"] != "system") and (system := columns.get("system")) is not None:
        first = {"role": "system", "content": read_text(system, "the system prompt", reading.joint)}
        messages = [first] * (first != messages[0]) + messages
    return Conversation(messages, read_tools(columns.get("tools")), thinking_of(columns.fields))


def _served(exchange: Exchange, columns: Columns) -> list[ServedAnswer]:
    if exchange.response:
        reply = exchange.response.whole
    elif columns.named:  # the user has chosen the text
        return []
    else:
        reply = {"text": first_of(columns.fields, USUAL_NAMES["answer"])} | columns.fields
    in_cells = {name: opened(reply[name]) for name in _LISTS_OF_REPLY if name in reply}  # as in a table
    try:
        return served_answers(reply | in_cells)
    except ValueError as error:
        raise BadRow("bad tokens", f"{error}; log whole replies, as `eagle3pipe record` does") from None


def _fields(row: Row) -> dict[str, Any]:
    if isinstance(row.content, BadRow):
        raise row.content
    value = parse_json(row.content) if isinstance(row.content, str) else row.content
    if isinstance(value, str | list):
        value = {"prompt" if isinstance(value, str) else "messages": value}
    if not isinstance(value, dict):
        raise BadRow("wrong type", f"a row must be an object, and is {quoted(value)}")
    return value


def _columns(value: dict[str, Any], reading: Reading) -> tuple[Exchange, Columns]:
    exchange = read_exchange(value, reading.source.columns)
    columns = Columns(exchange.fields, reading.source.columns)
    needed: tuple[RowPart, ...] = (
        ("messages", "prompt", "answer") if reading.answers else ("messages", "prompt")
    )
    for part in needed:
        if part in columns.named and not columns.names(part):
            if reading.borrowed:
                exchange = read_exchange(value, {})
                return exchange, Columns(exchange.fields, {})
            raise BadRow(
                "missing column",
                f"data.columns.{part}={columns.named[part]} is not among {quoted(list(value))}",
            )
    return exchange, columns


def _messages(exchange: Exchange, columns: Columns, reading: Reading) -> list[Message]:
    prompt_is_named = "prompt" in columns.named and "messages" not in columns.named
    listed = None if prompt_is_named else columns.get("messages")
    if listed is None and not columns.named and _is_dialogue(columns.fields.get("chosen")):
        listed = columns.fields["chosen"]  # preference sets repeat the prompt in each alternative
    messages = _prompt(columns, reading) if listed is None else _listed(listed, reading)
    if not messages:
        raise BadRow("no messages", "the list of messages is empty")
    if reading.answers and exchange.response:
        return _with_response(messages, read_answer(exchange.response.entries, exchange.cut, reading.joint))
    if not reading.answers or is_answer(messages[-1]) or not columns.names("answer") or exchange.failed:
        return messages
    answer = columns.get("answer")
    if exchange.logged and is_message(opened(answer)):
        answer = opened(answer)
    if _holds_messages(answer):
        added = _listed(answer, reading)
        return added if added[: len(messages)] == messages else messages + added
    if isinstance(answer, list) and isinstance(answer[0], dict):  # the parts of one
        return [*messages, read_answer([{"content": answer}], exchange.cut, reading.joint)]
    if answer is None and listed is not None:
        return messages
    if exchange.logged and isinstance(answer, str) and _RESPONSE_AS_TEXT.match(answer):
        raise BadRow("broken JSON", f"the response is cut off, or in streamed chunks: {quoted(answer)}")
    message = {"role": "assistant", "content": as_text(answer, "the answer")}
    reasoning = columns.get("reasoning")
    if reasoning is not None and not _is_switch(reasoning):
        message["reasoning_content"] = as_text(reasoning, "the reasoning")
    return [*messages, message]


def _with_response(messages: list[Message], response: Message) -> list[Message]:
    """Append the response. If the request ends with an answer, the response continues or repeats it."""
    if not is_answer(last := messages[-1]):
        return [*messages, response]
    if "tool_calls" in last:
        return messages
    begun = "" if response["content"].startswith(last["content"]) else last["content"]
    return [*messages[:-1], last | response | {"content": begun + response["content"]}]


def _is_switch(reasoning: object) -> bool:
    return isinstance(reasoning, dict) or str(reasoning).lower() in _MODES


def _listed(value: object, reading: Reading) -> list[Message]:
    roles = {name.strip().lower(): role for name, role in reading.source.roles.items()}
    return read_messages(value, roles, reading.joint)


def _holds_messages(value: object) -> bool:
    if isinstance(value, str):
        return bool(MESSAGES_AS_TEXT.match(value)) and value.rstrip().endswith("]")
    return is_message(value[0] if isinstance(value, list) and value else value)


def _is_dialogue(value: object) -> bool:
    return isinstance(value, list) and len(value) > 1 and _holds_messages(value)


def _prompt(columns: Columns, reading: Reading) -> list[Message]:
    prompt, context = columns.get("prompt"), columns.get("context")
    if prompt is None and columns.names("context") != ["context"]:  # `input` alone is the prompt
        prompt, context = context, None
    if prompt is None:
        if columns.names("messages"):
            return []
        if columns.names("prompt") or {"input", "inputs"} & set(columns.fields):
            raise BadRow("empty prompt", "the prompt has no text")
        raise BadRow(
            "unknown columns",
            f"none of {quoted(list(columns.fields))} is known to hold a prompt; "
            "name it with +data.columns.prompt=NAME or +data.columns.messages=NAME",
        )
    if _holds_messages(prompt):
        return _listed(prompt, reading)
    if isinstance(prompt, list):  # a benchmark's turns, each to be answered
        turns = [turn.get("content", turn) if isinstance(turn, dict) else turn for turn in prompt]
        if any(isinstance(columns.fields[name], list) for name in columns.names("answer")):
            raise BadRow("wrong type", "prompts and answers are both lists; write one row for each pair")
    else:
        turns = [prompt]
    texts = [as_text(turn, "the prompt") for turn in turns]
    if context is not None:
        texts[0] += "\n\n" + as_text(context, "the input or context")
    return (
        _history(columns.fields.get("history"), reading)
        + [
            message
            for text in texts
            for message in ({"role": "user", "content": text}, {"role": "assistant", "content": ""})
        ][:-1]
    )


def _history(value: object, reading: Reading) -> list[Message]:
    """Alpaca's earlier turns, as pairs of prompt and answer."""
    if is_blank(value):
        return []
    if _holds_messages(value):
        return _listed(value, reading)
    pairs = as_list(value, "the history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRow("wrong type", f"the history must be pairs of prompt and answer, and is {quoted(value)}")
    return [
        {"role": role, "content": as_text(text, "the history")}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _tokens(fields: dict[str, Any]) -> Tokens:
    if is_blank(fields.get("loss_mask")):
        raise BadRow("bad tokens", "input_ids need a loss_mask beside them")
    ids, mask = as_list(fields["input_ids"], "input_ids"), as_list(fields["loss_mask"], "loss_mask")
    if len(ids) != len(mask):
        raise BadRow("bad tokens", f"input_ids has length {len(ids)} and loss_mask {len(mask)}")
    if not all(type(token) is int for token in ids) or not all(flag in (0, 1) for flag in mask):
        raise BadRow("bad tokens", "input_ids must be whole numbers, and loss_mask 0 or 1")
    return Tokens(ids, [int(flag) for flag in mask])
