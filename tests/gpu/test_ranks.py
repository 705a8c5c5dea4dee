"""Training over NCCL: on two cards if there are two, else with both ranks on one."""

import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from eagle3pipe.preflight.probing import PROBES, Reply
from eagle3pipe.settings import Settings
from eagle3pipe.store.checkpoints import read_position
from eagle3pipe.system.errors import Stalled
from eagle3pipe.system.processes import LOOPBACK
from eagle3pipe.system.watchdog import watching_stage
from eagle3pipe.training.launch import running_trainer, training_mark
from eagle3pipe.training.rehearsal import rehearse
from tests.gpu.cards import needs_gpu
from tests.pipeline.runs import wait_for
from tests.training.runs import TRAIN_IDS, Run

pytestmark = needs_gpu


@pytest.fixture
def env():
    import torch

    paths = [str(Path(__file__).with_name("inside")), *filter(None, [os.environ.get("PYTHONPATH")])]
    sharing = {"PYTHONPATH": os.pathsep.join(paths)} if torch.cuda.device_count() < 2 else {}
    return sharing | {"NCCL_P2P_DISABLE": "1"}  # which works on every machine


@pytest.mark.parametrize(
    ("kind", "optimizer", "fp8"),
    [
        ("llama", "muon", False),
        ("llama", "adamw", False),
        ("mla", "adamw", False),
        ("llama", "muon", True),
        ("mla", "muon", True),
    ],
)
def test_two_nccl_ranks_agree_with_one(target, tmp_path, env, kind, optimizer, fp8):
    import torch

    if fp8 and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this card has no FP8")
    settings = {"draft": {"kind": kind, "vocab_size": 208 if fp8 else 200}}
    settings |= {"epochs": 5, "optimizer": optimizer, "fp8": fp8}
    one, two = (Run(tmp_path / str(n), target, nproc=n, **settings) for n in (1, 2))
    with (
        running_trainer(one.folder, replace(one.job, env=env)) as alone,
        running_trainer(two.folder, replace(two.job, env=env)) as together,
    ):
        assert alone.wait(None) == together.wait(None) == "finished"
    assert "on 2 x cuda" in (two.folder / "train.log").read_text()
    assert two.samples_by_epoch() == [TRAIN_IDS] * 5
    for figure in ("loss", "grad_norm"):  # the first step starts from the same weights
        assert two.metrics()[0][figure] == pytest.approx(one.metrics()[0][figure], rel=0.01)
    losses = [run.metrics("validation")[-1]["loss"] for run in (one, two)]
    ours, theirs = (torch.cat([w.flatten() for _, w in sorted(run.weights().items())]) for run in (one, two))
    apart = float((ours - theirs).norm() / ours.norm())
    print(f"{len(one.metrics())} steps: held-out losses {losses}, weights {apart:.2%} apart")
    assert losses[1] == pytest.approx(losses[0], rel=0.02) and apart < 0.03
    assert one.metrics()[-1]["loss"] < 0.9 * one.metrics()[0]["loss"]


def test_preflights_all_reduce_sums_rightly_over_nccl(tmp_path, env):
    command = [sys.executable, PROBES / "all_reduce.py", "nccl", "2", tmp_path / "meeting", "120"]
    ranks = [
        subprocess.Popen(command, env=os.environ | LOOPBACK | env | {"RANK": rank}, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    replies = [Reply(rank.wait(), rank.stdout.read().decode()) for rank in ranks]
    assert [(each.status, each.answer["gradient"]["bytes"]) for each in replies] == [(0, 2**26)] * 2


def test_two_nccl_ranks_are_rehearsed(target, tmp_path, env):
    settings = Settings(
        model={"path": target.path},
        run={"dir": str(tmp_path)},
        hardware={"env": env},
        data={"max_length": 128},
        train={"nproc": 2, "batch_tokens": 512},
    )
    last = rehearse(settings, target, tmp_path / "rehearsal", lambda ranks: ranks.wait(None))
    assert (last["device"], last["step"], last["longest_step"]) == ("cuda", 2, 512)


def test_a_suspended_nccl_rank_is_named_and_ended_and_the_training_resumes(target, tmp_path, env):
    run = Run(tmp_path, target, nproc=2, epochs=10_000, checkpoint_every=5)
    job, mark = replace(run.job, env=env), training_mark(run.folder, 0)
    with watching_stage("train", 15, 120, print):
        with running_trainer(run.folder, job) as trainer:
            wait_for(lambda: trainer.wait(0) or read_position(run.folder).step)
            [rank] = [
                each for each in mark.processes() if psutil.Process(each.pid).environ().get("RANK") == "1"
            ]
            rank.signal(signal.SIGSTOP)
            with pytest.raises(Stalled, match=rf"rank 1 \(pid {rank.pid}\) is suspended"):
                trainer.wait(None)
        saved = read_position(run.folder).step
        assert not mark.processes()
        with running_trainer(run.folder, job) as trainer:
            wait_for(lambda: trainer.wait(0) or read_position(run.folder).step > saved)
    assert f"Resuming from step {saved}." in (run.folder / "train.log").read_text()
