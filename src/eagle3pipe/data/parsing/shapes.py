"""From a row of any usual shape to a conversation, or to tokens if it holds them already."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from eagle3pipe.data.parsing.columns import Columns, as_list, as_text, is_blank, parse_if_json, unread_fields
from eagle3pipe.data.parsing.logs import (
    Exchange,
    day_of,
    logged_ids,
    read_exchange,
    sampling_of,
    session_of,
    thinking_of,
)
from eagle3pipe.data.parsing.messages import (
    CUT,
    MEDIA,
    Message,
    holds_messages,
    is_answer,
    is_message,
    pair_calls_with_results,
    read_answer,
    read_messages,
    read_text,
    read_tools,
)
from eagle3pipe.data.rows import BadRow, Row, parse_json, quoted
from eagle3pipe.replies import ServedAnswer
from eagle3pipe.samples import Tokens
from eagle3pipe.settings.data import Source
from eagle3pipe.system.redaction import printable

_RESPONSE_AS_TEXT = re.compile(r'\s*(\{|data:|event:).*?"(choices|candidates|object|usage)"\s*:', re.DOTALL)
# In some datasets a column named `reasoning` or `thinking` holds only the mode that wrote the answer.
_MODES = ["true", "false", "on", "off", "none", "low", "medium", "high"]
_LONGEST_LABEL = 100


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

    def with_messages(self, messages: list[Message]) -> "Conversation":
        return Conversation(messages, self.tools, self.thinking)


@dataclass(frozen=True)
class ParseOptions:
    """How to understand the rows of one source."""

    source: Source
    answers: bool  # whether the data's answers are wanted; if not, nothing in their columns can spoil a row
    separator: str = "\n"  # between the text parts of a message
    borrowed: bool = False  # the column names were given for another dataset, so rows may lack them


Content = Conversation | Tokens | list[ServedAnswer]


class ParsedRow(NamedTuple):
    content: Content
    label: str | None  # the row's own name for where it comes from
    session: str | None  # and for its session
    logged: bool  # it is a request that was really served
    has_call_ids: bool  # its tool calls have ids of their own, as served ones do
    unread: list[str]  # fields with text that is not in the content
    hides_reasoning: bool  # the client had the server leave it out of the response
    day: str | None
    sampling: tuple[float | None, float | None]  # temperature and top_p


def parse_row(row: Row, options: ParseOptions, checked: bool = True) -> ParsedRow:
    """Read a row of any usual shape. With `checked`, also list the fields whose text was not read."""
    value = _as_object(row)
    exchange = _exchange(value, options)
    fields = exchange.columns.fields
    content = _content(exchange, options)
    has_call_ids = isinstance(content, Conversation) and pair_calls_with_results(content.messages)
    unread = []
    if checked and isinstance(content, Conversation):
        unread = unread_fields(value, _read_parts(content, exchange, options))
    logged = exchange.logged or isinstance(content, list)
    hides_reasoning = fields.get("include_reasoning") is False
    return ParsedRow(
        content,
        _label(fields),
        session_of(fields),
        logged,
        has_call_ids,
        unread,
        hides_reasoning,
        day_of(exchange),
        sampling_of(fields),
    )


def _as_object(row: Row) -> dict[str, Any]:
    if isinstance(row.content, BadRow):
        raise row.content
    value = parse_json(row.content) if isinstance(row.content, str) else row.content
    if isinstance(value, str | list):
        value = {"prompt" if isinstance(value, str) else "messages": value}
    if not isinstance(value, dict):
        raise BadRow("wrong type", f"a row must be an object, and is {quoted(value)}")
    return value


def _exchange(value: dict[str, Any], options: ParseOptions) -> Exchange:
    exchange = read_exchange(value, options.source.columns)
    named = exchange.columns.named
    for part in ("messages", "prompt", "answer"):
        is_needed = options.answers or part != "answer"
        if is_needed and part in named and not exchange.columns.names(part):
            if options.borrowed:
                return read_exchange(value, {})
            detail = f"data.columns.{part}={named[part]} is not among {quoted(list(value))}"
            raise BadRow("missing column", detail)
    return exchange


def _label(fields: dict[str, Any]) -> str | None:
    for label in (fields.get("source"), fields.get("category")):
        if isinstance(label, str | int) and not is_blank(label):
            return printable(" ".join(str(label).split()))[:_LONGEST_LABEL]
    return None


def _read_parts(conversation: Conversation, exchange: Exchange, options: ParseOptions) -> list[object]:
    """Return all that does not count as lost: also a switch, and the answers that the target replaces."""
    columns = exchange.columns
    reasoning = [columns.fields[name] for name in columns.names("reasoning")]
    parts: list[object] = [conversation.messages, conversation.tools, *filter(_is_switch, reasoning)]
    if not options.answers:
        answers = [columns.fields[name] for name in columns.names("answer")]
        parts += [answers, reasoning, exchange.response and exchange.response.whole]
    return parts


def _content(exchange: Exchange, options: ParseOptions) -> Content:
    columns = exchange.columns
    has_text = any(columns.names(part) for part in ("messages", "prompt", "context"))
    has_input_ids = not is_blank(columns.fields.get("input_ids")) and not columns.named
    if has_input_ids and "loss_mask" in columns.fields:
        return _tokens(columns.fields)
    # Where the target answers anew, text is better than ids: it may come from any model's log.
    served = logged_ids(exchange) if options.answers or not has_text else []
    if served:
        return served
    return _tokens(columns.fields) if has_input_ids and not has_text else _conversation(exchange, options)


def _conversation(exchange: Exchange, options: ParseOptions) -> Conversation:
    columns = exchange.columns
    if not is_blank(columns.fields.get("previous_response_id")):
        raise BadRow(
            "history not in the row",
            "with previous_response_id the server holds the earlier turns; log each request's whole input",
        )
    for medium in MEDIA:
        if not all(is_blank(columns.fields.get(name)) for name in (medium, medium + "s")):
            raise BadRow(f"{medium} content", f"only text can be used, and the row has a column of {medium}s")
    messages = _messages(exchange, options)
    if not any(message["role"] == "user" for message in messages):
        raise BadRow("no prompt", "no message is the user's")
    if any(message["role"] == "user" and is_blank(message["content"]) for message in messages):
        raise BadRow("empty prompt", "a message of the user has no text")
    if exchange.cut and is_answer(messages[-1]):
        messages[-1][CUT] = True
    messages = [message for message in messages if message["role"] != "system" or message["content"].strip()]
    # In a dataset, a column of system text gives way to a message. A server shows the model both.
    system = columns.get("system") if exchange.logged or messages[0]["role"] != "system" else None
    if system is not None:
        first = {"role": "system", "content": read_text(system, "the system prompt", options.separator)}
        if first != messages[0]:
            messages.insert(0, first)
    return Conversation(messages, read_tools(columns.get("tools")), thinking_of(columns.fields))


def _messages(exchange: Exchange, options: ParseOptions) -> list[Message]:
    columns = exchange.columns
    prompt_is_named = "prompt" in columns.named and "messages" not in columns.named
    listed = None if prompt_is_named else columns.get("messages")
    if listed is None and not columns.named and _is_dialogue(columns.fields.get("chosen")):
        listed = columns.fields["chosen"]  # preference sets repeat the prompt in each alternative
    messages = _prompt(columns, options) if listed is None else _listed(listed, options)
    if not messages:
        raise BadRow("no messages", "the list of messages is empty")
    if options.answers and exchange.response:
        return _with_response(
            messages, read_answer(exchange.response.entries, exchange.cut, options.separator)
        )
    if not options.answers or is_answer(messages[-1]) or not columns.names("answer") or exchange.failed:
        return messages
    answer = columns.get("answer")
    if exchange.logged and is_message(parse_if_json(answer)):
        answer = parse_if_json(answer)
    if holds_messages(answer):
        added = _listed(answer, options)
        return added if added[: len(messages)] == messages else messages + added
    if isinstance(answer, list) and isinstance(answer[0], dict):  # the parts of one
        return [*messages, read_answer([{"content": answer}], exchange.cut, options.separator)]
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
    last = messages[-1]
    if not is_answer(last):
        return [*messages, response]
    if "tool_calls" in last:
        return messages
    text = last["content"] + response["content"].removeprefix(last["content"])
    return [*messages[:-1], last | response | {"content": text}]


def _is_switch(reasoning: object) -> bool:
    return isinstance(reasoning, dict) or str(reasoning).lower() in _MODES


def _listed(value: object, options: ParseOptions) -> list[Message]:
    roles = {name.strip().lower(): role for name, role in options.source.roles.items()}
    return read_messages(value, roles, options.separator)


def _is_dialogue(value: object) -> bool:
    return isinstance(value, list) and len(value) > 1 and holds_messages(value)


def _prompt(columns: Columns, options: ParseOptions) -> list[Message]:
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
    if holds_messages(prompt):
        return _listed(prompt, options)
    turns = [prompt]
    if isinstance(prompt, list):  # a benchmark's turns, each to be answered
        turns = [turn.get("content", turn) if isinstance(turn, dict) else turn for turn in prompt]
        if any(isinstance(columns.fields[name], list) for name in columns.names("answer")):
            raise BadRow("wrong type", "prompts and answers are both lists; write one row for each pair")
    texts = [as_text(turn, "the prompt") for turn in turns]
    if context is not None:
        texts[0] += "\n\n" + as_text(context, "the input or context")
    messages = _history(columns.fields.get("history"), options)
    for text in texts:
        messages += [{"role": "user", "content": text}, {"role": "assistant", "content": ""}]
    return messages[:-1]


def _history(value: object, options: ParseOptions) -> list[Message]:
    """Return Alpaca's earlier turns, which are pairs of prompt and answer."""
    if is_blank(value):
        return []
    if holds_messages(value):
        return _listed(value, options)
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
    ids = as_list(fields["input_ids"], "input_ids")
    mask = as_list(fields["loss_mask"], "loss_mask")
    if len(ids) != len(mask):
        raise BadRow("bad tokens", f"input_ids has length {len(ids)} and loss_mask {len(mask)}")
    if not all(type(token) is int for token in ids) or not all(flag in (0, 1) for flag in mask):
        raise BadRow("bad tokens", "input_ids must be whole numbers, and loss_mask 0 or 1")
    return Tokens(ids, [int(flag) for flag in mask])
