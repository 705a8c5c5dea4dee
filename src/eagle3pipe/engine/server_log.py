"""What an engine's log says: its important lines as they come, how far the load is, and why it died."""

import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from eagle3pipe.system.errors import StageFailure

log = logging.getLogger("eagle3pipe.engine.server")

# An error in backticks is one that a warning merely quotes.
_IMPORTANT = re.compile(
    r"(?<!`)\b\w*(Error|Exception): |\bCRITICAL\b|Model loading took|KV cache size|Maximum concurrency"
    r"|startup complete|^eagle3pipe: "
)
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# Such as `(Worker_TP0 pid=12) ERROR 01-31 12:00:00 [multiproc_executor.py:870] `. Any part may be absent.
_PREFIX = re.compile(
    r"(?P<process>\([\w -]+ pid=\d+\) ?)*(?:\[rank\d+\]: ?)?"
    r"(?:(?P<level>[A-Z]+) [\d-]+ [\d:.]+ \[[^\]]*\] ?)?"
)
_FATAL = re.compile(r"(?:WorkerProc|EngineCore) (?:failed|hit an exception|encountered a fatal error)")
_CRASH = re.compile(r"Fatal Python error|Segfault encountered|terminate called|Illegal instruction|Bus error")
_ERROR = re.compile(
    r"(?:\w+\.)*(?:\w*(?:Error|Exception)|OutOfResources)(?::|$)"
    r"|\S+(?: serve)?: (?:error: |Error while finding module|No module named)"
)
# What the other processes say once one has failed.
_CONSEQUENCE = re.compile(
    r"initialization failed|See (?:root cause|stack trace)|EngineDeadError|died unexpectedly|EOFError"
    r"|BrokenPipeError|CancelledError|Connection (?:closed|reset) by peer|RuntimeError: cancelled"
)
_LOADED = re.compile(r"Loading [^|\n]*\d+% Completed \| (\d+)/(\d+)")
# What vLLM logs as it begins or ends a long step of its warm-up, and the step that it is then in.
_WARM_UP_STEPS = {
    "Starting torch.compile": "compiling the model",
    "Dynamo bytecode transform": "compiling the model",
    "Warming up model for the compilation": "compiling the model",
    "torch.compile took": None,
    "Capturing CUDA graphs": "capturing CUDA graphs",
    "Graph capturing finished": None,
}
_STARTED = "Application startup complete"
_MOST_LINES, _MOST_CHARACTERS = 4, 1200  # of a cause
_MOST_RELAYED = 200  # lines; a server that fails every request must not flood the run's log
_TAIL_BYTES = 2**22


@contextmanager
def relay_log(path: Path) -> Iterator[None]:
    """While the block runs, repeat the important new lines in our own log."""
    done = threading.Event()

    def follow() -> None:
        seen: set[str] = set()
        with path.open(errors="replace") as file:
            file.seek(0, os.SEEK_END)
            while not done.wait(0.5) and len(seen) < _MOST_RELAYED:
                for line in map(str.strip, file.readlines()):
                    if _IMPORTANT.search(line) and line not in seen and len(seen) < _MOST_RELAYED:
                        seen.add(line)
                        log.info("engine: %s", line.removeprefix("eagle3pipe: ")[:400])

    threading.Thread(target=follow, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def load_progress(text: str) -> tuple[int, int] | None:
    """Weight files loaded and their number, once the load has begun. A draft's file does not count."""
    counts = [(int(done), int(total)) for done, total in _LOADED.findall(text)]
    return max(counts, key=lambda count: (count[1], count[0]), default=None)


def warm_up_step(text: str) -> str | None:
    """What vLLM is doing after it has read the weights, if its log tells."""
    latest = max(_WARM_UP_STEPS, key=text.rfind)
    return _WARM_UP_STEPS[latest] if latest in text else None


def has_crashed(path: Path) -> bool:
    """A server may linger after its workers have failed."""
    since_start = _tail(path).rpartition(_STARTED)[2]
    return bool(_FATAL.search(since_start) or _CRASH.search(since_start))


def why_it_died(path: Path, what: str) -> StageFailure:
    text = _tail(path)
    if "eagle3pipe: the server ended with status -9" in text and "Traceback" not in text:
        return StageFailure(f"{what}: it was killed (SIGKILL), by hand or for lack of memory.", log=path)
    return StageFailure(f"{what}: {root_cause(text)}", log=path)


def _tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        return file.read().decode(errors="replace")


def root_cause(text: str) -> str:
    """The error of the process that failed first.

    vLLM's last line only says that some process has failed, and its first traceback is often of an
    optional import that it has got past.
    """
    lines = _lines(text.rpartition(_STARTED)[2])
    for number, (process, line) in enumerate(lines):
        if _FATAL.match(line) or _CRASH.search(line):
            own = [later for other, later in lines[number:] if other == process]
            if causes := _causes(own):
                return causes[0][:_MOST_CHARACTERS]
    # No worker reported a failure: the server itself failed, or a worker was killed without a word.
    texts = [line for _, line in lines]
    start = max((number for number, line in enumerate(texts) if line.startswith("Traceback")), default=0)
    if causes := _causes(texts[start:]):
        return causes[-1][:_MOST_CHARACTERS]
    last_line = next(filter(None, reversed(texts)), None)
    quoted = next(filter(_CONSEQUENCE.search, texts), last_line)
    silent = "its log names no cause; a process may have been killed for lack of memory (see dmesg)"
    return f"{silent}. The log says: {quoted[:_MOST_CHARACTERS]}" if quoted else silent


def _lines(text: str) -> list[tuple[str | None, str]]:
    """Each line's process and text, since the ranks write at once. Warnings are left out."""
    lines = []
    for line in _COLOUR.sub("", text).splitlines():
        prefix = _PREFIX.match(line)
        if prefix and prefix["level"] != "WARNING":
            lines.append((prefix["process"], line[prefix.end() :].rstrip()))
    return lines


def _causes(lines: list[str]) -> list[str]:
    starts = [number for number, line in enumerate(lines) if _ERROR.match(line) or _CRASH.search(line)]
    errors = [_message(lines[start : start + _MOST_LINES]) for start in starts]
    return [error for error in errors if not _CONSEQUENCE.search(error)]


def _message(lines: list[str]) -> str:
    """An error with the lines that continue it, where its first says nothing, as pydantic's does."""
    message = lines[:1]
    if re.search(r"validation error|terminate called|:$", lines[0]):
        for line in lines[1:]:
            if not line or line.startswith(("Traceback", "  File")) or "For further information" in line:
                break
            message.append(line.strip().partition(" [type=")[0])
    return " ".join(message)
