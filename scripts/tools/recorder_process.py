"""`eagle3pipe record` as a process, for its tests, its check and its benchmark."""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eagle3pipe.data.readers.sources import read_source
from eagle3pipe.settings.data import Source


@dataclass(frozen=True)
class RunningRecorder:
    process: subprocess.Popen[str]
    url: str
    folder: Path

    def stop(self) -> str:
        """End it as a service manager would, and return its last status line."""
        self.process.terminate()
        output, _ = self.process.communicate(timeout=60)
        assert self.process.returncode == 0 and "Traceback" not in output, output
        return output.splitlines()[-1]

    def rows(self) -> list[dict[str, Any]]:
        return recorded_rows(self.folder) if any(self.folder.iterdir()) else []


def recorded_rows(path: Path) -> list[dict[str, Any]]:
    return [row.content for row in read_source(Source(path=str(path)), None, "data.path")]


@contextmanager
def recording(server: str, folder: Path, *options: str) -> Iterator[RunningRecorder]:
    command = [sys.executable, "-m", "flows.cli", "record", server, str(folder), "--port", "0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            first_line = process.stdout.readline()
            address = re.search(r"clients at (\S+)", first_line)
            assert address, first_line + process.stdout.read()
            yield RunningRecorder(process, address[1], folder)
        finally:
            process.kill()
