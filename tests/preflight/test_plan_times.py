"""The plan's times, who is to write the answers, and the rates that a folder has measured."""

import pytest

from eagle3pipe.engine.launch import answering_launch
from eagle3pipe.engine.registry import registered
from eagle3pipe.plan.estimate import estimate
from eagle3pipe.preflight.checks.plan import answers_first, check_plan, rates_of, workload_of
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


def plan_of(bench, **changes):
    return check_plan(bench.set(**changes).context()).message


def times(bench, **changes):
    context = bench.set(**changes).context()
    return estimate(workload_of(context), rates_of(context), context.settings)


def report(bench, label, seconds, samples=50, **counts):
    with timing_servers(Settings(**bench.settings)), progress.track(label, samples, "samples") as work:
        work.started -= seconds
        work.counts.update(counts)
        work.advance(samples)


def test_a_large_run_answers_first_and_the_plan_counts_that_load(job):
    small = plan_of(job)
    assert "1 model load " in small and "plain server" not in small
    tiny.save_conversations(job.data, 1500)
    large = plan_of(job, data__max_length=4096, data__max_new_tokens=4000)
    assert "2 model loads" in large and "A plain server answers first" in large
    assert answers_first(job.context())


def test_the_states_share_of_a_scarce_cache_slows_one_pass(job):
    def slowdown(**flags):
        job.set(engine__flags=flags)
        one_pass, plain = (times(job, engine__answer_first=first).generation for first in (False, True))
        return one_pass / plain

    assert slowdown() == pytest.approx(1.45, rel=0.05)
    assert slowdown(kv_cache_memory_bytes="2M") > 1.6


def test_a_loaded_model_decides(job):
    with resident(job):
        assert not answers_first(job.context()) and times(job).loading == 0
    for each in registered():
        each.stop()
    with resident(job, answering_launch):
        assert answers_first(job.context()) and "1 model load " in plan_of(job)


def test_answers_from_a_running_server_are_no_downtime(job):
    own = times(job, preflight__decode_rate=2, engine__answer_first=False)
    theirs = times(job, engine__answer_urls=SERVER)
    assert own.downtime == own.total and theirs.generation == pytest.approx(own.generation)
    assert theirs.prefill == pytest.approx(100 * 128 / 20) and theirs.prefill > own.prefill
    assert theirs.downtime == pytest.approx(30 + theirs.prefill + theirs.training, abs=0.1)
    assert "Downtime, while the run has the GPUs: 11 min." in plan_of(job)


def test_max_steps_under_a_budget_ends_the_extraction_early(job):
    job.set(shards__disk_budget=(10 + 31) * 128 * 512, train__batch_tokens=128)
    whole, cut = times(job), times(job, train__max_steps=5)
    assert (whole.forecast.rounds, cut.forecast.rounds) == (6, 1)
    # Of 100 samples: the 10 held out, the 5 that are trained on, and at most a budget of 41 beyond them.
    assert cut.generation == pytest.approx(0.56 * whole.generation)


def test_a_later_epoch_prefills_only_the_shards_that_are_gone(job):
    whole = times(job, engine__answer_first=True).prefill
    job.set(shards__disk_budget=(10 + 71) * 128 * 512)  # an epoch's rounds have 70 and 20 samples
    assert times(job).prefill - whole == pytest.approx(70 * 128 / 20, rel=0.03)


def test_measured_rates_replace_the_guesses_but_not_the_users(job):
    job.set(preflight__prefill_rate=None, engine__answer_first=False)
    write_json(job.folder / "run/rates.json", {"samples": 50, "seconds": 400})  # of an earlier release
    assert "measured" not in plan_of(job)
    report(job, "extract", 100, read=30_000)
    report(job, "extract", 210, read=3000, written=8000)
    report(job, "load", 200, loads=1)
    report(job, "load", 5)  # it failed
    plan = plan_of(job)
    assert "measured 300 tokens/s of prefill and 40 of generation" in plan and "load of about 3 min" in plan
    report(job, "answer", 100, written=9000)
    assert "300 tokens/s of prefill and 90 of generation" in plan_of(job, engine__answer_first=True)
    assert seconds_per_sample(job.folder / "run") == pytest.approx(710 / 150 + 100 / 50, rel=0.01)
    assert "assuming 7 tokens/s of generation" in plan_of(job, preflight__decode_rate=7)
    job.set(preflight__decode_rate=None, engine__concurrency=2, engine__answer_first=False)
    assert "measured" not in plan_of(job)
    report(job, "extract", 100, read=30_000)
    report(job, "extract", 150, read=30_000, written=5)  # one answer among kept ones
    assert "measured 300 tokens/s of prefill, and assuming" in plan_of(job)
    report(job.set(engine__answer_urls=SERVER), "answer", 100, written=1200)
    assert "measured 300 tokens/s of prefill and 12 of generation" in plan_of(job)
