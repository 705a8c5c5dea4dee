"""What the GPU tests need, and the settings with which several of them share one card."""

import re

import httpx
import pytest

from eagle3pipe.engine.installed import find_vllm
from eagle3pipe.preflight.hardware import read_machine
from eagle3pipe.settings.engine import EngineSettings

_HAS_GPU = bool(read_machine().gpus)
needs_gpu = [
    pytest.mark.gpu,
    pytest.mark.timeout(3600),
    pytest.mark.skipif(not _HAS_GPU, reason="no NVIDIA GPU: nvidia-smi lists none"),
]
needs_gpu_and_vllm = [
    *needs_gpu,
    pytest.mark.skipif(
        _HAS_GPU and find_vllm(EngineSettings()) is None, reason="no vLLM; run scripts/install-engine"
    ),
]

ONE_CARD = [
    "engine.tensor_parallel_size=1",
    "engine.flags.gpu_memory_utilization=0.1",
    "engine.flags.kv_cache_memory_bytes=500M",
    "engine.flags.max_num_seqs=32",
    "engine.flags.kernel_config={enable_jit_warmup:false}",  # minutes of compiling unused kernels
    "engine.concurrency=32",
]


def counted(engine, name):
    metrics = httpx.get(f"{engine.url}/metrics", trust_env=False).text
    return int(float(re.search(rf"^vllm:{name}_total\S* (\S+)", metrics, re.MULTILINE)[1]))


def preemptions(engine):
    return counted(engine, "num_preemptions")
