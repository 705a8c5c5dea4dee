"""What a build of torch was compiled for, read from its files."""

import importlib.util
import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from eagle3pipe.preflight.cards import Version, parse_version

_FIND_TORCH = "import importlib.util; print(importlib.util.find_spec('torch').origin)"


@dataclass(frozen=True)
class Torch:
    folder: Path
    version: str
    cuda: Version | None  # None for a build without CUDA


def own_torch() -> Torch | None:
    spec = importlib.util.find_spec("torch")
    return _read_torch(Path(spec.origin).parent) if spec and spec.origin else None


def find_torch(python: str, env: Mapping[str, str]) -> Torch | None:
    reply = subprocess.run(
        [python, "-c", _FIND_TORCH], env=os.environ | dict(env), capture_output=True, text=True, timeout=120
    )
    return None if reply.returncode else _read_torch(Path(reply.stdout.splitlines()[-1]).parent)


def _read_torch(folder: Path) -> Torch | None:
    path = folder / "version.py"
    if not path.exists():
        return None
    values = dict(re.findall(r"^(\w+)[^=\n]*= *['\"]?([^'\"\n]*)", path.read_text(), re.MULTILINE))
    return Torch(folder, values.get("__version__", "unknown"), parse_version(values.get("cuda", "")))
