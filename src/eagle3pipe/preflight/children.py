"""Probes: slow or risky questions that child processes answer, and the memory of those that passed."""

import importlib.metadata
import json
import logging
import os
import signal
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from eagle3pipe.preflight.case import PreflightContext
from eagle3pipe.preflight.check import CannotRun, Finding
from eagle3pipe.system.children import Child, Mark
from eagle3pipe.system.errors import Refusal, one_line
from eagle3pipe.system.files import fingerprint, read_json, write_json
from eagle3pipe.system.processes import home

log = logging.getLogger(__name__)

PACKAGE = Path(__file__).parents[1]
PROBES = Path(__file__).parent / "probes"


@dataclass(frozen=True)
class Reply:
    status: int
    output: str

    @property
    def answer(self) -> dict[str, Any]:
        """The last JSON object that the probe printed; libraries print around it."""
        for line in reversed(self.output.splitlines()):
            with suppress(ValueError):
                if line.startswith("{"):
                    return dict(json.loads(line))
        return {}

    @property
    def cause(self) -> str:
        """The exception that ended it, else its last words."""
        _, traceback, rest = self.output.rpartition("Traceback (most recent call last):")
        lines = [line for line in rest.splitlines() if line.strip()]
        if traceback:
            lines = lines[next((at for at, line in enumerate(lines) if not line.startswith(" ")), 0) :][:4]
        elif self.status < 0:
            return f"it was ended by {signal.Signals(-self.status).name}"
        else:
            lines = lines[-2:]
        return one_line(" ".join(lines), 600) or f"it exited with status {self.status}"


def run_probe(case: PreflightContext, command: list[str], *environments: Mapping[str, str]) -> Reply:
    """One process for each environment. Gives the reply of the first to fail, else of the first."""
    deadline = case.probe_deadline()
    with ExitStack() as stack:
        outputs = {}
        for env in environments:
            output = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            child = Child(command, Mark("probe"), env, output, "dies")  # also if it is stuck on a GPU
            stack.callback(child.end)
            outputs[child] = output
        while not any(codes := [child.poll() for child in outputs]) and None in codes:
            case.pause(deadline)
        telling = max(outputs, key=lambda child: bool(child.returncode))
        outputs[telling].seek(0)
        return Reply(telling.returncode, outputs[telling].read())


def failed(case: PreflightContext, id: str, reply: Reply, message: str, fix: str) -> Finding:
    return Finding("fail", message, f"{fix} The whole output is in {keep_output(case, id, reply)}.")


def keep_output(case: PreflightContext, id: str, reply: Reply) -> Path:
    """An exception's last line does not always tell the cause."""
    path = case.settings.run_dir / "logs" / f"preflight-{id}.log"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(case.public(reply.output))
    return path


def remembered(name: str, inputs: object, probe: Callable[[], Finding], slow: bool = True) -> Finding:
    """Run the probe unless it has passed before with these inputs. A slow one is announced."""
    path = home() / "preflight" / f"{name}-{fingerprint([inputs, source_digest('preflight')])}.json"
    with suppress(OSError, Refusal, KeyError):
        return Finding("pass", f"{read_json(path)['message']} Remembered from an earlier run.")
    log.log(
        logging.INFO if slow else logging.DEBUG,
        "preflight: running the slow check `%s`; once it passes, later runs skip it",
        name,
    )
    finding = probe()
    if finding.status == "pass":
        with suppress(OSError):  # the memory only saves time
            write_json(path, {"message": finding.message})
    return finding


def source_digest(folder: str) -> str:
    """A digest of a folder of this package. Its version would not do: that stays the same in a checkout."""
    return xxhash.xxh3_64_hexdigest(b"".join(map(Path.read_bytes, sorted((PACKAGE / folder).rglob("*.py")))))


def stamp(package: Path) -> str:
    """Changes with any edit of a package's source, without reading it."""
    stats = ((str(path), path.stat()) for path in package.rglob("*.py"))
    return fingerprint(sorted((path, stat.st_size, stat.st_mtime_ns) for path, stat in stats))


def versions(*distributions: str) -> list[str]:
    return [found.version for name in distributions for found in importlib.metadata.distributions(name=name)]


def gpu_setup(case: PreflightContext, env: Mapping[str, str]) -> list[object]:
    """What decides how the GPUs behave. A reboot counts, since IOMMU and ACS are set at boot."""
    prefixes = ("NCCL_", "CUDA_", "GLOO_", "TORCH", "PYTORCH_", "TRITON_", "VLLM_", "LD_", "PYTHONPATH")
    variables = {name: value for name, value in env.items() if name.startswith(prefixes)}
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return [[card.uuid for card in case.machine.cards], case.machine.driver, boot, variables]


def locate(case: PreflightContext, python: str, env: Mapping[str, str], modules: list[str]) -> dict[str, Any]:
    """What probes/locate.py finds in an interpreter. It imports no package, so it is quick."""
    reply = run_probe(case, [python, str(PROBES / "locate.py"), *modules], os.environ | dict(env))
    if reply.status:
        raise CannotRun(f"{python} did not run: {reply.cause}.")
    return reply.answer
