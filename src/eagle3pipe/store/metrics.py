"""A training's metrics.jsonl: one JSON object a line, with a `kind` and a `step`. Lines are only added."""

import json
import math
import os
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from eagle3pipe.system.files import FORMAT, check_format

_TAIL_BYTES = 2**22


def metrics_path(training: Path) -> Path:
    return training / "metrics.jsonl"


def append_metrics(training: Path, kind: str, step: int, **values: Any) -> None:
    line = json.dumps({"kind": kind, "step": step} | {key: _finite(value) for key, value in values.items()})
    with metrics_path(training).open("a+b") as file:
        size = file.tell()
        if size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n":  # a crash tore the last line
            file.write(b"\n")
        file.write(line.encode() + b"\n")


def mark_start(training: Path, step: int) -> None:
    """Record a start at `step`. Earlier lines about later steps no longer count: that work is redone."""
    append_metrics(training, "start", step, format=FORMAT)


def _finite(value: Any) -> Any:
    """Replace NaN and infinity with null, since JSON has neither."""
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def parse_line(line: bytes) -> dict[str, Any] | None:
    """A line of the metrics. None if a crash tore it."""
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) and {"kind", "step"} <= record.keys() else None


def _records(training: Path, only_tail: bool = False) -> Iterator[dict[str, Any]]:
    path = metrics_path(training)
    if path.exists():
        with path.open("rb") as file:
            if only_tail:
                file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
            yield from filter(None, map(parse_line, file))


def read_metrics(training: Path, sample_ids: bool = True) -> list[dict[str, Any]]:
    """The `train`, `validation` and `evaluation` lines, without those that a resume superseded."""
    kept: dict[tuple[str, int], dict[str, Any]] = {}
    for record in _records(training):
        if not sample_ids:  # they are most of the file
            record.pop("sample_ids", None)
        if record["kind"] == "start":
            check_format(record["format"], metrics_path(training))
            kept = {key: earlier for key, earlier in kept.items() if earlier["step"] <= record["step"]}
        else:
            kept[record["kind"], record["step"]] = record
    return list(kept.values())


def latest_step(training: Path) -> int:
    steps = [record["step"] for record in _records(training, only_tail=True)]
    return steps[-1] if steps else 0


def latest_rate(training: Path) -> float | None:
    """Tokens a second, over the last steps."""
    records = _records(training, only_tail=True)
    rates = [record["tokens_per_second"] for record in records if record.get("tokens_per_second")]
    return statistics.median(rates) if rates else None
