"""How many samples and tokens a run comes to, and how many of them are still to be extracted."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from eagle3pipe.data.chat.encoding import load_chat
from eagle3pipe.samples import Sample
from eagle3pipe.settings import Settings
from eagle3pipe.settings.data import DataSettings
from eagle3pipe.settings.train import TrainSettings
from eagle3pipe.stage_names import StageName
from eagle3pipe.store.ids import SampleIds
from eagle3pipe.store.ledger import UNRECORDED
from eagle3pipe.store.split import Split
from eagle3pipe.target.facts import Target

# For each sequence that a sample makes: the tokens that the data gives, and the most that the target writes.
Outline = list[tuple[int, int]]

_ENOUGH_TO_MEASURE = 50  # extracted samples, from which on their mean length replaces the limit
_MOST_DRAWN = 5000  # samples whose lengths are read; the others are taken to be like them


@dataclass(frozen=True)
class SplitSize:
    """The training samples, or the evaluation prompts. Lengths are means for one sample."""

    samples: int = 0
    new: int = 0  # samples that no shard has held yet
    given: float = 0  # tokens that come from the data
    written: float = 0  # tokens that the target writes: the most that it may, unless `measured`
    measured: bool = False
    lost: int = 0  # samples that only need a prefill: of retired or damaged shards, or for another copy
    guessed: bool = False  # `given` comes from other rows than these samples' own
    copies: int = 1  # how often each sample is stored, each time with other layers
    answered: int = 0  # new samples whose generated answers are already stored
    reused: float = 0.0  # the share of the new samples' answers that is already stored
    token_bytes: int = 0  # in the shards that are yet to be written
    long_sequence: int = 0  # tokens that few sequences exceed, if unknown answers use half their room
    choosing: int = 0  # of the evaluation prompts, those that are not for the verdict

    @property
    def sample_tokens(self) -> float:
        return self.given + self.written

    @property
    def tokens(self) -> float:
        return self.samples * self.sample_tokens

    @property
    def total_bytes(self) -> float:
        return self.tokens * self.copies * self.token_bytes

    @property
    def pending_tokens(self) -> float:
        """The tokens whose states the engine still has to extract."""
        return (self.new + self.lost) * self.sample_tokens

    @property
    def tokens_to_generate(self) -> float:
        return self.new * self.written * (1 - self.reused)

    @property
    def at_the_limit(self) -> bool:
        """Whether its figures take every answer to be as long as it may be."""
        return bool(self.written) and not self.measured

    def with_shorter_answers(self, share: float) -> "SplitSize":
        """Its size if answers of unknown length use only this share of their limit."""
        return self if self.measured else replace(self, written=self.written * share)


@dataclass(frozen=True)
class Workload:
    """The run's samples, and how far it has come with them."""

    training: SplitSize
    evaluation: SplitSize
    stages: frozenset[StageName]  # those that remain
    trained: bool = False  # the training has finished, or the command has none
    trained_tokens: int = 0  # up to the newest checkpoint
    rounds_trained: int = 0
    rounds_extracted: int = 0
    engine_is_loaded: bool = False
    plain_server_is_loaded: bool = False
    assumed: str = ""  # a sentence, if the tokenizer or the data is missing

    @property
    def splits(self) -> list[SplitSize]:
        """Those that the remaining stages still read."""
        return [self.evaluation] if self.trained else [self.evaluation, self.training]

    @property
    def needs_training(self) -> bool:
        return "train" in self.stages and not self.trained

    @property
    def pending_bytes(self) -> float:
        return sum(split.pending_tokens * split.token_bytes for split in self.splits)

    def tokens_in_all_steps(self, train: TrainSettings) -> float:
        """The tokens of all epochs, or of train.max_steps if that comes first."""
        return min(self.training.tokens * train.epochs, (train.max_steps or math.inf) * train.batch_tokens)

    def with_shorter_answers(self, share: float) -> "Workload":
        training = self.training.with_shorter_answers(share)
        return replace(self, training=training, evaluation=self.evaluation.with_shorter_answers(share))


def size_of_split(split: Split, settings: Settings, target: Target) -> SplitSize:
    """The size of prepared samples. Once enough of them are extracted, it goes by what those came to."""
    ledger = split.index.ledger()
    usable = split.usable()
    new = ledger.unrecorded(usable)
    lost = ledger.held_by(ledger.lost(usable)) & usable
    size = SplitSize(len(split.ids), int(new.sum()), lost=int(lost.sum()))
    size = with_stored_answers(size, split, split.ids[new])

    recorded = ~ledger.where(UNRECORDED)
    extracted = int(ledger.held_by(recorded).sum())
    generates = split.held_out or settings.data.generates
    if generates and extracted >= min(_ENOUGH_TO_MEASURE, size.samples) > 0:
        mean_length = ledger.tokens_in(recorded) / extracted
        given = min(split.samples.summary["tokens"] / len(split.samples), mean_length)
        long = long_sequence(ledger.sequences["length"])
        return replace(size, given=given, written=mean_length - given, measured=True, long_sequence=long)
    drawn = map(split.samples.get, split.ids[:_MOST_DRAWN])  # ids are hashes, so the first are a random draw
    return with_lengths(size, [outline_of(sample, settings, target) for sample in drawn])


def with_stored_answers(size: SplitSize, split: Split, new_ids: SampleIds) -> SplitSize:
    """Counts, in a draw from the new samples, answers left by a killed run or under other length limits."""
    if not (split.answers.path.exists() or split.other_limits):
        return size
    drawn = [split.samples.get(each) for each in new_ids[:_MOST_DRAWN]]
    prompts = [sample for sample in drawn if sample.generate]
    known = sum(split.known_tokens(sample) is not None for sample in prompts)
    if not known:
        return size
    answered = min(round(known / len(drawn) * len(new_ids)), size.new)
    all_prompts = max(len(prompts) / len(drawn) * size.new, 1)
    return replace(size, answered=answered, reused=min(answered / all_prompts, 1))


def with_lengths(size: SplitSize, outlines: list[Outline]) -> SplitSize:
    if not outlines:
        return size
    given, written = np.mean([np.sum(outline, axis=0) for outline in outlines], axis=0).tolist()
    lengths = [known + most // 2 for outline in outlines for known, most in outline]
    return replace(size, given=given, written=written, long_sequence=long_sequence(lengths))


def long_sequence(lengths: ArrayLike) -> int:
    """The 95th percentile. Unlike the longest, it is not moved by a few odd samples."""
    return int(np.percentile(np.asarray(lengths), 95))


def outline_of(sample: Sample, settings: Settings, target: Target) -> Outline:
    sequences = [(len(sample.input_ids), int(sample.generate))]
    if sample.conversation is not None:
        sequences = load_chat(settings.model, target).outline(sample, settings.data.max_length)
    return [within_limits(settings.data, given, answers) for given, answers in sequences]


def within_limits(data: DataSettings, given: int, answers: int) -> tuple[int, int]:
    """A sequence's given tokens, and the most that so many answers can add to them."""
    given = min(given, data.max_length)
    return given, min(answers * data.max_new_tokens, data.max_length - given)
