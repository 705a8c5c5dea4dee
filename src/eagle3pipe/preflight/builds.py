"""What a torch or vLLM build was compiled for, read from its files."""

import importlib.util
import mmap
import os
import re
import struct
import subprocess
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from eagle3pipe.preflight.cards import Version, parse_version

_FIND_TORCH = "import importlib.util; print(importlib.util.find_spec('torch').origin)"
_FATBIN = struct.pack("<IHH", 0xBA55ED50, 1, 16)  # magic, version, size of this header
_PTX, _BINARY = 1, 2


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


@dataclass(frozen=True)
class Kernels:
    binary: set[Version]
    ptx: set[Version]  # which the driver can compile for any later capability

    def native_to(self, capability: Version) -> bool:
        return any(built[0] == capability[0] and built <= capability for built in self.binary)

    def compilable_for(self, capability: Version) -> bool:
        return any(built <= capability for built in self.ptx)


def read_kernels(library: Path) -> Kernels:
    """The capabilities in a shared library's CUDA fat binaries. Both sets are empty if it has none."""
    found: dict[int, set[Version]] = {_PTX: set(), _BINARY: set()}
    if library.stat().st_size:
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            for kind, architecture in _entries(content):
                found[kind].add(divmod(architecture, 10))
    return Kernels(found[_BINARY], found[_PTX])


def _entries(content: mmap.mmap) -> Iterator[tuple[int, int]]:
    at = 0
    while 0 <= (at := content.find(_FATBIN, at)) <= len(content) - 16:
        end = at + 16 + struct.unpack_from("<Q", content, at + 8)[0]
        at += 16
        while at + 32 <= end <= len(content):
            kind, _, header, payload, architecture = struct.unpack_from("<HHIQ12xI", content, at)
            if header < 32 or at + header + payload > end:
                break
            if kind in (_PTX, _BINARY):
                yield kind, architecture
            at += header + payload
