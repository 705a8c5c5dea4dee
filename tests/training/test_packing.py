import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eagle3pipe.settings.train import TrainSettings
from eagle3pipe.store.rounds import Round
from eagle3pipe.store.shards import Location, Shard
from eagle3pipe.training.packing import (
    learning_rate,
    micro_batches,
    pack,
    pack_steps,
    plan_steps,
    row_tokens,
    share_of,
)
from scripts.benchmarks.packing import MIXES, StepSizes, draw_lengths


def locations(lengths):
    shard = Shard("shard", "ready", [f"{n:032x}" for n in range(len(lengths))], lengths, "", 0, 0)
    return [Location(shard, index) for index in range(len(lengths))]


def indices(rows):
    return [at.index for row in rows for at in row]


@given(st.lists(st.integers(1, 300), max_size=60), st.integers(1, 200), st.integers(1, 5))
def test_every_sequence_reaches_one_rank_and_only_a_lone_one_overfills_a_row(lengths, capacity, ranks):
    rows = list(pack(locations(lengths), capacity))
    assert all(row_tokens(row) <= capacity or len(row) == 1 for row in rows)
    shares = [row for rank in range(ranks) for row in share_of(rows, rank, ranks)]
    assert sorted(indices(shares)) == list(range(len(lengths)))
    assert max(map(row_tokens, shares), default=0) <= max(map(row_tokens, rows), default=0)


@given(st.lists(st.integers(1, 300), max_size=60), st.integers(1, 200), st.integers(1, 500))
def test_micro_batches_hold_every_sequence_and_keep_to_their_limit(lengths, capacity, limit):
    rows = list(pack(locations(lengths), capacity))
    batches = micro_batches(rows, limit)
    assert sorted(indices(batches)) == list(range(len(lengths)))
    assert all(row_tokens(batch) <= limit or len(batch) == 1 for batch in batches)
    assert limit < capacity or len(batches) <= len(rows)


def test_a_large_step_gives_eight_ranks_one_nearly_full_micro_batch_each():
    rng = random.Random(0)
    located = {str(at.index): [at] for at in locations([rng.randint(300, 4096) for _ in range(2000)])}
    step = next(plan_steps(Round(0, 0, 1, [], 0, 1), located, TrainSettings(batch_tokens=65536)))
    for rank in range(8):
        (batch,) = micro_batches(share_of(step.rows, rank, 8), 8192)
        assert row_tokens(batch) > 0.98 * 8192


@pytest.mark.parametrize(
    ("capacity", "draw"),
    [
        (8192, lambda rng: min(int(rng.lognormvariate(7, 1)) + 20, 8192)),
        (8192, lambda rng: rng.randint(500, 4000)),
        (1024, lambda rng: rng.randint(100, 260)),
    ],
)
def test_rows_are_more_than_98_percent_full(capacity, draw):
    rng = random.Random(0)
    rows = list(pack(locations([draw(rng) for _ in range(5000)]), capacity))
    assert sum(map(row_tokens, rows)) > 0.98 * capacity * len(rows)


@pytest.mark.parametrize("mix", MIXES)
def test_steps_keep_to_batch_tokens_and_a_batch_of_eight_longest_samples_loads_eight_ranks(mix):
    lengths = draw_lengths(mix, 2000, seed=1)
    small, large = (StepSizes.of(lengths, batch, ranks=8) for batch in (65536, 262144))
    assert (small.tokens, large.tokens) == pytest.approx((65536, 262144), rel=0.05)
    assert large.load > 0.9


@given(st.lists(st.integers(1, 40000), max_size=80), st.integers(1, 300000))
def test_every_sequence_is_in_one_step(lengths, batch_tokens):
    steps = list(pack_steps(locations(lengths), batch_tokens))
    assert all(steps) and sorted(indices(row for rows in steps for row in rows)) == list(range(len(lengths)))


@pytest.mark.parametrize(
    ("mix", "batch_tokens", "same"),
    [
        ("uniform, 300 to 4k", 65536, True),
        ("uniform, 1k to 32k", 8192, True),
        ("uniform, 1k to 32k", 65536, False),
        ("uniform, 4k to 6k", 8192, False),
    ],
)
def test_steps_are_those_of_fixed_rows_unless_others_come_nearer_to_the_batch(mix, batch_tokens, same):
    sequences = locations(draw_lengths(mix, 500))
    fitted, fixed = (list(map(indices, pack_steps(sequences, batch_tokens, each))) for each in (False, True))
    assert (fitted == fixed) == same


def test_ranks_share_a_step_of_fewer_rows():
    rows = list(pack(locations([12] * 8), 80))
    assert [list(map(row_tokens, share_of(rows, rank, 4))) for rank in range(4)] == [[20]] * 4


def test_order_follows_seed_round_and_epoch_but_not_extraction():
    located = {at.shard.sample_ids[at.index]: [at] for at in locations([10] * 40)}

    def order(located, seed=0, index=0):
        train = TrainSettings(seed=seed, batch_tokens=320)
        steps = plan_steps(Round(index, 0, 2, sorted(located), 0, 1), located, train)
        return [indices(step.rows) for step in steps]

    first, second = order(located)
    assert first != second and sorted(first) == sorted(second) != first
    assert order(dict(reversed(located.items()))) == [first, second]
    assert first not in order(located, seed=1) + order(located, index=1)


def test_steps_cover_their_rounds_share_of_the_schedule():
    located = {at.shard.sample_ids[at.index]: [at] for at in locations([10, 20, 30, 40] * 5)}
    steps = list(
        plan_steps(Round(3, 1, 1, sorted(located), 0.25, 0.5), located, TrainSettings(batch_tokens=64))
    )
    assert [step.start for step in steps] == [0.25, *(step.stop for step in steps[:-1])]
    assert steps[-1].stop == pytest.approx(0.5)


def test_the_learning_rate_rises_and_falls():
    train = TrainSettings(lr=2, warmup=0.2)
    assert [learning_rate(train, 64, at) for at in (0.1, 0.2, 0.6, 1)] == pytest.approx([1, 2, 1, 0])


@pytest.mark.parametrize(
    ("optimizer", "width", "peak"), [("muon", 576, 4.2e-3), ("muon", 7168, 1.2e-3), ("adamw", 7168, 7e-5)]
)
def test_the_default_learning_rate_falls_with_the_width(optimizer, width, peak):
    train = TrainSettings(optimizer=optimizer)
    assert learning_rate(train, width, train.warmup) == pytest.approx(peak, rel=0.02)
