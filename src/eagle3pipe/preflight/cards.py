"""This machine's GPUs, as nvidia-smi reports them. Asking CUDA would take memory from the first card."""

import csv
import re
import shutil
import subprocess
from dataclasses import dataclass

from eagle3pipe.settings.hardware import HardwareSettings
from eagle3pipe.system.errors import one_line

Version = tuple[int, int]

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
    cards: list[Gpu]
    driver: str = ""
    cuda: Version | None = None  # the newest that the driver supports
    trouble: str = ""  # what nvidia-smi said, if it is there and failed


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
        cards, driver = [], ""
        for index, uuid, name, capability, memory, free, driver in csv.reader(  # noqa: B007
            table.strip().splitlines(), skipinitialspace=True
        ):
            cards.append(
                Gpu(index, uuid, name, parse_version(capability) or (0, 0), _mib(memory), _mib(free))
            )
    except subprocess.CalledProcessError as error:
        return Machine([], trouble=one_line(f"{error.stdout} {error.stderr}", 200) or str(error))
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        return Machine([], trouble=str(error))
    return Machine(cards, driver, parse_version(cuda[1]) if cuda else None)


def _nvidia_smi(*arguments: str) -> str:
    return subprocess.run(
        ["nvidia-smi", *arguments], capture_output=True, text=True, check=True, timeout=30
    ).stdout


def _mib(text: str) -> int | None:
    return int(text) * 2**20 if text.isdigit() else None


def described_cards(hardware: HardwareSettings) -> list[Gpu]:
    """Empty for `hardware=auto`."""
    capability, memory = parse_version(hardware.capability or "") or (0, 0), hardware.gpu_memory
    return [
        Gpu(str(index), "", hardware.name, capability, memory, memory) for index in range(hardware.gpus or 0)
    ]


def visible(cards: list[Gpu], devices: str | None) -> list[Gpu]:
    """As CUDA reads CUDA_VISIBLE_DEVICES: the list ends at the first entry that names no card."""
    if devices is None or devices.startswith("MIG-"):
        return cards
    found: list[Gpu] = []
    for entry in (entry.strip() for entry in devices.split(",")):
        named = [
            c for c in cards if entry == c.index or (entry.startswith("GPU-") and c.uuid.startswith(entry))
        ]
        if not named or named[0] in found:
            break
        found.append(named[0])
    return found
