"""What the pipeline tells the trainer, in `job.json` and `later_tokens.json`, and its `length.json`."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from eagle3pipe.settings.public import public_value
from eagle3pipe.settings.train import DraftSettings, TrainSettings, WandbSettings
from eagle3pipe.store.ids import SampleIds
from eagle3pipe.store.split import Split
from eagle3pipe.system.files import read_if_whole, read_json, write_json

Ending = Literal["finished", "needs_round", "damaged", "stopped"]  # why the trainer exited
Counts = npt.NDArray[np.int64]  # [2, V]: how often each token is supervised, and how often it occurs at all

_PATHS = ("target", "shards", "validation_shards")
_SECTIONS = {"train": TrainSettings, "draft": DraftSettings, "wandb": WandbSettings}
_MOST_COUNTED = 30_000  # samples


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
    public = {name: value for name, value in job.env.items() if public_value(name, value) == value}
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
