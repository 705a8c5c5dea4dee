"""Conversations rewritten for a template: as a client would send them, with placeholders, and with marks."""

import re
from typing import Any, NamedTuple

from eagle3pipe.data.chat.template import Template
from eagle3pipe.data.parsing.messages import CONTEXT, CUT, Message, is_answer
from eagle3pipe.data.parsing.shapes import Conversation
from eagle3pipe.data.rows import BadRow, checked_unicode, quoted

_OPEN, _CLOSE = "<think>", "</think>"
_MARK = re.compile(r"Zq(\d+[az])")


def adapt(conversation: Conversation, template: Template) -> Conversation:
    """Return the conversation as a client of this model would have sent it."""
    thinks = conversation.thinking is not False
    messages = [split_reasoning(m, template, thinks) if is_answer(m) else m for m in conversation.messages]
    if any("tool_calls" in m or m["role"] == "tool" for m in messages) and not template.shows_calls:
        if not template.shows_calls_by_id:
            raise BadRow(
                "template cannot render tool calls",
                "the row has tool calls, which this model's chat template would drop; use rows without",
            )
        messages = _with_names_in_ids(messages)
    return conversation.with_messages(messages)


def split_reasoning(answer: Message, template: Template, thinks: bool = True) -> Message:
    """Move inline reasoning to its field; left in the text, a template would double its tags.

    An answer that has the field, or that was written without thinking, may just speak of a closing tag.
    """
    text, given = answer["content"], answer.get("reasoning_content", "")
    form = template.reasoning_form
    before, closed, after = text.partition(_CLOSE)
    if template.knows_reasoning and text.lstrip().startswith(_OPEN):
        reasoning = before.partition(_OPEN)[2]
        if reasoning.strip() and given and reasoning.strip() != given.strip():
            detail = "an answer has one in its field and another in its text; keep one"
            raise BadRow("ambiguous reasoning", detail)
        if given and not reasoning.strip():
            reasoning = given
        answer = answer | {"content": after, "reasoning_content": reasoning}
        if not closed:
            answer[CUT] = True
    elif template.has_think_tags:
        if closed and thinks and not given and _OPEN not in before:
            answer = answer | {"content": after, "reasoning_content": before}
    elif form and not given and any(marker in form.between for marker in template.markers):
        head, found, tail = text.partition(form.between)  # as the target wrote it, with its own markers
        if found and head.startswith(form.before):
            answer = answer | {"content": tail, "reasoning_content": head.removeprefix(form.before)}
        else:
            answer = answer | {"content": text.removeprefix(form.without)}
    if not form or not answer.get("reasoning_content"):
        return answer
    # The template writes these spaces itself.
    reasoning = answer["reasoning_content"].lstrip(_last_spaces(template.answer_prefix + form.before))
    if answer["content"] or CUT not in answer:
        reasoning = reasoning.rstrip(_last_spaces(form.between[::-1]))
    text = answer["content"].lstrip(_last_spaces(form.between))
    return answer | {"content": text, "reasoning_content": reasoning}


def _last_spaces(text: str) -> str:
    return text[len(text.rstrip()) :]


def _with_names_in_ids(messages: list[Message]) -> list[Message]:
    renamed: dict[str, str] = {}
    result = []
    count = 0
    for message in messages:
        if "tool_calls" in message:
            calls = []
            for call in message["tool_calls"]:
                start = f"functions.{call['function']['name']}:"
                renamed[call["id"]] = call["id"] if call["id"].startswith(start) else f"{start}{count}"
                calls.append({**call, "id": renamed[call["id"]]})
                count += 1
            message = {**message, "tool_calls": calls}
        elif message.get("tool_call_id") in renamed:
            message = {**message, "tool_call_id": renamed[message["tool_call_id"]]}
        result.append(message)
    return result


def with_placeholders(conversation: Conversation) -> Conversation:
    """Return the conversation with an empty placeholder for each answer that the target is to write.

    An answer that a tool's result follows stays as later turns' history, since that fits no other call.
    """
    first = min(conversation.answers, default=len(conversation.messages))
    messages = conversation.messages[:first]
    later = [*conversation.messages[first:], {"role": "assistant"}]
    for message, following in zip(later, [*later[1:], later[-1]], strict=True):
        if not is_answer(message) or "tool_calls" in message or following["role"] == "tool":
            messages.append({key: value for key, value in message.items() if key not in (CUT, CONTEXT)})
        elif not is_answer(messages[-1]):
            messages.append({"role": "assistant", "content": ""})
    return conversation.with_messages(messages)


def with_stand_ins(conversation: Conversation) -> Conversation:
    """Return it with a word in each placeholder, because some templates reject an empty answer."""
    filled = [each | {"content": "Yes."} if is_placeholder(each) else each for each in conversation.messages]
    return conversation.with_messages(filled)


def is_placeholder(message: Message) -> bool:
    return is_answer(message) and not message["content"] and "tool_calls" not in message


def check_rendering(
    conversation: Conversation, template: Template, turns: list[int], answered: bool
) -> set[str]:
    """Reject the row if the template drops one of its texts. Returns the harmless losses.

    `turns` are the indexes of answers; unless they are `answered`, only their prompts are rendered.
    Each text must show in the last turn's rendering, or else in the first turn that follows it.
    """
    ends = {turn: turn + 1 if answered else turn for turn in turns}
    marked = _Marked(conversation.messages[: ends[turns[-1]]], conversation.tools)

    def render(turn: int) -> None:
        marked.notice(checked_unicode(template.render(marked.messages[:turn], marked.tools, prompt=True)))
        if answered:
            marked.notice(template.answer(marked.messages[turn], marked.tools))

    render(turns[-1])
    while missing := marked.first_missing():
        render(next(turn for turn in turns if ends[turn] > missing.message))
        if marked.first_missing() is missing:
            raise BadRow(
                "template drops part of the row",
                f"the model's chat template leaves out all or some of {missing.what}, "
                f"{quoted(missing.value)}; rewrite the row so that the template can show it",
            )
    return {"tool definitions, which the chat template does not show"} if marked.unseen else set()


class _MarkedText(NamedTuple):
    message: int
    what: str  # empty for a tool definition, which a server would leave out too
    value: object


class _Marked:
    """A conversation with a mark before and after each text, each call's name and each argument."""

    def __init__(self, messages: list[Message], tools: list[dict[str, Any]]) -> None:
        self.unseen: dict[str, _MarkedText] = {}  # by mark
        self.messages: list[Message] = []
        for message in messages:
            self.messages.append(self._message(message))
        self.tools = [{**tool, "function": self._named(tool["function"], "")} for tool in tools]

    def notice(self, rendered: str) -> None:
        for mark in _MARK.findall(rendered):
            self.unseen.pop(mark, None)

    def first_missing(self) -> _MarkedText | None:
        """Return the first text of a message that no rendering has shown."""
        return next((each for each in self.unseen.values() if each.what), None)

    def _mark(self, value: object, what: str) -> str:
        number = len(self.unseen) // 2
        self.unseen[f"{number}a"] = self.unseen[f"{number}z"] = _MarkedText(len(self.messages), what, value)
        return f"Zq{number}a{value}Zq{number}z"

    def _message(self, message: Message) -> Message:
        marked = dict(message)
        if message["content"].strip():
            marked["content"] = self._mark(message["content"], f"a text of the role {message['role']}")
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        return marked

    def _named(self, function: dict[str, Any], what: str) -> dict[str, Any]:
        return {**function, "name": self._mark(function["name"], what)}

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = self._named(call["function"], "a tool call")
        function["arguments"] = self._arguments(function["arguments"])
        identifier = call["id"].replace(f".{call['function']['name']}:", f".{function['name']}:")
        return {**call, "id": identifier, "function": function}

    def _arguments(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._arguments(entry) for key, entry in value.items()}
        if isinstance(value, list):
            return [self._arguments(entry) for entry in value]
        return self._mark(value, "a call's argument")
