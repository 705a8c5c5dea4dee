"""The estimate alone, on workloads that no run folder holds."""

from dataclasses import replace

import pytest

from eagle3pipe.plan.estimate import ANSWER_FIRST_TOKENS, Forecast, estimate, forecast_rounds, generation_mode
from eagle3pipe.plan.rates import Rate, Rates
from eagle3pipe.plan.workload import SplitSize, Workload
from eagle3pipe.settings import Settings

RATES = Rates(prefill=Rate(100), decode=Rate(10), training=Rate(1000), load_seconds=60)
SERVER = ["http://127.0.0.1:1"]  # the plan asks no server


def settings_with(**sections):
    return Settings(model={"path": "some/model"}, **sections)


def workload_of(samples, given, written=0, token_bytes=100, **progress):
    training = SplitSize(samples, samples, given, written, token_bytes=token_bytes)
    return Workload(training, SplitSize(), frozenset({"extract", "train"}), **progress)


@pytest.mark.parametrize(
    ("engine", "loads", "prefill", "downtime"),
    [
        ({"answer_first": False}, 1, 10, 60 + 900 + 10 + 40),
        ({"answer_first": True}, 2, 100, 120 + 900 + 100 + 40),
        ({"answer_urls": SERVER}, 1, 100, 60 + 100 + 40),
        ({"urls": SERVER}, 0, 10, 900 + 10 + 40),
    ],
)
def test_the_times_follow_from_who_writes_the_answers(engine, loads, prefill, downtime):
    found = estimate(workload_of(100, 10, 90), RATES, settings_with(engine={"backend": "vllm"} | engine))
    assert (found.loads, found.generation, found.prefill, found.downtime) == (loads, 900, prefill, downtime)


def test_a_plain_server_answers_first_from_the_threshold_on():
    settings = settings_with(engine={"backend": "vllm"})
    enough = workload_of(ANSWER_FIRST_TOKENS // 1000, 100, 1000)
    assert generation_mode(enough, settings) == "plain"
    assert generation_mode(workload_of(ANSWER_FIRST_TOKENS // 1000, 100, 999), settings) == "one_pass"
    half_answered = replace(enough, training=replace(enough.training, reused=0.5))
    assert generation_mode(half_answered, settings) == "one_pass"


@pytest.mark.parametrize(
    ("answer_first", "loaded", "mode"),
    [
        ("auto", {"engine_is_loaded": True}, "one_pass"),
        ("auto", {"plain_server_is_loaded": True}, "plain"),
        (False, {"plain_server_is_loaded": True}, "one_pass"),
        (True, {"engine_is_loaded": True}, "plain"),
    ],
)
@pytest.mark.parametrize("samples", [10, 10**6])
def test_the_setting_or_a_loaded_model_decides_whatever_the_size(samples, answer_first, loaded, mode):
    settings = settings_with(engine={"backend": "vllm", "answer_first": answer_first})
    assert generation_mode(workload_of(samples, 100, 1000, **loaded), settings) == mode


@pytest.mark.parametrize("engine", [{"urls": SERVER}, {"answer_urls": SERVER}, {"backend": "transformers"}])
def test_only_a_vllm_of_our_own_answers_first(engine):
    settings = settings_with(engine={"backend": "vllm", "answer_first": True} | engine)
    assert generation_mode(workload_of(10**6, 100, 1000), settings) != "plain"


@pytest.mark.parametrize(("max_steps", "mode"), [(None, "plain"), (1, "one_pass")])
def test_answers_that_training_never_reaches_are_not_written_first(max_steps, mode):
    sections = {"engine": {"backend": "vllm"}, "shards": {"disk_budget": "1GB"}}
    settings = settings_with(**sections, train={"max_steps": max_steps})
    assert generation_mode(workload_of(10**5, 100, 1000), settings) == mode


@pytest.mark.parametrize(
    ("samples", "budget", "placement", "train", "trained", "expected"),
    [
        (9, 1010, "alternate", {"epochs": 4}, 0, Forecast(1, 1, 1)),
        (30, 1020, "alternate", {"epochs": 1}, 0, Forecast(3, 3, 3)),
        (30, 1020, "alternate", {"epochs": 2}, 0, Forecast(6, 6, 5)),
        (30, 1020, "alternate", {"epochs": 2}, 4, Forecast(6, 2, 2)),
        (30, 1020, "alternate", {"epochs": 2, "max_steps": 6, "batch_tokens": 8}, 0, Forecast(3, 3, 3)),
        (30, 1040, "together", {"epochs": 1}, 0, Forecast(6, 6, 6)),
        (30, 99, "alternate", {"epochs": 1}, 0, None),
    ],
)
def test_the_forecast_counts_rounds_and_visits(samples, budget, placement, train, trained, expected):
    """Each sample stores the states of one token, in 100 bytes."""
    settings = settings_with(shards={"disk_budget": budget, "placement": placement}, train=train)
    assert forecast_rounds(workload_of(samples, 2, rounds_trained=trained), settings) == expected


def test_the_forecast_of_six_billion_tokens_agrees_with_arithmetic():
    settings = settings_with(shards={"disk_budget": "8TB"}, train={"epochs": 10})
    found = forecast_rounds(workload_of(3_000_000, 2001, token_bytes=57344), settings)
    assert found.rounds == pytest.approx(10 * 344 / 8, rel=0.03)
