"""How long the rest of the run takes, and who is to write the answers."""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace

from eagle3pipe.preflight.case import Forecast, PreflightContext
from eagle3pipe.preflight.speeds import ServerSpeeds, Way, load_seconds, server_speeds, training_speed
from eagle3pipe.preflight.training import has_begun
from eagle3pipe.preflight.volume import Part, Volume, foresee_rounds, measure_volume
from eagle3pipe.store.checkpoints import newest_checkpoint
from eagle3pipe.store.rounds import count_published

# 1 to 99, then 100, 110, ... up to 990 million: all counts of two significant digits.
_ROUND_COUNTS = sorted({digits * 10**power for digits in range(1, 100) for power in range(8)})


@dataclass(frozen=True)
class Times:
    """In seconds, for one way of writing the answers."""

    way: Way
    loading: float = 0
    generation: float = 0
    prefill: float = 0
    training: float = 0
    overlap: float = 0  # of extraction and training, where they run at the same time

    @property
    def total(self) -> float:
        return self.loading + self.generation + self.prefill + self.training - self.overlap

    @property
    def downtime(self) -> float:
        """How long the run has the GPUs."""
        return self.total - self.generation * (self.way == "answer_urls")


def answers_first(case: PreflightContext) -> bool:
    """Whether a plain vLLM of ours writes the missing answers, so that the engine then only prefills."""
    return Outlook(case).way == "plain"


class Outlook:
    """The rounds, model loads and times that the remaining work comes to."""

    def __init__(self, case: PreflightContext, volume: Volume | None = None) -> None:
        self.case, self.volume = case, volume or measure_volume(case)
        settings, volume = case.settings, self.volume
        budget = settings.shards.disk_budget
        self.trains = case.will("train") and not volume.trained
        ahead = foresee_rounds(case, volume, budget) if budget is not None and self.trains else None
        self.ahead = ahead or Forecast(1, 1, 1)
        pending = any(part.pending for part in volume.parts)
        self.extracts = case.will("extract") and (self.ahead.rounds > 1 or pending)
        self.generates = self.extracts and any(map(_to_write, volume.parts))

    @property
    def has_a_choice(self) -> bool:
        """Whether a plain server could answer first. Not after the first round: the train stage runs then."""
        settings, prepared = self.case.settings, self.case.prepared
        folder = prepared.training_folder if prepared and self.trains and settings.redo != "train" else None
        if self.ahead.rounds > 1 and folder and count_published(folder):
            return False
        engine = settings.engine
        return self.generates and engine.backend == "vllm" and not engine.urls and not engine.answer_urls

    @property
    def way(self) -> Way:
        case, engine = self.case, self.case.settings.engine
        if not self.has_a_choice:
            return "answer_urls" if engine.answer_urls and self.generates else "one_pass"
        if engine.answer_first != "auto":
            return "plain" if engine.answer_first else "one_pass"
        if case.answering or case.attached:  # a model that is loaded is never given up for the other way
            return "plain" if case.answering else "one_pass"
        speeds = self.speeds("plain")
        return min(
            self.times("one_pass", speeds), self.times("plain", speeds), key=lambda each: each.total
        ).way

    def speeds(self, way: Way) -> ServerSpeeds:
        return server_speeds(self.case, max(self.volume.parts, key=_to_write), way)

    def loads(self, way: Way, ahead: Forecast | None = None) -> int:
        """Of the model, in the rounds `ahead`. Measuring in vLLM takes two: with the draft and without."""
        case, ahead = self.case, ahead or self.ahead
        serving = 2 * case.serves
        if not (self.extracts and case.extracts_here):
            return serving
        extraction = 1 if case.settings.engine_stays else max(ahead.with_engine, 1)
        if way == "plain":
            return serving + extraction + (not case.answering)
        return serving + extraction - bool(case.attached)

    def times(self, way: Way, speeds: ServerSpeeds) -> Times:
        case, ahead, training = self.case, self.ahead, self.volume.training
        read = written = 0.0
        for part in self.volume.parts * self.extracts:
            share = _share_needed(case, self.volume) if part is training else 1
            writes = _to_write(part) * (share if way == "one_pass" else 1)
            written += writes
            read += part.tokens(part.pending) * share - writes * (way == "one_pass")
        if self.extracts and ahead.rounds > 1:
            later_epochs = (case.settings.train.epochs - 1) * ahead.rebuilt * ahead.left / ahead.rounds
            read += min(later_epochs * training.tokens(training.samples), self.tokens_to_train)
        generation, prefill = written / speeds.decode[way].rate, read / speeds.prefill.rate
        steps = self.tokens_to_train / training_speed(case).rate if self.trains else 0
        beside = min(prefill + generation * (way == "one_pass"), steps) * case.settings.runs_together
        loading = self.loads(way) * load_seconds(case)
        return Times(way, loading, generation, prefill, steps, beside * (1 - 1 / ahead.left))

    def with_more(self, samples: int) -> "Outlook":
        """If the data had so many more training samples like these."""
        part = self.volume.training
        reused = part.reused * part.new / (part.new + samples)
        more = replace(part, samples=part.samples + samples, new=part.new + samples, reused=reused)
        return Outlook(self.case, replace(self.volume, training=more))

    def samples_for(self, seconds: float, way: Way, speeds: ServerSpeeds) -> int:
        """How many more training samples add that much downtime, rounded down to two digits."""
        fitting = bisect_right(
            _ROUND_COUNTS,
            self.times(way, speeds).downtime + seconds,
            key=lambda samples: self.with_more(samples).times(way, speeds).downtime,
        )
        return _ROUND_COUNTS[fitting - 1] if fitting else 0

    @property
    def tokens_to_train(self) -> float:
        """The tokens, over all epochs, that no checkpoint covers yet."""
        folder = self.case.prepared.training_folder if self.case.prepared and has_begun(self.case) else None
        checkpoint = newest_checkpoint(folder) if folder else None
        return max(
            _trained_tokens(self.case, self.volume.training)
            - (checkpoint.cursor.tokens if checkpoint else 0),
            0,
        )


def _to_write(part: Part) -> float:
    """The tokens that the target still has to generate."""
    return part.new * part.written * (1 - part.reused)


def _trained_tokens(case: PreflightContext, training: Part) -> float:
    train = case.settings.train
    return min(
        training.tokens(training.samples) * train.epochs, (train.max_steps or math.inf) * train.batch_tokens
    )


def _share_needed(case: PreflightContext, volume: Volume) -> float:
    """The share of the samples that is extracted: under a budget, train.max_steps may end the run early."""
    budget, training = case.settings.shards.disk_budget, volume.training
    if budget is None or not training.samples:
        return 1
    return min(
        (_trained_tokens(case, training) * training.token_bytes + budget) / training.size(training.samples), 1
    )
