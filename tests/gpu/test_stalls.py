"""A real vLLM under a short timeouts.stall: its load is left alone, and its hang is not."""

import signal

import psutil
import pytest

from eagle3pipe.engine.client import healthy
from eagle3pipe.engine.registry import list_engines
from eagle3pipe.store.record import loads_of
from eagle3pipe.system.errors import Stalled
from tests import tiny
from tests.gpu.cards import ONE_CARD, needs_gpu_and_vllm
from tests.pipeline.runs import Job, once_extracted
from tests.vllm.tiny_kimi import build_kimi, save_kimi

pytestmark = needs_gpu_and_vllm


@pytest.mark.parametrize(
    "limit", ["timeouts.stall=30", "engine.request_timeout=60"], ids=["stall", "timeout"]
)
def test_a_vllm_whose_core_hangs_behind_a_healthy_server_is_ended_and_loaded_again(tmp_path, limit):
    save_kimi(tmp_path / "model", build_kimi().bfloat16())
    job = Job(
        tmp_path / "run",
        f"model.path={tmp_path / 'model'}",
        f"data.path={tiny.save_conversations(tmp_path / 'data.jsonl', 400)}",
        *("model.trust_remote_code=true", "engine.backend=vllm", *ONE_CARD, "until=extract"),
        "engine.flags.enforce_eager=true",
    )

    def suspend_the_core():
        [engine] = list_engines()
        for child in psutil.Process(engine.pid).children():
            child.send_signal(signal.SIGSTOP)
        assert healthy(engine.url)

    stalled = pytest.raises(Stalled, match=r"while extracting.*is suspended|answers /health, but no request")
    with stalled as stall, once_extracted(100, suspend_the_core):
        job.run(limit)
    print(stall.value)
    assert not list_engines()
    assert job.run(limit) == ["extract"] and len(loads_of(job.folder)) == 2
    job.assert_each_sample_is_stored_once()
