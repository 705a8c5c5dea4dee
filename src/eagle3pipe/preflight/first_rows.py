"""What the samples will be like, judged before prepare by the data's first rows.

Without a tokenizer it goes by the length of their text, and without the data by the settings' limits.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from statistics import fmean

from eagle3pipe.data.chat import load_chat, script_of
from eagle3pipe.data.convert import first_prompt
from eagle3pipe.data.rows import BadRow
from eagle3pipe.data.shapes import Content, Reading, read_row
from eagle3pipe.data.sources import estimate_rows, interleave, read_source
from eagle3pipe.preflight.case import PREVIEW_ROWS, PreflightContext
from eagle3pipe.preflight.check import CannotRun
from eagle3pipe.preflight.data import has_tokenizer, source_faults
from eagle3pipe.samples import Sample, Tokens
from eagle3pipe.settings.data import DataSettings
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.hub import HubTrouble

# For each sequence that a sample makes: the tokens that the data gives, and the most that the target writes.
Outline = list[tuple[int, int]]

_BYTES_A_TOKEN = 4  # of UTF-8, which unlike characters suits Chinese as well as English
_MARKERS = 5  # tokens that a chat template puts around a message
_UNSEEN_PROMPT = 128  # tokens


@dataclass(frozen=True)
class Foreseen:
    samples: int  # that the whole data will give
    outlines: list[Outline]  # of the first few
    prompt_tokens: float  # their mean, up to the first answer
    assumed: str = ""  # if the tokenizer or the data is missing: a sentence on what took its place


def foresee_samples(case: PreflightContext) -> Foreseen:
    """Those of the data, or of `evaluate.path` where only that is read."""
    if ("data.path" if case.reads_data else "evaluate.path") not in source_faults(case):
        with suppress(Refusal, HubTrouble):  # for `data` to report
            return _by_tokens(case) if has_tokenizer(case) else _by_text(case)
    return _by_limits(case)


def like(case: PreflightContext, first: list[Sample], total: int) -> Foreseen:
    prompts = fmean([*sample.loss_mask, 1].index(1) for sample in first)
    return Foreseen(total, [outline_of(case, sample) for sample in first], prompts)


def outline_of(case: PreflightContext, sample: Sample) -> Outline:
    data = case.settings.data
    sequences = [(len(sample.input_ids), int(sample.generate))]
    if sample.conversation is not None:
        sequences = load_chat(case.settings.model, case.target).outline(sample, data.max_length)
    return [_within_limits(data, given, answers) for given, answers in sequences]


def _within_limits(data: DataSettings, given: int, answers: int) -> tuple[int, int]:
    given = min(given, data.max_length)
    return given, min(answers * data.max_new_tokens, data.max_length - given)


def _by_tokens(case: PreflightContext) -> Foreseen:
    seen = case.preview
    return like(case, seen.samples, _total(case, seen.rows, len(seen.samples), seen.estimated_rows))


def _by_text(case: PreflightContext) -> Foreseen:
    data, prompts = case.settings.data, None if case.reads_data else case.prompts
    readings = [Reading(source, data.responses_of(source) == "keep") for source in data.sources]
    weights, limit = [entry.weight for entry in data.mix], data.max_samples
    if prompts:
        readings, weights, limit = [Reading(prompts, answers=False, borrowed=True)], [], None
    streams = [read_source(reading.source, None) for reading in readings]
    rows = list(islice(interleave(streams, weights or [1]), PREVIEW_ROWS))
    measured, logged = [], False
    for index, row in rows:
        with suppress(BadRow):
            record = read_row(row, readings[index], checked=False)
            measured.append(_measure(record.content, readings[index].answers))
            logged |= record.logged
    measured, counts = measured[:limit], [estimate_rows(reading.source) for reading in readings]
    total = _total(case, len(rows), len(measured), None if None in counts else sum(filter(None, counts)))
    assumed = f"Without the tokenizer, it counts a token for every {_BYTES_A_TOKEN} bytes of the rows' text."
    if logged:
        assumed += " Each logged request counts as a sample, though prepare merges those of a session."
    outlines = [[_within_limits(data, given, answers)] for _, given, answers in measured]
    return Foreseen(total, outlines, fmean(min(each[0], data.max_length) for each in measured), assumed)


def _measure(content: Content, keeps_answers: bool) -> tuple[int, int, int]:
    """A row's tokens up to its first answer, all the tokens that it gives, and the answers to be written."""
    if isinstance(content, list):
        served = content[0]
        prompt = _tokens_in([served.prompt]) if isinstance(served.prompt, str) else len(served.prompt)
        return (prompt, prompt + len(served.answer), 0) if keeps_answers else (prompt, prompt, 1)
    if isinstance(content, Tokens):
        prompt = len(first_prompt(content)) if 1 in content.loss_mask else len(content.input_ids)
        return (prompt, len(content.input_ids), 0) if keeps_answers else (prompt, prompt, 1)
    conversation = content if keeps_answers else script_of(content)
    messages, answers = conversation.messages, conversation.answers
    texts = [[value for key, value in message.items() if key != "role"] for message in messages]
    lengths, tools = [_MARKERS + _tokens_in(each) for each in texts], _tokens_in(conversation.tools)
    to_write = 0 if keeps_answers else sum(not any(texts[index]) for index in answers)
    return tools + sum(lengths[: min(answers, default=None)]), tools + sum(lengths), to_write


def _tokens_in(parts: Sequence[object]) -> int:
    return math.ceil(sum(len(str(part).encode(errors="replace")) for part in parts) / _BYTES_A_TOKEN)


def _by_limits(case: PreflightContext) -> Foreseen:
    data = case.settings.data
    section = "data" if case.reads_data else "evaluate"
    total = data.max_samples if case.reads_data else case.settings.evaluate.max_samples
    if total is None:
        raise CannotRun("It needs the data; see `data`. Or set data.max_samples, for a rough estimate.")
    prompt = min(_UNSEEN_PROMPT, data.max_length // 2)
    outline, what = _within_limits(data, prompt, 1), f"prompts of {prompt} tokens"
    if case.reads_data and data.keeps:
        outline, what = (data.max_length, 0), f"samples of data.max_length={data.max_length} tokens"
    assumed = f"Without the data, it assumes {section}.max_samples={total} {what}."
    return Foreseen(total, [[outline]], prompt, assumed)


def _total(case: PreflightContext, rows: int, samples: int, all_rows: int | None) -> int:
    """The samples of the whole data, if its first `rows` gave so many `samples`."""
    if not samples:
        raise CannotRun("It needs samples; see `data`.")
    if rows < PREVIEW_ROWS or not case.reads_data:
        return samples
    counts = [case.settings.data.max_samples, all_rows and round(all_rows * samples / rows)]
    if not any(counts):
        raise CannotRun(
            "The data's size is unknown until it is read. Set data.max_samples, or run until=prepare first."
        )
    return min(filter(None, counts))
