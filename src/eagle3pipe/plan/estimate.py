"""The rounds, model loads and time that a workload comes to. Nothing here reads a file."""

import math
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from eagle3pipe.plan.rates import GenerationMode, Rates
from eagle3pipe.plan.workload import Workload
from eagle3pipe.scheduler import NoRoom, Order, Purpose, Retire, Rules, Schedule, State, Stock, Visit
from eagle3pipe.settings import Settings
from eagle3pipe.store.checkpoints import Cursor
from eagle3pipe.store.ids import Places
from eagle3pipe.store.ledger import READY, RETIRED, SEQUENCE, SHARD, Ledger
from eagle3pipe.store.rounds import Round

# In the extraction benchmark, answering first makes 3,371 tokens a second, and one pass 2,133. That pays for
# one more load of 18 minutes after 6.3 million tokens, of which about five sixths are answers.
ANSWER_FIRST_TOKENS = 5_000_000
_HEADROOM = 1.02  # of a budget over its shards, since the scheduler keeps 1% free
_SHARDS_A_ROUND = 256  # samples are grouped, so that a round has about so many
# At most so many rounds an epoch, and so many epochs, are played. A longer training is scaled up from them.
_MOST_ROUNDS = 40
_MOST_EPOCHS = 4


@dataclass(frozen=True)
class Forecast:
    rounds: int = 1
    left: int = 1  # rounds still to come
    with_engine: int = 1  # rounds still to come that need the engine
    rebuilt: float = field(default=0, compare=False)  # the share of the shards that each later epoch prefills


@dataclass(frozen=True)
class _PlayedRound:
    start: float  # the share of the training before it
    used_engine: bool


@dataclass(frozen=True)
class Estimate:
    """The remaining work. Times are in seconds."""

    mode: GenerationMode
    forecast: Forecast
    extracts: bool
    loads: int
    loading: float
    generation: float
    prefill: float
    training: float
    overlap: float  # of extraction and training, where they run at the same time

    @property
    def total(self) -> float:
        return self.loading + self.generation + self.prefill + self.training - self.overlap

    @property
    def downtime(self) -> float:
        """How long the run has the GPUs."""
        return self.total - self.generation if self.mode == "answer_urls" else self.total


def estimate(workload: Workload, rates: Rates, settings: Settings) -> Estimate:
    mode = generation_mode(workload, settings)
    forecast = _forecast(workload, settings)
    to_train = max(workload.tokens_in_all_steps(settings.train) - workload.trained_tokens, 0)
    training = to_train / rates.training.value if workload.needs_training else 0

    pending = any(split.pending_tokens for split in workload.splits)
    extracts = "extract" in workload.stages and (pending or forecast.rounds > 1)
    generated = prefilled = 0.0
    if extracts:
        share = _share_extracted(workload, settings)
        prefilled = workload.evaluation.pending_tokens + workload.training.pending_tokens * share
        generated = _tokens_to_generate(workload)
        if mode == "one_pass":  # only the extracted samples are answered, and answers need no prefill
            generated = workload.evaluation.tokens_to_generate + workload.training.tokens_to_generate * share
            prefilled -= generated
        later_epochs = (settings.train.epochs - 1) * forecast.left / forecast.rounds
        prefilled += min(later_epochs * forecast.rebuilt * workload.training.tokens, to_train)
    generation = generated / rates.decode.value
    prefill = prefilled / rates.prefill.value

    overlap = 0.0
    if settings.runs_together:  # in all rounds but one
        in_engine = prefill + generation if mode == "one_pass" else prefill
        overlap = min(in_engine, training) * (1 - 1 / forecast.left)

    loads = 0
    if extracts and not settings.engine.urls:
        loads += _extraction_loads(workload, settings, mode, forecast)
    if "evaluate" in workload.stages and settings.evaluate.serve:
        loads += 2  # with the draft, and without
    loading = loads * rates.load_seconds
    return Estimate(mode, forecast, extracts, loads, loading, generation, prefill, training, overlap)


def generation_mode(workload: Workload, settings: Settings) -> GenerationMode:
    """Who writes the answers that are missing."""
    engine = settings.engine
    tokens = _tokens_to_generate(workload)
    if "extract" not in workload.stages or not tokens:
        return "one_pass"
    if engine.answer_urls:
        return "answer_urls"
    if engine.backend != "vllm" or engine.urls:
        return "one_pass"
    if workload.rounds_extracted and _forecast(workload, settings).rounds > 1:
        return "one_pass"  # the train stage extracts the later rounds
    if engine.answer_first != "auto":
        return "plain" if engine.answer_first else "one_pass"
    # A model that is loaded is never given up for the other mode.
    if workload.plain_server_is_loaded:
        return "plain"
    if workload.engine_is_loaded:
        return "one_pass"
    needs_all_answers = workload.trained or _share_extracted(workload, settings) == 1
    return "plain" if needs_all_answers and tokens >= ANSWER_FIRST_TOKENS else "one_pass"


def _tokens_to_generate(workload: Workload) -> float:
    return sum(split.tokens_to_generate for split in workload.splits)


def _forecast(workload: Workload, settings: Settings) -> Forecast:
    """A budget that is too small counts as one round; the `disk` check reports it."""
    forecast = forecast_rounds(workload, settings) if workload.needs_training else None
    return forecast or Forecast()


def _share_extracted(workload: Workload, settings: Settings) -> float:
    """The share of the training samples that is extracted. Under a budget, max_steps may end a run early."""
    budget = settings.shards.disk_budget
    training = workload.training
    if workload.trained:
        return 0
    if budget is None or not training.samples:
        return 1
    reached = workload.tokens_in_all_steps(settings.train) * training.token_bytes + budget
    return min(reached / training.total_bytes, 1)


def _extraction_loads(
    workload: Workload, settings: Settings, mode: GenerationMode, forecast: Forecast
) -> int:
    loads = 1 if settings.engine_stays else max(forecast.with_engine, 1)
    if mode == "plain":
        return loads if workload.plain_server_is_loaded else loads + 1
    return loads - 1 if workload.engine_is_loaded else loads


def budget_for_one_round(workload: Workload, settings: Settings) -> float:
    """The disk budget that holds all shards at once, rounded up to two digits."""
    parts = 2 if settings.runs_together else 1  # a round then gets half of the room
    size = (parts * workload.training.total_bytes + workload.evaluation.total_bytes) * _HEADROOM**parts
    unit = 10.0 ** (math.floor(math.log10(size)) - 1)
    return math.ceil(size / unit) * unit


def with_budget(settings: Settings, budget: float) -> Settings:
    shards = settings.shards.model_copy(update={"disk_budget": int(budget)})
    return settings.model_copy(update={"shards": shards})


def forecast_rounds(workload: Workload, settings: Settings) -> Forecast | None:
    """The scheduler's decisions, played through on samples that are all of one size.

    None if shards.disk_budget has no room for a sample.
    """
    budget = settings.shards.disk_budget
    training = workload.training
    kept_bytes = workload.evaluation.total_bytes  # these shards are never retired
    if budget is None:
        return Forecast()
    if workload.trained or not training.samples:
        return Forecast() if kept_bytes <= budget else None

    sample_bytes = max(training.sample_tokens - 1, 1) * training.token_bytes  # the last token has no states
    round_bytes = (budget - kept_bytes) / (2 if settings.runs_together else 1)
    round_samples = max(round_bytes / sample_bytes, 1)
    shard_samples = max(math.floor(round_samples / _SHARDS_A_ROUND), 1)
    most_shards = math.floor(round_samples / shard_samples) * _MOST_ROUNDS
    shards = min(math.ceil(training.samples / shard_samples), most_shards)
    epochs = settings.train.epochs
    rules = Rules(min(epochs, _MOST_EPOCHS), int(budget), settings.runs_together)
    engine_stays = settings.engine_stays or bool(settings.engine.urls)
    outcome = _play(rules, shards, math.ceil(shard_samples * sample_bytes), kept_bytes, engine_stays)
    if outcome is None:
        return None

    played, rebuilt = outcome
    scale = 1.0 if len(played) == 1 else training.samples * epochs / (shards * shard_samples * rules.epochs)
    count = max(round(len(played) * scale), 1)
    # Each real round is like the played one at the same share of the training.
    rounds = [played[number * len(played) // count] for number in range(count)]
    share = workload.tokens_in_all_steps(settings.train) / (training.tokens * epochs)
    needed = sum(each.start < share for each in rounds) if scale <= 1 else math.ceil(count * share)
    to_come = rounds[min(workload.rounds_trained, needed - 1) : needed]
    with_engine = sum(each.used_engine for each in to_come)
    return Forecast(needed, len(to_come), with_engine, rebuilt / (shards * max(rules.epochs - 1, 1)))


@lru_cache(maxsize=8)  # the plan and the disk check ask several times
def _play(
    rules: Rules, count: int, shard_bytes: int, kept_bytes: float, engine_stays: bool
) -> tuple[list[_PlayedRound], int] | None:
    """The rounds for so many shards, and how many were prefilled again in all of them."""
    shards = np.zeros(count, SHARD)
    shards["size"] = shard_bytes
    sequences = np.zeros(count, SEQUENCE)
    sequences["shard"] = sequences["sample"] = range(count)
    ledger = Ledger(count, shards, sequences)
    training = Stock(ledger, np.ones(count, np.bool_), [shard_bytes])
    evaluation = Stock(Ledger.empty(0), np.ones(0, np.bool_), [])
    rounds: list[Round[Places]] = []
    visited: list[Purpose] = []
    played = []
    trained = rebuilt = 0
    while not (rounds and rounds[-1].last):
        used = math.ceil(kept_bytes) + ledger.bytes_of(ledger.where(READY))
        state = State(rules, training, evaluation, Cursor(0, trained, False), rounds, used, engine_stays)
        match Schedule(state).decide(visited):
            case Retire(useless):
                shards["state"][useless] = RETIRED
            case Visit(purpose, _, Order(rebuild, new, room)):
                fitting = np.flatnonzero(new)[: int(room // shard_bytes)]
                shards["state"][rebuild] = shards["state"][fitting] = READY
                visited.append(purpose)
                rebuilt += int(rebuild.sum())
            case Round() as round_:
                rounds.append(round_)
                played.append(_PlayedRound(round_.start, bool(visited)))
                visited.clear()
            case NoRoom():
                return None
            case None:
                trained += 1
    return played, rebuilt
