"""A chat template, and what rendering a few probes tells about it. No model is known by name."""

import json
import re
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from eagle3pipe.data.parsing.messages import CUT, Message
from eagle3pipe.data.rows import BadRow, quoted

# Some templates write today's date, which would give every sample a new id each day.
_DATE = datetime(2026, 1, 1)
_QUESTION: Message = {"role": "user", "content": "Probe question"}
_ANSWER: Message = {"role": "assistant", "content": "Probe answer"}
_REASONING, _END = "Probe reasoning", "Probe end"
_THINK_AT_END = re.compile(r"(<think>\s*)?(</think>\s*)?\Z")
_EMPTY_THINK = re.compile(r"\A\s*(<think>)?\s*</think>\s*")


@dataclass(frozen=True)
class ReasoningForm:
    """What the target writes around its reasoning."""

    before: str
    between: str  # it and the text
    without: str  # before a text that has no reasoning


class Template:
    def __init__(self, tokenizer: Any, thinking: bool | None) -> None:
        self._tokenizer = tokenizer
        self._thinking = thinking
        self._options: dict[str, Any] = {"strftime_now": _DATE.strftime}
        if thinking is not None:  # templates call the switch one or the other
            self._options |= {"thinking": thinking, "enable_thinking": thinking}
        added = tokenizer.added_tokens_decoder.items()
        self.markers: dict[str, int] = {str(token): id for id, token in added if str(token).strip()}
        self.has_think_tags = any(tag in str(tokenizer.chat_template) for tag in ("<think>", "</think>"))
        self._find_spellings()
        self._probe_prompt = self.render([_QUESTION], prompt=True)
        self.answer_prefix = self._probe_prompt.rpartition(_QUESTION["content"])[2]  # from the user's text on
        self._find_end_of_turn()

    def render(self, messages: list[Message], tools: list[Any] | None = None, *, prompt: bool) -> str:
        return self._apply([self._spelled(message) for message in messages], tools, prompt)

    def _apply(self, messages: list[Message], tools: list[Any] | None, prompt: bool) -> str:
        """Every argument is given, because a model's own tokenizer class may have other defaults."""
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools or None, tokenize=False, add_generation_prompt=prompt, **self._options
            )
        except Exception as error:  # a template may raise anything
            raise BadRow("template error", f"the chat template says {quoted(str(error))}") from error

    def _find_spellings(self) -> None:
        """Find out in which form the template takes reasoning and the arguments of calls."""

        def shows(answer: Message, text: str) -> bool:
            try:
                rendered = self._apply([_QUESTION, answer], None, False)
            except BadRow:
                return False
            return text in rendered and "'type':" not in rendered  # else it has printed our Python objects

        reasoned = _ANSWER | {"reasoning_content": _REASONING}
        calling = _calling("probe", "call00000", {"a": _END})
        in_field = shows(_with_every_name_for_reasoning(reasoned), _REASONING)
        self._reasoning_as_part = not in_field and shows(_with_reasoning_as_part(reasoned), _REASONING)
        self._shows_reasoning = in_field or self._reasoning_as_part
        self._arguments_as_text = not shows(calling, _END) and shows(_with_arguments_as_text(calling), _END)

    def _spelled(self, message: Message) -> Message:
        if "tool_calls" in message and self._arguments_as_text:
            message = _with_arguments_as_text(message)
        if not message.get("reasoning_content"):
            return message
        if self._reasoning_as_part:
            return _with_reasoning_as_part(message)
        return _with_every_name_for_reasoning(message)

    def _find_end_of_turn(self) -> None:
        """It is the first marker after an answer. In some templates that is the start of the next turn."""
        history = self.render([_QUESTION, _ANSWER], prompt=False)
        _, found, self._closing = history.rpartition(_ANSWER["content"])
        if not found:
            raise BadRow("template error", "the chat template leaves out the assistant's text")
        following = self.render([_QUESTION, _ANSWER, _QUESTION], prompt=False).rpartition(found)[2]
        eos = self._tokenizer.eos_token or ""
        self._ending, self.end_of_turn = (
            self._first_marker(self._closing)
            or self._first_marker(following.partition(_QUESTION["content"])[0])
            or (eos, eos)
        )

    def _first_marker(self, text: str) -> tuple[str, str] | None:
        """Return the text up to and including its first marker, and that marker."""
        places = [(text.index(marker), -len(marker), marker) for marker in self.markers if marker in text]
        if not places:
            return None
        place, _, marker = min(places)
        return text[:place] + marker, marker

    def _ending_of(self, answer: Message, tools: list[Any]) -> str:
        """Return the text that ends this answer.

        Where the next turn's marker ends an answer, a tool call ends with the marker of its result.
        """
        if "tool_calls" not in answer or self.end_of_turn in self._closing:
            return self._ending
        result = {"role": "tool", "content": "Probe result", "tool_call_id": answer["tool_calls"][0]["id"]}
        alone = self.render([_QUESTION, answer], tools, prompt=False).removesuffix(self._closing)
        _, follows, rest = self.render([_QUESTION, answer, result], tools, prompt=False).partition(alone)
        found = self._first_marker(rest) if follows else None
        return found[0] if found else self._ending

    @cached_property
    def separator(self) -> str:
        """What goes between text parts: a newline as in vLLM, unless the template joins parts itself."""
        parts = [{"type": "text", "text": text} for text in ("Probe one", "Probe two")]
        try:
            text = self.render([{"role": "user", "content": parts}], prompt=True)
        except BadRow:
            return "\n"
        match = re.search(r"Probe one(\s*)Probe two", text)
        return match[1] if match else "\n"

    def around_user_text(self) -> tuple[str, str]:
        """Return the text that opens a user's message in a history, and that between it and its answer."""
        history = self.render([_QUESTION, _ANSWER, _QUESTION], prompt=True)
        first_turn, _, second_turn = history.rpartition(_ANSWER["content"])
        between = second_turn.partition(_QUESTION["content"])[0]
        opening = between.removeprefix(self._ending).strip() or between
        return opening, first_turn.rpartition(_QUESTION["content"])[2]

    def _shows_call(self, name: str, identifier: str) -> bool:
        parameters = {"type": "object", "properties": {}}
        tool = {"type": "function", "function": {"name": name, "description": "", "parameters": parameters}}
        calling = _calling(name, identifier, {})
        try:
            texts = [self.render([_QUESTION, answer], [tool], prompt=False) for answer in (calling, _ANSWER)]
        except BadRow:
            return False
        return texts[0].count(name) > texts[1].count(name)

    @cached_property
    def shows_calls(self) -> bool:
        return self._shows_call("probe_tool", "call00000")

    @cached_property
    def shows_calls_by_id(self) -> bool:
        """Kimi's template writes only a call's id, where the model writes `functions.NAME:N`."""
        return self._shows_call("probe_tool", "functions.probe_tool:0")

    @cached_property
    def _empty_thought(self) -> str:
        """The empty reasoning block that some templates put into the generation prompt alone, or ""."""
        history = self.render([_QUESTION, _ANSWER], prompt=False).rpartition(_ANSWER["content"])[0]
        extra = self._probe_prompt.removeprefix(history) if self._probe_prompt.startswith(history) else ""
        opening = next((marker for marker in self.markers if extra.lstrip().startswith(marker)), None)
        closed = opening and extra.strip().removeprefix(opening).endswith(tuple(self.markers))
        return extra if closed else ""

    @property
    def knows_reasoning(self) -> bool:
        """Whether the model reasons at all, also if that is turned off."""
        return self.has_think_tags or self._shows_reasoning or bool(self._empty_thought)

    @cached_property
    def reasoning_form(self) -> ReasoningForm | None:
        """None if an answer has no place for reasoning."""
        try:
            plain = self.answer(_ANSWER | {"reasoning_content": ""}, [])
            reasoned = self.answer(_ANSWER | {"reasoning_content": _REASONING}, [])
        except BadRow:
            return None
        before, found, rest = reasoned.partition(_REASONING)
        text = _ANSWER["content"]
        return ReasoningForm(before, rest.partition(text)[0], plain.partition(text)[0]) if found else None

    def answer(self, message: Message, tools: list[Any]) -> str:
        """Return what the target would write after its generation prompt, with the end of turn unless cut.

        The answer is rendered after a probe question, so no text of the user can pass for a part of it.
        """
        if CUT not in message:
            return self._whole_answer(message, tools)
        if "tool_calls" in message:
            return self._whole_answer(message, tools).removesuffix(self._ending_of(message, tools))
        last = "content" if message["content"].strip() else "reasoning_content"
        ended = message | {"content": _ANSWER["content"], last: message.get(last, "") + _END}
        return self._whole_answer(ended, tools).rpartition(_END)[0]

    def _whole_answer(self, message: Message, tools: list[Any]) -> str:
        tools = tools if "tool_calls" in message else []
        prompt = self.render([_QUESTION], tools, prompt=True) if tools else self._probe_prompt
        tail = _THINK_AT_END.search(prompt, max(len(prompt) - 64, 0))
        assert tail is not None
        is_closed = bool(tail[2])
        is_open = bool(tail[1]) and not is_closed
        plain = {key: value for key, value in message.items() if key != "reasoning_content"}
        whole = self.render([_QUESTION, plain], tools, prompt=False)
        reasoning = "" if is_closed or self._thinking is False else message.get("reasoning_content", "")
        if reasoning:
            reasoned = self.render([_QUESTION, message], tools, prompt=False)
            if reasoned != whole and reasoned.startswith(prompt):
                whole = reasoned
                reasoning = ""  # the template has written it

        if whole.startswith(prompt):
            text = whole[len(prompt) :]
        elif tail[0] and whole.startswith(prompt[: tail.start()]):  # only the generation prompt has the tag
            text = _EMPTY_THINK.sub("", whole[tail.start() :], count=1)
            text = "</think>" + text if is_open else text
        elif self._empty_thought and whole.startswith(prompt.removesuffix(self._empty_thought)):
            text = whole.removeprefix(prompt.removesuffix(self._empty_thought))
        else:
            raise BadRow(
                "template error",
                "the chat template's answers do not follow its generation prompt, so what the target would "
                "write is unknown; use data.responses=generate",
            )

        if reasoning and is_open:  # the template dropped it, as Kimi's does
            text = (reasoning if prompt.endswith(">") else reasoning.lstrip()) + text
        elif reasoning and self.has_think_tags:
            text = f"<think>{reasoning}</think>" + _EMPTY_THINK.sub("", text, count=1)
        if not text.endswith(self._closing):
            return text.rstrip()
        return text.removesuffix(self._closing) + self._ending_of(plain, tools)


def _calling(name: str, identifier: str, arguments: dict[str, str]) -> Message:
    call = {"id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _with_every_name_for_reasoning(message: Message) -> Message:
    """Templates read the reasoning under one of three names."""
    return {**message, "reasoning": message["reasoning_content"], "thinking": message["reasoning_content"]}


def _with_reasoning_as_part(message: Message) -> Message:
    thought = {"type": "thinking", "thinking": message["reasoning_content"]}
    return {**message, "content": [thought, {"type": "text", "text": message["content"]}]}


def _with_arguments_as_text(message: Message) -> Message:
    def spelled(function: dict[str, Any]) -> dict[str, Any]:
        return {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False, default=str)}

    calls = [{**call, "function": spelled(call["function"])} for call in message["tool_calls"]]
    return {**message, "tool_calls": calls}
