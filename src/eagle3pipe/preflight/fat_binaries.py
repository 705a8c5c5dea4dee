"""The CUDA code in a shared library.

Each source file is compiled into one fat binary, which holds its kernels for several architectures: as
machine code, or as PTX, which the driver compiles when a kernel is first used. A driver refuses PTX that
is newer than itself.
"""

import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import zstandard

from eagle3pipe.preflight.hardware import Version

_MAGIC = struct.pack("<IHH", 0xBA55ED50, 1, 16)  # with the version, and the size of this header
# Kind, size of this header, of the payload, of its compressed part; PTX version; architecture; flags.
_ENTRY = struct.Struct("<H2xIQI4xHHI8xQ")
_PTX = 1
_MACHINE_CODE = 2
_ONE_ARCHITECTURE = 1 << 20  # as in sm_90a
_ONE_FAMILY = 1 << 21  # as in sm_100f


@dataclass(frozen=True)
class Code:
    """A fat binary's entry for one architecture."""

    architecture: Version
    flags: int
    ptx: Version | None  # None for machine code
    start: int  # of its payload in the file
    compressed: int  # bytes of that; 0 if it is not

    def runs_on(self, capability: Version) -> bool:
        if self.flags & _ONE_ARCHITECTURE:
            return self.architecture == capability
        portable = self.ptx is not None and not self.flags & _ONE_FAMILY
        return self.architecture <= capability and (portable or self.architecture[0] == capability[0])

    @property
    def cuda(self) -> Version | None:
        """The oldest CUDA whose driver compiles it. PTX 9.2 came with 13.2, and 8.7 with 12.8."""
        if self.ptx is None:
            return None
        major, minor = self.ptx
        if major == 8 and minor > 5:
            minor += 1
        return major + 4, minor

    def text(self, library: Path) -> bytes | None:
        """Its PTX, which is empty where a build was stripped of it. None in a form that we do not read."""
        with library.open("rb") as file:
            file.seek(self.start)
            payload = file.read(self.compressed)
        if payload.startswith(zstandard.FRAME_HEADER):
            return zstandard.ZstdDecompressor().decompressobj().decompress(payload)
        return b"" if payload and not any(payload) else None


def chosen_for(capability: Version, fat_binary: list[Code]) -> Code | None:
    """The code that the driver chooses: machine code before PTX, and the newest architecture of either."""
    usable = [code for code in fat_binary if code.runs_on(capability)]
    return max(usable, key=lambda code: (code.ptx is None, code.architecture), default=None)


def read_fat_binaries(library: Path) -> list[list[Code]]:
    if not library.stat().st_size:
        return []
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return list(filter(None, _fat_binaries(content)))


def _fat_binaries(content: mmap.mmap) -> Iterator[list[Code]]:
    at = content.find(_MAGIC)
    while 0 <= at <= len(content) - 16:
        (size,) = struct.unpack_from("<Q", content, at + 8)
        at += 16
        end = at + size
        codes = []
        while at + _ENTRY.size <= end <= len(content):
            kind, header, payload, compressed, minor, major, built, flags = _ENTRY.unpack_from(content, at)
            if header < _ENTRY.size or at + header + payload > end:
                break
            if kind in (_PTX, _MACHINE_CODE):
                ptx = (major, minor) if kind == _PTX else None
                codes.append(Code(divmod(built, 10), flags, ptx, at + header, compressed))
            at += header + payload
        yield codes
        at = content.find(_MAGIC, at)
