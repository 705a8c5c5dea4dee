"""How many tokens a run comes to, and how many of them are still to be extracted."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice

import numpy as np

from eagle3pipe.data.sources import estimate_rows
from eagle3pipe.preflight.case import PREVIEW_ROWS, Demand, Forecast, PreflightContext
from eagle3pipe.preflight.data import source_faults
from eagle3pipe.preflight.first_rows import Foreseen, Outline, foresee_samples, like, outline_of
from eagle3pipe.store.checkpoints import read_position
from eagle3pipe.store.ids import Mask
from eagle3pipe.store.ledger import UNRECORDED
from eagle3pipe.store.split import Split

_ENOUGH_TO_MEASURE = 50  # extracted samples, from which on their mean length replaces the limit
_MOST_DRAWN = 5000  # samples whose lengths are read; the others are taken to be like them


@dataclass(frozen=True)
class Part:
    """The training samples, or the evaluation prompts. Lengths are means for one sample."""

    samples: int
    new: int  # samples that no shard has held yet
    given: float  # tokens that come from the data
    written: float  # tokens that the target writes: the most that it may, unless `measured`
    measured: bool = False
    lost: int = 0  # samples of retired or damaged shards, which only need a prefill
    guessed: bool = False  # `given` comes from other rows than these samples' own
    copies: int = 1  # how often each sample is stored, each time with other layers
    answered: int = 0  # new samples whose generated answers are already stored
    reused: float = 0.0  # the share of the new samples' answers that is already stored
    token_bytes: int = 0  # in the shards that are yet to be written
    lengths: tuple[int, ...] = ()  # of some samples' sequences; unknown answers use half their room

    def tokens(self, samples: int, answered: float = 1.0) -> float:
        """`answered` is the share of their allowance that the answers are taken to use."""
        return samples * (self.given + self.written * (1 if self.measured else answered))

    def size(self, samples: int, answered: float = 1.0) -> float:
        return self.tokens(samples, answered) * self.token_bytes

    @property
    def pending(self) -> int:
        """Samples that the engine still has to extract."""
        return self.new + self.lost

    @property
    def at_the_limit(self) -> bool:
        """Whether its figures take every answer to be as long as it may be."""
        return bool(self.written) and not self.measured


_NOTHING = Part(0, 0, 0, 0)


@dataclass(frozen=True)
class Volume:
    training: Part
    evaluation: Part
    trained: bool  # the training for these settings has finished
    rounds_done: int
    assumed: str = ""  # a sentence, if the tokenizer or the data is missing

    @property
    def parts(self) -> list[Part]:
        """Those that the remaining stages still read."""
        return [self.evaluation] if self.trained else [self.evaluation, self.training]


@lru_cache(maxsize=1)  # the plan and the disk check both ask
def measure_volume(case: PreflightContext) -> Volume:
    volume, target = _volume(case), case.target
    training = replace(volume.training, token_bytes=target.bytes_per_token(case.settings.shards.dtype))
    evaluation = replace(volume.evaluation, token_bytes=target.bytes_per_token())
    return replace(volume, training=training, evaluation=evaluation)


def _volume(case: PreflightContext) -> Volume:
    prepared = case.prepared
    split = prepared.training if prepared else None
    if prepared is None or (split and len(split.samples) < 2):
        first = foresee_samples(case)
        training, held = _training_like(case, first)
        evaluation = _evaluation_like(case, first, held, training.guessed)
        return Volume(training if case.trains else _NOTHING, evaluation, not case.trains, 0, first.assumed)
    if prepared.evaluations:
        training = _counted(case, split, False) if split else _NOTHING
        own, *others = (_counted(case, each, True) for each in prepared.evaluations)
        evaluation = _with_copies(own, len(others), sum(each.pending for each in others))
    else:
        assert split  # without a training, `prepared` always has the prompts
        training = _counted(case, split, False)
        first = like(case, list(islice(split.samples, PREVIEW_ROWS)), len(split.samples))
        evaluation = _evaluation_like(case, first, split.samples.summary["held_out"], guessed=False)
    if prepared.training_folder is None:
        return Volume(training, evaluation, True, 0)
    position = read_position(prepared.training_folder)
    return Volume(training, evaluation, position.finished and case.settings.redo != "train", position.round)


def _with_copies(evaluation: Part, copies: int, lacking: int) -> Part:
    """Each further choice of layers takes a prefill of the same answers, and as much disk again."""
    return replace(evaluation, lost=evaluation.lost + lacking, copies=1 + copies)


def _training_like(case: PreflightContext, first: Foreseen) -> tuple[Part, int]:
    """The training samples before they are prepared, and how many others will be held out."""
    data, total = case.settings.data, first.samples
    held = min(max(round(total * data.held_out), 1), data.max_held_out, total - 1)
    general = data.general_samples(total - held)
    count = total - held + general
    guessed = len(first.outlines) < count + held or bool(first.assumed)
    training = _with_lengths(Part(count, count, 0, 0, guessed=guessed), first.outlines)
    if data.keeps:  # the general prompts are answered, however few of the rows are
        more = (min(data.max_new_tokens, data.max_length) - training.written) * general / max(count, 1)
        training = replace(training, written=training.written + more)
    return _with_stored_answers(training, case.find_stand_in("training") if case.trains else None), held


def _evaluation_like(case: PreflightContext, first: Foreseen, held: int, guessed: bool) -> Part:
    """The evaluation prompts before they are prepared. They are taken to be as long as the first rows'."""
    data, most, source = case.settings.data, case.settings.evaluate.max_samples, case.prompts
    if source is None:
        count = min(most, held)
    else:
        count = most if "evaluate.path" in source_faults(case) else min(most, estimate_rows(source) or most)
    written = min(data.max_new_tokens, data.max_length - first.prompt_tokens)
    evaluation = Part(count, count, first.prompt_tokens, written, guessed=guessed or source is not None)
    evaluation = _with_stored_answers(evaluation, case.find_stand_in("evaluation"))
    copies = case.layer_choices - 1
    return _with_copies(evaluation, copies, copies * count)


def _counted(case: PreflightContext, split: Split, held_out: bool) -> Part:
    """From a split's samples; once enough of them are extracted, from what those came to."""
    ledger, usable, count = split.index.ledger(), split.usable(), len(split.ids)
    new, lost = ledger.unrecorded(usable), ledger.held_by(ledger.lost(usable)) & usable
    part, recorded = Part(count, int(new.sum()), 0, 0, lost=int(lost.sum())), ~ledger.where(UNRECORDED)
    part = _with_stored_answers(part, split, new)
    average = split.samples.summary["tokens"] / max(len(split.samples), 1)
    extracted = int(ledger.held_by(recorded).sum())
    generates = held_out or case.settings.data.generates
    if generates and extracted >= min(_ENOUGH_TO_MEASURE, count) > 0:
        mean = ledger.tokens_in(recorded) / extracted
        lengths = ledger.sequences["length"][:: len(ledger.sequences) // _MOST_DRAWN + 1]
        part = replace(part, measured=True, lengths=tuple(lengths.tolist()))
        return replace(part, given=min(average, mean), written=max(mean - average, 0))
    drawn = map(split.samples.get, split.ids[:_MOST_DRAWN])  # ids are hashes, so the first are a random draw
    return _with_lengths(part, [outline_of(case, sample) for sample in drawn])


def _with_stored_answers(part: Part, split: Split | None, new: Mask | slice = slice(None)) -> Part:
    """Counts, in a draw from the `new` samples, answers left by a killed run or under other length limits."""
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


def _with_lengths(part: Part, outlines: list[Outline]) -> Part:
    given, written = np.mean([np.sum(each, axis=0) for each in outlines] or [(0, 0)], axis=0)
    lengths = tuple(known + most // 2 for each in outlines for known, most in each)
    return replace(part, given=given, written=written, lengths=lengths)


def foresee_rounds(
    case: PreflightContext, volume: Volume, budget: float, answered: float = 1.0
) -> Forecast | None:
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
