"""The files in a training's folder, besides its checkpoints and rounds.

The pipeline writes `job.json` and `later_tokens.json` for the trainer. The trainer writes `length.json` and
`metrics.jsonl`, which has one JSON object a line, each with a `kind` and a `step`. Lines are only ever added.
"""

import json
import math
import os
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from eagle3pipe.settings.train import DraftSettings, TrainSettings, WandbSettings
from eagle3pipe.store.ids import SampleIds
from eagle3pipe.store.split import Split
from eagle3pipe.system.files import FORMAT, check_format, read_if_whole, read_json, write_json
from eagle3pipe.system.redaction import hide_in

Ending = Literal["finished", "needs_round", "damaged", "stopped"]  # why the trainer exited
Counts = npt.NDArray[np.int64]  # [2, V]: how often each token is supervised, and how often it occurs at all

_PATHS = ("target", "shards", "validation_shards")
_SECTIONS = {"train": TrainSettings, "draft": DraftSettings, "wandb": WandbSettings}
_MOST_COUNTED = 30_000  # samples
_TAIL_BYTES = 2**22


@dataclass(frozen=True)
class Job:
    """What the pipeline asks of the trainer."""

    name: str
    target: Path  # Target.folder
    shards: Path
    validation_shards: Path
    validation_ids: list[str]
    train: TrainSettings
    draft: DraftSettings
    wandb: WandbSettings
    env: dict[str, str]
    settings: dict[str, Any]  # all settings without secrets, for W&B
    wait_for_rounds: bool  # else the trainer exits with "needs_round" when the next one is not published
    start_digest: str | None = None  # of train.init_from, as it went into the training's id
    validation_prompts: str | None = None  # an id of those prompts and of how they were answered


def save_job(training: Path, job: Job) -> None:
    """Paths are stored relative to the folder, which other nodes may mount elsewhere. Secrets stay out."""
    public = {name: value for name, value in hide_in(job.env).items() if value == job.env[name]}
    content = asdict(replace(job, env=public))
    content |= {name: os.path.relpath(content[name].resolve(), training.resolve()) for name in _PATHS}
    content |= {name: content[name].model_dump(mode="json") for name in _SECTIONS}
    write_json(training / "job.json", content)


def load_job(training: Path) -> Job:
    content = read_json(training / "job.json")
    content |= {name: (training / content[name]).resolve() for name in _PATHS}
    content |= {name: section(**content[name]) for name, section in _SECTIONS.items()}
    return Job(**content)


def count_into(counts: Counts, input_ids: npt.ArrayLike, loss_mask: npt.ArrayLike) -> None:
    ids = np.asarray(input_ids)
    np.add.at(counts[0], ids, np.asarray(loss_mask, np.int64))
    np.add.at(counts[1], ids, 1)


def save_counts(training: Path, split: Split, later: SampleIds, target_size: int) -> None:
    """Count the tokens of the samples that come `later` than the first round, for the draft's vocabulary.

    Of many, the first stand for all: ids are random hashes.
    """
    counts = np.zeros((2, target_size), np.int64)
    drawn = later[:_MOST_COUNTED]
    for sample in map(split.samples.get, drawn):
        for tokens in split.known_tokens(sample) or []:
            count_into(counts, tokens.input_ids, tokens.loss_mask)
    scaled = counts * len(later) // max(len(drawn), 1)
    write_json(training / "later_tokens.json", {"counts": scaled.tolist()})


def load_counts(training: Path) -> Counts | None:
    stored = read_if_whole(training / "later_tokens.json")
    return np.array(stored["counts"], np.int64) if stored else None


def length_of(lengths: Sequence[int]) -> int:
    """The 99th percentile of the lengths: a few long samples teach a draft little."""
    return int(np.quantile(lengths, 0.99, method="higher"))


def save_trained_length(training: Path, lengths: Sequence[int]) -> None:
    write_json(training / "length.json", {"tokens": length_of(lengths)})


def trained_length(training: Path) -> int | None:
    """The length of the samples that a training began on, or its data.max_length if that was not recorded.

    None for a warm start, which may have learnt longer contexts before.
    """
    job = load_job(training)
    if job.train.init_from is not None:
        return None
    if stored := read_if_whole(training / "length.json"):
        return stored["tokens"]
    return job.settings.get("data", {}).get("max_length")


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
