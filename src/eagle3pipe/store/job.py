"""`job.json`: what the pipeline asks of the trainer."""

import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from eagle3pipe.settings.train import DraftSettings, TrainSettings, WandbSettings
from eagle3pipe.system.files import read_json, write_json
from eagle3pipe.system.redaction import hide_in

_PATHS = ("target", "shards", "validation_shards")
_SECTIONS = {"train": TrainSettings, "draft": DraftSettings, "wandb": WandbSettings}


Ending = Literal["finished", "needs_round", "damaged", "stopped"]  # why the trainer exited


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
    start_digest: str | None = None  # of train.init_from, as it went into the training's id
    validation_prompts: str | None = None  # an id of those prompts and of how they were answered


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
