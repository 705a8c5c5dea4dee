"""A chat template, and what rendering a few probes tells about it. No model is known by name."""

import re
from datetime import datetime
from functools import cached_property
from typing import Any

from eagle3pipe.data.messages import Message, is_answer
from eagle3pipe.data.rows import BadRow, quoted
from eagle3pipe.data.shapes import Conversation

# Some templates write today's date, which would give every sample a new id each day.
_DATE = datetime(2026, 1, 1)
_QUESTION: Message = {"role": "user", "content": "Probe question"}
_ANSWER: Message = {"role": "assistant", "content": "Probe answer"}
_THINK_AT_END = re.compile(r"(<think>\s*)?(</think>\s*)?\Z")
_EMPTY_THINK = re.compile(r"\A\s*(<think>)?\s*</think>\s*")


class Template:
    def __init__(self, tokenizer: Any, thinking: bool | None) -> None:
        self._tokenizer = tokenizer
        self._thinking = thinking
        self._options: dict[str, Any] = {"strftime_now": _DATE.strftime}
        if thinking is not None:  # templates call the switch one or the other
            self._options |= {"thinking": thinking, "enable_thinking": thinking}
        self.source = str(tokenizer.chat_template)
        self.markers: dict[str, int] = {
            str(token): number
            for number, token in tokenizer.added_tokens_decoder.items()
            if str(token).strip()
        }
        self._has_think_tags = "<think>" in self.source or "</think>" in self.source
        self.first_prompt = self.render([_QUESTION], prompt=True)
        self.cue = self.first_prompt.rpartition(_QUESTION["content"])[2]  # from the user's text to the answer
        self._find_end_of_turn()

    def render(self, messages: list[Message], tools: list[Any] | None = None, *, prompt: bool) -> str:
        """Every argument is given, because a model's own tokenizer class may have other defaults."""
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    [_with_every_name_for_reasoning(message) for message in messages],
                    tools=tools or None,
                    tokenize=False,
                    add_generation_prompt=prompt,
                    **self._options,
                )
            )
        except Exception as error:  # a template may raise anything
            raise BadRow("template error", f"the chat template says {quoted(str(error))}") from error

    def _find_end_of_turn(self) -> None:
        """The first marker after an answer. In some templates that is the start of the next turn."""
        _, found, self._closing = self.render([_QUESTION, _ANSWER], prompt=False).rpartition(
            _ANSWER["content"]
        )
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
        """The text up to and with that marker, and the marker."""
        places = [(text.index(marker), -len(marker), marker) for marker in self.markers if marker in text]
        if not places:
            return None
        place, _, marker = min(places)
        return text[:place] + marker, marker

    def _ending_of(self, answer: Message, tools: list[Any]) -> str:
        """Where the next turn's marker ends an answer, a call is ended by the marker of its result."""
        if "tool_calls" not in answer or self.end_of_turn in self._closing:
            return self._ending
        result = {"role": "tool", "content": "Probe result", "tool_call_id": answer["tool_calls"][0]["id"]}
        alone = self.render([_QUESTION, answer], tools, prompt=False).removesuffix(self._closing)
        _, follows, rest = self.render([_QUESTION, answer, result], tools, prompt=False).partition(alone)
        found = self._first_marker(rest) if follows else None
        return found[0] if found else self._ending

    @cached_property
    def joint(self) -> str:
        """Between text parts. vLLM leaves that to a template that reads parts, else it uses a newline."""
        parts = [{"type": "text", "text": text} for text in ("Probe one", "Probe two")]
        try:
            text = self.render([{"role": "user", "content": parts}], prompt=True)
        except BadRow:
            return "\n"
        match = re.search(r"Probe one(\s*)Probe two", text)
        return match[1] if match else "\n"

    def _shows_call(self, name: str, identifier: str) -> bool:
        call = {"id": identifier, "type": "function", "function": {"name": name, "arguments": {}}}
        parameters = {"type": "object", "properties": {}}
        tool = {"type": "function", "function": {"name": name, "description": "", "parameters": parameters}}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        try:
            texts = [self.render([_QUESTION, answer], [tool], prompt=False) for answer in (calling, _ANSWER)]
        except BadRow:
            return False
        return texts[0].count(name) > texts[1].count(name)

    @cached_property
    def _names_calls(self) -> bool:
        return self._shows_call("probe_tool", "call00000")

    @cached_property
    def _names_calls_by_id(self) -> bool:
        """Kimi's template writes only a call's id, where the model writes `functions.NAME:N`."""
        return self._shows_call("probe_tool", "functions.probe_tool:0")

    def adapt(self, conversation: Conversation) -> Conversation:
        """The conversation as a client of this model would have sent it."""
        messages = [self.split_reasoning(m) if is_answer(m) else m for m in conversation.messages]
        if any("tool_calls" in m or m["role"] == "tool" for m in messages) and not self._names_calls:
            if not self._names_calls_by_id:
                raise BadRow(
                    "template cannot render tool calls",
                    "the row has tool calls, which this model's chat template would drop; use rows without",
                )
            messages = _with_names_in_ids(messages)
        return Conversation(messages, conversation.tools)

    def split_reasoning(self, answer: Message) -> Message:
        """Move inline reasoning to its field; left in the text, a template would double its tags."""
        before, tag, after = answer["content"].partition("</think>")
        opened = before.lstrip().startswith("<think>")
        if not tag or not self._has_think_tags or ("<think>" in before and not opened):
            return answer
        reasoning = before.partition("<think>")[2] if opened else before
        return {
            **answer,
            "content": after,
            "reasoning_content": reasoning or answer.get("reasoning_content", ""),
        }

    def answer(self, message: Message, tools: list[Any]) -> str:
        """What the target would write after its generation prompt, up to and with its end-of-turn token.

        The answer is rendered after a probe question, so no text of the user can pass for a part of it.
        """
        tools = tools if "tool_calls" in message else []
        prompt = self.render([_QUESTION], tools, prompt=True) if tools else self.first_prompt
        tail = _THINK_AT_END.search(prompt, max(len(prompt) - 64, 0))
        assert tail is not None
        opened, closed = bool(tail[1] and not tail[2]), bool(tail[2])
        plain = {key: value for key, value in message.items() if key != "reasoning_content"}
        whole = self.render([_QUESTION, plain], tools, prompt=False)
        reasoning = "" if closed or self._thinking is False else message.get("reasoning_content", "")
        if reasoning:
            reasoned = self.render([_QUESTION, message], tools, prompt=False)
            if reasoned != whole and reasoned.startswith(prompt):
                whole, reasoning = reasoned, ""

        if whole.startswith(prompt):
            text = whole[len(prompt) :]
        elif tail[0] and whole.startswith(prompt[: tail.start()]):  # only the generation prompt has the tag
            text = _EMPTY_THINK.sub("", whole[tail.start() :], count=1)
            text = "</think>" + text if opened else text
        else:
            raise BadRow(
                "template error",
                "the chat template's answers do not follow its generation prompt, so what the target would "
                "write is unknown; use data.responses=generate",
            )

        if reasoning and opened:  # the template dropped it, as Kimi's does
            text = (reasoning if prompt.endswith(">") else reasoning.lstrip()) + text
        elif reasoning and self._has_think_tags:
            text = f"<think>{reasoning}</think>" + _EMPTY_THINK.sub("", text, count=1)
        if not text.endswith(self._closing):
            return text.rstrip()
        return text.removesuffix(self._closing) + self._ending_of(plain, tools)


def _with_every_name_for_reasoning(message: Message) -> Message:
    """Each template reads it under one of three."""
    reasoning = message.get("reasoning_content")
    return {**message, "reasoning": reasoning, "thinking": reasoning} if reasoning else message


def _with_names_in_ids(messages: list[Message]) -> list[Message]:
    renamed: dict[str, str] = {}
    result, count = [], 0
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
