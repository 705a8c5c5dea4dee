"""The detached parent of an engine. It registers the server, and ends it when it has been idle too long.

Usage, by `resident.py` alone: python -m eagle3pipe.engine.keeper ORDERS COMMAND...
"""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from eagle3pipe.engine.registry import RECORD, Resident, in_use
from eagle3pipe.system.files import write_json
from eagle3pipe.system.processes import Child, Mark, Process
from eagle3pipe.system.redaction import without_words


def _copy_to_log(lines: Iterable[bytes], secrets: list[str]) -> None:
    """vLLM logs its options, and an error may repeat a variable."""
    for line in lines:
        with suppress(OSError):  # on a full disk, the server must not wait for its pipe
            os.write(1, without_words(line.decode(errors="replace"), secrets).encode())


def main() -> None:
    orders = json.loads(sys.argv[1])
    folder = Path(orders["folder"])
    record = orders["record"]
    if os.fork():  # leave the pipeline's process tree, which a scheduler may kill as a whole
        return
    secrets = json.loads(os.environ.pop("EAGLE3PIPE_SECRETS"))
    # Where it can, the server writes its log itself, and so does not depend on this process.
    output = subprocess.PIPE if secrets else None
    mark = Mark("engine", record["id"])
    server = Child(sys.argv[2:], mark, os.environ, output, "stays", stderr=subprocess.STDOUT)
    copying = threading.Thread(target=_copy_to_log, args=[server.stdout or [], secrets], daemon=True)
    copying.start()
    try:
        write_json(folder / RECORD, {**record, "server": asdict(Process.of(server.pid))})
    except OSError:
        server.end()  # nobody could ever find it
        raise
    if orders["loads"]:
        with suppress(OSError):
            Path(orders["loads"], record["id"]).touch()
    resident = Resident.read(folder)
    assert resident is not None
    # The starter passed its lock on, so no second engine starts before this one is on record.
    os.close(orders["lock"])

    last_used = time.monotonic()
    while (folder / RECORD).exists():
        if server.ended_within(0.5):
            copying.join(2)
            print(f"eagle3pipe: the server ended with status {server.returncode}.")
            break
        if in_use(folder):
            last_used = time.monotonic()
        elif time.monotonic() - last_used > resident.idle_timeout:
            print("eagle3pipe: stopping, since no run has used this engine for engine.idle_timeout.")
            break
    resident.stop()


if __name__ == "__main__":
    main()
