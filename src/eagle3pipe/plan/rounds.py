"""The rounds under a disk budget: the scheduler's decisions, played through on samples all of one size."""

import math
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from eagle3pipe.plan.workload import Workload
from eagle3pipe.scheduler import NoRoom, Order, Purpose, Retire, Rules, Schedule, State, Stock, Visit
from eagle3pipe.settings import Settings
from eagle3pipe.store.checkpoints import Position
from eagle3pipe.store.ids import Places
from eagle3pipe.store.ledger import READY, RETIRED, SEQUENCE, SHARD, Ledger
from eagle3pipe.store.rounds import Round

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


def forecast_rounds(workload: Workload, settings: Settings) -> Forecast | None:
    """The rounds that the scheduler would make. None if shards.disk_budget has no room for a sample."""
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
        state = State(rules, training, evaluation, Position(0, trained, False), rounds, used, engine_stays)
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
