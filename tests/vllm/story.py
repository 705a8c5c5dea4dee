"""The Kimi command cut down to a tiny Kimi, as the tests on the CPU and on a GPU both run it."""

import subprocess
import time

from tests.vllm.environment import ROOT

SAMPLES, LAYERS = 48, [2, 4, 5]
SMALL = [
    "+model=kimi_k25",
    "model.public_draft=null",  # the tests ask no hub
    f"model.layer_ids={LAYERS}",
    f"data.max_samples={SAMPLES}",
    "data.max_length=128",
    "data.max_new_tokens=16",
    "data.held_out=0.2",
    "shards.max_tokens=256",
    "engine.concurrency=12",
    "engine.handover_size=50MB",
    "engine.keep=true",
    "draft.heads=4",
    "draft.kv_heads=2",
    "draft.head_dim=32",
    "draft.mlp_size=256",
    "train.nproc=1",
    "train.batch_tokens=512",
    "train.epochs=8",
    "train.lr=1e-2",
    "retries.extract=0",
    "retries.evaluate=0",
    "wandb.mode=disabled",
]


def finish(command):
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr


def kill_during_extraction(command, run, log):
    with log.open("w") as output, subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output) as child:
        try:
            while len(list(run.glob("shards/*/shard-*.json"))) < 3:
                assert child.poll() is None, log.read_text()
                time.sleep(0.02)
        finally:
            child.kill()
