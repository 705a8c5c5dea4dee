"""Conversations as token ids: each prompt as the server renders it, each answer as the target writes it."""

import json
from dataclasses import asdict
from functools import lru_cache
from typing import Any

from eagle3pipe.data.messages import Message, is_answer
from eagle3pipe.data.rows import BadRow, quoted
from eagle3pipe.data.shapes import Conversation
from eagle3pipe.data.template import Template
from eagle3pipe.data.tokenizer import load_tokenizer
from eagle3pipe.errors import Refusal
from eagle3pipe.samples import Sample, Tokens
from eagle3pipe.settings.model import ModelSettings
from eagle3pipe.target.facts import Target, read_model_json

_loaded: dict[tuple[str, bool, bool | None], "Chat"] = {}


def load_chat(model: ModelSettings, target: Target) -> "Chat":
    key = (target.fingerprint, model.trust_remote_code, model.thinking)
    if key not in _loaded:
        try:
            _loaded[key] = Chat(load_tokenizer(target, model.trust_remote_code), model.thinking, target)
        except BadRow as error:
            raise Refusal(
                f"{target.path} cannot render a plain question and answer: {error.detail}.",
                "Correct the template in the model's folder.",
            ) from error
    return _loaded[key]


class Chat:
    def __init__(self, tokenizer: Any, thinking: bool | None, target: Target) -> None:
        self._tokenizer = tokenizer
        # Any argument sends Kimi's tokenizer down a slow path, so one is given only where it matters.
        self._encoding = {"add_special_tokens": False} if tokenizer.encode("") else {}
        self._encode_context = lru_cache(maxsize=64)(self.encode)
        self.template = Template(tokenizer, thinking)
        self.vocab_size = target.vocab_size
        stops = [*self.encode(self.template.end_of_turn)[-1:], *_eos_token_ids(target)]
        self.stop_token_ids = list(dict.fromkeys(stops))
        if not self.template.end_of_turn:
            raise BadRow("template error", "it has no end-of-turn token, and the tokenizer no EOS token")

    def encode(self, text: str) -> list[int]:
        """No special tokens are added: a template writes its own."""
        return list(self._tokenizer.encode(text, **self._encoding))

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids))

    @property
    def probe(self) -> tuple[str, list[int]]:
        """A text with chat markers and our ids for it, to compare with the engine's."""
        question = {"role": "user", "content": "Is 12,345 > 678? Café, 你好.\n\n  x = 1"}
        answer = {"role": "assistant", "content": "Yes.", "reasoning_content": "Compare them."}
        try:
            text = self.template.render([question], prompt=True) + self.template.answer(answer, [])
        except BadRow:  # such a template still serves for generated answers
            text = self.template.render([question, answer, question], prompt=True)
        return text, self.encode(text)

    def _encode_start(self, text: str, limit: int) -> list[int]:
        """All ids, or at least `limit` of them, without working through the rest of a huge text."""
        enough = limit + 64  # the last ones may depend on what was cut off
        if len(text) > 16 * enough and len(ids := self.encode(text[: 16 * enough])) > enough:
            return ids
        return self.encode(text)

    def _encode_after(self, before: str, text: str, limit: int) -> list[int]:
        """Ids that continue `before`. Some tokenizers would start `text` alone with a space."""
        for context in (before, self.template.end_of_turn):  # the first fails if a token spans the seam
            head = self._encode_context(context)
            ids = self._encode_start(context + text, limit + len(head))
            if ids[: len(head)] == head:
                return ids[len(head) :]
        return self._encode_start(text, limit)

    def _render_prompt(self, messages: list[Message], tools: list[Any]) -> str:
        return _valid(self.template.render(messages, tools, prompt=True))

    def with_answers(self, conversation: Conversation, limit: int) -> tuple[list[Tokens], bool]:
        """The sequences that hold the dataset's answers, and whether `limit` left out whole turns.

        A sequence goes on for as long as the next prompt starts with it. The last may exceed `limit`.
        """
        conversation = self.template.adapt(conversation)
        messages, tools = conversation.messages, conversation.tools
        answers = [messages[index] for index in conversation.answers]
        if not answers or any(not m["content"].strip() and "tool_calls" not in m for m in answers):
            raise BadRow(
                "empty answer" if answers else "no answer",
                "data.responses=keep needs answers; with data.responses=generate the target writes them"
                + ("" if answers else ", or name their column with +data.columns.answer=NAME"),
            )
        sequences: list[Tokens] = []
        seen = ""
        for index in conversation.answers:
            prompt = self._render_prompt(messages[:index], tools)
            goes_on = bool(seen) and prompt.startswith(seen)
            if goes_on:
                unseen = self._encode_after(self.template.end_of_turn, prompt[len(seen) :], limit)
            else:
                unseen = self._encode_start(prompt, limit)
            if len(unseen) + (len(sequences[-1].input_ids) if goes_on else 0) >= limit:
                return sequences, True
            answer = _valid(self.template.answer(messages[index], tools))
            cue = self.template.cue if prompt.endswith(self.template.cue) else prompt[-32:]
            written = self._encode_after(cue, answer, limit)
            if stops := [token for token in self.stop_token_ids if token in written[:-1]]:
                detail = f"the target would have stopped at {quoted(self.decode(stops[:1]))}; remove it"
                raise BadRow("stop token in answer", detail)
            if not goes_on:
                sequences.append(Tokens([], []))
            sequences[-1].input_ids.extend(unseen + written)
            sequences[-1].loss_mask.extend([0] * len(unseen) + [1] * len(written))
            seen = prompt + answer
        return sequences, False

    def without_answers(self, conversation: Conversation, limit: int) -> tuple[list[int], str | None]:
        """The first prompt, and what `next_prompt` needs for later ones, if there are any."""
        conversation = self.template.adapt(conversation)
        first = min(conversation.answers, default=len(conversation.messages))
        messages = conversation.messages[:first]
        for message in [*conversation.messages[first:], {"role": "assistant"}]:
            if not is_answer(message) or "tool_calls" in message:
                messages.append(message)
            elif not is_answer(messages[-1]):
                messages.append({"role": "assistant", "content": ""})
        script = Conversation(messages, conversation.tools)
        ids = self._encode_start(self._render_prompt(messages[:first], script.tools), limit)
        if len(script.answers) == 1:
            return ids, None
        # A later turn that cannot be rendered is to fail now, not with the model loaded.
        self._render_prompt(messages[: script.answers[-1]], script.tools)
        return ids, json.dumps(asdict(script), default=str)

    def next_prompt(self, sample: Sample, answers: list[list[int]]) -> list[int] | None:
        """The whole prompt of the next turn, given the target's answers so far. None when it is over.

        Where the template keeps history it starts with the previous prompt and answer, id for id.
        """
        if not answers:
            return sample.input_ids
        if sample.conversation is None:
            return None
        script = Conversation(**json.loads(sample.conversation))
        turns, messages = script.answers, script.messages
        if len(answers) >= len(turns):
            return None
        ids, prompt = sample.input_ids, self._render_prompt(messages[: turns[0]], script.tools)
        for answer, turn, next_turn in zip(answers, turns, turns[1:], strict=False):
            text = self._decode_after(ids, answer)
            if "tool_calls" not in messages[turn]:  # the dataset's results fit only the dataset's calls
                content = text.removesuffix(self.decode(answer[-1:])) if self._stops(answer) else text
                messages[turn] = self.template.split_reasoning({"role": "assistant", "content": content})
            try:
                seen, prompt = prompt + text, self._render_prompt(messages[:next_turn], script.tools)
            except BadRow:  # the template turns down what the target wrote
                return None
            if prompt.startswith(seen):
                rest = prompt[len(seen) :]
                ids = ids + answer + self._encode_after(self.template.end_of_turn, rest, len(rest))
            else:
                ids = self.encode(prompt)
        return ids

    def outline(self, sample: Sample, limit: int) -> list[tuple[int, int]]:
        """For each sequence that a sample will make: its tokens besides the answers, and how many it has.

        There is one, or one for each turn if the template rewrites its history, as most do with reasoning.
        """
        stand_in = self.encode(f"Hm.</think>Yes.{self.template.end_of_turn}")
        prompt, answers, kept = sample.input_ids, [stand_in], 0  # kept: tokens of stand-ins in the prompt
        sequences = [(len(prompt), 1)]
        while (following := self.next_prompt(sample, answers)) is not None:
            goes_on = following[: len(prompt) + len(stand_in)] == prompt + stand_in
            prompt, answers, kept = following, [*answers, stand_in], kept + len(stand_in) * goes_on
            if len(prompt) - kept >= limit:
                break
            sequences[len(sequences) - goes_on :] = [(len(prompt) - kept, len(answers))]
        return sequences

    def _stops(self, answer: list[int]) -> bool:
        return bool(answer) and answer[-1] in self.stop_token_ids

    def _decode_after(self, before: list[int], ids: list[int]) -> str:
        """Some tokenizers drop the space that a text starts with."""
        return self.decode(before[-4:] + ids).removeprefix(self.decode(before[-4:]))


def _valid(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = quoted(text[max(error.start - 20, 0) : error.end])
        raise BadRow("not UTF-8", f"the text is not Unicode at {near}; save the file as UTF-8") from None
    return text


def _eos_token_ids(target: Target) -> list[int]:
    generation = target.folder / "generation_config.json"
    configs = [target.text_config, read_model_json(generation, target.path) if generation.exists() else {}]
    values = [config.get("eos_token_id") for config in configs]
    return [n for value in values for n in (value if isinstance(value, list) else [value]) if n is not None]
