"""How many tokens a run comes to, and how many of them are still to be extracted."""

import math
from dataclasses import dataclass
from itertools import islice
from statistics import fmean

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


@dataclass(frozen=True)
class Part:
    """The training samples, or the evaluation prompts. Lengths are means for one sample."""

    samples: int
    new: int  # that no shard has held yet
    given: float  # tokens that come from the data
    written: float  # tokens that the target writes: the most that it may, unless `measured`
    measured: bool = False
    lost: int = 0  # samples of retired or damaged shards, which only need a prefill
    guessed: bool = False  # `given` comes from other data

    def tokens(self, samples: int, answered: float = 1.0) -> float:
        """`answered` is the share of their allowance that the answers are taken to use."""
        return samples * (self.given + self.written * (1 if self.measured else answered))


@dataclass(frozen=True)
class Volume:
    training: Part
    evaluation: Part
    trained: bool  # the training for these settings has finished
    rounds_done: int


def measure_volume(case: Case) -> Volume:
    data, samples = case.settings.data, prepared(case)
    if samples:
        total, held = len(samples), samples.summary["held_out"]
        first = list(islice(samples, PREVIEW_ROWS))
        given = samples.summary["tokens"] / total
    else:
        first, total = case.preview.samples, _expected_samples(case)
        held = min(max(round(total * data.held_out), 1), data.max_held_out, total - 1)
        given = fmean(len(sample.input_ids) for sample in first)
    written = fmean(_allowance(sample, case) for sample in first) if data.responses == "generate" else 0
    training = Part(total - held, total - held, given, written)

    ready = samples is not None and SampleSet.exists(case.artifacts.prompts_folder)
    evaluation = _evaluation(case, first, held, SampleSet(case.artifacts.prompts_folder) if ready else None)
    if not samples or total == held:
        return Volume(training, evaluation, False, 0)
    if ready:
        evaluation = _less_extracted(evaluation, case.artifacts.evaluation)
    position = read_position(case.artifacts.training_folder)
    trained = position.finished and case.settings.redo != "train"
    return Volume(_less_extracted(training, case.artifacts.training), evaluation, trained, position.round)


def _evaluation(case: Case, first: list[Sample], held: int, prompts: SampleSet | None) -> Part:
    """Until they are prepared, the prompts are taken to be as long as those of the first samples."""
    data, most = case.settings.data, case.settings.evaluate.max_samples
    source = None if prompts else evaluation_source(case)
    if prompts:
        count, length = len(prompts), prompts.summary["tokens"] / len(prompts)
    else:
        count = min(most, (estimate_rows(source) or most) if source else held)
        length = fmean([*sample.loss_mask, 1].index(1) for sample in first)
    written = min(data.max_new_tokens, data.max_length - length)
    return Part(count, count, length, written, guessed=source is not None)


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


def _allowance(sample: Sample, case: Case) -> int:
    data = case.settings.data
    if sample.conversation is None:
        return min(data.max_new_tokens, data.max_length - len(sample.input_ids))
    sequences = load_chat(case.settings.model, case.target).most_sequences(sample)
    return sequences * data.max_length - len(sample.input_ids)


def _less_extracted(part: Part, split: Split) -> Part:
    work, shards = whole_split(split), split.store.shards()
    extracted = sum(len(set(shard.sample_ids)) for shard in shards)
    measured = bool(part.written) and extracted >= min(_ENOUGH_TO_MEASURE, len(split.ids)) > 0
    mean = sum(sum(shard.lengths) for shard in shards) / max(extracted, 1)
    written = max(mean - part.given, 0) if measured else part.written
    return Part(len(split.ids), len(work.new), part.given, written, measured, len(work) - len(work.new))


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
