"""Checks that the kernels which the run needs can run on its cards: the prebuilt ones, and Triton's."""

import re
import shutil
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from eagle3pipe.engine.installed import engine_path, engine_python
from eagle3pipe.preflight.builds import Torch, own_torch
from eagle3pipe.preflight.cards import Version, parse_version, show_version
from eagle3pipe.preflight.case import PreflightContext
from eagle3pipe.preflight.check import CannotRun, Finding, some, worst
from eagle3pipe.preflight.children import locate, remembered, run_probe
from eagle3pipe.preflight.fat_binaries import Code, chosen_for, read_fat_binaries
from eagle3pipe.preflight.kv_cache import NATIVE_FP8
from eagle3pipe.target.facts import Target

_FLASH_ATTENTION_2 = "_vllm_fa2_C"
_FOR_QUANTIZED_WEIGHTS = re.compile(rb"marlin|allspark")  # in the names of kernels


@dataclass(frozen=True)
class _Build:
    whose: str
    torch: Torch | None
    libraries: list[tuple[Path, Version]]  # each with a capability that it is needed for


def _builds(case: PreflightContext) -> list[_Build]:
    """The environments that are to drive GPUs. For a described machine, they are taken to be as here."""
    if case.elsewhere and case.needs_vllm and case.found_vllm is None:
        raise CannotRun("It reads vLLM's files, and there are none here. Run scripts/install-engine first.")
    found = []
    for vllm, torch, cards in [
        (case.needs_vllm, case.engine_torch, case.engine_cards),
        (False, own_torch(), case.train_cards),
    ]:
        libraries = []
        for capability in sorted({card.capability for card in cards}):
            files = list(torch.folder.glob("lib/libtorch_cuda.so")) if torch else []
            files += _vllm_libraries(case, capability) if vllm else []
            libraries += [(file, capability) for file in files]
        if cards and (torch or libraries):
            found.append(_Build("vLLM's" if vllm else "our", torch, libraries))
    if not found:
        raise CannotRun("It needs a GPU and a torch to drive it; see `gpus`.")
    return found


def _vllm_libraries(case: PreflightContext, capability: Version) -> list[Path]:
    source, target = case.vllm.source, case.resolution
    known = target if isinstance(target, Target) else None
    files = [*source.glob("_C[._]*so"), *source.glob("_moe_C[._]*so")]
    # vLLM takes FlashAttention 3 on Hopper if it has that, 4 on capability 10, and else 2.
    # An MLA model prefills with FlashAttention whichever backend is chosen.
    newer = capability[0] == 10 or (capability[0] == 9 and any(source.glob("*/_vllm_fa3_C*so")))
    backend = (case.option("--attention-backend") or "FLASH_ATTN").upper()
    if not newer and (backend == "FLASH_ATTN" or known is None or known.uses_mla):
        files += source.glob(f"vllm_flash_attn/{_FLASH_ATTENTION_2}*so")
    return files


def _stamps(libraries: list[tuple[Path, Version]]) -> list[object]:
    return [[str(file), file.stat().st_size, file.stat().st_mtime_ns, wanted] for file, wanted in libraries]


def _needed_libraries(case: PreflightContext, builds: list[_Build]) -> list[tuple[Path, Version]]:
    if case.elsewhere and not all(build.libraries for build in builds):
        raise CannotRun("The builds here are not for GPUs, so they say nothing of that machine's.")
    return list(dict.fromkeys(library for build in builds for library in build.libraries))


def check_driver(case: PreflightContext) -> Finding:
    machine, described = case.machine, parse_version(case.settings.hardware.cuda or "")
    if machine.cuda and not case.elsewhere:
        cuda, driver = machine.cuda, f"Driver {machine.driver}"
    elif described:
        cuda, driver = described, "The described driver"
    else:
        raise CannotRun('Set hardware.cuda to what nvidia-smi shows there as "CUDA Version".')
    builds, supported, problems = _builds(case), f"{driver} supports CUDA {show_version(cuda)}", []
    libraries, quantized = _needed_libraries(case, builds), _needs_marlin(case)
    for whose, torch in [(build.whose, build.torch) for build in builds if build.torch]:
        if torch.cuda is None and not case.elsewhere:
            message = f"There are GPUs, but {whose} torch {torch.version} has no CUDA and will use the CPU."
            problems.append(Finding("warn", message, "Install a CUDA build of torch."))
        elif torch.cuda and torch.cuda > cuda:  # within a major release, machine code runs on any driver
            message = (
                f"{supported}, and {whose} torch {torch.version} was built for {show_version(torch.cuda)}."
            )
            fix = f"Upgrade the driver, or install builds for CUDA {show_version(cuda)} or older."
            problems.append(Finding("fail" if torch.cuda[0] > cuda[0] else "warn", message, fix))

    def judge_ptx() -> Finding:
        refused = [
            (file.name, code.cuda)
            for file, capability in libraries
            for code in (chosen_for(capability, each) for each in read_fat_binaries(file))
            if code and code.cuda and code.cuda > cuda and _is_used(code, file, quantized)
        ]
        if not refused:
            return Finding("pass", f"{supported}, which covers the kernels that this run needs.")
        needed = show_version(max(version for _, version in refused))
        where = some([f"{count} in {name}" for name, count in Counter(name for name, _ in refused).items()])
        bridged = case.engine_env.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "").lower() in ("1", "true")
        return Finding(
            "warn" if bridged else "fail",  # the rehearsal shows if the compatibility libraries suffice
            f"{supported}, and this run needs CUDA {needed}. Some of its kernels have no machine code for "
            f"these cards, only PTX that an older driver refuses after the load ({where}).",
            f"Upgrade the driver to one for CUDA {needed} or newer, or build vLLM from source with "
            f"CUDA {show_version(cuda)} and set engine.python.",
        )

    finding = remembered("driver", [supported, quantized, _stamps(libraries)], judge_ptx, slow=False)
    return worst([finding, *problems])


def _needs_marlin(case: PreflightContext) -> bool:
    """Whether the engine's weights are quantized, or may be, in a form that its cards cannot multiply."""
    target = case.resolution
    if not isinstance(target, Target) or case.option("--quantization"):
        return True
    scheme = target.text_config.get("quantization_config") or {}
    if scheme.get("quant_method") == "fp8" or scheme.get("format") == "float-quantized":
        return any(card.capability < NATIVE_FP8 for card in case.engine_cards)
    return bool(scheme or any(target.folder.glob("*quant*.json")))


def _is_used(code: Code, library: Path, quantized: bool) -> bool:
    """Whether the run may launch these kernels. Those for quantized weights count only if it has any."""
    text = code.text(library)
    return text is None or (bool(text) and (quantized or not _FOR_QUANTIZED_WEIGHTS.search(text)))


def check_kernels(case: PreflightContext) -> Finding:
    libraries = _needed_libraries(case, _builds(case))

    def read() -> Finding:
        problems, seen = [], []
        for file, capability in libraries:
            if not (codes := [code for fat_binary in read_fat_binaries(file) for code in fat_binary]):
                continue
            seen.append(file.name)
            built = ", ".join(map(show_version, sorted({code.architecture for code in codes})))
            message = f"{file} has kernels for {built}, and none for capability {show_version(capability)}."
            fix = f"Install a build that includes {show_version(capability)}."
            if (code := chosen_for(capability, codes)) is None:
                problems.append(Finding("fail", message, fix))
            elif code.ptx and _FLASH_ATTENTION_2 not in file.name:  # which is PTX for every newer card
                problems.append(Finding("warn", f"{message} The driver has to compile older ones.", fix))
        if not seen:
            raise CannotRun("No CUDA kernels were found in the installed builds.")
        return worst(problems, f"These GPUs have kernels in {some(list(dict.fromkeys(seen)))}.")

    return remembered("kernels", _stamps(libraries), read, slow=False)


def check_compiler(case: PreflightContext) -> Finding:
    """Triton builds a small Python extension for its kernels when they are first launched."""
    case.require_the_machine()
    users = {}
    if case.needs_vllm and case.engine_cards and case.found_vllm:
        python = engine_python(case.settings.engine)
        users["vLLM"] = python, case.engine_env | {"PATH": engine_path(python, case.engine_env)}
    if case.train_cards:
        users["training"] = sys.executable, case.train_env
    if not users:
        raise CannotRun("It is for Triton, which needs a GPU; see `gpus`.")
    problems = [problem for who, user in users.items() if (problem := _try_compiler(case, who, *user))]
    return worst(problems, f"A C compiler and Python.h are there for the kernels of {' and '.join(users)}.")


def _try_compiler(case: PreflightContext, who: str, python: str, env: dict[str, str]) -> Finding | None:
    names = [env["CC"]] if "CC" in env else ["gcc", "clang"]  # in Triton's order
    compiler = next(filter(None, (shutil.which(name, path=env.get("PATH")) for name in names)), None)
    if compiler is None:
        message = f"Triton needs a C compiler for the kernels of {who}, and finds no {' or '.join(names)}."
        return Finding(
            "fail", message, "Install gcc (`apt install build-essential`), or set CC to a compiler."
        )
    headers = locate(case, python, env, [])["headers"]
    with tempfile.TemporaryDirectory(prefix="eagle3pipe-") as scratch:
        Path(scratch, "trial.c").write_text("#include <Python.h>\n")
        options = ["-shared", "-fPIC", f"-I{headers}", "-o", f"{scratch}/trial.so"]
        reply = run_probe(case, [compiler, f"{scratch}/trial.c", *options], env)
    if not reply.status:
        return None
    if not Path(headers, "Python.h").exists():
        message = f"Triton needs Python.h for the kernels of {who}, and {python} has none in {headers}."
        return Finding("fail", message, "Install that Python's headers (`apt install python3-dev`).")
    message = f"Triton needs a C compiler for the kernels of {who}, and {compiler} fails: {reply.cause}."
    return Finding("fail", message, "Repair it, or set CC to another.")
