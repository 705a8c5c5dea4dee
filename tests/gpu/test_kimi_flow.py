"""The Kimi command on a small Kimi in bfloat16: official vLLM, its stock connector, and CUDA graphs.

It runs once, and each test looks at one side of it.
"""

import re
import sys
from types import SimpleNamespace

import pytest

from eagle3pipe.engine.registry import list_engines
from eagle3pipe.manage.status import run_status
from eagle3pipe.pipeline.artifacts import Artifacts
from eagle3pipe.system.files import read_json
from flows.config import load_settings
from tests.conftest import at_home
from tests.gpu.cards import needs_gpu_and_vllm, preemptions
from tests.gpu.small_job import CRAMPED, SAMPLES, assert_states_are_transformers, small_job
from tests.vllm.story import finish, kill_during_extraction

pytestmark = needs_gpu_and_vllm


@pytest.fixture(scope="module")
def story(tmp_path_factory, prefect):
    """Killed during extraction, and repeated."""
    folder = tmp_path_factory.mktemp("kimi")
    overrides = small_job(folder)
    story = SimpleNamespace(folder=folder, run=folder / "run", home=folder / "home")
    story.command = [sys.executable, "-m", "flows.train", *overrides]
    with at_home(story.home), pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_MODULES_CACHE", str(folder / "modules"))
        kill_during_extraction([*story.command, CRAMPED], story.run, folder / "killed.log")
        story.checks = {each["id"]: each for each in read_json(story.run / "preflight.json")["checks"]}
        story.killed, story.engines_before = run_status(story.run), list_engines()
        finish([*story.command, CRAMPED])
        story.resumed, story.engines_after = run_status(story.run), list_engines()
        story.engine_log = story.engines_after[0].log.read_text()
        story.preemptions = preemptions(story.engines_after[0])
        story.artifacts = Artifacts(load_settings(overrides))
        yield story


def test_preflight_passes_with_both_rehearsals(story):
    wanted = ("head", "driver", "compiler", "train_step", "rehearsal")
    print(*(story.checks[id]["message"] for id in wanted), sep="\n")
    assert {id: story.checks[id]["status"] for id in wanted} == dict.fromkeys(wanted, "pass")
    assert "runs on cuda" in story.checks["train_step"]["message"]


def test_a_killed_run_resumes_with_one_load(story):
    assert 0 < story.killed["samples"] < story.resumed["samples"] == SAMPLES
    assert len(story.engines_before) == 1 and story.engines_after == story.engines_before
    assert story.resumed["engine_loads"] == 1
    assert set(story.resumed["stages"].values()) == {"done"}


def test_the_cache_holds_what_preflight_said(story):
    said = re.search(r"holds about ([\d,]+) tokens", story.checks["memory"]["message"])[1]
    found = re.search(r"KV cache size: ([\d,]+) tokens", story.engine_log)[1]
    print(f"{said} tokens by preflight, {found} by vLLM")
    assert int(said.replace(",", "")) == pytest.approx(int(found.replace(",", "")), rel=0.1)


def test_under_preemption_and_cuda_graphs_the_states_are_those_of_transformers(story):
    assert story.preemptions > 0 and "Capturing CUDA graphs" in story.engine_log
    print(f"{story.preemptions} preemptions")
    print(*re.findall(r"The (?:canary|engine) passed.*", (story.run / "logs/run.log").read_text()), sep="\n")
    assert_states_are_transformers(story.artifacts, SAMPLES)


def test_vllm_serves_the_draft_as_the_replay_predicts(story, monkeypatch):
    monkeypatch.setenv("EAGLE3PIPE_HOME", str(story.home))
    finish([*story.command, "evaluate.serve=true"])
    replayed = read_json(story.run / "evaluation.json")
    served = replayed["served"]
    print(
        "acceptance length served and replayed:", served["acceptance_length"], replayed["acceptance_length"]
    )
    print(served["agreement"], replayed["speed"])
    assert served["agrees"] and served["acceptance_length"] > 1.3
    assert list_engines() == []
