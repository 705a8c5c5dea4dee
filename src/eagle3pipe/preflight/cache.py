"""The memory of slow checks that have passed, in the `preflight` folder of EAGLE3PIPE_HOME.

A result is stored under a fingerprint of its inputs. Our own source and packages always count. Of the
settings, give whole sections less the names known not to matter, so that a new setting counts by itself.
"""

import logging
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

from eagle3pipe.preflight.context import PreflightContext
from eagle3pipe.preflight.findings import Finding
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import fingerprint, read_json, write_json
from eagle3pipe.system.processes import home
from eagle3pipe.system.redaction import storable

log = logging.getLogger(__name__)

PACKAGE = Path(__file__).parents[1]
_GPU_VARIABLES = ("NCCL_", "CUDA_", "GLOO_", "TORCH", "PYTORCH_", "TRITON_", "VLLM_", "LD_", "PYTHONPATH")


class CacheEntry:
    """One JSON object. The cache only saves time, so it passes over files that it cannot use."""

    def __init__(self, name: str, inputs: object) -> None:
        self._path = home() / "preflight" / f"{name}-{fingerprint([inputs, _own_software()])}.json"

    def read(self) -> dict[str, Any]:
        with suppress(OSError, Refusal):
            return read_json(self._path)
        return {}

    def write(self, content: Mapping[str, Any]) -> None:
        with suppress(OSError):
            write_json(self._path, content)


def remembered(name: str, inputs: object, probe: Callable[[], Finding], slow: bool = True) -> Finding:
    """Run the probe unless it has passed before with these inputs. A slow one is announced."""
    entry = CacheEntry(name, inputs)
    if message := entry.read().get("message"):
        return Finding("pass", f"{message} Remembered from an earlier run.")
    if slow:
        log.info("preflight: running the slow check `%s`; once it passes, later runs skip it", name)
    finding = probe()
    if finding.status == "pass":
        entry.write({"message": storable(finding.message)})
    return finding


@cache
def _own_software() -> str:
    """A digest of our source and of what is installed. Our version stays the same in a checkout."""
    source = b"".join(path.read_bytes() for path in sorted(PACKAGE.rglob("*.py")))
    installed = {info.name for folder in sys.path for info in Path(folder).glob("*.dist-info")}
    return fingerprint([xxhash.xxh3_64_hexdigest(source), sys.executable, sorted(installed)])


def stamp(files: Iterable[Path]) -> str:
    """A digest that changes with any edit of these files, without reading them."""
    stats = {str(file): file.stat() for file in files if file.exists()}
    return fingerprint({name: [stat.st_size, stat.st_ctime_ns] for name, stat in stats.items()})


def gpu_setup(context: PreflightContext, env: Mapping[str, str]) -> list[object]:
    """What decides how the GPUs behave. A reboot counts, since IOMMU and ACS are set at boot."""
    given = context.settings.hardware.env | context.settings.engine.env
    variables = {
        name: value for name, value in env.items() if name in given or name.startswith(_GPU_VARIABLES)
    }
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return [[gpu.uuid for gpu in context.machine.gpus], context.machine.driver, boot, variables]
