"""Kimi-K2.5's presets, judged from a machine that has neither the cards nor the weights."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from eagle3pipe.preflight.findings import worth_reading
from flows.config import load_settings
from tests import tiny
from tests.preflight.bench import checks_for

NVFP4 = {"config.json": "nvfp4_config.json", "hf_quant_config.json": "nvfp4_hf_quant_config.json"}
FILES = {"kimi_k25": {"config.json": "int4_config.json"}, "kimi_k25_nvfp4": NVFP4}


@pytest.fixture
def judge(bench):
    def judge(preset, *overrides, remaining=("extract",)):
        for name, source in FILES[preset].items():
            shutil.copy(tiny.SHARED / "kimi" / source, bench.model / name)
        index = {"weight_map": {"norm.weight": "absent.safetensors"}, "metadata": {"total_size": 595 * 10**9}}
        bench.edit_json("model.safetensors.index.json", **index)
        places = [f"model.path={bench.model}", f"data.path={bench.data}", f"run.dir={bench.folder / 'run'}"]
        elsewhere = ["hardware=sm120x8", "until=preflight", "engine.python=/no/python"]
        no_hub = "evaluate.baseline=null"
        settings = load_settings([f"+model={preset}", *places, *elsewhere, no_hub, *overrides])
        return {check.id: check for check in checks_for(settings, remaining)}

    return judge


@tiny.needs_shared
def test_nvfp4_is_warned_of_its_fp8_cache_although_vllm_is_absent(judge):
    checks = judge("kimi_k25_nvfp4")
    assert (checks["kv_cache"].status, checks["vllm"].status) == ("warn", "skip")
    for words in (
        "config.json: quantization_config.kv_cache_scheme",
        "hf_quant_config.json: quantization.kv_cache_quant_algo",
        "--kv-cache-dtype bfloat16",
    ):
        assert words in checks["kv_cache"].message


@tiny.needs_shared
def test_int4_fits_the_eight_cards(judge):
    checks = judge("kimi_k25", remaining=["extract", "train"])
    assert {checks[id].status for id in ("kv_cache", "tensor_parallel", "gpus", "memory", "draft")} == {
        "pass"
    }
    assert {checks[id].status for id in ("driver", "kernels", "all_reduce", "train_step")} == {"skip"}
    assert "853.3 million parameters (624.0 million trained" in checks["draft"].message
    assert "1 model load of about 19 min" in checks["plan"].message
    assert "lightseekorg/kimi-k2.5-eagle3-mla. To start from that one" in checks["plan"].message


@tiny.needs_shared
@pytest.mark.parametrize("preset", FILES)
def test_config_json_alone_gives_a_rough_plan(bench, preset):
    folder = bench.folder / "config-only"
    folder.mkdir()
    shutil.copy(tiny.SHARED / "kimi" / FILES[preset]["config.json"], folder / "config.json")
    places = [f"model.path={folder}", "data.path=./absent.jsonl", f"run.dir={bench.folder / 'run'}"]
    elsewhere = ["hardware=sm120x8", "until=preflight", "engine.python=/no/python", "evaluate.baseline=null"]
    settings = load_settings([f"+model={preset}", *places, *elsewhere])
    checks = {check.id: check for check in checks_for(settings, ["prepare", "extract", "train"])}
    assert {id for id, check in checks.items() if check.status == "fail"} == {"weights", "tokenizer", "data"}
    for words in (
        "it assumes data.max_samples=20000 prompts of 128 tokens",
        "from config.json: 593.9 GB",  # the real files have 595 GB
        "19,488 training samples: about 42,400,000 tokens and 2.4 TB of shards",
        "7,900 tokens/s of prefill",  # as is reported of these cards
    ):
        assert words in checks["plan"].message
    assert "2.5 TB for shards" in checks["disk"].message
    assert checks["disk"] in worth_reading(list(checks.values()))


@tiny.needs_shared
def test_the_recipes_long_samples_fit_the_eight_cards(judge):
    checks = judge(
        "kimi_k25",
        "+recipe=finetune",
        "data.general_share=0",
        "train.finetune=false",
        remaining=["extract", "train"],
    )
    assert {checks[id].status for id in ("length", "kv_cache", "gpus", "memory", "draft")} == {"pass"}
    assert "3 sequences of 32,768" in checks["memory"].message
    assert "train.batch_tokens=262144 is large for this data" in checks["plan"].message


@tiny.needs_shared
@pytest.mark.parametrize(
    ("override", "id", "words"),
    [
        ("engine.tensor_parallel_size=6", "tensor_parallel", "Use 1, 2, 4 or 8"),
        ("engine.tensor_parallel_size=4", "memory", "too much"),
        ("data.max_length=262144", "memory", "33.5 GB for the attention cache and states"),
    ],
)
def test_what_the_cards_cannot_do_is_refused(judge, override, id, words):
    check = judge("kimi_k25", override)[id]
    assert (check.status, words in f"{check.message} {check.fix}") == ("fail", True), check


def test_without_gpus_and_model_the_command_refuses_with_a_report(bench, prefect):
    run = bench.folder / "run"
    command = [sys.executable, "-m", "flows.train", "+model=kimi_k25", f"run.dir={run}"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(bench.folder / "hub")}
    ended = subprocess.run(command, env=os.environ | offline, capture_output=True, text=True)
    assert ended.returncode == 2, ended.stderr
    assert "Traceback" not in ended.stdout + ended.stderr
    assert "The run goes on without its baseline." in ended.stdout + ended.stderr
    assert "vLLM needs 8 GPUs, and finds none.\nFix: Run it where the GPUs are" in ended.stderr
    checks = json.loads((run / "preflight.json").read_text())["checks"]
    assert {"model", "gpus", "data"} <= {check["id"] for check in checks if check["status"] == "fail"}
    assert not (run / "loads").exists()
