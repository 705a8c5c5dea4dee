"""Runs probes: slow or risky questions, which child processes answer."""

import json
import os
import signal
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path
from typing import Any

from eagle3pipe.preflight.context import PreflightContext
from eagle3pipe.preflight.findings import CannotRun, Finding
from eagle3pipe.system.errors import one_line
from eagle3pipe.system.processes import Child, Mark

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
            lines = list(dropwhile(lambda line: line.startswith(" "), lines))[:4]
        elif self.status < 0:
            return f"it was ended by {signal.Signals(-self.status).name}"
        else:
            lines = lines[-2:]
        return one_line(" ".join(lines), 600) or f"it exited with status {self.status}"


def run_probe(context: PreflightContext, command: list[str], *environments: Mapping[str, str]) -> Reply:
    """Starts one process for each environment. Returns the reply of the first to fail, else of the first."""
    with ExitStack() as stack:
        outputs = {}
        for env in environments:
            output = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            child = Child(command, Mark("probe"), env, output, "dies")  # also if it is stuck on a GPU
            stack.callback(child.end)
            outputs[child] = output
        children = list(outputs)

        def deciding_child() -> Child | None:
            if failed := [child for child in children if child.poll()]:
                return failed[0]
            return children[0] if all(child.returncode == 0 for child in children) else None

        child = context.wait_for(deciding_child)
        outputs[child].seek(0)
        return Reply(child.returncode, outputs[child].read())


def failure_with_log(context: PreflightContext, id: str, output: str, message: str, fix: str) -> Finding:
    return Finding("fail", message, f"{fix} The whole output is in {keep_output(context, id, output)}.")


def keep_output(context: PreflightContext, id: str, output: str) -> Path:
    """Stores a probe's output, since an exception's last line does not always tell the cause."""
    path = context.settings.run_dir / "logs" / f"preflight-{id}.log"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(context.redact(output))
    return path


def locate(context: PreflightContext, python: str, env: Mapping[str, str], *modules: str) -> dict[str, Any]:
    """What probes/locate.py finds in an interpreter. It imports no package, so it is quick."""
    reply = run_probe(context, [python, str(PROBES / "locate.py"), *modules], os.environ | dict(env))
    if reply.status:
        raise CannotRun(f"{python} did not run: {reply.cause}.")
    return reply.answer
