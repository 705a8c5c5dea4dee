"""metrics.jsonl: one JSON object a line, each with a `kind` and a `step`. Lines are only ever added."""

import json
import math
import os
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from eagle3pipe.system.files import FORMAT, check_format

_TAIL_BYTES = 2**22


def metrics_path(folder: Path) -> Path:
    return folder / "metrics.jsonl"


def append_metrics(folder: Path, kind: str, step: int, **values: Any) -> None:
    line = json.dumps({"kind": kind, "step": step} | {key: _finite(value) for key, value in values.items()})
    with metrics_path(folder).open("a+b") as file:
        size = file.tell()
        torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
        file.write(b"\n" * torn + line.encode() + b"\n")


def mark_start(folder: Path, step: int) -> None:
    """Record a start at `step`. Earlier lines about later steps no longer count: that work is redone."""
    append_metrics(folder, "start", step, format=FORMAT)


def _finite(value: Any) -> Any:
    """Replace NaN and infinity with null, since JSON has neither."""
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def parse_line(line: bytes) -> dict[str, Any] | None:
    """None for a line that a crash tore."""
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) and {"kind", "step"} <= record.keys() else None


def _records(path: Path) -> Iterator[dict[str, Any]]:
    if path.exists():
        with path.open("rb") as file:
            yield from filter(None, map(parse_line, file))


def read_metrics(folder: Path, sample_ids: bool = True) -> list[dict[str, Any]]:
    """The `train`, `validation` and `evaluation` lines, without those that a resume superseded."""
    kept: dict[tuple[str, int], dict[str, Any]] = {}
    for record in _records(metrics_path(folder)):
        if not sample_ids:  # they are most of the file
            record.pop("sample_ids", None)
        if record["kind"] == "start":
            check_format(record["format"], metrics_path(folder))
            kept = {key: earlier for key, earlier in kept.items() if earlier["step"] <= record["step"]}
        else:
            kept[record["kind"], record["step"]] = record
    return list(kept.values())


def _tail(folder: Path) -> list[dict[str, Any]]:
    if not metrics_path(folder).exists():
        return []
    with metrics_path(folder).open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        return list(filter(None, map(parse_line, file)))


def latest_step(folder: Path) -> int:
    return next((int(record["step"]) for record in reversed(_tail(folder))), 0)


def latest_rate(folder: Path) -> float | None:
    """Tokens a second, over the last steps."""
    rates = [record["tokens_per_second"] for record in _tail(folder) if record.get("tokens_per_second")]
    return statistics.median(rates) if rates else None
