"""The detached parent of an engine. It registers the server, and ends it when it has been idle too long.

Usage, by `resident.py` alone: python -m eagle3pipe.engine.keeper ORDERS COMMAND...
"""

import json
import os
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from eagle3pipe.engine.registry import RECORD, Resident, in_use
from eagle3pipe.system.files import write_json
from eagle3pipe.system.processes import Child, Mark, Process


def main() -> None:
    orders = json.loads(sys.argv[1])
    folder = Path(orders["folder"])
    record = orders["record"]
    if os.fork():  # leave the pipeline's process tree, which a scheduler may kill as a whole
        return
    server = Child(sys.argv[2:], Mark("engine", record["id"]), os.environ, None, "stays")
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
