"""What the pipeline asks of the trainer, and what it may ask about a training. Imports no torch."""

import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from eagle3pipe.files import read_json, write_json
from eagle3pipe.redaction import hide_in
from eagle3pipe.settings.train import DraftSettings, TrainSettings, WandbSettings
from eagle3pipe.training.checkpoints import newest_checkpoint
from eagle3pipe.training.metrics import read_metrics
from eagle3pipe.training.warm_start import find_warm_start

__all__ = ["Job", "Position", "load_job", "read_metrics", "read_position", "save_job", "training_inputs"]

_DECIDE_NO_WEIGHTS = (
    "micro_batch_tokens",
    "checkpoint_every",
    "keep_checkpoints",
    "max_skipped_steps",
    "nproc",
    "devices",
    "nnodes",
    "rendezvous",
)
_PATHS = ("target", "shards", "validation_shards")
_SECTIONS = {"train": TrainSettings, "draft": DraftSettings, "wandb": WandbSettings}


def training_inputs(train: TrainSettings, draft: DraftSettings, run_dir: Path) -> dict[str, Any]:
    """The settings that decide the weights."""
    inputs = {f"train.{key}": value for key, value in train.without("init_from", *_DECIDE_NO_WEIGHTS).items()}
    if train.init_from is not None:
        return inputs | {"train.init_from contents": find_warm_start(train.init_from, run_dir).digest}
    return inputs | {f"draft.{key}": value for key, value in draft.without().items()}


@dataclass(frozen=True)
class Job:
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


def save_job(folder: Path, job: Job) -> None:
    """Paths are stored relative to the folder, which other nodes may mount elsewhere. Secrets stay out."""
    public = {name: value for name, value in hide_in(job.env).items() if value == job.env[name]}
    content = asdict(replace(job, env=public))
    content |= {name: os.path.relpath(content[name].resolve(), folder.resolve()) for name in _PATHS}
    content |= {name: content[name].model_dump(mode="json") for name in _SECTIONS}
    write_json(folder / "job.json", content)


def load_job(folder: Path) -> Job:
    content = read_json(folder / "job.json")
    content |= {name: (folder / content[name]).resolve() for name in _PATHS}
    content |= {name: section(**content[name]) for name, section in _SECTIONS.items()}
    return Job(**content)


@dataclass(frozen=True)
class Position:
    """Of the newest checkpoint. It moves back when that one proves damaged."""

    step: int
    round: int  # the shards of earlier rounds may be retired
    finished: bool


def read_position(folder: Path) -> Position:
    checkpoint = newest_checkpoint(folder)
    if checkpoint is None:
        return Position(0, 0, False)
    return Position(checkpoint.cursor.step, checkpoint.cursor.round, checkpoint.cursor.finished)
