"""What an engine's log says: how far the load is, and why a start failed."""

import re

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
_MOST_LINES, _MOST_CHARACTERS = 4, 1200


def load_progress(log: str) -> tuple[int, int] | None:
    """Weight files loaded and their number, once the load has begun. A draft's file does not count."""
    counts = [(int(done), int(total)) for done, total in _LOADED.findall(log)]
    return max(counts, key=lambda count: count[::-1], default=None)


def warm_up_step(log: str) -> str | None:
    """What vLLM is doing after it has read the weights, if its log tells."""
    latest = max(_WARM_UP_STEPS, key=log.rfind)
    return _WARM_UP_STEPS[latest] if latest in log else None


def tells_of_a_crash(log: str) -> bool:
    since_start = log.rpartition(_STARTED)[2]
    return bool(_FATAL.search(since_start) or _CRASH.search(since_start))


def root_cause(log: str) -> str:
    """The error of the process that failed first.

    vLLM's last line only says that some process has failed, and its first traceback is often of an
    optional import that it has got past.
    """
    lines = _lines(log.rpartition(_STARTED)[2])
    for number, (process, text) in enumerate(lines):
        if _FATAL.match(text) or _CRASH.search(text):
            own = [text for other, text in lines[number:] if other == process]
            if causes := _causes(own):
                return causes[0][:_MOST_CHARACTERS]
    # No worker reported a failure: the server itself failed, or a worker was killed without a word.
    texts = [text for _, text in lines]
    start = max((number for number, text in enumerate(texts) if text.startswith("Traceback")), default=0)
    if causes := _causes(texts[start:]):
        return causes[-1][:_MOST_CHARACTERS]
    telling = [text for text in texts if _CONSEQUENCE.search(text)] or [text for text in texts if text][-1:]
    silent = "its log names no cause; a process may have been killed for lack of memory (see dmesg)"
    return f"{silent}. The log says: {telling[0][:_MOST_CHARACTERS]}" if telling else silent


def _lines(log: str) -> list[tuple[str | None, str]]:
    """Each line's process and text, since the ranks write at once. Warnings are left out."""
    lines = []
    for line in _COLOUR.sub("", log).splitlines():
        prefix = _PREFIX.match(line)
        if prefix and prefix["level"] != "WARNING":
            lines.append((prefix["process"], line[prefix.end() :].rstrip()))
    return lines


def _causes(lines: list[str]) -> list[str]:
    errors = (_message(lines[n : n + _MOST_LINES]) for n, line in enumerate(lines) if _is_error(line))
    return [error for error in errors if not _CONSEQUENCE.search(error)]


def _is_error(line: str) -> bool:
    return bool(_ERROR.match(line) or _CRASH.search(line))


def _message(lines: list[str]) -> str:
    """An error with the lines that continue it, where its first says nothing, as pydantic's does."""
    message = lines[:1]
    if re.search(r"validation error|terminate called|:$", lines[0]):
        for line in lines[1:]:
            if not line or line.startswith(("Traceback", "  File")) or "For further information" in line:
                break
            message.append(line.strip().partition(" [type=")[0])
    return " ".join(message)
