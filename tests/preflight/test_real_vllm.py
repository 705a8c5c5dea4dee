"""The checks of vLLM, on real releases."""

import pytest

from eagle3pipe.engine.installed import TESTED
from eagle3pipe.preflight.checks.vllm import check_vllm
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
    assert " fit vLLM" in checks["vllm_api"].message


@pytest.mark.parametrize(
    ("architecture", "status"),
    [("KimiK25ForConditionalGeneration", "pass"), ("GPT2LMHeadModel", "fail")],
)
def test_vllms_registry_is_asked_for_eagle3_support(job, architecture, status):
    job.edit_json("config.json", architectures=[architecture])
    # A reserved argument is refused at once, so that vLLM is imported only for `eagle3`.
    check = job.set(engine__args=["--port=1"]).run()["eagle3"]
    assert check.status == status, check


def test_the_official_source_has_what_is_needed(job):
    check = check_vllm(job.set(engine__env__PYTHONPATH=str(ENVIRONMENT / "official")).context())
    assert (check.status, TESTED in check.message) == ("pass", True)
