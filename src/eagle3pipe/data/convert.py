"""The second pass over a row, which tokenizes it. A row that another request holds gets none."""

import json
import math
from array import array
from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass, field, replace

from eagle3pipe.data.chat.encoding import Chat, KeptAnswers
from eagle3pipe.data.chat.rewriting import adapt, check_rendering, with_placeholders, with_stand_ins
from eagle3pipe.data.parsing.messages import CONTEXT
from eagle3pipe.data.parsing.shapes import Conversation, ParseOptions, parse_row
from eagle3pipe.data.rows import BadRow, Row
from eagle3pipe.data.sides import Clues
from eagle3pipe.samples import Tokens
from eagle3pipe.settings.data import DataSettings, Source
from eagle3pipe.store.samples import Packed, pack

_LENGTH_STEP = 1024  # of a suggested data.max_length


@dataclass(frozen=True)
class Task:
    """A row to work on. The last two fields refer to its answers by their number."""

    source: int
    row: Row
    supervised: tuple[bool, ...] = ()  # by default those that the row itself asks for
    joined: tuple[int, ...] = ()  # at which other requests of its session end or branch off


@dataclass(frozen=True)
class Provenance:
    """What a row tells besides its text."""

    clues: Clues
    row_digest: str
    day: str | None
    sampling: tuple[float | None, float | None]  # temperature and top_p


@dataclass(frozen=True)
class ServedRequest:
    """A request that is logged with its token ids."""

    tokens: "array[int]"  # the prompt and the answer, cut at data.max_length
    start: int  # of the answer; like `stop`, it may lie beyond that cut
    stop: int
    provenance: Provenance
    label: str | None


@dataclass
class Converted:
    samples: list[Packed] = field(default_factory=list)
    losses: set[str] = field(default_factory=set)
    fitting_length: int = 0  # a data.max_length that would cut nothing off, if this one did
    tokens_alone: dict[int, int] = field(default_factory=dict)  # of each joined request, if not merged
    fault: BadRow | None = None
    answers_before_fault: int = 0  # which the samples hold


def first_prompt(tokens: Tokens) -> list[int]:
    """Return what comes before the first answer; the first half, if the text has no prompt."""
    return tokens.input_ids[: tokens.loss_mask.index(1) or max(len(tokens.input_ids) // 2, 1)]


@dataclass(frozen=True)
class Converter:
    chat: Chat
    options: list[ParseOptions]  # of each source
    max_length: int
    max_new_tokens: int

    def convert(self, task: Task) -> Converted:
        """Tokenize a row. If it has a fault, the earlier requests of its session without it are kept."""
        if task.supervised and not any(task.supervised):
            return Converted()
        whole = self._attempt(task, None)
        if whole.fault is None:
            return whole
        ends = [number + 1 for number in task.joined if any(task.supervised[: number + 1])]
        count = bisect_left(ends, True, key=lambda end: self._attempt(task, end).fault is not None)
        if not count:
            return whole
        end = ends[count - 1]
        return replace(self._attempt(task, end), fault=whole.fault, answers_before_fault=end)

    def convert_served(self, ids: list[int], requests: list[ServedRequest]) -> Converted:
        """Return the sample of a sequence that holds these requests, which are ordered by length."""
        mask = [0] * len(ids)
        end = 0
        for request in requests:
            if request.start < len(ids):
                end = min(request.stop, len(ids))
                mask[request.start : end] = [1] * (end - request.start)
        longest = requests[-1]
        kept = KeptAnswers([Tokens(ids[:end], mask[:end])], turns_left_out=longest.stop > len(ids))
        converted = self._pack_answers(kept, self._fitting_length(longest.stop))
        converted.samples = [replace(each, label=longest.label) for each in converted.samples]
        return converted

    def adapted(self, conversation: Conversation, options: ParseOptions) -> Conversation:
        conversation = adapt(conversation, self.chat.template_of(conversation))
        return conversation if options.answers else with_placeholders(conversation)

    def _attempt(self, task: Task, answers: int | None) -> Converted:
        """Convert the row up to that many `answers`, or all of it."""
        options = self.options[task.source]
        try:
            row = parse_row(task.row, options, checked=False)
            if isinstance(row.content, Tokens):
                converted = self._from_tokens(row.content, options.answers)
            elif isinstance(row.content, list):  # kept answers go to convert_served instead
                converted = self._pack_prompt(self.chat.served_prompt(row.content[0]).tolist())
            else:
                converted = self._from_text(self.adapted(row.content, options), task, answers)
        except BadRow as error:
            return Converted(fault=error.detached())
        converted.samples = [replace(each, label=row.label) for each in converted.samples]
        return converted

    def _from_tokens(self, tokens: Tokens, kept: bool) -> Converted:
        self.chat.check_vocabulary(tokens.input_ids)
        if 1 not in tokens.loss_mask[2:]:
            raise BadRow("no answer", "loss_mask marks no token after the first two")
        if not kept:
            return self._pack_prompt(first_prompt(tokens))
        return self._pack_answers(KeptAnswers([tokens]), self._fitting_length(len(tokens.input_ids)))

    def _from_text(self, conversation: Conversation, task: Task, answers: int | None) -> Converted:
        turns = conversation.answers[:answers]
        if answers is not None:
            conversation = conversation.with_messages(conversation.messages[: turns[-1] + 1])
        joined = {number: turns[number] for number in task.joined if number < len(turns)}
        if self.options[task.source].answers:
            converted = self._with_answers(conversation, task.supervised, joined)
        else:
            converted = self._without_answers(conversation, joined)
        for sample in converted.samples:  # a tokenizer may have more tokens than its model
            self.chat.check_vocabulary(array("I", sample.input_ids))
        return converted

    def _without_answers(self, conversation: Conversation, joined: dict[int, int]) -> Converted:
        """A later turn that cannot be rendered fails now, and not with the model loaded."""
        chat = self.chat
        limit = self.max_length
        turns = conversation.answers
        ids = chat.prompt(conversation, turns[0], limit)
        filled = with_stand_ins(conversation)
        losses = check_rendering(filled, chat.template_of(conversation), turns, answered=False)
        if len(ids) >= limit:  # the rejection names a length that fits, for which it needs all ids
            ids = chat.prompt(conversation, turns[0], chat.context_length)
        stored = {name: value for name, value in vars(conversation).items() if value is not None}
        converted = self._pack_prompt(ids, json.dumps(stored, default=str) if len(turns) > 1 else None)
        converted.losses = losses
        for number, turn in joined.items():
            converted.tokens_alone[number] = min(len(chat.prompt(filled, turn, limit)), limit)
        return converted

    def _with_answers(
        self, conversation: Conversation, supervised: tuple[bool, ...], joined: dict[int, int]
    ) -> Converted:
        messages = conversation.messages
        turns = conversation.answers
        limit = self.max_length
        for turn, is_supervised in zip(turns, supervised, strict=False):
            messages[turn] = {key: value for key, value in messages[turn].items() if key != CONTEXT}
            if not is_supervised:
                messages[turn][CONTEXT] = True
        kept = self.chat.with_answers(conversation, limit)
        is_cut = kept.turns_left_out or any(end > limit for end in kept.ends.values())
        fitting = self._length_for(conversation) if is_cut else 0
        converted = self._pack_answers(kept, fitting)
        for number, turn in joined.items():
            converted.tokens_alone[number] = min(kept.ends.get(turn, limit if fitting else 0), limit)
        return converted

    def _pack_prompt(self, ids: list[int], later_turns: str | None = None) -> Converted:
        """`later_turns` is the conversation as `Chat.next_prompt` takes it."""
        if len(ids) < self.max_length:
            return Converted([pack(ids, None, later_turns)])
        can_fit = len(ids) < self.chat.context_length
        fitting = self._fitting_length(len(ids) + self.max_new_tokens) if can_fit else 0
        raise self._too_long("prompt too long", "it leaves no room for an answer in", fitting)

    def _pack_answers(self, kept: KeptAnswers, fitting: int) -> Converted:
        limit = self.max_length
        samples = []
        for tokens in kept.sequences:
            ids, mask = tokens.input_ids[:limit], tokens.loss_mask[:limit]
            if 1 in mask[2:]:  # the draft predicts token t + 2 from state t
                is_cut = len(tokens.input_ids) > limit or (
                    kept.turns_left_out and tokens is kept.sequences[-1]
                )
                samples.append(pack(ids, mask, truncated=is_cut))
        if not samples:
            raise self._too_long("answer truncated away", "no answer starts within", fitting)
        return Converted(samples, kept.losses, fitting)

    def _length_for(self, conversation: Conversation) -> int:
        """Return a data.max_length that fits the conversation, or 0 if none would.

        The last turn is the longest, unless the template has dropped the reasoning of an earlier one.
        """
        chat = self.chat
        messages = conversation.messages
        turns = [turn for turn in conversation.answers if CONTEXT not in messages[turn]]
        if len(chat.prompt(conversation, turns[0], chat.context_length)) >= chat.context_length:
            return 0
        reasoned = max(turns, key=lambda turn: len(messages[turn].get("reasoning_content", "")))
        lengths = [self.max_length + 1]
        with suppress(BadRow):  # a fault beyond the limit does not matter yet
            lengths += [chat.length_of(conversation, turn) for turn in {reasoned, turns[-1]}]
        return self._fitting_length(max(lengths))

    def _fitting_length(self, length: int) -> int:
        """Return a round data.max_length for that many tokens. 0 if this one has room, or is the highest."""
        value = min(math.ceil(length / _LENGTH_STEP) * _LENGTH_STEP, self.chat.context_length)
        return value if min(length, value) > self.max_length else 0

    def _too_long(self, reason: str, finding: str, fitting: int) -> BadRow:
        fix = "the model's context is too short for it as well"
        if fitting:
            fix = f"data.max_length={fitting} would fit this row"
        return BadRow(reason, f"{finding} data.max_length={self.max_length} tokens; {fix}", fitting)


def data_converter(data: DataSettings, chat: Chat) -> Converter:
    separator = chat.template.separator
    options = [
        ParseOptions(source, data.responses_of(source) == "keep", separator) for source in data.sources
    ]
    return Converter(chat, options, data.max_length, data.max_new_tokens)


def prompt_converter(source: Source, data: DataSettings, chat: Chat) -> Converter:
    options = ParseOptions(source, answers=False, separator=chat.template.separator, borrowed=True)
    return Converter(chat, [options], data.max_length, data.max_new_tokens)
