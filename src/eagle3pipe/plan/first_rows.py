"""What the samples will be like, judged before prepare by the data's first rows.

Without the tokenizer or the data, it goes by the settings' limits.
A function is given `prompts` if the command reads only those evaluation prompts, and not the data.
"""

from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

from eagle3pipe.data.prepare import Preview
from eagle3pipe.plan.workload import Outline, SplitSize, outline_of, with_lengths, within_limits
from eagle3pipe.samples import Sample
from eagle3pipe.settings import Settings
from eagle3pipe.settings.data import DataSettings, Source
from eagle3pipe.target.facts import Target

PREVIEW_ROWS = 200
_UNSEEN_PROMPT = 128  # tokens


class CannotEstimate(Exception):
    """Too little is known of the data. The message says what is missing."""


@dataclass(frozen=True)
class FirstRows:
    samples: int  # that the whole data will give
    outlines: list[Outline]  # of the first few
    prompt_tokens: float  # their mean, up to the first answer
    assumed: str = ""  # if the tokenizer or the data is missing: a sentence on what took its place
    is_local: bool = False

    def held_out(self, data: DataSettings) -> int:
        share = max(round(self.samples * data.held_out), 1)
        return int(min(share, data.most_held_out(self.is_local), self.samples - 1))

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
    rows = from_samples(seen.samples, _total(seen, settings.data, prompts), settings, target)
    return replace(rows, is_local=seen.is_local)


def from_limits(
    settings: Settings, prompts: Source | None, missing: Literal["data", "tokenizer"]
) -> FirstRows:
    data = settings.data
    total = settings.evaluate.max_samples if prompts else data.max_samples
    if total is None:
        raise CannotEstimate(
            f"It needs the {missing}; see `{missing}`. Or set data.max_samples, for a rough estimate."
        )
    prompt = min(_UNSEEN_PROMPT, data.max_length // 2)
    assumed = f"Without the {missing}, it assumes {'evaluate' if prompts else 'data'}.max_samples={total}"
    if data.keeps and not prompts:
        assumed += f" samples of data.max_length={data.max_length} tokens."
        return FirstRows(total, [[(data.max_length, 0)]], prompt, assumed)
    assumed += f" prompts of {prompt} tokens."
    return FirstRows(total, [[within_limits(data, prompt, 1)]], prompt, assumed)


def _total(seen: Preview, data: DataSettings, prompts: Source | None) -> int:
    """The samples that the whole data will give."""
    samples = len(seen.samples)
    if not samples:
        raise CannotEstimate("It needs samples; see `data`.")
    if seen.rows < PREVIEW_ROWS or prompts:
        return samples
    if seen.estimated_rows:
        total = round(seen.estimated_rows * samples / seen.rows)
        return min(total, data.max_samples or total)
    if data.max_samples:
        return data.max_samples
    raise CannotEstimate(
        "The data's size is unknown until it is read. Set data.max_samples, or run until=prepare first."
    )
