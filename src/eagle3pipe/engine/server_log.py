"""What an engine's log says: how far the load is, and why a start failed."""

import re

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# `(Worker_TP0 pid=12) ERROR 01-31 12:00:00 [multiproc_executor.py:870] `, either half of which may be absent
_PREFIX = re.compile(r"(?:\([\w ]+ pid=\d+\) ?)*(?:\[rank\d+\]: ?)?(?:([A-Z]+) [\d-]+ [\d:.]+ \[[^\]]*\] ?)?")
_EXCEPTION = re.compile(r"(?:\w+\.)*(?:\w*(?:Error|Exception)|OutOfResources)(?::|$)")
_USAGE = re.compile(r"\S+(?: serve)?: (?:error: |Error while finding module|No module named)")
_NATIVE = re.compile(
    r"Fatal Python error|Segfault encountered|terminate called|Illegal instruction|Bus error"
)
# What the other processes say once one has failed.
_CONSEQUENCE = re.compile(
    r"initialization failed|See (?:root cause|stack trace)|EngineDeadError|died unexpectedly"
    r"|BrokenPipeError|EOFError|CancelledError|Connection (?:closed|reset) by peer|RuntimeError: cancelled"
)
_LOADED = re.compile(r"Loading [^|\n]*\d+% Completed \| (\d+)/(\d+)")
_MOST_LINES, _MOST_CHARACTERS = 4, 1200


def load_progress(log: str) -> tuple[int, int] | None:
    """Weight files loaded and their number, once the load has begun."""
    counts = _LOADED.findall(log)
    return (int(counts[-1][0]), int(counts[-1][1])) if counts else None


def root_cause(log: str) -> str:
    """The first error that is not the result of another.

    vLLM's last line only says that a process has failed. Tracebacks that it logs as warnings, or that
    precede a successful start, are of errors that it has got past.
    """
    lines = _lines(log.rpartition("Application startup complete")[2])
    errors = [
        _message(lines, number)
        for number, line in enumerate(lines)
        if _EXCEPTION.match(line) or _USAGE.match(line) or _NATIVE.search(line)
    ]
    causes = [error for error in errors if not _CONSEQUENCE.search(error)]
    if causes:
        return causes[0][:_MOST_CHARACTERS]
    last = errors[0] if errors else next((line.strip() for line in reversed(lines) if line.strip(" .")), "")
    unexplained = "the log names no cause; a process may have been killed for lack of memory (see dmesg)"
    return f"{unexplained}. It says: {last[:_MOST_CHARACTERS]}" if last else unexplained


def _lines(log: str) -> list[str]:
    """Without their prefixes. Warnings are left out."""
    lines = []
    for line in _COLOUR.sub("", log).splitlines():
        prefix = _PREFIX.match(line)
        assert prefix is not None
        if prefix[1] != "WARNING":
            lines.append(line[prefix.end() :].rstrip())
    return lines


def _message(lines: list[str], start: int) -> str:
    """An error with the lines that continue it; pydantic's, for one, say nothing on their first."""
    message = lines[start : start + 1]
    if "validation error" in message[0] or message[0].endswith(":") or _NATIVE.search(message[0]):
        for line in lines[start + 1 : start + _MOST_LINES]:
            if not line or line.startswith(("Traceback", "  File")) or "For further information" in line:
                break
            message.append(line.strip().partition(" [type=")[0])
    return " ".join(message)
