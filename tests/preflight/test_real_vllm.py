"""The checks of vLLM, on real releases."""

import pytest

from eagle3pipe.engine.installed import TESTED
from tests.vllm.environment import ENVIRONMENT, INSIDE, needs_vllm

pytestmark = [pytest.mark.vllm, needs_vllm]


@pytest.fixture
def job(bench):
    bench.remaining = ["extract"]
    return bench.set(engine__backend="vllm", engine__python=str(ENVIRONMENT))


def test_a_value_that_only_vllms_configuration_rejects_is_caught(job):
    connector = '{"kv_connector": "CpuConnector", "kv_connector_module_path": "cpu_connector"}'
    job.set(engine__args=["--kv-transfer-config", connector, "--max-model-len", "5000"])
    checks = job.set(engine__env={"PYTHONPATH": str(INSIDE), "HF_HUB_OFFLINE": "1"}).run()
    assert [id for id, check in checks.items() if check.status != "pass"] == ["vllm_args"]
    assert "max_model_len (5000) is greater" in checks["vllm_args"].message
    assert "The calls of cpu_connector fit" in checks["vllm_api"].message


@pytest.mark.parametrize(
    ("architecture", "status"),
    [("KimiK25ForConditionalGeneration", "pass"), ("Qwen3ForCausalLM", "pass"), ("GPT2LMHeadModel", "fail")],
)
def test_the_official_source_is_read_for_eagle3_support(job, architecture, status):
    job.edit_json("config.json", architectures=[architecture])
    # A reserved argument is refused before vLLM is imported, which would take many seconds.
    job.set(engine__env__PYTHONPATH=str(ENVIRONMENT / "official"), engine__args=["--port=1"])
    checks = job.run()
    assert (checks["vllm"].status, TESTED in checks["vllm"].message) == ("pass", True)
    assert checks["eagle3"].status == status, checks["eagle3"]
