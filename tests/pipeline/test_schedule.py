"""The scheduler alone, on ledgers that no disk holds."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eagle3pipe.scheduler import Retire, Rules, Schedule, State, Stock, Visit
from eagle3pipe.store.checkpoints import Cursor
from eagle3pipe.store.ledger import PENDING, READY, RETIRED, SEQUENCE, SHARD, UNRECORDED, Ledger
from eagle3pipe.store.rounds import Round

NOTHING = Stock(Ledger.empty(0), np.ones(0, bool), [])


def stock(sizes):
    """A shard for each sample, none of them extracted."""
    shards, sequences = np.zeros(len(sizes), SHARD), np.zeros(len(sizes), SEQUENCE)
    shards["size"], sequences["shard"], sequences["sample"] = sizes, range(len(sizes)), range(len(sizes))
    return Ledger(len(sizes), shards, sequences)


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=30),
    st.builds(Rules, st.integers(1, 3), st.none() | st.integers(82, 600), st.booleans()),
    st.randoms(use_true_random=False),
)
def test_each_sample_is_given_once_an_epoch_within_the_budget_whatever_is_damaged(sizes, rules, rng):
    ledger, rounds, visited, trained, faults = stock(sizes), [], [], 0, 3
    states, every = ledger.shards["state"], np.ones(len(sizes), bool)
    for _ in range(2000):
        used, new = ledger.bytes_of(ledger.where(READY)), np.flatnonzero(states == UNRECORDED)
        assert used <= (rules.budget or used)
        training = Stock(ledger, every, [sizes[place] for place in new[:1]])
        state = State(rules, training, NOTHING, Cursor(0, trained, False), rounds, used, rng.random() < 0.5)
        match Schedule(state).decide(visited):
            case Retire(shards):
                assert not any(shards[each.samples].any() for each in rounds[trained:])
                states[shards] = RETIRED
            case Visit(purpose, _, order):
                asked = np.flatnonzero(order.new)
                states[order.rebuild] = states[asked[np.cumsum(np.take(sizes, asked)) <= order.room]] = READY
                visited.append(purpose)
            case Round() as round_:
                rounds.append(round_)
                visited.clear()
            case None if faults and rng.random() < 0.3:  # the trainer finds a damaged shard
                states[rng.choice(rounds[trained].samples.tolist())], faults = PENDING, faults - 1
                visited.clear()
            case None:
                assert (states[rounds[trained].samples] == READY).all()
                if rounds[trained].last:
                    break
                trained += 1
                visited.clear()
            case refusal:
                pytest.fail(str(refusal))
    given_ = Counter(
        (each.epoch + n, place) for each in rounds for n in range(each.passes) for place in each.samples
    )
    assert given_ == Counter((epoch, place) for epoch in range(rules.epochs) for place in range(len(sizes)))
    assert [each.start for each in rounds] == [0, *(each.stop for each in rounds[:-1])]
    assert trained == len(rounds) - 1
