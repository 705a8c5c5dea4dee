"""How long the rest of the run takes, and who is to write the answers."""

import math
from dataclasses import dataclass

from eagle3pipe.preflight.case import Case, Forecast
from eagle3pipe.preflight.speeds import ServerSpeeds, Way, load_seconds, server_speeds, training_speed
from eagle3pipe.preflight.training import has_begun
from eagle3pipe.preflight.volume import Part, Volume, foresee_rounds, measure_volume, pending
from eagle3pipe.store.checkpoints import newest_checkpoint
from eagle3pipe.store.rounds import count_published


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
        """For which the run has the GPUs."""
        return self.total - self.generation * (self.way == "answer_urls")


def answers_first(case: Case) -> bool:
    """Whether a plain vLLM of ours writes the missing answers, so that the engine then only prefills."""
    return Outlook(case).way == "plain"


class Outlook:
    def __init__(self, case: Case) -> None:
        self.case, self.volume = case, measure_volume(case)
        settings, volume = case.settings, self.volume
        budget = settings.shards.disk_budget
        self.trains = case.will("train") and not volume.trained
        ahead = foresee_rounds(case, volume, budget) if budget is not None and self.trains else None
        self.ahead = ahead or Forecast(1, 1, 1)
        self._parts = [volume.evaluation] + [volume.training] * (not volume.trained)
        self.extracts = case.will("extract") and (self.ahead.rounds > 1 or any(map(pending, self._parts)))
        self.generates = self.extracts and any(map(_to_write, self._parts))

    @property
    def has_a_choice(self) -> bool:
        """Only before the first round: the later ones are extracted while the train stage runs."""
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
        return server_speeds(self.case, max(self._parts, key=_to_write), way)

    def loads(self, way: Way, ahead: Forecast | None = None) -> int:
        """For extraction and its answers, in the rounds `ahead`."""
        case, ahead = self.case, ahead or self.ahead
        if not case.extracts_here:
            return 0
        extraction = 1 if case.settings.engine_stays else max(ahead.with_engine, 1)
        if way == "plain":
            return extraction + (not case.answering)
        return extraction - bool(case.attached)

    def times(self, way: Way, speeds: ServerSpeeds) -> Times:
        case, ahead, training = self.case, self.ahead, self.volume.training
        loads = self.loads(way) * self.extracts + 2 * case.serves
        read = written = 0.0
        for part in self._parts * self.extracts:
            share = _share_needed(case, self.volume) if part is training else 1
            writes = _to_write(part) * (share if way == "one_pass" else 1)
            written += writes
            read += part.tokens(pending(part)) * share - writes * (way == "one_pass")
        if self.extracts and ahead.rounds > 1:
            later_epochs = (case.settings.train.epochs - 1) * ahead.with_engine / ahead.rounds
            read += min(later_epochs * training.tokens(training.samples), self.tokens_to_train)
        generation, prefill = written / speeds.decode[way].rate, read / speeds.prefill.rate
        steps = self.tokens_to_train / training_speed(case).rate if self.trains else 0
        beside = min(prefill + generation * (way == "one_pass"), steps) * case.settings.runs_together
        loading = loads * (load_seconds(case) or 0) if loads else 0
        return Times(way, loading, generation, prefill, steps, beside * (1 - 1 / ahead.left))

    def one_more_sample(self, way: Way, speeds: ServerSpeeds) -> Times:
        """What each further training sample adds."""
        case, settings, part = self.case, self.case.settings, self.volume.training
        budget, epochs, tokens = settings.shards.disk_budget, settings.train.epochs, part.tokens(1)
        in_rounds = budget is not None and self.ahead.rounds > 1
        read = tokens * (epochs if in_rounds else 1) - part.written * (way == "one_pass")
        generation, prefill = part.written / speeds.decode[way].rate, read / speeds.prefill.rate
        steps = tokens * epochs / training_speed(case).rate
        reloads = in_rounds and case.extracts_here and not settings.engine_stays
        loading = epochs * part.size(1) / budget * (load_seconds(case) or 0) if budget and reloads else 0
        beside = min(prefill + generation * (way == "one_pass"), steps) * (
            in_rounds and settings.runs_together
        )
        return Times(way, loading, generation, prefill, steps, beside)

    @property
    def tokens_to_train(self) -> float:
        """Those that no checkpoint covers yet."""
        folder = self.case.prepared.training_folder if self.case.prepared and has_begun(self.case) else None
        checkpoint = newest_checkpoint(folder) if folder else None
        return max(
            _trained_tokens(self.case, self.volume.training)
            - (checkpoint.cursor.tokens if checkpoint else 0),
            0,
        )


def _to_write(part: Part) -> float:
    return part.new * part.written * (1 - part.reused)


def _trained_tokens(case: Case, training: Part) -> float:
    train = case.settings.train
    return min(
        training.tokens(training.samples) * train.epochs, (train.max_steps or math.inf) * train.batch_tokens
    )


def _share_needed(case: Case, volume: Volume) -> float:
    """Of the training samples: under a budget, train.max_steps can end the run before their last round."""
    budget, training = case.settings.shards.disk_budget, volume.training
    if budget is None or not training.samples:
        return 1
    return min(
        (_trained_tokens(case, training) * training.token_bytes + budget) / training.size(training.samples), 1
    )
