"""Each planted fault is caught by the right check, and fails no other."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from eagle3pipe.preflight.catalogue import CATALOGUE
from eagle3pipe.system.processes import free_port
from tests import tiny
from tests.preflight.bench import fat_binary, write

WEIGHTS, LLAMA = "model.safetensors", "model_executor/models/llama.py"
FACTORY = "distributed/kv_transfer/kv_connector/factory.py"
CONNECTOR = ["--kv-transfer-config", '{"kv_connector_module_path": "absent.connector"}']
STALE_PLUGIN = """
    from vllm.distributed.kv_transfer.kv_connector.factory import ExampleHiddenStatesConnector
    class Ours(ExampleHiddenStatesConnector):
        def __init__(self, config, role):
            super().__init__(config, role)
"""
SM120X8 = {"name": "sm120x8", "gpus": 8, "gpu_memory": "95GiB", "capability": "12.0"}


def huge(bench, size=10**15):
    """A model whose weights, as the run folder remembers them, are that large."""
    bench.run()
    (path,) = (bench.folder / "run/target").glob("*/target.json")
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"path": "some/model", "weight_files": {WEIGHTS: size}})
    )
    weight_map = dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"], WEIGHTS)
    (path.parent / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    shutil.rmtree(bench.model)
    bench.remaining = ["fetch"]


def many_rows(bench):
    tiny.save_conversations(bench.data, 2000)
    bench.edit_json("config.json", max_position_embeddings=10**9).remaining = ["prepare", "extract"]
    bench.set(data__max_length=10**9, data__max_new_tokens=10**9, preflight__waive=["handover"])


def training_only(bench):
    bench.remaining = ["train"]
    return bench


# What is planted, the check and status that must come of it, and words of the report.
FAULTS = {
    "no model folder": (lambda b: shutil.rmtree(b.model), "model", "fail", "not a folder"),
    "no config": (lambda b: (b.model / "config.json").unlink(), "model+kv_cache", "fail", "config.json"),
    "config without a width": (
        lambda b: b.edit_json("config.json", hidden_size=None),
        "model",
        "fail",
        "hidden_size",
    ),
    "broken index": (
        lambda b: (b.model / f"{WEIGHTS}.index.json").write_text("{"),
        "weights",
        "fail",
        "unreadable",
    ),
    "missing weight file": (lambda b: b.index(x="two.safetensors"), "weights", "fail", "two.safetensors"),
    "tensor not in its file": (lambda b: b.index(ghost=WEIGHTS), "weights", "fail", "lacks ghost"),
    "cut weight file": (
        lambda b: os.truncate(b.model / WEIGHTS, 50_000),
        "weights",
        "fail",
        "header promises",
    ),
    "git-lfs pointer": (lambda b: (b.model / WEIGHTS).write_text("version 1"), "weights", "fail", "git-lfs"),
    "download beyond the disk": (huge, "weights", "fail", "HF_HUB_CACHE"),
    "no head": (lambda b: b.edit_weights(lambda t: t.pop("lm_head.weight")), "tensors", "fail", "lm_head"),
    "quantized head": (
        lambda b: b.edit_weights(lambda t: t.update({"lm_head.weight": t["lm_head.weight"].astype("int8")})),
        *("tensors", "fail", "I8"),
    ),
    "layer out of range": (lambda b: b.set(model__layer_ids=[1, 2, 8]), "layers", "fail", "0 to 7"),
    "beyond the context": (lambda b: b.set(data__max_length=5000), "length", "fail", "4096"),
    "heads not divided": (
        lambda b: b.set(engine__tensor_parallel_size=3),
        "tensor_parallel",
        "fail",
        "1 or 2",
    ),
    "draft heads not divided": (lambda b: b.set(draft__heads=5), "draft", "fail", "draft.heads=5"),
    "no warm start": (lambda b: b.set(train__init_from="./nowhere"), "draft", "fail", "nowhere"),
    "FP8 cache on SM120": (lambda b: b.vllm().fp8_mla(), "kv_cache", "warn", "--kv-cache-dtype bfloat16"),
    "FP8 cache forced": (
        lambda b: b.vllm().fp8_mla().set(engine__args=["--kv-cache-dtype=fp8"]),
        *("kv_cache", "fail", "Remove the option"),
    ),
    "FP8 cache and an old vLLM": (
        lambda b: b.vllm("0.18.0").fp8_mla(),
        *("kv_cache", "fail", "0.18.0"),
    ),
    "unreadable quantization file": (
        lambda b: (b.model / "hf_quant_config.json").write_text("{"),
        *("kv_cache", "fail", "hf_quant_config.json"),
    ),
    "missing quantization file": (
        lambda b: b.edit_json("config.json", quantization_config={"quant_method": "modelopt"}),
        *("kv_cache", "warn", "hf_quant_config.json"),
    ),
    "no interpreter": (lambda b: b.vllm().set(engine__python="/no/python"), "vllm", "fail", "not a program"),
    "no extraction method": (
        lambda b: b.vllm().patch_vllm("config/speculative.py", "extract_hidden", "other"),
        *("vllm", "fail", "extract_hidden_states"),
    ),
    "no metrics of drafts": (
        lambda b: b.vllm().serving().patch_vllm("config/observability.py", "per_request", "all"),
        *("vllm", "fail", "per-request metrics"),
    ),
    "no connector": (lambda b: b.vllm().patch_vllm(FACTORY, "HiddenStates", ""), "vllm", "fail", "Connector"),
    "unknown argument": (
        lambda b: b.vllm().set(engine__args=["--fastest"]),
        "vllm_args",
        "fail",
        "--fastest",
    ),
    "reserved argument": (lambda b: b.vllm().set(engine__args=["--port=1"]), "vllm_args", "fail", "--port"),
    "vLLM does not import": (
        lambda b: b.vllm().patch_vllm("__init__.py", "\n", "import absent_kernels"),
        *("vllm_args", "fail", "absent_kernels"),
    ),
    "stale plugin": (lambda b: b.vllm().plugin(STALE_PLUGIN), "vllm_api", "fail", "kv_cache_config"),
    "absent connector": (lambda b: b.vllm().set(engine__args=CONNECTOR), "vllm_api", "fail", "absent"),
    "leftover patch": (
        lambda b: b.vllm().patch_vllm(LLAMA, "True", "1"),
        "vllm_files",
        "warn",
        "llama.py",
    ),
    "added file": (lambda b: write(b.vllm().site, {"vllm/fix.py": ""}), "vllm_files", "warn", "fix.py"),
    "no EAGLE-3": (lambda b: b.vllm().patch_vllm(LLAMA, "True", "False"), "eagle3", "fail", "EAGLE-3"),
    "unknown architecture": (
        lambda b: b.vllm().edit_json("config.json", architectures=["Novel"]),
        *("eagle3", "warn", "Novel"),
    ),
    "no GPU": (lambda b: b.vllm(count=0), "gpus", "fail", "finds none"),
    "too few GPUs": (lambda b: b.vllm().set(engine__tensor_parallel_size=2), "gpus", "fail", "needs 2 GPUs"),
    "hidden GPUs": (
        lambda b: b.vllm().env("CUDA_VISIBLE_DEVICES", ""),
        "gpus",
        "fail",
        "CUDA_VISIBLE_DEVICES",
    ),
    "too many ranks": (
        lambda b: training_only(b.gpus(1)).set(train__nproc=2),
        "gpus",
        "fail",
        "train.nproc=2",
    ),
    "no such device": (lambda b: b.gpus(1).set(train__devices=[3]), "gpus", "fail", "train.devices=[3]"),
    "no bfloat16": (lambda b: b.vllm(capability="7.5"), "gpus+kernels", "fail", "7.5"),
    "broken driver": (lambda b: b.nvidia_smi("echo version mismatch; exit 18"), "gpus", "warn", "mismatch"),
    "described cards absent": (
        lambda b: b.set(hardware=SM120X8, until="train"),
        "gpus",
        "fail",
        "until=preflight",
    ),
    "GPU in use": (lambda b: b.vllm(free=5000), "memory", "fail", "GPU 0 has 5.2 GB"),
    "caches do not fit": (
        lambda b: b.vllm(mib=4, free=4).set(data__max_length=4000),
        "memory",
        "fail",
        "too much",
    ),
    "old driver": (lambda b: b.vllm(cuda="12.8"), "driver", "fail", "built for 13.0"),
    "no kernels": (
        lambda b: (b.vllm().site / "vllm/_C.abi3.so").write_bytes(fat_binary([80, 90, 100])),
        *("kernels", "fail", "none for capability 12.0"),
    ),
    "only PTX": (
        lambda b: (b.vllm().site / "vllm/_C.abi3.so").write_bytes(fat_binary([90], ptx=[90])),
        *("kernels", "warn", "compile"),
    ),
    "blocking launches": (
        lambda b: b.env("CUDA_LAUNCH_BLOCKING", "1"),
        "environment",
        "warn",
        "Unset CUDA_LAUNCH",
    ),
    "expandable segments": (
        lambda b: b.vllm().env("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True"),
        *("environment", "warn", "started without it"),
    ),
    "no such interface": (lambda b: b.env("NCCL_SOCKET_IFNAME", "nope7"), "environment", "fail", "nope7"),
    "no such port": (
        lambda b: b.set(train__nnodes=2, train__rendezvous="127.0.0.1:70000"),
        "ports",
        "fail",
        "70000",
    ),
    "hand-over in a file": (lambda b: b.set(engine__handover_dir=str(b.data)), "handover", "fail", "locked"),
    "small hand-over": (
        lambda b: b.vllm().set(engine__concurrency=10**12, engine__handover_size="1000TB"),
        *("handover", "fail", "engine.handover_size"),
    ),
    "server down": (
        lambda b: b.set(engine__urls=[f"http://127.0.0.1:{free_port()}"]),
        *("servers", "fail", "does not answer"),
    ),
    "no template": (lambda b: tiny.save_tokenizer(b.model, None), "tokenizer", "fail", "no chat template"),
    "foreign template": (
        lambda b: tiny.save_tokenizer(b.model, tiny.CHATML.replace("im_start", "header")),
        *("tokenizer", "warn", "<|header|>"),
    ),
    "lossy tokenizer": (
        lambda b: b.edit_json("tokenizer.json", normalizer={"type": "Lowercase"}),
        *("tokenizer", "fail", "does not come back"),
    ),
    "no data": (lambda b: b.data.unlink(), "data", "fail", "data.jsonl"),
    "no evaluation prompts": (
        lambda b: b.set(evaluate__path="./nope.jsonl"),
        "data",
        "fail",
        "evaluate.path",
    ),
    "nothing supervised": (
        lambda b: b.set(data__responses="keep").data.write_text(
            '{"messages": [{"role": "user", "content": "Hi"}]}'
        ),
        *("data", "fail", "no answer"),
    ),
    "beyond the disk": (many_rows, "disk", "fail", "larger disk"),
    "tiny budget": (lambda b: b.set(shards__disk_budget="10kB"), "disk", "fail", "Raise the budget"),
    "misspelled waiver": (
        lambda b: b.set(preflight__waive=["kvcache"]),
        "waive",
        "fail",
        "Did you mean kv_cache?",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught_by_its_check(bench, fault):
    plant, ids, status, words = FAULTS[fault]
    plant(bench)
    checks, expected = bench.run(), ids.split("+")
    check = checks[expected[0]]
    assert (check.status, words in f"{check.message} {check.fix}") == (status, True), check
    assert check.fix
    assert "The check itself failed" not in str(checks)
    assert [c for c in checks.values() if c.status == "fail"] == [
        checks[id] for id in expected if status == "fail"
    ]


def test_the_healthy_job_passes_with_the_embedded_engine(bench):
    others = {id: check.status for id, check in bench.run().items() if check.status != "pass"}
    assert others == {"train_step": "skip"}


def test_evaluation_prompts_need_no_train_split(bench, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", bench.folder / "cache")
    quiz = write(
        bench.folder / "quiz", {"test.jsonl": '{"prompt": "Q"}', "validation.jsonl": '{"prompt": "R"}'}
    )
    checks = bench.set(evaluate__path=str(quiz), evaluate__config="default").run()
    assert {id: check.status for id, check in checks.items() if check.status != "pass"} == {
        "train_step": "skip"
    }


def test_the_healthy_job_passes_with_vllm(bench):
    checks = bench.vllm().plugin(STALE_PLUGIN.replace("role)", "role, cache)")).run()
    assert [check for check in checks.values() if check.status != "pass"] == []
    assert {"vllm", "vllm_args", "vllm_api", "vllm_files", "eagle3", "driver", "kernels"} <= set(checks)


def test_beside_the_embedded_engine_only_the_serving_command_is_given_to_vllm(bench):
    bench.vllm().serving().set(engine__backend="transformers").remaining = ["extract", "evaluate"]
    assert bench.run()["vllm_args"].status == "pass"
    assert bench.set(engine__args=["--no-such-option"]).run()["vllm_args"].status == "fail"


def test_a_second_copy_of_the_weights_is_not_held_against_the_memory(bench):
    bench.vllm().index()
    before = bench.run()["memory"]
    shutil.copy(bench.model / WEIGHTS, bench.model / "consolidated.safetensors")
    assert bench.run()["memory"] == before


def test_faults_are_reported_together(bench):
    for fault in (
        "no connector",
        "missing weight file",
        "beyond the context",
        "no data",
        "no such interface",
    ):
        FAULTS[fault][0](bench)
    failed = {id for id, check in bench.run().items() if check.status == "fail"}
    assert failed == {"vllm", "weights", "length", "data", "environment"}


def test_the_page_lists_exactly_the_checks_in_their_order():
    page = (Path(__file__).parents[2] / "docs/preflight.md").read_text()
    assert re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE) == [entry.id for entry in CATALOGUE]
