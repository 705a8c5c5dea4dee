"""For the plan: the scheduler's decisions, played through on samples that are all of one size."""

import math
from dataclasses import replace
from functools import lru_cache

import numpy as np

from eagle3pipe.preflight.case import Demand, Forecast
from eagle3pipe.scheduler import NoRoom, Order, Purpose, Retire, Rules, Schedule, State, Stock, Visit
from eagle3pipe.store.checkpoints import Position
from eagle3pipe.store.ids import Places
from eagle3pipe.store.ledger import READY, RETIRED, SEQUENCE, SHARD, Ledger
from eagle3pipe.store.rounds import Round

_UNITS_A_ROUND = 256  # samples are grouped into units, each with a shard of its own
# At most so many rounds an epoch, and so many epochs, are played. A longer training is scaled up from them.
_MOST_ROUNDS, _MOST_EPOCHS = 40, 4

_Played = tuple[float, bool]  # the share of the training before a round, and whether the engine worked for it


def forecast(rules: Rules, demand: Demand) -> Forecast | None:
    """The rounds that the scheduler would make. None if the budget holds no sample."""
    assert rules.budget is not None
    a_round = max((rules.budget - demand.kept_bytes) / (2 if rules.together else 1) / demand.sample_bytes, 1)
    group = max(math.floor(a_round / _UNITS_A_ROUND), 1)
    units = min(math.ceil(demand.samples / group), math.floor(a_round / group) * _MOST_ROUNDS)
    played = replace(rules, epochs=min(rules.epochs, _MOST_EPOCHS))
    outcome = _play(
        played, units, math.ceil(group * demand.sample_bytes), demand.kept_bytes, demand.engine_stays
    )
    if outcome is None:
        return None
    rounds, rebuilt = outcome
    scale = 1.0 if len(rounds) == 1 else demand.samples * rules.epochs / (units * group * played.epochs)
    count = max(round(len(rounds) * scale), 1)
    # Each real round is like the played one at the same share of the training.
    like = [rounds[number * len(rounds) // count] for number in range(count)]
    needed = sum(start < demand.share for start, _ in like) if scale <= 1 else math.ceil(count * demand.share)
    to_come = like[min(demand.rounds_done, needed - 1) : needed]
    return Forecast(
        needed,
        len(to_come),
        sum(visits for _, visits in to_come),
        rebuilt / (units * max(played.epochs - 1, 1)),
    )


@lru_cache(maxsize=8)  # the plan tries many numbers of samples, and all large ones are played alike
def _play(rules: Rules, units: int, size: int, kept: float, stays: bool) -> tuple[list[_Played], int] | None:
    """The rounds, and how many shards were prefilled again in all of them."""
    shards, sequences = np.zeros(units, SHARD), np.zeros(units, SEQUENCE)
    shards["size"], sequences["shard"], sequences["sample"] = size, range(units), range(units)
    ledger = Ledger(units, shards, sequences)
    training = Stock(ledger, np.ones(units, np.bool_), [size])
    evaluation = Stock(Ledger.empty(0), np.ones(0, np.bool_), [])
    rounds: list[Round[Places]] = []
    visited: list[Purpose] = []
    played, trained, rebuilt = [], 0, 0
    while not (rounds and rounds[-1].last):
        used = math.ceil(kept) + ledger.bytes_of(ledger.where(READY))
        state = State(rules, training, evaluation, Position(0, trained, False), rounds, used, stays)
        match Schedule(state).decide(visited):
            case Retire(useless):
                shards["state"][useless] = RETIRED
            case Visit(purpose, _, Order(rebuild, new, room)):
                shards["state"][rebuild] = shards["state"][np.flatnonzero(new)[: int(room // size)]] = READY
                visited.append(purpose)
                rebuilt += int(rebuild.sum())
            case Round() as round_:
                rounds.append(round_)
                played.append((round_.start, bool(visited)))
                visited.clear()
            case NoRoom():
                return None
            case None:
                trained += 1
    return played, rebuilt
