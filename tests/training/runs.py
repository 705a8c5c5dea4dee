"""Tiny trainings on a tiny model's real states."""

import json
import shutil
import threading
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from eagle3pipe.settings.train import DraftSettings, TrainSettings, WandbSettings
from eagle3pipe.states import Layout
from eagle3pipe.store.checkpoints import newest_checkpoint
from eagle3pipe.store.metrics import read_metrics
from eagle3pipe.store.rounds import Round, publish_round
from eagle3pipe.store.shard_file import Sequence
from eagle3pipe.store.shards import ShardStore
from eagle3pipe.store.training import Job, save_job

ROUNDING = 1e-4  # a thirtieth of what one step moves a weight
LAYERS = [2, 4, 5, 8]
TRAIN_IDS = [f"{number:032x}" for number in range(24)]
HELD_OUT_IDS = [f"{number:032x}" for number in range(24, 28)]


@cache
def target_model(path):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(path).eval()


@torch.no_grad()
def states_of(model, ids):
    """[B, T, 4, H] in bfloat16, as an engine captures them."""
    last = []
    hook = model.model.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0]))
    hidden = model(ids, output_hidden_states=True).hidden_states
    hook.remove()
    return torch.stack([*(hidden[layer] for layer in LAYERS[:3]), last[0]], dim=2).bfloat16()


@cache
def sequences(path):
    """Greedy answers of varied lengths to random prompts."""
    model, count = target_model(path), len(TRAIN_IDS + HELD_OUT_IDS)
    ids = torch.randint(3, 9, (count, 5), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        for _ in range(27):
            ids = torch.cat([ids, model(ids).logits[:, -1].argmax(-1, keepdim=True)], dim=1)
    states, made = states_of(model, ids).view(torch.uint16).numpy(), []
    for number, sample_id in enumerate(TRAIN_IDS + HELD_OUT_IDS):
        length = 12 + number * 5 % 21
        tokens = ids[number, :length].numpy().astype(np.int32)
        made.append(Sequence(sample_id, tokens, np.arange(length) >= 5, states[number, : length - 1]))
    return made


def write_shards(store, made, per_shard=4):
    for start in range(0, len(made), per_shard):
        writer = store.writer(store.next_number())
        for sequence in made[start : start + per_shard]:
            writer.add(sequence)
        store.commit(writer)


def rebuild(store, shard, target):
    """What extraction does with a pending or retired shard."""
    writer = store.writer(shard)
    for sequence in sequences(target.path):
        if sequence.sample_id in shard.sample_ids:
            writer.add(sequence)
    store.commit(writer)


def flip_bit(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


class Run:
    """A run folder with shards, and one training in it. Without `rounds` it has a lone round."""

    def __init__(self, folder, target, made=None, rounds=None, draft=None, **train):
        self.target = target
        self.dir = folder
        self.folder = folder / "checkpoints" / "training"
        self.store = ShardStore.of(
            folder / "shards", Layout(LAYERS, 64), target.path, target.revision
        ).create()
        write_shards(self.store, made or sequences(target.path))
        defaults = {
            "epochs": 2,
            "batch_tokens": 128,
            "micro_batch_tokens": 64,
            "lr": 3e-3,
            "train_head": True,
        }
        settings = TrainSettings(**(defaults | train))
        self.job = Job(
            name="tiny",
            target=target.folder,
            shards=self.store.folder,
            validation_shards=self.store.folder,
            validation_ids=HELD_OUT_IDS,
            train=settings,
            draft=DraftSettings(**{"vocab_size": 200, **(draft or {})}),
            wandb=WandbSettings(mode="disabled"),
            env={},
            settings={"train": {"lr": settings.lr}},
            wait_for_rounds=False,
        )
        for round_ in [Round(0, 0, settings.epochs, TRAIN_IDS, 0, 1)] if rounds is None else rounds:
            publish_round(self.folder, round_)

    def change(self, **train):
        self.job = replace(self.job, train=self.job.train.model_copy(update=train))

    def train(self, stop_at=None):
        """In this process, which saves a child's imports."""
        from eagle3pipe.training.group import Group
        from eagle3pipe.training.loop import TrainingLoop

        stop = threading.Event()

        def on_step(done, total, note):
            if done == stop_at:
                stop.set()

        save_job(self.folder, self.job)
        return TrainingLoop(self.folder, self.job, Group(torch.device("cpu")), stop, on_step).run()

    def export(self):
        from eagle3pipe.drafts.io.export import export_draft

        export_draft(self.folder, self.target, self.dir / "draft", lambda _: "vllm serve tiny")
        return self.dir / "draft"

    def weights(self):
        from eagle3pipe.drafts.eagle3.draft import checkpoint_weights

        return checkpoint_weights(newest_checkpoint(self.folder).path)

    def metrics(self, kind="train"):
        return [record for record in read_metrics(self.folder) if record["kind"] == kind]

    def samples_by_epoch(self):
        epochs = {}
        for record in self.metrics():
            epochs.setdefault(record["epoch"], []).extend(record["sample_ids"])
        return [sorted(ids) for ids in epochs.values()]


def assert_same(ours, theirs, tolerance=0):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def spoilt(draft, folder, factor=-1):
    """A copy of a draft with its final norm scaled. Negated, it is useless; doubled, it drafts the same."""
    shutil.copytree(draft, folder)
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {"norm.weight": factor * tensors["norm.weight"]}, folder / "model.safetensors")
    return folder
