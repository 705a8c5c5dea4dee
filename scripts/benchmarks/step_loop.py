"""The training loop, fed from shards on disk at Kimi-K2.5's width, against the rate of the bare step.

    python -m scripts.benchmarks.step_loop FOLDER [--steps 20] [--set fp8=true ...]

FOLDER is made, and needs 0.5 GB for each step of an epoch. The samples are synthetic: tokens follow Zipf's
law, and a state is a function of the last three tokens, so there is something to learn. The loop runs twice:
while the shards are kept out of the page cache, and while they may stay there. Its second epoch is timed.
"""

import argparse
import json
import os
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from eagle3pipe.settings.train import DraftSettings, TrainSettings, WandbSettings
from eagle3pipe.states import Layout
from eagle3pipe.store.metrics import read_metrics
from eagle3pipe.store.rounds import Round, publish_round
from eagle3pipe.store.shard_file import Sequence
from eagle3pipe.store.shards import ShardStore
from eagle3pipe.store.training import Job
from eagle3pipe.system.files import write_json
from eagle3pipe.target.resolve import stored_target
from eagle3pipe.training.group import Group
from eagle3pipe.training.loop import TrainingLoop
from scripts.benchmarks import step as bare

SUPERVISED = 0.9
SAMPLES_PER_SHARD = 8
EPOCHS = 3  # the last is cut short


def write_target(folder):
    """Its vocabulary is the draft's."""
    config = {"hidden_size": bare.WIDTH, "num_attention_heads": bare.HEADS, "vocab_size": bare.REDUCED}
    write_json(folder / "config.json", config | {"max_position_embeddings": bare.TOKENS})
    record = dict.fromkeys(("path", "revision", "fingerprint"), "synthetic")
    write_json(folder / "target.json", record | {"weight_files": {}})
    embedding, head = (0.04 * torch.randn(bare.REDUCED, bare.WIDTH, device=bare.DEVICE) for _ in range(2))
    tensors = {"embed_tokens": embedding, "lm_head": head, "norm": torch.ones(bare.WIDTH)}
    save_file({name: t.bfloat16().cpu() for name, t in tensors.items()}, stored_target(folder).tensors)
    return embedding


def write_shards(folder, embedding, tokens):
    store = ShardStore.of(folder, Layout([2, 30, 58, 61], bare.WIDTH), "synthetic", "synthetic").create()
    rng, zipf = np.random.default_rng(0), 1 / torch.arange(1, len(embedding) + 1)
    number = 0
    while tokens > 0:
        writer = store.writer(store.next_number())
        for length in rng.lognormal(np.log(bare.TOKENS / 6), 0.7, SAMPLES_PER_SHARD):
            length = int(min(max(length, 16), bare.TOKENS))
            ids = zipf.multinomial(length, replacement=True)
            layers = [25 * embedding[ids[:-1].to(bare.DEVICE)]]
            for depth in range(1, 4):
                context = layers[0].roll((depth - 1, depth), (0, 1))
                layers.append(layers[-1] + context.tanh() / depth)
            states = torch.stack(layers, 1).bfloat16().cpu().view(torch.uint16).numpy()
            mask = np.arange(length) >= length * (1 - SUPERVISED)
            writer.add(Sequence(f"{number:032x}", ids.int().numpy(), mask, states))
            number, tokens = number + 1, tokens - length
        store.commit(writer)


def evict(folder):
    for path in folder.glob("shards/*.safetensors"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def uncached(folder):
    done = threading.Event()

    def keep_evicting():
        while not done.wait(0.5):
            evict(folder)

    evict(folder)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(keep_evicting)
        try:
            yield
        finally:
            done.set()


def disk_rate(folder):
    """Bytes a second, with eight threads that do nothing but read."""

    def read(path):
        with path.open("rb", buffering=0) as file:
            return sum(iter(partial(file.readinto, bytearray(2**24)), 0))

    evict(folder)
    began = time.monotonic()
    with ThreadPoolExecutor(8) as pool:
        return sum(pool.map(read, folder.glob("shards/*.safetensors"))) / (time.monotonic() - began)


def run_loop(folder, settings):
    """Each step's metrics, with the time at which it ended."""
    shards, training = folder / "shards", folder / "checkpoints" / str(time.time_ns())
    ids = sorted(sample for shard in ShardStore.open(shards).shards() for sample in shard.sample_ids)
    publish_round(training, Round(0, 0, EPOCHS, ids, 0, 1))
    draft = DraftSettings(
        vocab_size=None,
        kv_heads=bare.KV_HEADS,
        head_dim=bare.HEAD_DIM,
        mlp_size=bare.MLP,
        input_norm="none",
        norm_output=False,
    )
    job = Job(
        "benchmark", folder / "target", shards, shards, [], settings, draft, WandbSettings(), {}, {}, False
    )
    ends = []

    def on_step(*_):
        ends.append(time.monotonic())
        if len(ends) % 10 == 0 and read_metrics(training)[-1]["epoch"] == EPOCHS - 1:
            raise InterruptedError  # before the checkpoint, which is not what is measured

    with suppress(InterruptedError):
        TrainingLoop(training, job, Group(bare.DEVICE), threading.Event(), on_step).run()
    steps = [record for record in read_metrics(training) if record["kind"] == "train"]
    return [record | {"end": end} for record, end in zip(steps, ends, strict=True)]


def report(source, steps, bare_rate, compiled):
    before, last = (
        max((s for s in steps if s["epoch"] == epoch), key=lambda s: s["step"]) for epoch in (0, 1)
    )
    tokens = last["tokens"] - before["tokens"]
    rate = tokens / (last["end"] - before["end"])
    filled = statistics.median(b["tokens"] - a["tokens"] for a, b in pairwise(steps)) / bare.TOKENS
    first_loss, last_loss = (statistics.mean(s["loss"] for s in part) for part in (steps[:5], steps[-5:]))
    print(
        f"| {source} | {rate:,.0f} | {rate * 8 * bare.WIDTH / 1e9:.1f} | {rate / bare_rate:.0%} "
        f"| {filled:.1%} | {first_loss:.1f} to {last_loss:.1f} in {len(steps)} steps "
        f"| {sum(at > steps[0]['end'] for at in compiled)} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=20, help="in an epoch")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=JSON", help="settings of the step")
    arguments = parser.parse_args()
    folder = arguments.folder
    changed = {name: json.loads(value) for name, value in (pair.split("=") for pair in arguments.set)}
    torch.manual_seed(0)
    if not folder.exists():
        write_shards(folder / "shards", write_target(folder / "target"), arguments.steps * bare.TOKENS)
    seconds = bare.run_ours(bare.REDUCED, bare.make_batch(SUPERVISED), **changed).seconds
    bare.release()
    sizes = {"batch_tokens": bare.TOKENS, "micro_batch_tokens": bare.TOKENS}
    settings = TrainSettings(**bare.SETTINGS | {"train_head": False, "lr": 1e-4} | sizes | changed)
    print(
        f"The bare step: {bare.TOKENS / seconds:,.0f} tokens/s. The disk: {disk_rate(folder) / 1e9:.1f} GB/s."
    )
    print(
        "| read from | tokens/s | GB/s | of the bare step | median batch filled | loss | late compilations |"
    )
    print("| --- " * 7 + "|", flush=True)
    compiled = []
    if bare.GPU:
        import triton

        triton.knobs.runtime.jit_cache_hook = lambda **_: compiled.append(time.monotonic())
    for source, condition in (("page cache", nullcontext()), ("disk", uncached(folder))):
        with condition:
            report(source, run_loop(folder, settings), bare.TOKENS / seconds, compiled)
        bare.release()


if __name__ == "__main__":
    main()
