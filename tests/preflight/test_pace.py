"""The plan's times, who is to write the answers, and the rates that a folder has measured."""

import re

import pytest

from eagle3pipe.engine.registry import registered
from eagle3pipe.engine.vllm import answering_launch
from eagle3pipe.pipeline.artifacts import Artifacts
from eagle3pipe.pipeline.preflighting import case_of
from eagle3pipe.preflight.pace import Outlook, answers_first
from eagle3pipe.preflight.plan import check_plan
from eagle3pipe.settings import Settings
from eagle3pipe.store.rates import seconds_per_sample, timing_servers
from eagle3pipe.system import progress
from eagle3pipe.system.files import write_json
from tests import tiny
from tests.preflight.test_runner import resident

SERVER = ["http://127.0.0.1:1"]  # the plan asks no server


@pytest.fixture
def job(bench):
    """90 training samples and 10 held out, each of which may grow to 128 tokens."""
    tiny.save_conversations(bench.data, 100)
    bench.vllm().set(data__held_out=0.1, data__max_new_tokens=128, train__epochs=2)
    bench.remaining = ["prepare", "fetch", "extract", "train"]
    return bench.set(preflight__prefill_rate=20)


def case(bench, **changes):
    return case_of(Artifacts(Settings(**bench.set(**changes).settings)), bench.remaining)


def times(bench, **changes):
    outlook = Outlook(case(bench, **changes))
    return outlook.times(outlook.way, outlook.speeds(outlook.way))


def report(bench, label, seconds, samples=50, **counts):
    with timing_servers(Settings(**bench.settings)), progress.track(label, samples, "samples") as work:
        work.started -= seconds
        work.counts.update(counts)
        work.advance(samples)


def test_answering_first_is_chosen_where_it_pays_for_its_load(job):
    assert answers_first(case(job))  # for its quicker steps alone
    assert not answers_first(case(job, preflight__prefill_rate=500))  # the cache holds all either way
    scarce = {"kv_cache_memory_bytes": "2M"}
    assert answers_first(case(job, engine__flags=scarce))
    plan = check_plan(case(job)).message
    assert "2 model loads" in plan and "A plain server answers first" in plan
    other = re.search(r"answer_first=false\) would take (.*)\.", plan)[1]
    forced = check_plan(case(job, engine__answer_first=False)).message
    assert f"{other} in total" in forced and "1 model load " in forced
    assert not answers_first(case(job, engine__answer_first="auto", preflight__prefill_rate=50_000))
    assert answers_first(case(job, engine__answer_first=True))


@pytest.mark.parametrize(
    "setting",
    [{"engine__urls": SERVER}, {"engine__answer_urls": SERVER}, {"engine__backend": "transformers"}],
)
def test_only_a_vllm_of_our_own_answers_first(job, setting):
    assert not answers_first(case(job, engine__answer_first=True, **setting))


def test_a_loaded_model_decides(job):
    with resident(job.set(engine__flags={"kv_cache_memory_bytes": "2M"})):
        assert not answers_first(case(job)) and times(job).loading == 0
    for each in registered():
        each.stop()
    with resident(job.set(preflight__prefill_rate=50_000), answering_launch):
        assert answers_first(case(job)) and "1 model load " in check_plan(case(job)).message


def test_answers_that_training_never_reaches_are_not_written_first(job):
    tiny.save_conversations(job.data, 2000)
    job.set(engine__flags={"kv_cache_memory_bytes": "2M"}, data__held_out=0.001, shards__disk_budget="5MB")
    assert answers_first(case(job)) and not answers_first(case(job, train__max_steps=1))


def test_answers_from_a_running_server_are_no_downtime(job):
    own = times(job, preflight__decode_rate=2, engine__answer_first=False)
    theirs = times(job, engine__answer_urls=SERVER)
    assert own.downtime == own.total and theirs.generation == pytest.approx(own.generation)
    assert theirs.prefill == pytest.approx(100 * 128 / 20) and theirs.prefill > own.prefill
    assert theirs.downtime == pytest.approx(30 + theirs.prefill + theirs.training, abs=0.1)
    assert "Downtime, while the run has the GPUs: 11 min." in check_plan(case(job)).message


@pytest.mark.parametrize("budget", [None, "10MB", "70MB"])  # the last holds only the present samples
def test_the_samples_that_a_day_buys_add_a_day(job, budget):
    tiny.save_conversations(job.data, 6000)
    job.set(preflight__decode_rate=10, engine__answer_first=False, shards__disk_budget=budget)
    job.set(
        data__max_samples=1000, data__max_held_out=10, preflight__prefill_rate=10, preflight__decode_rate=5
    )
    before, plan = times(job), check_plan(case(job)).message
    more = int(re.search(r"buy about ([\d,]+) more samples", plan)[1].replace(",", ""))
    assert ("more of shards" in plan) == (budget is None)
    within, beyond = (times(job, data__max_samples=1000 + count) for count in (more, more * 11 // 10))
    assert within.downtime <= before.downtime + 86_400 < beyond.downtime


def test_a_later_epoch_prefills_only_the_shards_that_are_gone(job):
    whole = times(job, engine__answer_first=True).prefill
    job.set(shards__disk_budget=(10 + 71) * 128 * 512)  # an epoch's rounds have 70 and 20 samples
    assert times(job).prefill - whole == pytest.approx(70 * 128 / 20, rel=0.03)


def test_measured_rates_replace_the_guesses_but_not_the_users(job):
    job.set(preflight__prefill_rate=None, engine__answer_first=False)
    write_json(job.folder / "run/rates.json", {"samples": 50, "seconds": 400})  # of an earlier release
    assert "measured" not in check_plan(case(job)).message
    report(job, "extract", 100, read=30_000)
    report(job, "extract", 210, read=3000, written=8000)
    report(job, "load", 200, loads=1)
    report(job, "load", 5)  # it failed
    plan = check_plan(case(job)).message
    assert "measured 300 tokens/s of prefill and 40 of generation" in plan and "load of about 3 min" in plan
    report(job, "answer", 100, written=9000)
    assert (
        "300 tokens/s of prefill and 90 of generation"
        in check_plan(case(job, engine__answer_first=True)).message
    )
    assert seconds_per_sample(job.folder / "run") == pytest.approx(710 / 150 + 100 / 50, rel=0.01)
    assert "assuming 7 tokens/s of generation" in check_plan(case(job, preflight__decode_rate=7)).message
    job.set(preflight__decode_rate=None, engine__concurrency=2, engine__answer_first=False)
    assert "measured" not in check_plan(case(job)).message
    report(job, "extract", 100, read=30_000)
    report(job, "extract", 150, read=30_000, written=5)  # one answer among kept ones
    assert "measured 300 tokens/s of prefill, and assuming" in check_plan(case(job)).message
    report(job.set(engine__answer_urls=SERVER), "answer", 100, written=1200)
    assert "measured 300 tokens/s of prefill and 12 of generation" in check_plan(case(job)).message
