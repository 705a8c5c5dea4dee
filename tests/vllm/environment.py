"""Where `scripts/install-engine --cpu` puts a real vLLM."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ENVIRONMENT = ROOT / ".venv-engine-cpu"
INSIDE = Path(__file__).parent / "inside"

needs_vllm = pytest.mark.skipif(
    not (ENVIRONMENT / "installed").exists(), reason="no vLLM for tests; run scripts/install-engine --cpu"
)
