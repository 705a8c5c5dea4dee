"""Facts about the vLLM that an interpreter has, found without importing it."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from eagle3pipe.settings.engine import EngineSettings

TESTED = "0.36.0"  # what scripts/install-engine and the Docker image install
OLDEST = "0.32.0"
INSTALL_FIX = (
    f"Run scripts/install-engine: it puts vLLM {TESTED} into an environment of its own, leaves any other "
    "vLLM as it is, and is used as long as engine.python is unset. Without a checkout, run "
    f"`pip install vllm=={TESTED}` in a new virtual environment and set engine.python to its python."
)

_OWN_ENVIRONMENT = Path(__file__).parents[3] / ".venv-engine"
_FIND = """
import importlib.metadata, importlib.util, json
origins = [spec and spec.origin for spec in map(importlib.util.find_spec, ["vllm", "torch"])]
version = next((found.version for found in importlib.metadata.distributions(name="vllm")), None)
print(json.dumps([*origins, version]))
"""


@dataclass(frozen=True)
class InstalledVllm:
    source: Path  # the package's folder
    version: str  # "unknown" for a source tree that was never built
    has_command: bool  # `vllm serve` needs the metadata of a distribution named vllm; other builds lack it
    torch: Path | None  # the folder of the torch beside it

    def read(self, file: str) -> str:
        """One of its source files, or nothing if this version has none of that name."""
        path = self.source / file
        return path.read_text(errors="replace") if path.is_file() else ""

    @property
    def outdated(self) -> bool:
        try:
            return Version(self.version).release < Version(OLDEST).release
        except InvalidVersion:
            return False


def engine_python(engine: EngineSettings) -> str:
    """vLLM's interpreter. Links stay: a virtual environment's python links to one without its packages."""
    if engine.python:
        named = Path(engine.python).expanduser()
        if named.is_dir():
            return str(named.absolute() / "bin" / "python")
        return str(Path(shutil.which(named) or named).absolute())
    if (_OWN_ENVIRONMENT / "installed").exists():
        return str(_OWN_ENVIRONMENT / "bin" / "python")
    return sys.executable


def engine_path(python: str, env: Mapping[str, str]) -> str:
    """The engine's PATH. vLLM compiles kernels after the load, with tools that lie beside its interpreter."""
    return os.pathsep.join([str(Path(python).parent), env.get("PATH", os.defpath)])


def find_vllm(engine: EngineSettings) -> InstalledVllm | None:
    """None if the engine's interpreter does not run or has no vLLM."""
    try:
        reply = subprocess.run(
            [engine_python(engine), "-c", _FIND],
            env=os.environ | engine.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
            timeout=120,
        )
        origin, torch, declared = json.loads(reply.stdout.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError, TypeError):
        return None
    if origin is None:
        return None
    source = Path(origin).parent
    version = _built_version(source) or declared or "unknown"
    return InstalledVllm(source, version, declared is not None, Path(torch).parent if torch else None)


def _built_version(source: Path) -> str | None:
    path = source / "_version.py"
    lines = path.read_text().splitlines() if path.is_file() else []
    for line in lines:
        if line.startswith("__version__ ="):
            return line.rpartition("=")[2].strip(" '\"")
    return None
