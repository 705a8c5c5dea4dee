"""Conversations as token ids: each prompt as the server renders it, each answer as the target writes it."""

import json
import os
import re
import sys
from array import array
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt

from eagle3pipe.data.chat.rewriting import check_rendering, is_placeholder, split_reasoning
from eagle3pipe.data.chat.template import Template
from eagle3pipe.data.parsing.messages import CONTEXT, CUT, Message
from eagle3pipe.data.parsing.shapes import Conversation
from eagle3pipe.data.rows import BadRow, checked_unicode, quoted
from eagle3pipe.replies import ServedAnswer
from eagle3pipe.samples import CannotGoOn, Sample, Tokens
from eagle3pipe.settings.model import ModelSettings
from eagle3pipe.system.errors import Refusal
from eagle3pipe.target.facts import Target, read_model_json

REASONING_LEFT_OUT = "reasoning, for which the chat template has no place"
NEEDS_ANSWERS = "data.responses=keep needs answers; with data.responses=generate the target writes them"

_MEDIA_TOKEN = re.compile(r"(image|video|audio|media_placeholder)_token_(id|index)")  # keys of config.json
_loaded: dict[tuple[str, bool, bool | None], "Chat"] = {}


def load_chat(model: ModelSettings, target: Target) -> "Chat":
    key = (target.fingerprint, model.trust_remote_code, model.thinking)
    if key not in _loaded:
        try:
            _loaded[key] = Chat(_load_tokenizer(target, model.trust_remote_code), model.thinking, target)
        except BadRow as error:
            raise Refusal(
                f"{target.path} cannot render a plain question and answer: {error.detail}.",
                "Correct the template in the model's folder.",
            ) from error
    return _loaded[key]


def forgo_torch() -> None:
    """For a process that needs only a tokenizer: transformers then imports in a third of the time.

    Nothing in this process can import torch afterwards.
    """
    if "torch" not in sys.modules and "transformers" not in sys.modules:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        sys.modules["torch"] = None  # type: ignore[assignment]


def _load_tokenizer(target: Target, trust_remote_code: bool) -> Any:
    """Return the target's own tokenizer, loaded as the server loads it."""
    config = read_model_json(target.folder / "tokenizer_config.json", target.path)
    classes = config.get("auto_map") or {}
    classes = classes.get("AutoTokenizer") if isinstance(classes, dict) else classes
    if classes and not trust_remote_code and not (target.folder / "tokenizer.json").exists():
        # transformers would convert the vocabulary itself, which has given other ids than the model's code.
        raise Refusal(
            f"The tokenizer of {target.path} is Python code that comes with the model.",
            "If you trust it, set model.trust_remote_code=true.",
        )
    from transformers import AutoTokenizer
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    folder = str(target.folder)
    try:
        if classes and trust_remote_code:
            tokenizer_class = get_class_from_dynamic_module(classes[-1] or classes[0], folder)
            tokenizer = tokenizer_class.from_pretrained(folder)
        else:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the model's code may raise anything
        raise Refusal(
            f"The tokenizer of {target.path} does not load ({type(error).__name__}: {error}).",
            "Download its files again, and install any package that the message names.",
        ) from error
    if not tokenizer.chat_template:
        raise Refusal(
            f"{target.path} has no chat template, so nothing says how a server would prompt it.",
            "Use the instruction-tuned model, or put a chat_template.jinja into the model's folder.",
        )
    tokenizer.model_max_length = sys.maxsize  # data.max_length is the limit
    tokenizer.clean_up_tokenization_spaces = False
    return tokenizer


@dataclass
class KeptAnswers:
    """The sequences that hold a conversation's own answers."""

    sequences: list[Tokens] = field(default_factory=list)
    ends: dict[int, int] = field(default_factory=dict)  # of each answer in its sequence, by its message
    turns_left_out: bool = False  # for lack of room
    losses: set[str] = field(default_factory=set)


class Chat:
    """Renders and tokenizes conversations for one target."""

    def __init__(self, tokenizer: Any, thinking: bool | None, target: Target) -> None:
        self._tokenizer = tokenizer
        # Any argument sends Kimi's tokenizer down a slow path, so one is given only where it matters.
        self._encoding = {"add_special_tokens": False} if tokenizer.encode("") else {}
        self._encode_context = lru_cache(maxsize=64)(self.encode)
        self._templates = cache(lambda switch: Template(tokenizer, switch))
        self.template: Template = self._templates(thinking)
        self.context_length: int = target.text_config.get("max_position_embeddings") or sys.maxsize
        self.vocab_size = target.vocab_size
        self.media_token_ids = [id for key, id in target.config.items() if _MEDIA_TOKEN.fullmatch(key) and id]
        stops = [*self.encode(self.template.end_of_turn)[-1:], *_eos_token_ids(target)]
        self.stop_token_ids = list(dict.fromkeys(stops))
        if not self.template.end_of_turn:
            raise BadRow("template error", "it has no end-of-turn token, and the tokenizer no EOS token")

    def template_of(self, conversation: Conversation) -> Template:
        return self.template if conversation.thinking is None else self._templates(conversation.thinking)

    def encode(self, text: str) -> list[int]:
        """No special tokens are added: a template writes its own."""
        return list(self._tokenizer.encode(text, **self._encoding))

    def served_prompt(self, served: ServedAnswer) -> "array[int]":
        """Return a logged prompt's ids. A server adds the tokenizer's special tokens to one that is text."""
        if isinstance(served.prompt, str):
            return array("I", self._tokenizer.encode(checked_unicode(served.prompt)))
        return served.prompt

    def check_vocabulary(self, ids: npt.ArrayLike) -> None:
        ids = np.asarray(ids)
        for token in (ids.min(initial=0), ids.max(initial=0)):
            if not 0 <= token < self.vocab_size:
                raise BadRow(
                    "token outside the vocabulary",
                    f"the target has {self.vocab_size} tokens and the row has id {token}; tokenize it with "
                    "this model's tokenizer, or set model.path to the model that served this log",
                )

    @cached_property
    def around_user_text(self) -> tuple[list[int], list[int]]:
        """The ids that open a user's message, and those that lead from it to any answer."""
        before, to_old_answer = self.template.around_user_text()
        to_answers = [self.encode(text.rstrip()) for text in (to_old_answer, self.template.answer_prefix)]
        return self.encode(before), list(os.path.commonprefix(to_answers))  # noqa: RUF071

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
        """Return all ids, or at least `limit` of them, without working through the rest of a huge text."""
        enough = limit + 64  # the last ones may depend on what was cut off
        if len(text) > 16 * enough:
            ids = self.encode(text[: 16 * enough])
            if len(ids) > enough:
                return ids
        return self.encode(text)

    def _encode_after(self, before: str, text: str, limit: int) -> list[int]:
        """Return ids that continue `before`. Some tokenizers would start `text` alone with a space."""
        for context in (before, self.template.end_of_turn):  # the first fails if a token spans the seam
            head = self._encode_context(context)
            ids = self._encode_start(context + text, limit + len(head))
            if ids[: len(head)] == head:
                return ids[len(head) :]
        return self._encode_start(text, limit)

    def _render_prompt(self, conversation: Conversation, end: int) -> str:
        template = self.template_of(conversation)
        return checked_unicode(template.render(conversation.messages[:end], conversation.tools, prompt=True))

    def prompt(self, conversation: Conversation, end: int, limit: int) -> list[int]:
        """Return the prompt of the answer at index `end`: all its ids, or at least `limit` of them."""
        return self._encode_start(self._render_prompt(conversation, end), limit)

    def with_answers(self, conversation: Conversation, limit: int) -> KeptAnswers:
        """Tokenize a conversation with its own answers.

        A sequence goes on for as long as the next prompt starts with it. The last one may exceed `limit`.
        """
        template = self.template_of(conversation)
        messages = conversation.messages
        supervised = [index for index in conversation.answers if CONTEXT not in messages[index]]
        if any(_is_empty(messages[index], template) for index in supervised):
            raise BadRow("empty answer", NEEDS_ANSWERS)
        found = KeptAnswers()
        sequences = found.sequences
        seen = ""  # the text of the last sequence, if it can go on
        for index in supervised:
            prompt = self._render_prompt(conversation, index)
            goes_on = bool(seen) and prompt.startswith(seen)
            if goes_on:
                unseen = self._encode_after(template.end_of_turn, prompt[len(seen) :], limit)
            else:
                unseen = self._encode_start(prompt, limit)
            if len(unseen) + (len(sequences[-1].input_ids) if goes_on else 0) >= limit:
                found.turns_left_out = True
                break
            answer = checked_unicode(template.answer(messages[index], conversation.tools))
            if messages[index].get("reasoning_content", "").strip() not in answer:
                found.losses.add(REASONING_LEFT_OUT)
            before = template.answer_prefix if prompt.endswith(template.answer_prefix) else prompt[-32:]
            written = self._encode_after(before, answer, limit)
            if stops := [token for token in self.stop_token_ids if token in written[:-1]]:
                detail = f"the target would have stopped at {quoted(self.decode(stops[:1]))}; remove it"
                raise BadRow("stop token in answer", detail)
            if not goes_on:
                sequences.append(Tokens([], []))
            sequences[-1].input_ids.extend(unseen + written)
            sequences[-1].loss_mask.extend([0] * len(unseen) + [1] * len(written))
            found.ends[index] = len(sequences[-1].input_ids)
            seen = "" if CUT in messages[index] else prompt + answer
        if found.ends:
            found.losses |= check_rendering(conversation, template, list(found.ends), answered=True)
        return found

    def length_of(self, conversation: Conversation, turn: int) -> int:
        """Count the tokens of the answer at `turn` and its prompt, until they exceed the model's context."""
        answer = self.template_of(conversation).answer(conversation.messages[turn], conversation.tools)
        text = self._render_prompt(conversation, turn) + checked_unicode(answer)
        return len(self._encode_start(text, self.context_length))

    def next_prompt(self, sample: Sample, answers: list[list[int]]) -> list[int] | None:
        """Return the next turn's whole prompt, given the target's answers so far. None after the last.

        Where the template keeps history it starts with the previous prompt and answer, id for id.
        """
        if not answers:
            return sample.input_ids
        if sample.conversation is None:
            return None
        conversation = Conversation(**json.loads(sample.conversation))
        turns = conversation.answers
        messages = conversation.messages
        template = self.template_of(conversation)
        if len(answers) >= len(turns):
            return None
        texts = [self._decode_after(sample.input_ids, answer) for answer in answers]
        try:
            for answer, text, turn in zip(answers, texts, turns, strict=False):
                if is_placeholder(messages[turn]):
                    has_stopped = answer and answer[-1] in self.stop_token_ids
                    content = text.removesuffix(self.decode(answer[-1:])) if has_stopped else text
                    messages[turn] = split_reasoning({"role": "assistant", "content": content}, template)
            prompt = self._render_prompt(conversation, turns[len(answers)])
            tail: list[int] = []
            for number in reversed(range(len(answers))):  # back to where the history was last rewritten
                earlier = self._render_prompt(conversation, turns[number])
                seen = earlier + texts[number]
                if not prompt.startswith(seen):
                    return self.encode(prompt) + tail
                rest = prompt[len(seen) :]
                tail = answers[number] + self._encode_after(template.end_of_turn, rest, len(rest)) + tail
                prompt = earlier
        except BadRow as error:
            raise CannotGoOn(error.detail) from error
        return sample.input_ids + tail

    def outline(self, sample: Sample, limit: int) -> list[tuple[int, int]]:
        """Return each sequence that a sample will make: its tokens besides the answers, and how many it has.

        There is one, or one for each turn if the template rewrites its history, as most do with reasoning.
        """
        stand_in = self.encode(f"Hm.</think>Yes.{self.template.end_of_turn}")
        prompt = sample.input_ids
        answers = [stand_in]
        stand_in_tokens = 0  # in the prompt
        sequences = [(len(prompt), 1)]
        with suppress(CannotGoOn):
            while following := self.next_prompt(sample, answers):
                goes_on = following[: len(prompt) + len(stand_in)] == prompt + stand_in
                prompt = following
                answers.append(stand_in)
                if goes_on:
                    stand_in_tokens += len(stand_in)
                if len(prompt) - stand_in_tokens >= limit:
                    break
                if goes_on:
                    sequences.pop()
                sequences.append((len(prompt) - stand_in_tokens, len(answers)))
        return sequences

    def _decode_after(self, before: list[int], ids: list[int]) -> str:
        """Decode `ids` in context, because some tokenizers drop the space that a text starts with."""
        return self.decode(before[-4:] + ids).removeprefix(self.decode(before[-4:]))


def _is_empty(answer: Message, template: Template) -> bool:
    unfinished = CUT in answer and template.reasoning_form and answer.get("reasoning_content", "").strip()
    return not (answer["content"].strip() or "tool_calls" in answer or unfinished)


def _eos_token_ids(target: Target) -> list[int]:
    generation = target.folder / "generation_config.json"
    configs = [target.text_config, read_model_json(generation, target.path) if generation.exists() else {}]
    ids: list[int | None] = []
    for config in configs:
        value = config.get("eos_token_id")
        ids += value if isinstance(value, list) else [value]
    return [id for id in ids if id is not None]
