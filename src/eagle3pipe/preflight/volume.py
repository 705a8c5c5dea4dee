"""How many tokens a run comes to, and how many of them are still to be extracted."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from statistics import fmean

import numpy as np

from eagle3pipe.data.chat import load_chat
from eagle3pipe.data.sources import estimate_rows
from eagle3pipe.preflight.case import PREVIEW_ROWS, Case, Demand, Forecast
from eagle3pipe.preflight.check import CannotRun
from eagle3pipe.samples import Sample
from eagle3pipe.store.checkpoints import read_position
from eagle3pipe.store.ids import Mask
from eagle3pipe.store.ledger import UNRECORDED
from eagle3pipe.store.split import Split

_ENOUGH_TO_MEASURE = 50  # extracted samples, from which on their mean length replaces the upper bound
_MOST_DRAWN = 5000  # samples whose lengths are read; the others are taken to be like them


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
    copies: int = 1  # that are stored, each with other layers
    answered: int = 0  # of the new samples, those whose generated answers are stored
    reused: float = 0.0  # their share of the new samples that the target answers
    token_bytes: int = 0  # in the shards that are yet to be written
    lengths: tuple[int, ...] = ()  # of some samples' sequences; unknown answers use half their room

    def tokens(self, samples: int, answered: float = 1.0) -> float:
        """`answered` is the share of their allowance that the answers are taken to use."""
        return samples * (self.given + self.written * (1 if self.measured else answered))

    def size(self, samples: int, answered: float = 1.0) -> float:
        return self.tokens(samples, answered) * self.token_bytes


def pending(part: Part) -> int:
    return part.new + part.lost


_NOTHING = Part(0, 0, 0, 0)


@dataclass(frozen=True)
class Volume:
    training: Part
    evaluation: Part
    trained: bool  # the training for these settings has finished
    rounds_done: int


@lru_cache(maxsize=1)  # the plan and the disk check both ask
def measure_volume(case: Case) -> Volume:
    volume, target = _volume(case), case.target
    training = replace(volume.training, token_bytes=target.bytes_per_token(case.settings.shards.dtype))
    evaluation = replace(volume.evaluation, token_bytes=target.bytes_per_token())
    return replace(volume, training=training, evaluation=evaluation)


def _volume(case: Case) -> Volume:
    prepared = case.prepared
    split = prepared.training if prepared else None
    if prepared is None or (split and len(split.samples) < 2):
        training, evaluation = _foreseen(case, None)
        return Volume(training if case.trains else _NOTHING, evaluation, not case.trains, 0)
    if prepared.evaluations:
        training = _counted(case, split, False) if split else _NOTHING
        first, *others = (_counted(case, each, True) for each in prepared.evaluations)
        evaluation = _with_copies(first, len(others), sum(each.new + each.lost for each in others))
    else:
        training, evaluation = _foreseen(case, split)
    if prepared.training_folder is None:
        return Volume(training, evaluation, True, 0)
    position = read_position(prepared.training_folder)
    return Volume(training, evaluation, position.finished and case.settings.redo != "train", position.round)


def _with_copies(evaluation: Part, copies: int, lacking: int) -> Part:
    """Each further choice of layers takes a prefill of the same answers, and as much disk again."""
    return replace(evaluation, lost=evaluation.lost + lacking, copies=1 + copies)


def _foreseen(case: Case, split: Split | None) -> tuple[Part, Part]:
    """From the first rows. The evaluation prompts are taken to be as long as theirs."""
    data, most = case.settings.data, case.settings.evaluate.max_samples
    if split:
        first, held = list(islice(split.samples, PREVIEW_ROWS)), split.samples.summary["held_out"]
        training = _counted(case, split, False)
    else:
        first, total = case.preview.samples, _expected_samples(case)
        held = min(max(round(total * data.held_out), 1), data.max_held_out, total - 1)
        general = data.general_samples(total - held)
        count = total - held + general
        training = _like(case, first, Part(count, count, 0, 0, guessed=len(first) < count + held))
        if data.keeps:  # the general prompts are answered, however few of the rows are
            more = (min(data.max_new_tokens, data.max_length) - training.written) * general / max(count, 1)
            training = replace(training, written=training.written + more)
        if case.trains:
            training = _with_stored_answers(training, case.find_stand_in("training"))
    source = case.prompts
    count = min(most, (estimate_rows(source) or most) if source else held)
    length = fmean([*sample.loss_mask, 1].index(1) for sample in first)
    written = min(data.max_new_tokens, data.max_length - length)
    evaluation = Part(count, count, length, written, guessed=source is not None or training.guessed)
    evaluation = _with_stored_answers(evaluation, case.find_stand_in("evaluation"))
    return training, _with_copies(evaluation, case.layer_choices - 1, (case.layer_choices - 1) * count)


def _counted(case: Case, split: Split, held_out: bool) -> Part:
    """From a split's samples; once enough of them are extracted, from what those came to."""
    ledger, usable, count = split.index.ledger(), split.usable(), len(split.ids)
    new, lost = ledger.unrecorded(usable), ledger.held_by(ledger.lost(usable)) & usable
    part, recorded = Part(count, int(new.sum()), 0, 0, lost=int(lost.sum())), ~ledger.where(UNRECORDED)
    part = _with_stored_answers(part, split, new)
    average, extracted = (
        split.samples.summary["tokens"] / max(len(split.samples), 1),
        int(ledger.held_by(recorded).sum()),
    )
    generates = held_out or case.settings.data.generates
    if generates and extracted >= min(_ENOUGH_TO_MEASURE, count) > 0:
        mean = ledger.tokens_in(recorded) / extracted
        lengths = ledger.sequences["length"][:: len(ledger.sequences) // _MOST_DRAWN + 1]
        part = replace(part, measured=True, lengths=tuple(lengths.tolist()))
        return replace(part, given=min(average, mean), written=max(mean - average, 0))
    return _like(case, map(split.samples.get, split.ids[:_MOST_DRAWN]), part)  # ids are hashes


def _with_stored_answers(part: Part, split: Split | None, new: Mask | slice = slice(None)) -> Part:
    """By a draw from the split's `new` samples. A killed run leaves such answers, as does another limit."""
    if split is None or not (split.answers.path.exists() or split.other_limits):
        return part
    ids = split.ids[new]
    drawn = ids[:_MOST_DRAWN]
    known = [split.known_tokens(each) is not None for each in map(split.samples.get, drawn) if each.generate]
    if not any(known):
        return part
    answered = min(round(sum(known) / len(drawn) * len(ids)), part.new)
    return replace(
        part, answered=answered, reused=min(answered / max(len(known) / len(drawn) * part.new, 1), 1)
    )


def _like(case: Case, samples: Iterable[Sample], part: Part) -> Part:
    outlines = [_outline(case, sample) for sample in samples]
    given, written = np.mean([np.sum(each, axis=0) for each in outlines] or [(0, 0)], axis=0)
    lengths = tuple(known + most // 2 for each in outlines for known, most in each)
    return replace(part, given=given, written=written, lengths=lengths)


def _outline(case: Case, sample: Sample) -> list[tuple[int, int]]:
    """For each of its sequences, the tokens that are given and the most that are written."""
    data = case.settings.data
    sequences = [(len(sample.input_ids), int(sample.generate))]  # each one's tokens and answers
    if sample.conversation is not None:
        sequences = load_chat(case.settings.model, case.target).outline(sample, data.max_length)
    return [
        (given, min(answers * data.max_new_tokens, data.max_length - given)) for given, answers in sequences
    ]


def _expected_samples(case: Case) -> int:
    seen, limit = case.preview, case.settings.data.max_samples
    if not seen.samples:
        raise CannotRun("It needs samples; see `data`.")
    if seen.rows < PREVIEW_ROWS or not case.reads_data:
        return len(seen.samples)
    counts = [limit, seen.estimated_rows and round(seen.estimated_rows * len(seen.samples) / seen.rows)]
    if not any(counts):
        raise CannotRun(
            "The data's size is unknown until it is read. Set data.max_samples, or run until=prepare first."
        )
    return min(filter(None, counts))


def foresee_rounds(case: Case, volume: Volume, budget: float, answered: float = 1.0) -> Forecast | None:
    """What the scheduler would make of this budget. None if that leaves no room for a training sample."""
    settings, training = case.settings, volume.training
    kept = volume.evaluation.size(volume.evaluation.samples * volume.evaluation.copies, answered)
    if volume.trained or not training.samples:
        return Forecast(1, 1, 1) if kept <= budget else None
    tokens, train = training.tokens(1, answered), settings.train
    share = min(
        (train.max_steps or math.inf) * train.batch_tokens / (tokens * training.samples * train.epochs), 1
    )
    stays = settings.engine_stays or bool(settings.engine.urls)
    states = max(tokens - 1, 1) * training.token_bytes  # a sample's last token has none
    return case.forecast(
        int(budget), Demand(training.samples, states, kept, share, volume.rounds_done, stays)
    )
