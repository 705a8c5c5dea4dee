"""The plan's figures, and the budget that is suggested for a small disk."""

import re
import shutil

import pytest

from eagle3pipe.pipeline.artifacts import Artifacts
from eagle3pipe.pipeline.stages import Prepare
from eagle3pipe.settings import Settings
from eagle3pipe.units import show_bytes
from tests import tiny

BYTES_A_TOKEN = 4 * 64 * 2


@pytest.fixture
def job(bench):
    """90 training samples and 10 held out, each of which may grow to 128 tokens."""
    tiny.save_conversations(bench.data, 100)
    return bench.set(data__held_out=0.1, data__max_new_tokens=128, train__epochs=2)


def leave_free(bench, size):
    real = shutil.disk_usage
    bench.monkeypatch.setattr(shutil, "disk_usage", lambda path: real(path)._replace(free=size))


def test_tokens_bytes_and_rates_are_stated(job):
    checks = job.set(preflight__prefill_rate=20, preflight__decode_rate=20).run()
    plan, tokens = checks["plan"].message, 90 * 128
    assert f"90 training samples: up to {tokens:,} tokens, {show_bytes(tokens * BYTES_A_TOKEN)}" in plan
    assert "1 model load of about 30 s" in plan
    assert "extraction 11 min" in plan  # 12,800 tokens at 20 a second
    assert "assuming 20 tokens/s of prefill and 20 of decoding" in plan
    assert f"{show_bytes(100 * 128 * BYTES_A_TOKEN)} for shards" in checks["disk"].message
    assert "for checkpoints" in checks["disk"].message


@pytest.mark.parametrize(
    ("placement", "words"),
    [("alternate", "take turns: up to 6 rounds.\n6 model loads"), ("together", "12 rounds.\n1 model load ")],
)
def test_the_loads_that_a_budget_costs_are_stated(job, placement, words):
    job.set(shards__disk_budget=(10 + 31) * 128 * BYTES_A_TOKEN, shards__placement=placement)
    assert words in job.run()["plan"].message


def test_the_suggested_budget_passes_and_costs_what_was_said(job):
    tiny.save_conversations(job.data, 2000)
    leave_free(job, 30 * 10**6)
    disk = job.run()["disk"]
    assert disk.status == "fail"
    budget, loads = re.search(r"shards.disk_budget=(\S+) .* (\d+ model loads)", disk.fix).groups()
    checks = job.set(shards__disk_budget=budget).run()
    assert checks["disk"].status == "pass"
    assert loads in checks["plan"].message


def test_prepared_samples_are_counted_without_reading_the_data_again(job):
    artifacts = Artifacts(Settings(**job.set(data__responses="keep").settings))
    Prepare(artifacts).work()
    job.data.unlink()
    job.remaining = ["fetch", "extract", "train"]
    checks = job.run()
    assert f"{len(artifacts.training.ids)} training samples: about" in checks["plan"].message
    assert {"tokenizer", "data"}.isdisjoint(checks)


def test_a_few_prompts_of_ones_own_do_not_count_as_the_most_allowed(job):
    prompts = tiny.save_conversations(job.folder / "prompts.jsonl", 5, seed=1)
    checks = job.set(evaluate__path=str(prompts), shards__disk_budget="1MB").run()
    assert "\n5 evaluation prompts" in checks["plan"].message
    assert checks["disk"].status == "pass"


def test_no_budget_is_suggested_where_none_would_do(job):
    leave_free(job, 10**5)
    disk = job.run()["disk"]
    assert (disk.status, "disk_budget" in disk.fix) == ("fail", False)
