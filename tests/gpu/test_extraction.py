"""Both ways of extracting in the official vLLM, with the requests in flight following its cache."""

import pytest

from eagle3pipe.engine.registry import list_engines
from eagle3pipe.manage.status import run_status
from eagle3pipe.pipeline.run import Run
from eagle3pipe.store.record import hold
from flows.config import load_settings
from tests.gpu.cards import counted, needs_gpu_and_vllm
from tests.gpu.small_job import CRAMPED, SAMPLES, assert_states_are_transformers, small_job

pytestmark = needs_gpu_and_vllm


@pytest.mark.parametrize("answer_first", [False, True], ids=["one_pass", "answer_first"])
def test_the_states_are_those_of_transformers(tmp_path, monkeypatch, answer_first):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    way = [f"engine.answer_first={answer_first}", f"engine.flags.enforce_eager={answer_first}"]
    settings = load_settings([*small_job(tmp_path), *way, CRAMPED, "engine.concurrency=null"])
    with hold(settings.run_dir) as record:
        run = Run(settings, record)
        for stage in ("prepare", "fetch", "extract"):
            run.run_stage(stage)
    [engine] = list_engines()
    generated = counted(engine, "generation_tokens")
    print(f"{counted(engine, 'num_preemptions')} preemptions, {generated} tokens generated while extracting")
    assert run_status(settings.run_dir)["engine_loads"] == 1 + answer_first
    assert (generated < 10 * SAMPLES) == answer_first
    assert counted(engine, "spec_decode_num_draft_tokens") == 0
    assert_states_are_transformers(run.artifacts, SAMPLES)
