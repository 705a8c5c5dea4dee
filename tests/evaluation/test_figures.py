import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eagle3pipe.drafts.acceptance import before_loop, depths_of, drafts_in
from eagle3pipe.evaluation.figures import (
    Replayed,
    by_source,
    load_replayed,
    paired,
    readable_example,
    save_replayed,
    summarise,
)
from eagle3pipe.evaluation.speed import can_speed_up, speed_of, step_cost
from eagle3pipe.system.errors import Refusal
from flows.config import load_settings


def answer(sample_id, depths, prompt=1, kept=None):
    return Replayed(str(sample_id), prompt, depths, kept or len(depths) + 1)


@pytest.mark.parametrize(
    ("text", "runs", "marks"),
    [
        ("a", [], "."),
        ("ab", [1], ".+"),
        ("abcd", [2], ".++."),
        ("abcde", [2, 0], ".++.."),
        ("axbc", [0, 2], "..++"),
    ],
)
def test_the_first_token_is_not_drafted_and_the_last_may_be(text, runs, marks):
    tokens = list(text.encode())
    depths = depths_of(tokens, np.array([list(b"bc")] * len(tokens)))
    assert [accepted for _, accepted in drafts_in(depths, 2)] == runs
    example = readable_example(([], tokens), answer("a", depths), 2, lambda ids: bytes(ids).decode())
    assert [accepted for _, accepted in example["answer"]] == [mark == "+" for mark in marks]


def test_positions_are_shares_of_all_drafts():
    figures = summarise([answer("a", [0, 3, 9, 9, 9, 1]), answer("b", [0])], 3)
    assert figures["acceptance_by_position"] == [0.5, 0.25, 0.25]
    assert (figures["acceptance_length"], figures["tokens"]) == (2, 9)
    with pytest.raises(Refusal, match="nothing to draft"):
        summarise([answer("a", [])], 3)


def test_intervals_are_as_wide_as_the_number_of_samples_says():
    """Half the samples are always accepted once and half never: a fair coin, thrown 100 times."""
    answers = [answer(number, [number % 2] * 30 * (1 + number % 2)) for number in range(100)]
    figures = summarise(answers, 2)
    first, second = figures["confidence_interval_by_position"]
    assert (first, second) == (pytest.approx([0.4, 0.6], abs=0.015), [0, 0])
    assert figures["confidence_interval"] == pytest.approx([1.4, 1.6], abs=0.015)
    assert summarise(answers[:1], 2)["confidence_interval"] == [1, 3]


@pytest.mark.parametrize("prompts", [2, 5, 8])
def test_the_interval_of_few_prompts_still_holds_the_truth_and_names_few_false_winners(prompts):
    dice, trials, held, winners = np.random.default_rng(0), 150, 0, 0
    for _ in range(trials):
        ours, theirs = (
            [answer(n, dice.binomial(1, dice.uniform(0.45, 0.55), 60).tolist()) for n in range(prompts)]
            for _ in range(2)
        )
        low, high = by_source(ours, dict.fromkeys("01234567", "all"), 1)["all"]["confidence_interval"]
        held += low < 1.5 < high
        winners += np.prod(paired(ours, theirs, 1)["difference_interval"]) > 0
    assert held > 0.9 * trials and winners < 0.1 * trials


def test_each_group_has_its_own_length_and_count():
    answers = [
        answer("a", [0] * 10, prompt=122),
        answer("b", [7] * 8, prompt=600),
        answer("c", [7] * 8, prompt=600),
    ]
    figures = summarise(answers, 3)

    def brief(groups):
        return [
            (name, each["acceptance_length"], each["samples"], each["drafts"])
            for name, each in groups.items()
        ]

    assert brief(figures["by_context_length"]) == [
        ("0-127", 1, 1, 5),
        ("128-255", 1, 1, 5),
        ("512-1023", 4, 2, 4),
    ]
    assert brief(by_source(answers, {"a": "chat", "b": "code", "c": "code"}, 3)) == [
        ("code", 4, 2, 4),
        ("chat", 1, 1, 10),
    ]
    by_count = figures["by_draft_tokens"]
    assert (
        list(by_count) == list("1234567")
        and by_count["3"]["acceptance_length"] == figures["acceptance_length"]
    )
    assert (by_count["1"]["drafts"], by_count["7"]["acceptance_length"]) == (18, 1 + 14 / 12)


@given(st.integers(0, 200), st.integers(1, 60), st.integers(0, 300))
def test_a_loop_is_found_once_it_is_long_and_has_come_round_three_times(start, period, length):
    tokens = [*range(1000, 1000 + start), *(n % period for n in range(length))]
    loops = length >= max(3 * period, 48)
    assert before_loop(tokens) == (start + period + 1 if loops else len(tokens))
    assert before_loop([*tokens, 999]) == len(tokens) + 1  # it came to an end by itself


def test_loops_are_reported_apart_and_flatter_nothing(tmp_path):
    answers = [answer("a", [0] * 10), answer("b", [0] * 10 + [7] * 400, kept=11)]
    save_replayed(tmp_path / "depths.json", answers)
    figures = summarise(load_replayed(tmp_path / "depths.json"), 3)
    assert (figures["acceptance_length"], figures["samples"], figures["tokens"]) == (1, 2, 22)
    assert figures["looping"] == {"answers": 1, "tokens": 400, "acceptance_length": 4}


def test_pairing_shows_a_small_steady_lead_that_the_two_intervals_hide():
    theirs = [answer(number, [number % 3] * 60) for number in range(30)]
    ours = [answer(each.sample_id, [3, *each.depths[1:]]) for each in reversed(theirs)]
    lead = paired(ours, theirs, 3)
    assert 0 < lead["difference_interval"][0] < lead["difference"] < lead["difference_interval"][1]
    assert summarise(ours, 3)["confidence_interval"][0] < summarise(theirs, 3)["acceptance_length"]
    assert paired(theirs, theirs, 3) == {"difference": 0, "difference_interval": [0, 0], "samples": 30}
    assert paired(ours, theirs[:3], 3)["difference_interval"] == [-3, 3]


def with_lengths(*lengths):
    by_count = {str(count): {"acceptance_length": each} for count, each in enumerate(lengths, 1)}
    return {"draft_tokens": 3, "acceptance_length": lengths[2], "by_draft_tokens": by_count}


@pytest.mark.parametrize("overrides", [["+model=kimi_k25"], ["+model=smollm2_135m", "hardware=sm120x8"]])
def test_on_the_presets_cards_a_weak_draft_slows_batches_and_a_good_one_does_not(overrides, tmp_path):
    costs = load_settings([*overrides, f"run.dir={tmp_path}"]).hardware.step_costs
    weak = speed_of(with_lengths(1.33, 1.43, 1.46, 1.47, 1.47, 1.47, 1.47), costs)
    assert weak["estimate"] and weak["by_streams"]["32"]["speedup"] == pytest.approx(1.46 / 1.9)
    assert [row["recommended_draft_tokens"] for row in weak["by_streams"].values()] == [1, None, None]
    good = speed_of(with_lengths(1.83, 2.43, 2.88, 3.24, 3.46, 3.62, 3.71), costs)
    assert [row["recommended_draft_tokens"] for row in good["by_streams"].values()] == [4, 2, 2]
    assert speed_of(with_lengths(1, 1, 1), {}) is None


def test_a_draft_must_pay_for_its_own_step_also_where_the_costs_are_unknown():
    weak, fair = with_lengths(1.06, 1.07, 1.07), with_lengths(1.33, 1.43, 1.46)
    assert not can_speed_up(weak, None) and can_speed_up(fair, None)
    assert can_speed_up(weak, {1: {3: 1.0}}) and not can_speed_up(fair, {1: {1: 1.5}})


def test_measured_rates_replace_the_estimate():
    rates = {"8": {"tokens_per_second": 150, "tokens_per_second_without_draft": 100}}
    speed = speed_of(with_lengths(1.5, 2, 2.4, 2.5) | {"served": {"by_streams": rates}}, {1: {3: 9}})
    row = speed["by_streams"]["8"]
    assert (speed["estimate"], row["speedup"], row["step_cost"]) == (
        False,
        pytest.approx(1.5),
        pytest.approx(1.6),
    )
    assert (row["recommended_draft_tokens"], step_cost({3: 1.6}, 6), step_cost({3: 0.9}, 6)) == (
        3,
        pytest.approx(2.2),
        0.9,
    )
