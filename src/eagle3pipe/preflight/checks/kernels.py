"""Checks that the kernels which the run needs can run on its GPUs: the prebuilt ones, and Triton's.

Each CUDA source file is compiled into one fat binary, which holds its kernels for several architectures: as
machine code, or as PTX, which the driver compiles when a kernel is first used. A driver refuses PTX that
is newer than itself.
"""

import mmap
import re
import shutil
import struct
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import zstandard

from eagle3pipe.engine.installed import engine_path, engine_python
from eagle3pipe.preflight.cache import remembered, stamp
from eagle3pipe.preflight.context import PreflightContext
from eagle3pipe.preflight.findings import CannotRun, Finding, worst
from eagle3pipe.preflight.hardware import (
    NATIVE_FP8,
    Gpu,
    TorchBuild,
    Version,
    own_torch,
    parse_version,
    show_version,
)
from eagle3pipe.preflight.probing import locate, run_probe
from eagle3pipe.system.units import short_list

Library = tuple[Path, Version]  # a file, and a capability that it is needed for

_FLASH_ATTENTION_2 = "_vllm_fa2_C"
_FOR_QUANTIZED_WEIGHTS = re.compile(rb"marlin|allspark")  # in the names of kernels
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


def _chosen_for(capability: Version, fat_binary: list[Code]) -> Code | None:
    """The code that the driver chooses: machine code before PTX, and the newest architecture of either."""
    usable = [code for code in fat_binary if code.runs_on(capability)]
    return max(usable, key=lambda code: (code.ptx is None, code.architecture), default=None)


def _read_fat_binaries(library: Path) -> list[list[Code]]:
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


def _builds(context: PreflightContext) -> list[tuple[str, TorchBuild | None, list[Gpu]]]:
    """Whose torch is to drive which GPUs. For a described machine, the builds are taken to be as here."""
    engine = ("vLLM's" if context.needs_vllm else "our", context.engine_torch, context.engine_gpus)
    training = ("our", own_torch(), context.train_gpus)
    return [(owner, torch, gpus) for owner, torch, gpus in (engine, training) if gpus]


def _needed_libraries(context: PreflightContext) -> list[Library]:
    if context.is_for_another_machine and context.needs_vllm and context.found_vllm is None:
        raise CannotRun("It reads vLLM's files, and there are none here. Run scripts/install-engine first.")
    builds = _builds(context)
    libraries = []
    for owner, torch, gpus in builds:
        for capability in sorted({gpu.capability for gpu in gpus}):
            files = list(torch.folder.glob("lib/libtorch_cuda.so")) if torch else []
            if owner == "vLLM's":
                files += _vllm_libraries(context, capability)
            if context.is_for_another_machine and not files:
                raise CannotRun("The builds here are not for GPUs, so they say nothing of that machine's.")
            libraries += [(file, capability) for file in files]
    if not libraries and not any(torch for _, torch, _ in builds):
        raise CannotRun("It needs a GPU and a torch to drive it; see `gpus`.")
    return list(dict.fromkeys(libraries))


def _vllm_libraries(context: PreflightContext, capability: Version) -> list[Path]:
    source = context.vllm.source
    files = [*source.glob("_C[._]*so"), *source.glob("_moe_C[._]*so")]
    # vLLM takes FlashAttention 3 on Hopper if it has that, 4 on capability 10, and else 2.
    # An MLA model prefills with FlashAttention whichever backend is chosen.
    newer = capability[0] == 10 or (capability[0] == 9 and any(source.glob("*/_vllm_fa3_C*so")))
    backend = (context.vllm_option("--attention-backend") or "FLASH_ATTN").upper()
    if not newer and (backend == "FLASH_ATTN" or not context.has_target or context.target.uses_mla):
        files += source.glob(f"vllm_flash_attn/{_FLASH_ATTENTION_2}*so")
    return files


def _library_inputs(libraries: list[Library]) -> list[object]:
    return [[stamp([file]), capability] for file, capability in libraries]


def check_driver(context: PreflightContext) -> Iterator[Finding]:
    if context.machine.cuda and not context.is_for_another_machine:
        cuda = context.machine.cuda
        supported = f"Driver {context.machine.driver} supports CUDA {show_version(cuda)}"
    elif described := parse_version(context.settings.hardware.cuda or ""):
        cuda = described
        supported = f"The described driver supports CUDA {show_version(cuda)}"
    else:
        raise CannotRun('Set hardware.cuda to what nvidia-smi shows there as "CUDA Version".')
    libraries = _needed_libraries(context)
    quantized = _needs_marlin(context)

    def probe() -> Finding:
        too_new = list(_too_new_ptx(libraries, cuda, quantized))
        if not too_new:
            return Finding("pass", f"{supported}, which covers the kernels that this run needs.")
        needed = show_version(max(version for _, version in too_new))
        counts = Counter(file.name for file, _ in too_new)
        where = short_list([f"{count} in {name}" for name, count in counts.items()])
        bridged = context.engine_env.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "").lower() in ("1", "true")
        return Finding(
            "warn" if bridged else "fail",  # the rehearsal shows if the compatibility libraries suffice
            f"{supported}, and this run needs CUDA {needed}. Some of its kernels have no machine code for "
            f"these cards, only PTX that an older driver refuses after the load ({where}).",
            f"Upgrade the driver to one for CUDA {needed} or newer, or build vLLM from source with "
            f"CUDA {show_version(cuda)} and set engine.python.",
        )

    yield remembered("driver", [supported, quantized, _library_inputs(libraries)], probe, slow=False)
    for owner, torch, _ in _builds(context):
        if torch and torch.cuda is None and not context.is_for_another_machine:
            message = f"There are GPUs, but {owner} torch {torch.version} has no CUDA and will use the CPU."
            yield Finding("warn", message, "Install a CUDA build of torch.")
        elif torch and torch.cuda and torch.cuda > cuda:
            yield Finding(
                "fail" if torch.cuda[0] > cuda[0] else "warn",  # machine code runs within a major release
                f"{supported}, and {owner} torch {torch.version} was built for {show_version(torch.cuda)}.",
                f"Upgrade the driver, or install builds for CUDA {show_version(cuda)} or older.",
            )


def _too_new_ptx(libraries: list[Library], cuda: Version, quantized: bool) -> Iterator[tuple[Path, Version]]:
    """For each fat binary that the run may launch and the driver refuses: its file, and the CUDA it needs."""
    for file, capability in libraries:
        for fat_binary in _read_fat_binaries(file):
            code = _chosen_for(capability, fat_binary)
            if code and code.cuda and code.cuda > cuda and _is_used(code, file, quantized):
                yield file, code.cuda


def _needs_marlin(context: PreflightContext) -> bool:
    """Whether the engine's weights are quantized, or may be, in a form that its GPUs cannot multiply."""
    if not context.has_target or context.vllm_option("--quantization"):
        return True
    scheme = context.target.text_config.get("quantization_config") or {}
    if scheme.get("quant_method") == "fp8" or scheme.get("format") == "float-quantized":
        return any(gpu.capability < NATIVE_FP8 for gpu in context.engine_gpus)
    return bool(scheme or any(context.target.folder.glob("*quant*.json")))


def _is_used(code: Code, library: Path, quantized: bool) -> bool:
    """Whether the run may launch these kernels. Those for quantized weights count only if it has any."""
    text = code.text(library)
    if text is None:
        return True
    return bool(text) and (quantized or not _FOR_QUANTIZED_WEIGHTS.search(text))


def check_kernels(context: PreflightContext) -> Finding:
    libraries = _needed_libraries(context)
    return remembered("kernels", _library_inputs(libraries), lambda: worst(_judge(libraries)), slow=False)


def _judge(libraries: list[Library]) -> Iterator[Finding]:
    seen = []
    for file, capability in libraries:
        codes = [code for fat_binary in _read_fat_binaries(file) for code in fat_binary]
        if not codes:
            continue
        seen.append(file.name)
        built = ", ".join(map(show_version, sorted({code.architecture for code in codes})))
        message = f"{file} has kernels for {built}, and none for capability {show_version(capability)}."
        fix = f"Install a build that includes {show_version(capability)}."
        code = _chosen_for(capability, codes)
        if code is None:
            yield Finding("fail", message, fix)
        elif code.ptx and _FLASH_ATTENTION_2 not in file.name:  # which is PTX for every newer GPU
            yield Finding("warn", f"{message} The driver has to compile older ones.", fix)
    if not seen:
        raise CannotRun("No CUDA kernels were found in the installed builds.")
    yield Finding("pass", f"These GPUs have kernels in {short_list(list(dict.fromkeys(seen)))}.")


def check_compiler(context: PreflightContext) -> Iterator[Finding]:
    """Triton builds a small Python extension for its kernels when they are first launched."""
    context.require_the_machine()
    users = {}
    if context.needs_vllm and context.engine_gpus and context.found_vllm:
        python = engine_python(context.settings.engine)
        users["vLLM"] = python, context.engine_env | {"PATH": engine_path(python, context.engine_env)}
    if context.train_gpus:
        users["training"] = sys.executable, context.train_env
    if not users:
        raise CannotRun("It is for Triton, which needs a GPU; see `gpus`.")
    for user, (python, env) in users.items():
        if problem := _try_compiler(context, user, python, env):
            yield problem
    yield Finding("pass", f"A C compiler and Python.h are there for the kernels of {' and '.join(users)}.")


def _try_compiler(context: PreflightContext, user: str, python: str, env: dict[str, str]) -> Finding | None:
    names = [env["CC"]] if "CC" in env else ["gcc", "clang"]  # in Triton's order
    found = (shutil.which(name, path=env.get("PATH")) for name in names)
    compiler = next(filter(None, found), None)
    needs = f"Triton needs a C compiler for the kernels of {user}"
    if compiler is None:
        fix = "Install gcc (`apt install build-essential`), or set CC to a compiler."
        return Finding("fail", f"{needs}, and finds no {' or '.join(names)}.", fix)
    headers = locate(context, python, env)["headers"]
    with tempfile.TemporaryDirectory(prefix="eagle3pipe-") as scratch:
        Path(scratch, "trial.c").write_text("#include <Python.h>\n")
        options = ["-shared", "-fPIC", f"-I{headers}", "-o", f"{scratch}/trial.so"]
        reply = run_probe(context, [compiler, f"{scratch}/trial.c", *options], env)
    if not reply.status:
        return None
    if not Path(headers, "Python.h").exists():
        message = f"Triton needs Python.h for the kernels of {user}, and {python} has none in {headers}."
        return Finding("fail", message, "Install that Python's headers (`apt install python3-dev`).")
    message = f"{needs}, and {compiler} fails: {reply.cause}."
    return Finding("fail", message, "Repair it, or set CC to another.")
