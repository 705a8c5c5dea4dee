"""An engine's log, brought to the user: its important lines as they come, and the cause of its death."""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from eagle3pipe.engine.server_log import root_cause, tells_of_a_crash
from eagle3pipe.system.errors import StageFailure

log = logging.getLogger("eagle3pipe.engine.server")

# An error in backticks is one that a warning merely quotes.
_IMPORTANT = re.compile(
    r"(?<!`)\b\w*(Error|Exception): |\bCRITICAL\b|Model loading took|KV cache size|Maximum concurrency"
    r"|startup complete|^eagle3pipe: "
)
_MOST_LINES = 200  # a server that fails every request must not flood the run's log
_TAIL_BYTES = 2**22


@contextmanager
def relay_log(path: Path) -> Iterator[None]:
    """While the block runs, repeat the important new lines in our own log."""
    done = threading.Event()

    def follow() -> None:
        seen: set[str] = set()
        with path.open(errors="replace") as file:
            file.seek(0, 2)
            while not done.wait(0.5) and len(seen) < _MOST_LINES:
                for line in map(str.strip, file.readlines()):
                    if _IMPORTANT.search(line) and line not in seen and len(seen) < _MOST_LINES:
                        seen.add(line)
                        log.info("engine: %s", line.removeprefix("eagle3pipe: ")[:400])

    threading.Thread(target=follow, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        return file.read().decode(errors="replace")


def has_crashed(path: Path) -> bool:
    """A server may linger after its workers have failed."""
    return tells_of_a_crash(_tail(path))


def why_it_died(path: Path, what: str) -> StageFailure:
    text = _tail(path)
    if "eagle3pipe: the server ended with status -9" in text and "Traceback" not in text:
        return StageFailure(f"{what}: it was killed (SIGKILL), by hand or for lack of memory.", log=path)
    return StageFailure(f"{what}: {root_cause(text)}", log=path)
