"""A trial of the real trainer on random states, so that its faults show before extraction.

It gets a run folder of its own, with stand-ins for the shards and for the target's tensors.
"""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from eagle3pipe.drafts.io.given import RECORD_FILE
from eagle3pipe.settings import Settings
from eagle3pipe.settings.train import WandbSettings
from eagle3pipe.store.metrics import read_metrics
from eagle3pipe.store.rounds import Round, publish_round
from eagle3pipe.store.shard_file import Sequence
from eagle3pipe.store.shards import ShardStore
from eagle3pipe.store.training import Job, save_job
from eagle3pipe.system.errors import StageFailure
from eagle3pipe.target.facts import Target
from eagle3pipe.target.weights import save_tensors
from eagle3pipe.training.launch import TrainerProcess, given_to_ranks, running_node


def training_folder(scratch: Path) -> Path:
    return (scratch / "checkpoints" / "rehearsal").resolve()


def rehearse(
    settings: Settings, target: Target, scratch: Path, wait: Callable[[TrainerProcess], str]
) -> dict[str, Any]:
    """This node's ranks take a step and save. Started again, they load that, and do the same.

    Each rank gets as much as it ever will at once: the longest samples, every token of them supervised.
    Returns the last step's metrics, with `longest_step` in tokens.
    """
    folder = training_folder(scratch)
    length = settings.data.max_length
    own = {"nnodes": 1, "rendezvous": None, "max_steps": None, "keep_checkpoints": 1, "max_skipped_steps": 0}
    train = settings.train.model_copy(update=own | {"checkpoint_every": 10**6})
    step_tokens = min(train.batch_tokens, train.nproc * train.micro_batch_tokens)
    ids = [f"{number:032x}" for number in range(max(step_tokens // length, train.nproc))]
    stand_in = _stand_in(target, scratch / "target")
    layout = replace(target.layout(settings.model.layer_ids), dtype=settings.shards.dtype)
    store = ShardStore.of(scratch / "shards", layout, target.path, target.revision).create()
    _write_random_shard(store, ids, length, target.vocab_size)
    if (settings.run_dir / RECORD_FILE).exists():  # the same commit of a warm start from the hub
        shutil.copy(settings.run_dir / RECORD_FILE, scratch)
    job = Job(
        name="rehearsal",
        target=stand_in.folder,
        shards=store.folder,
        validation_shards=store.folder,
        validation_ids=ids[: train.nproc],
        train=train,
        draft=settings.draft,
        wandb=WandbSettings(mode="disabled"),
        env=given_to_ranks(settings),
        settings={},
        wait_for_rounds=False,
    )
    save_job(folder, job)
    steps: list[dict[str, Any]] = []
    for number, expected in enumerate(["needs_round", "finished"]):
        publish_round(folder, Round(number, number, 1, ids, number / 2, (number + 1) / 2))
        with running_node(folder, job, 0, rehearsal=True) as trainer:
            ending = wait(trainer)
        if ending != expected or (folder / "damaged-checkpoint").exists():
            raise StageFailure(
                f"What it wrote to {scratch} did not come back unchanged.", log=trainer.log_path
            )
        steps = [line for line in read_metrics(folder) if line["kind"] == "train"]
    return steps[-1] | {"longest_step": length * max(len(step["sample_ids"]) for step in steps)}


def _stand_in(target: Target, folder: Path) -> Target:
    """The target as after the fetch stage, though none of its weights need be here."""
    import torch

    folder.mkdir(parents=True)
    for name in ("target.json", "config.json"):
        shutil.copy(target.folder / name, folder)
    stand_in = replace(target, folder=folder)
    width = target.hidden_size
    rows = torch.randn(64, width, generator=torch.Generator().manual_seed(0)).mul(width**-0.5).bfloat16()
    tables = {name: rows[torch.arange(target.vocab_size) % 64] for name in ("embed_tokens", "lm_head")}
    save_tensors(stand_in, tables | {"norm": torch.ones(width)})
    return stand_in


def _write_random_shard(store: ShardStore, ids: list[str], length: int, vocab_size: int) -> None:
    random = np.random.default_rng(0)
    writer = store.writer(0)
    values = random.standard_normal((length - 1, *store.layout.shape), np.float32)
    states = (values.view(np.uint32) >> 16).astype(np.uint16)  # bfloat16
    for sample_id in ids:
        tokens = random.integers(vocab_size, size=length, dtype=np.int32)
        writer.add(Sequence(sample_id, tokens, np.ones(length, np.bool_), states))
    store.commit(writer)
