"""How many tokens a run comes to, and how many of them are still to be extracted."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from statistics import fmean

import numpy as np

from eagle3pipe.data.chat import load_chat
from eagle3pipe.data.sample_set import SampleSet
from eagle3pipe.data.sources import estimate_rows
from eagle3pipe.extraction.placement import runs_together
from eagle3pipe.extraction.split import Split, whole_split
from eagle3pipe.preflight.case import PREVIEW_ROWS, Case
from eagle3pipe.preflight.check import CannotRun
from eagle3pipe.preflight.data import evaluation_source, prepared
from eagle3pipe.samples import Sample
from eagle3pipe.training.job import read_position

_ENOUGH_TO_MEASURE = 50  # extracted samples, from which on their mean length replaces the upper bound
_MOST_RENDERED = 5000  # samples with later turns; those beyond are taken to be like them


@dataclass(frozen=True)
class Part:
    """The training samples, or the evaluation prompts. Lengths are means for one sample."""

    samples: int
    new: int  # that no shard has held yet
    given: float  # tokens that come from the data
    written: float  # tokens that the target writes: the most that it may, unless `measured`
    measured: bool = False
    lost: int = 0  # samples of retired or damaged shards, which only need a prefill
    guessed: bool = False  # `given` comes from other rows than these samples' own

    def tokens(self, samples: int, answered: float = 1.0) -> float:
        """`answered` is the share of their allowance that the answers are taken to use."""
        return samples * (self.given + self.written * (1 if self.measured else answered))


@dataclass(frozen=True)
class Volume:
    training: Part
    evaluation: Part
    trained: bool  # the training for these settings has finished
    rounds_done: int


@lru_cache(maxsize=1)  # the plan and the disk check both ask
def measure_volume(case: Case) -> Volume:
    at, samples = case.artifacts, prepared(case)
    if not samples or len(samples) < 2:
        return Volume(*_foreseen(case, None), False, 0)
    if SampleSet.exists(at.prompts_folder):
        parts = _counted(case, at.training, False), _counted(case, at.evaluation, True)
    else:
        parts = _foreseen(case, samples)
    position = read_position(at.training_folder)
    return Volume(*parts, position.finished and case.settings.redo != "train", position.round)


def _foreseen(case: Case, samples: SampleSet | None) -> tuple[Part, Part]:
    """From the first rows. The evaluation prompts are taken to be as long as theirs."""
    data, most = case.settings.data, case.settings.evaluate.max_samples
    if samples:
        first, held = list(islice(samples, PREVIEW_ROWS)), samples.summary["held_out"]
        training = _counted(case, case.artifacts.training, False)
    else:
        first, total = case.preview.samples, _expected_samples(case)
        held = min(max(round(total * data.held_out), 1), data.max_held_out, total - 1)
        given, written = map(fmean, zip(*(_tokens(case, sample) for sample in first), strict=True))
        training = Part(total - held, total - held, given, written, guessed=len(first) < total)
    source = evaluation_source(case)
    count = min(most, (estimate_rows(source) or most) if source else held)
    length = fmean([*sample.loss_mask, 1].index(1) for sample in first)
    written = min(data.max_new_tokens, data.max_length - length)
    evaluation = Part(count, count, length, written, guessed=source is not None or training.guessed)
    return training, evaluation


def _counted(case: Case, split: Split, held_out: bool) -> Part:
    """From all of a split's samples; once enough of them are extracted, from what those came to."""
    work, shards, count = whole_split(split), split.store.shards(), len(split.ids)
    part = Part(count, len(work.new), 0, 0, lost=len(work) - len(work.new))
    extracted = sum(len(set(shard.sample_ids)) for shard in shards)
    generates = held_out or case.settings.data.responses == "generate"
    if generates and extracted >= min(_ENOUGH_TO_MEASURE, count) > 0:
        mean = sum(sum(shard.lengths) for shard in shards) / extracted
        given = min(split.samples.summary["tokens"] / len(split.samples), mean)
        return replace(part, given=given, written=mean - given, measured=True)
    totals, conversations = np.zeros(2), 0
    for length, generate, later_turns, alike in split.samples.kinds(held_out):
        if later_turns:
            conversations += alike
        else:
            totals += alike * _within_limits(case, [(length, generate)])
    if drawn := [_tokens(case, each) for each in split.samples.conversations(held_out, _MOST_RENDERED)]:
        totals += conversations * np.mean(drawn, axis=0)
    return replace(part, given=totals[0] / max(count, 1), written=totals[1] / max(count, 1))


def _tokens(case: Case, sample: Sample) -> np.ndarray:
    if sample.conversation is None:
        return _within_limits(case, [(len(sample.input_ids), sample.generate)])
    chat = load_chat(case.settings.model, case.target)
    return _within_limits(case, chat.outline(sample, case.settings.data.max_length))


def _within_limits(case: Case, sequences: list[tuple[int, int]]) -> np.ndarray:
    """The tokens that are given, and the most that are written, for each sequence's tokens and answers."""
    data = case.settings.data
    written = (min(answers * data.max_new_tokens, data.max_length - given) for given, answers in sequences)
    return np.array([sum(given for given, _ in sequences), sum(written)])


def _expected_samples(case: Case) -> int:
    seen, limit = case.preview, case.settings.data.max_samples
    if not seen.samples:
        raise CannotRun("It needs samples; see `data`.")
    if seen.rows < PREVIEW_ROWS:
        return len(seen.samples)
    counts = [limit, seen.estimated_rows and round(seen.estimated_rows * len(seen.samples) / seen.rows)]
    if not any(counts):
        raise CannotRun(
            "The data's size is unknown until it is read. Set data.max_samples, or run until=prepare first."
        )
    return min(filter(None, counts))


def round_bytes(case: Case, volume: Volume, budget: float, answered: float = 1.0) -> float:
    """What the disk budget leaves for one round."""
    kept = volume.evaluation.tokens(volume.evaluation.samples, answered) * case.target.bytes_per_token
    return (budget - kept) / (2 if runs_together(case.settings) else 1)


def count_rounds(case: Case, volume: Volume, budget: float) -> int:
    """Under a disk budget, over all epochs."""
    train, per_token = case.settings.train, case.target.bytes_per_token
    tokens = volume.training.tokens(volume.training.samples)
    room = max(round_bytes(case, volume, budget) / per_token, volume.training.tokens(1))
    if tokens <= room:
        return 1
    rounds = math.ceil(tokens / room) * train.epochs
    return min(rounds, math.ceil(train.max_steps * train.batch_tokens / room)) if train.max_steps else rounds
