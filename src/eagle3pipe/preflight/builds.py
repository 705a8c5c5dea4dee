"""What a build of torch was compiled for, read from its files."""

import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path

from eagle3pipe.preflight.cards import Version, parse_version


@dataclass(frozen=True)
class Torch:
    folder: Path
    version: str
    cuda: Version | None  # None for a build without CUDA


def own_torch() -> Torch | None:
    spec = importlib.util.find_spec("torch")
    return read_torch(Path(spec.origin).parent) if spec and spec.origin else None


def read_torch(folder: Path) -> Torch | None:
    path = folder / "version.py"
    if not path.exists():
        return None
    values = dict(re.findall(r"^(\w+)[^=\n]*= *['\"]?([^'\"\n]*)", path.read_text(), re.MULTILINE))
    return Torch(folder, values.get("__version__", "unknown"), parse_version(values.get("cuda", "")))
