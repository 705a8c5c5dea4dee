"""What can be known, without a GPU, of the official vLLM on SM120."""

import ast
import json
import os
import runpy
import shlex
import shutil
import subprocess
from dataclasses import replace

import pytest

from eagle3pipe.drafts.eagle3.draft import speculation_of
from eagle3pipe.engine.installed import TESTED
from eagle3pipe.engine.launch import extraction_launch, serving_launch
from eagle3pipe.engine.serve_commands import serve_command
from eagle3pipe.target.resolve import resolve_target
from flows.config import load_settings
from tests import tiny
from tests.data.tiktoken_tokenizer import save_tiktoken_tokenizer
from tests.vllm.environment import ENVIRONMENT, INSIDE, needs_vllm
from tests.vllm.tiny_kimi import IMAGE_PROCESSOR

pytestmark = [pytest.mark.vllm, needs_vllm]

OFFICIAL = ENVIRONMENT / "official"
PRESETS = {"kimi_k25": "int4_config.json", "kimi_k25_nvfp4": "nvfp4_config.json"}
SM120_SHARED_MEMORY = 101_376


def commands_of(preset, folder):
    """Every `vllm serve` command that the preset leads to, on Kimi's real config and its draft's."""
    from eagle3pipe.drafts.eagle3.kinds import KINDS, shape_of

    model = save_tiktoken_tokenizer(folder / "model")
    config = json.loads((tiny.SHARED / "kimi" / PRESETS[preset]).read_text())
    config["image_token_id"] = 0  # vLLM decodes it, and the tokenizer here is a small one
    (model / "config.json").write_text(json.dumps(config))
    if "nvfp4" in preset:
        shutil.copy(tiny.SHARED / "kimi/nvfp4_hf_quant_config.json", model / "hf_quant_config.json")
    (model / "preprocessor_config.json").write_text(json.dumps(IMAGE_PROCESSOR))
    settings = load_settings([f"+model={preset}", f"model.path={model}"])
    target = resolve_target(settings.model, folder / "run")
    layer_ids = target.layout(settings.model.layer_ids).draft_layers

    def speculation(kind):
        shape = shape_of(settings.draft.model_copy(update={"kind": kind}), target)
        shape = replace(shape, window=1024 if shape.takes_window else None)
        (folder / kind).mkdir()
        KINDS[kind].write_config(shape, target, layer_ids, "bfloat16", folder / kind / "config.json")
        return speculation_of(folder / kind, target)

    draft = speculation("llama")
    commands = {
        "extract": extraction_launch(settings, target, folder / "handover").command,
        "measure": serving_launch(settings, target, draft).command,
        "mla": serving_launch(settings, target, speculation("mla")).command,
        "plain": serving_launch(settings, target, None).command,
        "paste": shlex.split(serve_command(settings, target, draft).replace("\\\n", "")),
    }
    return {f"{preset} {name}": words[words.index("serve") :] for name, words in commands.items()}


@tiny.needs_shared
def test_the_official_parser_and_configs_accept_the_kimi_presets(tmp_path):
    commands = {name: words for p in PRESETS for name, words in commands_of(p, tmp_path / p).items()}
    given, made = tmp_path / "commands.json", tmp_path / "configs.json"
    given.write_text(json.dumps(commands))
    env = {
        "PYTHONPATH": str(OFFICIAL),
        "PYTHONDONTWRITEBYTECODE": "",
        "HF_HUB_OFFLINE": "1",
        "HF_MODULES_CACHE": str(tmp_path / "modules"),
        "VLLM_CACHE_ROOT": str(tmp_path / "cache"),
        "VLLM_NO_USAGE_STATS": "1",
    }
    program = [ENVIRONMENT / "bin/python", INSIDE / "configure_on_sm120.py", given, made]
    ended = subprocess.run(program, env=os.environ | env, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr

    configs = json.loads(made.read_text())
    assert configs.keys() == commands.keys()
    for name, config in configs.items():
        preset, purpose = name.split()
        assert (config["version"], config["tensor_parallel_size"]) == (TESTED, 8)
        assert (config["quantization"], config["kv_cache_dtype"], config["moe_backend"]) == {
            "kimi_k25": ("compressed-tensors", "auto", "auto"),
            "kimi_k25_nvfp4": ("modelopt_fp4", "bfloat16", "marlin"),
        }[preset]
        assert (config["method"], config["layer_ids"], config["connector"]) == {
            "extract": ("extract_hidden_states", [2, 30, 58, 61], "ExampleHiddenStatesConnector"),
            "measure": ("eagle3", [2, 30, 58], None),
            "mla": ("eagle3", [2, 30, 58], None),
            "paste": ("eagle3", [2, 30, 58], None),
            "plain": (None, None, None),
        }[purpose]
        assert purpose == "paste" or not config["prefix_caching"]


def test_kimis_decode_kernel_fits_sm120_with_a_bfloat16_cache_and_not_with_fp8(tmp_path, monkeypatch):
    """The reason for `kv_cache_dtype`. Triton compiles for a card that is not there."""
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    source = (OFFICIAL / "vllm/v1/attention/ops/triton_decode_attention.py").read_text()
    name = "_fwd_grouped_kernel_stage1"
    wanted = [node for node in ast.parse(source).body if getattr(node, "name", "") in ("tanh", name)]
    module = tmp_path / "kernel.py"
    module.write_text("\n".join(["import triton, triton.language as tl", *map(ast.unparse, wanted)]))
    kernel = runpy.run_path(str(module))[name]

    # What vLLM passes for Kimi's 64 heads on eight ranks.
    constants = {"kv_group_num": 8, "q_head_num": 8, "Lk": 576, "Lv": 512, "IS_MLA": True, "USE_TD": False}
    constants |= {"BLOCK_DMODEL": 512, "BLOCK_DPE": 64, "BLOCK_DV": 512, "BLOCK_N": 32, "BLOCK_H": 16}
    constants |= {"NUM_KV_SPLITS": 4, "PAGE_SIZE": 16, "logit_cap": 0.0, "SLIDING_WINDOW": 0}
    types = {"Q": "*bf16", "Req_to_tokens": "*i32", "B_Seqlen": "*i32", "sm_scale": "fp32"}
    types |= dict.fromkeys(["Att_Out", "k_scale", "v_scale"], "*fp32") | dict.fromkeys(constants, "constexpr")
    unaligned = {*constants, "sm_scale", "stride_mid_oh", "stride_mid_os"}
    aligned = {
        (n,): [["tt.divisibility", 16]] for n, arg in enumerate(kernel.arg_names) if arg not in unaligned
    }

    def shared_memory(cache):
        known = types | {"K_Buffer": cache, "V_Buffer": cache}
        program = ASTSource(
            kernel, {arg: known.get(arg, "i32") for arg in kernel.arg_names}, constants, aligned
        )
        return triton.compile(
            program, GPUTarget("cuda", 120, 32), {"num_warps": 4, "num_stages": 2}
        ).metadata.shared

    needs = shared_memory("*bf16"), shared_memory("*fp8e4nv")
    print("bytes of shared memory with a bfloat16 and an FP8 cache:", needs)
    assert needs[0] <= SM120_SHARED_MEMORY < needs[1]
