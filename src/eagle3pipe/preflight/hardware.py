"""This machine's GPUs as nvidia-smi reports them, and what a build of torch was compiled for.

Neither is asked of CUDA, which would take memory from the first GPU.
"""

import csv
import importlib.util
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from eagle3pipe.settings.hardware import HardwareSettings
from eagle3pipe.system.errors import one_line

Version = tuple[int, int]

NATIVE_FP8 = (8, 9)  # the first capability that multiplies in FP8
_FIELDS = "index,uuid,name,compute_cap,memory.total,memory.free,driver_version"


@dataclass(frozen=True)
class Gpu:
    index: str
    uuid: str
    name: str
    capability: Version
    memory: int | None  # None where it is shared with the host
    free: int | None


@dataclass(frozen=True)
class Machine:
    gpus: list[Gpu]
    driver: str = ""
    cuda: Version | None = None  # the newest that the driver supports
    trouble: str = ""  # what nvidia-smi said, if it is there and failed


@dataclass(frozen=True)
class TorchBuild:
    folder: Path
    version: str
    cuda: Version | None  # None for a build without CUDA


def parse_version(text: str) -> Version | None:
    match = re.search(r"(\d+)\.(\d+)", text)
    return (int(match[1]), int(match[2])) if match else None


def show_version(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def read_machine() -> Machine:
    if shutil.which("nvidia-smi") is None:
        return Machine([])
    try:
        table = _nvidia_smi(f"--query-gpu={_FIELDS}", "--format=csv,noheader,nounits")
        cuda = re.search(r"CUDA (?:UMD )?Version\s*:\s*(\S+)", _nvidia_smi())
        rows = list(csv.reader(table.strip().splitlines(), skipinitialspace=True))
        gpus = [
            Gpu(index, uuid, name, parse_version(capability) or (0, 0), _mib(memory), _mib(free))
            for index, uuid, name, capability, memory, free, _ in rows
        ]
    except subprocess.CalledProcessError as error:
        return Machine([], trouble=one_line(f"{error.stdout} {error.stderr}", 200) or str(error))
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        return Machine([], trouble=str(error))
    driver = rows[-1][-1] if rows else ""
    return Machine(gpus, driver, parse_version(cuda[1]) if cuda else None)


def _nvidia_smi(*arguments: str) -> str:
    command = ["nvidia-smi", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout


def _mib(text: str) -> int | None:
    return int(text) * 2**20 if text.isdigit() else None


def described_gpus(hardware: HardwareSettings) -> list[Gpu]:
    """The GPUs of a preset such as `sm120x8`. Empty for `hardware=auto`."""
    capability = parse_version(hardware.capability or "") or (0, 0)
    return [
        Gpu(str(index), "", hardware.name, capability, hardware.gpu_memory, hardware.gpu_memory)
        for index in range(hardware.gpus or 0)
    ]


def visible(gpus: list[Gpu], devices: str | None) -> list[Gpu]:
    """The GPUs in a CUDA_VISIBLE_DEVICES. As in CUDA, the list ends at the first entry that names none."""
    if devices is None or devices.startswith("MIG-"):
        return gpus
    found: list[Gpu] = []
    for entry in map(str.strip, devices.split(",")):
        if entry.startswith("GPU-"):
            named = [gpu for gpu in gpus if gpu.uuid.startswith(entry)]
        else:
            named = [gpu for gpu in gpus if gpu.index == entry]
        if not named or named[0] in found:
            break
        found.append(named[0])
    return found


def package_folder(name: str) -> Path | None:
    """Where this interpreter has a package, which is not imported."""
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def own_torch() -> TorchBuild | None:
    return read_torch(package_folder("torch"))


def read_torch(folder: Path | None) -> TorchBuild | None:
    if folder is None or not (folder / "version.py").exists():
        return None
    source = (folder / "version.py").read_text()
    values = dict(re.findall(r"^(\w+)[^=\n]*= *['\"]?([^'\"\n]*)", source, re.MULTILINE))
    return TorchBuild(folder, values.get("__version__", "unknown"), parse_version(values.get("cuda", "")))
