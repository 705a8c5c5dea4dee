"""Where `scripts/install-engine --cpu` puts a real vLLM, and how the tests start it."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from eagle3pipe.engine.client import healthy
from eagle3pipe.system.processes import LOOPBACK, Child, Mark, free_port
from tests.pipeline.runs import wait_for

ROOT = Path(__file__).parents[2]
ENVIRONMENT = ROOT / ".venv-engine-cpu"
INSIDE = Path(__file__).parent / "inside"

needs_vllm = pytest.mark.skipif(
    not (ENVIRONMENT / "installed").exists(), reason="no vLLM for tests; run scripts/install-engine --cpu"
)


@contextmanager
def serving(model, log, *options, **variables):
    """A plain vLLM, started as a user would. Yields its address."""
    port = free_port()
    command = [
        *(str(ENVIRONMENT / "bin/python"), "-m", "vllm.entrypoints.openai.api_server", "--model", str(model)),
        *f"--host 127.0.0.1 --port {port} --max-model-len 512".split(),
        *"--dtype float32 --enforce-eager --kv-cache-memory-bytes 100M".split(),  # noqa: SIM905
        *options,
    ]
    env = {
        "PYTHONPATH": str(INSIDE),
        "PYTHONDONTWRITEBYTECODE": "",
        "TORCH_COMPILE_DISABLE": "1",
        "VLLM_CACHE_ROOT": str(ENVIRONMENT / "cache"),
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
    }
    with log.open("w") as output:
        server = Child(command, Mark("test"), os.environ | LOOPBACK | env | variables, output, "dies")
    try:
        wait_for(lambda: healthy(f"http://127.0.0.1:{port}"), server)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.end()
