"""From one row to its samples, in two passes.

`trace` is cheap: it only finds the keys of the row's answers. `convert` tokenizes, and is called only for
rows that no other request of their session contains.
"""

from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass, field, replace

from eagle3pipe.data.adaptation import adapt
from eagle3pipe.data.answer_keys import AnswerKey, answer_keys, session_digests, session_keys
from eagle3pipe.data.chat import (
    NEEDS_ANSWERS,
    REASONING_LEFT_OUT,
    Chat,
    KeptAnswers,
    script_of,
    with_stand_ins,
)
from eagle3pipe.data.messages import CONTEXT
from eagle3pipe.data.rows import BadRow, Row
from eagle3pipe.data.served import ServedRequest, checked_prompt, opening_messages
from eagle3pipe.data.shapes import Conversation, Reading, Record, read_row
from eagle3pipe.replies import ServedAnswer
from eagle3pipe.samples import Tokens
from eagle3pipe.settings.data import DataSettings, Source
from eagle3pipe.store.samples import Packed, pack, prompt_digest

_LENGTH_STEP = 1024  # of a suggested data.max_length


@dataclass(frozen=True)
class Task:
    source: int
    row: Row
    # These two refer to the row's answers by their number.
    supervised: list[bool] | None = None  # by default those that the row itself asks for
    joined: tuple[int, ...] = ()  # at which other requests of its session end or branch off


@dataclass(frozen=True)
class Trace:
    answers: list[AnswerKey]  # none for a row of tokens
    ends_with_answer: bool
    session: list[int]  # digests that it shares with the other requests of its session
    losses: list[str]


@dataclass
class Converted:
    samples: list[Packed] = field(default_factory=list)
    losses: set[str] = field(default_factory=set)
    fits: int = 0  # a data.max_length that would cut nothing off, if this one did
    tokens: dict[int, int] = field(default_factory=dict)  # that each joined request would take by itself
    fault: BadRow | None = None
    sound: int = 0  # with a fault: the answers before it that the samples hold


def first_prompt(tokens: Tokens) -> list[int]:
    """What comes before the first answer; the first half, if the text has no prompt."""
    return tokens.input_ids[: tokens.loss_mask.index(1) or max(len(tokens.input_ids) // 2, 1)]


@dataclass(frozen=True)
class Converter:
    chat: Chat
    readings: list[Reading]
    max_length: int
    max_new_tokens: int

    def trace(self, task: Task) -> Trace | list[ServedRequest] | BadRow:
        reading = self.readings[task.source]
        try:
            record = read_row(task.row, reading)
            if isinstance(record.content, Tokens):
                return Trace([], False, [], [])
            if isinstance(record.content, list):
                requests = [self._served_request(answer, record) for answer in record.content]
                return requests if reading.answers else Trace([], False, requests[0].session, [])
            conversation = self._adapted(record.content, reading)
        except BadRow as error:
            return BadRow(*error.args)  # a new one, which holds no frames alive
        messages, reasons = conversation.messages, bool(self.chat.template_of(conversation).reasoning_form)
        if reading.answers and reasons and record.hides_reasoning:
            return BadRow("reasoning withheld", "with include_reasoning=false the answer lacks its reasoning")
        answers = answer_keys(conversation, record, reading.answers, reasons)
        if not any(answer.supervised for answer in answers):
            return BadRow(
                "no answer",
                NEEDS_ANSWERS + ("" if answers else ", or name their column with +data.columns.answer=NAME"),
            )
        losses = [f"the field `{name}`, which is not read" for name in record.unread]
        if not (ends := answers[-1].supervised and conversation.answers[-1] == len(messages) - 1):
            losses.append(
                "a response, which the log lacks" if record.logged else "messages after the last answer"
            )
        if reading.answers and not reasons and any(m.get("reasoning_content", "").strip() for m in messages):
            losses.append(REASONING_LEFT_OUT)
        return Trace(answers, ends, session_keys(conversation, record), losses)

    def convert(self, task: Task) -> Converted:
        """Tokenize a row. If it has a fault, the earlier requests of its session without it are kept."""
        if task.supervised and not any(task.supervised):
            return Converted()
        if (whole := self._attempt(task, None)).fault is None:
            return whole
        ends = [number + 1 for number in task.joined if any((task.supervised or [])[: number + 1])]
        count = bisect_left(ends, True, key=lambda end: self._attempt(task, end).fault is not None)
        if not count:
            return whole
        return replace(self._attempt(task, ends[count - 1]), fault=whole.fault, sound=ends[count - 1])

    def convert_served(self, ids: list[int], requests: list[ServedRequest]) -> Converted:
        """Return the sample of a sequence that holds these requests, which are ordered by length."""
        mask, end = [0] * len(ids), 0
        for request in requests:
            if request.start < len(ids):
                end = min(request.stop, len(ids))
                mask[request.start : end] = [1] * (end - request.start)
        longest = requests[-1]
        answered = KeptAnswers([Tokens(ids[:end], mask[:end])], turns_left_out=longest.stop > len(ids))
        fits = self._fitting(longest.stop)
        (sample,) = self._answered(answered, fits, None)
        return Converted([replace(sample, label=longest.label, served=True)], fits=fits)

    def _served_request(self, served: ServedAnswer, record: Record) -> ServedRequest:
        prompt = checked_prompt(served, self.chat)
        tokens = (prompt + served.answer)[: self.max_length]
        session = session_digests(record.session, opening_messages(tokens, self.chat))
        return ServedRequest(tokens, len(prompt), len(prompt) + len(served.answer), session, record.label)

    def _adapted(self, conversation: Conversation, reading: Reading) -> Conversation:
        template = self.chat.template_of(conversation)
        conversation = adapt(conversation, template)
        return conversation if reading.answers else script_of(conversation)

    def _attempt(self, task: Task, answers: int | None) -> Converted:
        """Convert the row up to that many `answers`, or all of it."""
        reading = self.readings[task.source]
        try:
            record = read_row(task.row, reading, checked=False)
            if isinstance(record.content, Tokens):
                found = self._from_tokens(record.content, reading.answers)
            elif isinstance(record.content, list):  # kept answers take another way: see convert_served
                prompt = checked_prompt(record.content[0], self.chat)
                found = Converted([self._prompt(prompt.tolist(), None)])
            else:
                conversation = self._adapted(record.content, reading)
                if answers is not None:
                    end = conversation.answers[answers - 1] + 1
                    conversation = replace(conversation, messages=conversation.messages[:end])
                found = (self._kept if reading.answers else self._to_answer)(conversation, task)
        except BadRow as error:
            return Converted(fault=BadRow(*error.args))
        served = reading.answers and (record.logged or bool(task.joined))
        found.samples = [replace(each, label=record.label, served=served) for each in found.samples]
        return found

    def _to_answer(self, script: Conversation, task: Task) -> Converted:
        ids, later, losses = self.chat.without_answers(script, self.max_length)
        turns, filled = script.answers, with_stand_ins(script)
        if len(ids) >= self.max_length:
            raise self._no_room(len(self.chat.prompt(script, turns[0], self.chat.context_length)))
        tokens = {
            number: min(len(self.chat.prompt(filled, turns[number], self.max_length)), self.max_length)
            for number in task.joined
            if number < len(turns)
        }
        return Converted([self._prompt(ids, later)], losses, tokens=tokens)

    def _kept(self, conversation: Conversation, task: Task) -> Converted:
        messages, turns, limit = conversation.messages, conversation.answers, self.max_length
        for index, supervised in zip(turns, task.supervised or [], strict=False):
            messages[index] = {key: value for key, value in messages[index].items() if key != CONTEXT}
            if not supervised:
                messages[index][CONTEXT] = True
        answered = self.chat.with_answers(conversation, limit)
        fits = 0
        if answered.turns_left_out or any(end > limit for end in answered.ends.values()):
            fits = self._length_for(conversation)
        prompt = None  # the first prompt decides what is held out, even if its answer is only context
        if CONTEXT in messages[turns[0]]:
            prompt = self.chat.prompt(conversation, turns[0], limit)
        tokens = {
            number: min(answered.ends.get(turns[number], limit if fits else 0), limit)
            for number in task.joined
            if number < len(turns)
        }
        return Converted(self._answered(answered, fits, prompt), answered.losses, fits, tokens)

    def _length_for(self, conversation: Conversation) -> int:
        """A data.max_length that fits the conversation, or 0 if none would.

        The last turn is the longest, unless the template has dropped the reasoning of an earlier one.
        """
        messages, longest = conversation.messages, self.max_length + 1
        turns = [turn for turn in conversation.answers if CONTEXT not in messages[turn]]
        context = self.chat.context_length
        if len(self.chat.prompt(conversation, turns[0], context)) >= context:
            return 0
        reasoned = max(turns, key=lambda turn: len(messages[turn].get("reasoning_content", "")))
        with suppress(BadRow):  # a fault beyond the limit does not matter yet
            longest = max(
                longest, *(self.chat.length_of(conversation, turn) for turn in {reasoned, turns[-1]})
            )
        return self._fitting(longest)

    def _from_tokens(self, tokens: Tokens, kept: bool) -> Converted:
        self._check_vocabulary(tokens.input_ids)
        if 1 not in tokens.loss_mask[2:]:
            raise BadRow("no answer", "loss_mask marks no token after the first two")
        if not kept:
            return Converted([self._prompt(first_prompt(tokens), None)])
        fits = self._fitting(len(tokens.input_ids))
        return Converted(self._answered(KeptAnswers([tokens]), fits, None), fits=fits)

    def _fitting(self, length: int) -> int:
        """A round data.max_length for that many tokens. 0 if this one has room, or can be no higher."""
        value = min(-(-length // _LENGTH_STEP) * _LENGTH_STEP, self.chat.context_length)
        return value if min(length, value) > self.max_length else 0

    def _too_long(self, reason: str, finding: str, fits: int) -> BadRow:
        fix = (
            f"data.max_length={fits} would fit this row"
            if fits
            else "the model's context is too short for it as well"
        )
        return BadRow(reason, f"{finding} data.max_length={self.max_length} tokens; {fix}", fits)

    def _no_room(self, prompt: int) -> BadRow:
        fits = self._fitting(prompt + self.max_new_tokens) if prompt < self.chat.context_length else 0
        return self._too_long("prompt too long", "it leaves no room for an answer in", fits)

    def _prompt(self, ids: list[int], conversation: str | None) -> Packed:
        if len(ids) >= self.max_length:
            raise self._no_room(len(ids))
        self._check_vocabulary(ids)
        return pack(ids, None, prompt_digest(ids), conversation)

    def _answered(self, answered: KeptAnswers, fits: int, prompt: list[int] | None) -> list[Packed]:
        limit, sequences, samples = self.max_length, answered.sequences, []
        for tokens in sequences:
            ids, mask = tokens.input_ids[:limit], tokens.loss_mask[:limit]
            if 1 in mask[2:]:  # the draft predicts token t + 2 from state t
                self._check_vocabulary(ids)
                cut = len(tokens.input_ids) > limit or (answered.turns_left_out and tokens is sequences[-1])
                samples.append(
                    pack(ids, mask, prompt_digest(prompt or first_prompt(sequences[0])), None, cut)
                )
        if not samples:
            raise self._too_long("answer truncated away", "no answer starts within", fits)
        return samples

    def _check_vocabulary(self, ids: list[int]) -> None:
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self.chat.vocab_size:
                raise BadRow(
                    "token outside the vocabulary",
                    f"the target has {self.chat.vocab_size} tokens and the row has id {token}; "
                    "tokenize it with this model's tokenizer",
                )


def data_converter(data: DataSettings, chat: Chat) -> Converter:
    joint = chat.template.joint
    readings = [Reading(source, data.responses_of(source) == "keep", joint) for source in data.sources]
    return Converter(chat, readings, data.max_length, data.max_new_tokens)


def prompt_converter(source: Source, data: DataSettings, chat: Chat) -> Converter:
    reading = Reading(source, answers=False, joint=chat.template.joint, borrowed=True)
    return Converter(chat, [reading], data.max_length, data.max_new_tokens)
