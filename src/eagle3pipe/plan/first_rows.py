"""What the samples will be like, judged before prepare by the data's first rows.

Without a tokenizer it goes by the length of their text, and without the data by the settings' limits.
A function is given `prompts` if the command reads only those evaluation prompts, and not the data.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean

from eagle3pipe.data.chat.rewriting import with_placeholders
from eagle3pipe.data.convert import first_prompt
from eagle3pipe.data.parsing.shapes import Content, ParseOptions, parse_row
from eagle3pipe.data.prepare import Preview
from eagle3pipe.data.readers.sources import estimate_rows, interleave, read_source
from eagle3pipe.data.rows import BadRow
from eagle3pipe.plan.workload import Outline, SplitSize, outline_of, with_lengths, within_limits
from eagle3pipe.samples import Sample, Tokens
from eagle3pipe.settings import Settings
from eagle3pipe.settings.data import DataSettings, Source
from eagle3pipe.target.facts import Target

PREVIEW_ROWS = 200
_BYTES_A_TOKEN = 4  # of UTF-8, which unlike characters suits Chinese as well as English
_MARKERS = 5  # tokens that a chat template puts around a message
_UNSEEN_PROMPT = 128  # tokens


class CannotEstimate(Exception):
    """Too little is known of the data. The message says what is missing."""


@dataclass(frozen=True)
class FirstRows:
    samples: int  # that the whole data will give
    outlines: list[Outline]  # of the first few
    prompt_tokens: float  # their mean, up to the first answer
    assumed: str = ""  # if the tokenizer or the data is missing: a sentence on what took its place

    def held_out(self, data: DataSettings) -> int:
        return min(max(round(self.samples * data.held_out), 1), data.max_held_out, self.samples - 1)

    def training_size(self, data: DataSettings) -> SplitSize:
        own = self.samples - self.held_out(data)
        general = data.general_samples(own)
        count = own + general
        guessed = len(self.outlines) < self.samples + general or bool(self.assumed)
        size = with_lengths(SplitSize(count, count, guessed=guessed), self.outlines)
        if data.keeps and general:  # the general prompts are answered, however few of the rows are
            extra = min(data.max_new_tokens, data.max_length) - size.written
            return replace(size, written=size.written + extra * general / count)
        return size

    def evaluation_size(self, data: DataSettings, count: int, guessed: bool) -> SplitSize:
        """The size of so many prompts, if they are as long as the first rows'."""
        written = min(data.max_new_tokens, data.max_length - self.prompt_tokens)
        return SplitSize(count, count, self.prompt_tokens, written, guessed=guessed)


def from_samples(first: list[Sample], total: int, settings: Settings, target: Target) -> FirstRows:
    outlines = [outline_of(sample, settings, target) for sample in first]
    prompt_tokens = fmean([*sample.loss_mask, 1].index(1) for sample in first)
    return FirstRows(total, outlines, prompt_tokens)


def from_preview(seen: Preview, settings: Settings, target: Target, prompts: Source | None) -> FirstRows:
    total = _total(seen.rows, len(seen.samples), seen.estimated_rows, settings.data, prompts)
    return from_samples(seen.samples, total, settings, target)


def from_text(data: DataSettings, prompts: Source | None) -> FirstRows:
    if prompts:
        readings = [ParseOptions(prompts, answers=False, borrowed=True)]
        weights = [1.0]
    else:
        readings = [ParseOptions(source, data.responses_of(source) == "keep") for source in data.sources]
        weights = [entry.weight for entry in data.mix] or [1.0]
    setting = "evaluate.path" if prompts else "data.path"
    streams = [read_source(reading.source, None, setting) for reading in readings]
    rows = list(islice(interleave(streams, weights), PREVIEW_ROWS))
    measured = []
    logged = False
    for index, row in rows:
        with suppress(BadRow):
            record = parse_row(row, readings[index], checked=False)
            measured.append(_measure(record.content, readings[index].answers))
            logged |= record.logged
    if not prompts:
        measured = measured[: data.max_samples]

    counts = [estimate_rows(reading.source, setting) for reading in readings]
    all_rows = None if None in counts else sum(filter(None, counts))
    total = _total(len(rows), len(measured), all_rows, data, prompts)
    outlines = [[within_limits(data, given, answers)] for _, given, answers in measured]
    prompt_tokens = fmean(min(prompt, data.max_length) for prompt, _, _ in measured)
    assumed = f"Without the tokenizer, it counts a token for every {_BYTES_A_TOKEN} bytes of the rows' text."
    if logged:
        assumed += " Each logged request counts as a sample, though prepare merges those of a session."
    return FirstRows(total, outlines, prompt_tokens, assumed)


def _measure(content: Content, keeps_answers: bool) -> tuple[int, int, int]:
    """A row's tokens up to its first answer, all the tokens that it gives, and the answers to be written."""
    if isinstance(content, list):
        served = content[0]
        prompt = _tokens_in([served.prompt]) if isinstance(served.prompt, str) else len(served.prompt)
        return (prompt, prompt + len(served.answer), 0) if keeps_answers else (prompt, prompt, 1)
    if isinstance(content, Tokens):
        prompt = len(first_prompt(content)) if 1 in content.loss_mask else len(content.input_ids)
        return (prompt, len(content.input_ids), 0) if keeps_answers else (prompt, prompt, 1)
    conversation = content if keeps_answers else with_placeholders(content)
    texts = [[value for key, value in message.items() if key != "role"] for message in conversation.messages]
    lengths = [_MARKERS + _tokens_in(each) for each in texts]
    tools = _tokens_in(conversation.tools)
    first_answer = min(conversation.answers, default=None)
    to_write = 0 if keeps_answers else sum(not any(texts[index]) for index in conversation.answers)
    return tools + sum(lengths[:first_answer]), tools + sum(lengths), to_write


def _tokens_in(parts: Sequence[object]) -> int:
    return math.ceil(sum(len(str(part).encode(errors="replace")) for part in parts) / _BYTES_A_TOKEN)


def from_limits(settings: Settings, prompts: Source | None) -> FirstRows:
    data = settings.data
    total = settings.evaluate.max_samples if prompts else data.max_samples
    if total is None:
        raise CannotEstimate("It needs the data; see `data`. Or set data.max_samples, for a rough estimate.")
    prompt = min(_UNSEEN_PROMPT, data.max_length // 2)
    assumed = f"Without the data, it assumes {'evaluate' if prompts else 'data'}.max_samples={total}"
    if data.keeps and not prompts:
        assumed += f" samples of data.max_length={data.max_length} tokens."
        return FirstRows(total, [[(data.max_length, 0)]], prompt, assumed)
    assumed += f" prompts of {prompt} tokens."
    return FirstRows(total, [[within_limits(data, prompt, 1)]], prompt, assumed)


def _total(rows: int, samples: int, all_rows: int | None, data: DataSettings, prompts: Source | None) -> int:
    """The samples of the whole data, if its first `rows` gave so many `samples`."""
    if not samples:
        raise CannotEstimate("It needs samples; see `data`.")
    if rows < PREVIEW_ROWS or prompts:
        return samples
    if all_rows:
        total = round(all_rows * samples / rows)
        return min(total, data.max_samples or total)
    if data.max_samples:
        return data.max_samples
    raise CannotEstimate(
        "The data's size is unknown until it is read. Set data.max_samples, or run until=prepare first."
    )
