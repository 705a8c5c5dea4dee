"""A healthy job on files of its own, in which a test plants one fault.

The GPUs are a stand-in nvidia-smi. The engine's environment is a few files in vLLM's layout, so that
faults can be planted in it; test_real_vllm.py has the real one.
"""

import base64
import hashlib
import json
import os
import shutil
import struct
import sys
import textwrap

from eagle3pipe.pipeline.artifacts import Artifacts
from eagle3pipe.pipeline.preflight import context_of
from eagle3pipe.preflight.runner import run_preflight
from eagle3pipe.settings import Settings
from eagle3pipe.stage_names import STAGES
from eagle3pipe.system.files import atomic
from tests import tiny

VLLM = {
    "__init__.py": "",
    "platforms.py": "class current_platform:\n    is_unspecified = staticmethod(lambda: False)",
    "utils/argparse_utils.py": "from argparse import ArgumentParser as FlexibleArgumentParser",
    "entrypoints/cli/serve.py": """
        def make_arg_parser(parser):
            parser.add_argument("model_tag")
            for name in (
                "tensor-parallel-size served-model-name max-model-len no-enable-prefix-caching hf-token "
                "generation-config disable-uvicorn-access-log speculative-config kv-transfer-config "
                "kv-cache-dtype gpu-memory-utilization language-model-only watermark"
            ).split():
                parser.add_argument(f"--{name}", nargs="?")
            return parser
        def validate_parsed_serve_args(args): ...
    """,
    "engine/arg_utils.py": """
        class AsyncEngineArgs:
            from_cli_args = staticmethod(lambda args: AsyncEngineArgs())
            def create_engine_config(self): ...
    """,
    "config/observability.py": "per_request_spec_decode_metrics = 'none'",
    "config/speculative.py": "METHODS = ['eagle3', 'extract_hidden_states']",
    "distributed/kv_transfer/kv_connector/factory.py": """
        class ExampleHiddenStatesConnector:
            def __init__(self, config, role, kv_cache_config): ...
    """,
    "model_executor/models/registry.py": """
        from .llama import LlamaForCausalLM
        class Entry:
            load_model_cls = staticmethod(lambda: LlamaForCausalLM)
        class ModelRegistry:
            models = {"LlamaForCausalLM": Entry}
    """,
    "model_executor/models/llama.py": "class LlamaForCausalLM:\n    supports_eagle3 = True",
}


def checks_for(settings, remaining):
    return run_preflight(context_of(Artifacts(settings), remaining))


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text) + "\n")
    return folder


def leave_free(mib, folder, monkeypatch):
    """For a test without a Bench: the machine has one GPU of 1,000 MiB."""
    row = f"0, GPU-0abc, Card, 12.0, 1000, {mib}, 580.1"
    with atomic(folder / "bin/nvidia-smi") as temporary:
        temporary.write_text(f'#!/bin/sh\n[ "$1" ] && echo "{row}" || echo "CUDA Version: 13.0"')
        temporary.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def fat_binary(binary, ptx=()):
    entries = b"".join(
        struct.pack("<HHIQ12xI", kind, 0x101, 64, 8, architecture).ljust(72, b"\0")
        for kind, architectures in ((2, binary), (1, ptx))
        for architecture in architectures
    )
    return b"\x7fELF...." + struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries


class Bench:
    def __init__(self, folder, llama, monkeypatch):
        self.folder, self.monkeypatch = folder, monkeypatch
        self.model, self.site = shutil.copytree(llama, folder / "model"), folder / "site"
        self.data = tiny.save_conversations(folder / "data.jsonl", 20)
        self.remaining = STAGES[1:]
        self.settings = {}
        self.set(model__path=str(self.model), run__dir=str(folder / "run"), until="preflight")
        self.set(data__path=str(self.data), data__max_length=128, engine__handover_dir=str(folder))
        monkeypatch.setenv("PATH", f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        self.gpus(0)

    def set(self, **values):
        for name, value in values.items():
            *sections, key = name.split("__")
            holder = self.settings
            for section in sections:
                holder = holder.setdefault(section, {})
            holder[key] = value
        return self

    def context(self):
        return context_of(Artifacts(Settings(**self.settings)), self.remaining)

    def run(self):
        return {check.id: check for check in checks_for(Settings(**self.settings), self.remaining)}

    def env(self, name, value):
        self.monkeypatch.setenv(name, value)

    def edit_json(self, name, **changes):
        path = self.model / name
        content = json.loads(path.read_text()) if path.exists() else {}
        path.write_text(json.dumps(content | changes))
        return self

    def edit_weights(self, change):
        from safetensors.numpy import load_file, save_file

        tensors = load_file(self.model / "model.safetensors")
        change(tensors)
        save_file(tensors, self.model / "model.safetensors")

    def index(self, **more):
        from safetensors.numpy import load_file

        names = dict.fromkeys(load_file(self.model / "model.safetensors"), "model.safetensors")
        self.edit_json("model.safetensors.index.json", weight_map=names | more)

    def gpus(self, count, capability="12.0", mib=97887, free=97000, cuda="13.0"):
        rows = "\n".join(f"{n}, GPU-{n}abc, Card, {capability}, {mib}, {free}, 580.1" for n in range(count))
        return self.nvidia_smi(f'if [ "$1" ]; then echo "{rows}"; else echo "| CUDA Version: {cuda} |"; fi')

    def nvidia_smi(self, script):
        write(self.folder, {"bin/nvidia-smi": f"#!/bin/sh\n{script}"})
        (self.folder / "bin/nvidia-smi").chmod(0o755)
        return self

    def vllm(self, version="0.36.0", **gpus):
        """Make it a job that still has to extract, with vLLM on one GPU."""
        write(self.site / "vllm", VLLM | {"_version.py": f"__version__ = version = {version!r}"})
        (self.site / "vllm/_C.abi3.so").write_bytes(fat_binary([80, 90, 120]))
        record = ""
        for path in sorted(path for path in (self.site / "vllm").rglob("*") if path.is_file()):
            digest = base64.urlsafe_b64encode(hashlib.sha256(path.read_bytes()).digest()).decode().rstrip("=")
            record += f"{path.relative_to(self.site)},sha256={digest},{path.stat().st_size}\n"
        write(
            self.site / "vllm-0.dist-info", {"RECORD": record, "METADATA": f"Name: vllm\nVersion: {version}"}
        )
        write(self.site / "torch", {"__init__.py": "", "version.py": "__version__ = '2.14.0'\ncuda = '13.0'"})
        self.remaining = ["prepare", "fetch", "extract"]
        self.set(
            engine__backend="vllm", engine__python=sys.executable, engine__env__PYTHONPATH=str(self.site)
        )
        return self.gpus(**{"count": 1, **gpus})

    def serving(self):
        self.remaining = ["evaluate"]
        return self.set(evaluate__serve=True)

    def patch_vllm(self, name, old, new):
        path = self.site / "vllm" / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))
        return self

    def plugin(self, source):
        info = {
            "METADATA": "Name: extra\nVersion: 1",
            "entry_points.txt": "[vllm.general_plugins]\nx = extra:go",
        }
        write(self.site / "extra-1.dist-info", info)
        write(self.site, {"extra/__init__.py": source})
        return self

    def fp8_mla(self):
        scheme = {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}
        return self.edit_json("config.json", kv_lora_rank=512, quantization_config=scheme)
