"""Conversations as token ids: each prompt as the server renders it, each answer as the target writes it."""

import json
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from itertools import takewhile
from typing import Any

from eagle3pipe.data.adaptation import split_reasoning
from eagle3pipe.data.messages import CONTEXT, CUT, Message, is_answer
from eagle3pipe.data.omissions import Marked
from eagle3pipe.data.rows import BadRow, quoted
from eagle3pipe.data.shapes import Conversation
from eagle3pipe.data.template import Template
from eagle3pipe.data.tokenizer import load_tokenizer
from eagle3pipe.samples import CannotGoOn, Sample, Tokens
from eagle3pipe.settings.model import ModelSettings
from eagle3pipe.system.errors import Refusal
from eagle3pipe.target.facts import Target, read_model_json

REASONING_LEFT_OUT = "reasoning, for which the chat template has no place"
NEEDS_ANSWERS = "data.responses=keep needs answers; with data.responses=generate the target writes them"
TOOLS_LEFT_OUT = "tool definitions, which the chat template does not show"

_MEDIA_TOKEN = re.compile(r"(image|video|audio|media_placeholder)_token_(id|index)")  # keys of config.json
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

    def encode_raw_prompt(self, text: str) -> list[int]:
        """As a server encodes a prompt that comes as text: with the tokenizer's special tokens."""
        return list(self._tokenizer.encode(_valid(text)))

    @cached_property
    def around_user_text(self) -> tuple[list[int], list[int]]:
        """The ids that open a user's message, and those that lead from it to any answer."""
        before, to_old_answer = self.template.around_user_text()
        pairs = zip(
            self.encode(to_old_answer.rstrip()), self.encode(self.template.cue.rstrip()), strict=False
        )
        after = [id for id, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
        return self.encode(before), after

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

    def _render_prompt(self, conversation: Conversation, end: int) -> str:
        template = self.template_of(conversation)
        return _valid(template.render(conversation.messages[:end], conversation.tools, prompt=True))

    def prompt(self, conversation: Conversation, end: int, limit: int) -> list[int]:
        """The prompt of the answer at index `end`: all its ids, or at least `limit` of them."""
        return self._encode_start(self._render_prompt(conversation, end), limit)

    def with_answers(self, conversation: Conversation, limit: int) -> KeptAnswers:
        """Tokenize a conversation with its own answers.

        A sequence goes on for as long as the next prompt starts with it. The last one may exceed `limit`.
        """
        template, messages, found = self.template_of(conversation), conversation.messages, KeptAnswers()
        supervised = [index for index in conversation.answers if CONTEXT not in messages[index]]
        if any(_is_empty(messages[index], template) for index in supervised):
            raise BadRow("empty answer", NEEDS_ANSWERS)
        sequences, seen = found.sequences, ""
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
            answer = _valid(template.answer(messages[index], conversation.tools))
            if messages[index].get("reasoning_content", "").strip() not in answer:
                found.losses.add(REASONING_LEFT_OUT)
            cue = template.cue if prompt.endswith(template.cue) else prompt[-32:]
            written = self._encode_after(cue, answer, limit)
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
            found.losses |= self._check_rendering(conversation, list(found.ends), answered=True)
        return found

    def length_of(self, conversation: Conversation, turn: int) -> int:
        """Tokens in the answer at `turn` and its prompt. Counting stops beyond the model's context."""
        answer = self.template_of(conversation).answer(conversation.messages[turn], conversation.tools)
        text = self._render_prompt(conversation, turn) + _valid(answer)
        return len(self._encode_start(text, self.context_length))

    def without_answers(self, script: Conversation, limit: int) -> tuple[list[int], str | None, set[str]]:
        """The first prompt, what `next_prompt` needs for later ones if there are any, and what is lost.

        A later turn that cannot be rendered fails now, and not with the model loaded.
        """
        turns = script.answers
        ids = self.prompt(script, turns[0], limit)
        losses = self._check_rendering(with_stand_ins(script), turns, answered=False)
        stored = {name: value for name, value in vars(script).items() if value is not None}
        return ids, json.dumps(stored, default=str) if len(turns) > 1 else None, losses

    def _check_rendering(self, conversation: Conversation, turns: list[int], answered: bool) -> set[str]:
        """Reject the row if the template drops one of its texts. Returns the harmless losses.

        Each text must show in the last turn's rendering, or else in the first turn that follows it.
        """
        template = self.template_of(conversation)
        marked = Marked(conversation.messages[: turns[-1] + answered], conversation.tools)

        def render(turn: int) -> None:
            marked.notice(_valid(template.render(marked.messages[:turn], marked.tools, prompt=True)))
            if answered:
                marked.notice(template.answer(marked.messages[turn], marked.tools))

        render(turns[-1])
        while missing := marked.first_missing:
            render(next(turn for turn in turns if turn + answered > missing.message))
            if marked.first_missing is missing:
                raise missing.rejection()
        return {TOOLS_LEFT_OUT} if marked.lacks_tools else set()

    def next_prompt(self, sample: Sample, answers: list[list[int]]) -> list[int] | None:
        """The whole prompt of the next turn, given the target's answers so far. None when it is over.

        Where the template keeps history it starts with the previous prompt and answer, id for id.
        """
        if not answers:
            return sample.input_ids
        if sample.conversation is None:
            return None
        script = Conversation(**json.loads(sample.conversation))
        turns, messages, template = script.answers, script.messages, self.template_of(script)
        if len(answers) >= len(turns):
            return None
        texts = [self._decode_after(sample.input_ids, answer) for answer in answers]
        try:
            for answer, text, turn in zip(answers, texts, turns, strict=False):
                if _is_placeholder(messages[turn]):
                    content = text.removesuffix(self.decode(answer[-1:])) if self._stops(answer) else text
                    messages[turn] = split_reasoning({"role": "assistant", "content": content}, template)
            prompt = self._render_prompt(script, turns[len(answers)])
            tail: list[int] = []
            for number in reversed(range(len(answers))):  # back to where the history was last rewritten
                earlier = self._render_prompt(script, turns[number])
                if not prompt.startswith(seen := earlier + texts[number]):
                    return self.encode(prompt) + tail
                rest, prompt = prompt[len(seen) :], earlier
                tail = answers[number] + self._encode_after(template.end_of_turn, rest, len(rest)) + tail
        except BadRow as error:
            raise CannotGoOn(error.detail) from error
        return sample.input_ids + tail

    def outline(self, sample: Sample, limit: int) -> list[tuple[int, int]]:
        """For each sequence that a sample will make: its tokens besides the answers, and how many it has.

        There is one, or one for each turn if the template rewrites its history, as most do with reasoning.
        """
        stand_in = self.encode(f"Hm.</think>Yes.{self.template.end_of_turn}")
        prompt, answers, kept = sample.input_ids, [stand_in], 0  # kept: tokens of stand-ins in the prompt
        sequences = [(len(prompt), 1)]
        with suppress(CannotGoOn):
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
        """Decode `ids` in context, because some tokenizers drop the space that a text starts with."""
        return self.decode(before[-4:] + ids).removeprefix(self.decode(before[-4:]))


def script_of(conversation: Conversation) -> Conversation:
    """The conversation with an empty placeholder for each answer that the target is to write.

    An answer that a tool's result follows stays as later turns' history, since that fits no other call.
    """
    first = min(conversation.answers, default=len(conversation.messages))
    messages, later = conversation.messages[:first], [*conversation.messages[first:], {"role": "assistant"}]
    for message, following in zip(later, [*later[1:], later[-1]], strict=True):
        if not is_answer(message) or "tool_calls" in message or following["role"] == "tool":
            messages.append({key: value for key, value in message.items() if key not in (CUT, CONTEXT)})
        elif not is_answer(messages[-1]):
            messages.append({"role": "assistant", "content": ""})
    return Conversation(messages, conversation.tools, conversation.thinking)


def with_stand_ins(script: Conversation) -> Conversation:
    """The script with a word in each placeholder, because some templates reject an empty answer."""
    messages = [each | {"content": "Yes."} if _is_placeholder(each) else each for each in script.messages]
    return Conversation(messages, script.tools, script.thinking)


def _is_placeholder(message: Message) -> bool:
    return is_answer(message) and not message["content"] and "tool_calls" not in message


def _is_empty(answer: Message, template: Template) -> bool:
    unfinished = CUT in answer and template.reasoning_form and answer.get("reasoning_content", "").strip()
    return not (answer["content"].strip() or "tool_calls" in answer or unfinished)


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
