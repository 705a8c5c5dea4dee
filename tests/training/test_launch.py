"""Real ranks and real signals."""

import filecmp
import logging
import os
import signal
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

from eagle3pipe.store.checkpoints import read_position
from eagle3pipe.store.rounds import Round, publish_round
from eagle3pipe.store.training import save_job
from eagle3pipe.system import progress
from eagle3pipe.system.errors import Refusal, StageFailure
from eagle3pipe.system.processes import Mark, free_port
from eagle3pipe.training import rank
from eagle3pipe.training.launch import running_trainer
from tests.pipeline.runs import wait_for
from tests.training.runs import ROUNDING, TRAIN_IDS, Run, assert_same

pytestmark = pytest.mark.slow


def processes(run, node=0):
    return Mark("training", f"{node}:{run.folder.resolve()}").processes()


def await_step(run, trainer, step):
    wait_for(lambda: trainer.wait(0) or len(run.metrics()) >= step)


def freeze_while_saving(run, trainer):
    def frozen():
        assert trainer.wait(0) is None
        if not any(run.folder.glob("step-*0.partial/*.safetensors")):
            return False
        trainer.process.send_signal(signal.SIGSTOP)
        wait_for(lambda: psutil.Process(trainer.process.pid).status() == psutil.STATUS_STOPPED)
        return any(run.folder.glob("step-*0.partial")) or trainer.process.send_signal(signal.SIGCONT)

    wait_for(frozen, pause=0.0005)


def test_three_kills_change_no_bit_of_the_export(target, tmp_path):
    settings = {"epochs": 10, "input_noise": 0.05}
    calm = Run(tmp_path / "calm", target, **settings)
    run = Run(tmp_path / "killed", target, checkpoint_every=3, **settings)
    for step, while_saving in ((4, False), (8, True), (26, False)):
        with running_trainer(run.folder, run.job) as trainer:
            await_step(run, trainer, step)
            if while_saving:
                freeze_while_saving(run, trainer)
            trainer.process.kill()
            with pytest.raises(StageFailure, match="killed by SIGKILL"):
                trainer.wait(None)
        assert not processes(run)
    assert read_position(run.folder).step >= 24
    assert run.train() == calm.train() == "finished"
    assert filecmp.cmp(run.export() / "model.safetensors", calm.export() / "model.safetensors", shallow=False)
    assert run.samples_by_epoch() == [TRAIN_IDS] * 10
    assert not any(run.folder.glob("*.partial"))


PIPELINE = """
import sys, pathlib
from eagle3pipe.training import rank
from eagle3pipe.store.training import load_job
from eagle3pipe.training.launch import running_trainer
folder = pathlib.Path(sys.argv[1])
with running_trainer(folder, load_job(folder)) as trainer:
    trainer.wait(None)
"""


def test_two_ranks_on_loopback_save_when_the_pipeline_is_killed_and_resume_as_one(target, tmp_path):
    settings = {"epochs": 15, "batch_tokens": 192, "optimizer": "adamw"}
    alone, run = (
        Run(tmp_path / "alone", target, **settings),
        Run(tmp_path / "two", target, nproc=2, **settings),
    )
    save_job(run.folder, run.job)
    with subprocess.Popen([sys.executable, "-c", PIPELINE, run.folder]) as pipeline:
        try:
            wait_for(lambda: pipeline.poll() is not None or len(run.metrics()) >= 2)
            sockets = [
                found for each in processes(run) for found in psutil.Process(each.pid).net_connections()
            ]
        finally:
            pipeline.kill()
    wait_for(lambda: not processes(run))
    assert {found.laddr.ip for found in sockets} in ({"127.0.0.1"}, {"::1"})
    assert read_position(run.folder).step == len(run.metrics()) >= 2
    assert run.train() == alone.train() == "finished"
    assert_same(run.weights(), alone.weights(), ROUNDING)
    assert run.samples_by_epoch() == [TRAIN_IDS] * 15


def test_a_second_node_serves_every_attempt_and_round_until_the_end(target, tmp_path, caplog):
    rounds = [Round(0, 0, 1, TRAIN_IDS, 0, 0.5), Round(1, 1, 1, TRAIN_IDS, 0.5, 1)]
    alone = Run(tmp_path / "alone", target, rounds=rounds, optimizer="muon")
    nodes = {"nnodes": 2, "rendezvous": f"127.0.0.1:{free_port()}"}
    run = Run(tmp_path / "two", target, rounds=rounds[:1], optimizer="muon", **nodes)
    run.job = replace(run.job, wait_for_rounds=True)
    caplog.set_level(logging.INFO)
    node = None
    try:
        with running_trainer(run.folder, run.job):  # an attempt that is given up at once
            node = subprocess.Popen(caplog.text.split("run this on node 1: ")[1].splitlines()[0].split())
            wait_for(lambda: processes(run, node=1))
        with running_trainer(run.folder, run.job) as trainer:
            wait_for(lambda: trainer.wait(0) or read_position(run.folder).round == 1)
            publish_round(run.folder, rounds[1])
            assert trainer.wait(None) == "finished"
        assert node.wait(120) == 0
    finally:
        if node is not None:
            node.terminate()
    assert not processes(run) + processes(run, node=1)
    assert "on 2 x cpu" in caplog.text
    alone.train()
    assert_same(run.weights(), alone.weights(), ROUNDING)


def test_leaving_the_block_saves_the_step_that_was_reached(target, tmp_path, monkeypatch):
    run, shown = Run(tmp_path, target, epochs=10_000), []
    monkeypatch.setattr(progress, "watchers", [lambda update: shown.append(replace(update))])
    with pytest.raises(KeyboardInterrupt), running_trainer(run.folder, run.job) as trainer:
        await_step(run, trainer, 2)
        trainer.process.send_signal(signal.SIGSTOP)  # even so
        os.kill(os.getpid(), signal.SIGINT)
    assert not processes(run)
    assert (shown[-1].label, shown[-1].done) == ("train", read_position(run.folder).step)
    assert shown[-1].done == len(run.metrics())
    assert not any(each.rate for each in shown if each.done == 1)  # the first step was not timed


def test_sigterm_saves_the_step_that_was_reached_and_takes_no_further_one(target, tmp_path):
    run = Run(tmp_path, target, epochs=10_000)
    with running_trainer(run.folder, run.job) as trainer:
        await_step(run, trainer, 2)
        trainer.process.terminate()
        reached = len(run.metrics())
        with pytest.raises(StageFailure, match="told to stop from outside, and saved"):
            trainer.wait(rank.GRACE)
    assert read_position(run.folder).step == len(run.metrics()) <= reached + 2  # one is under way, one agreed


def test_a_killed_rank_takes_the_other_with_it(target, tmp_path):
    run = Run(tmp_path, target, epochs=10_000, nproc=2, checkpoint_every=2)
    with running_trainer(run.folder, run.job) as trainer:
        await_step(run, trainer, 3)
        psutil.Process(trainer.process.pid).children()[-1].kill()
        with pytest.raises(StageFailure, match="A training rank was killed by SIGKILL"):
            trainer.wait(rank.GRACE)
        assert not processes(run)
    assert read_position(run.folder).step >= 2


def test_a_ranks_refusal_reaches_the_pipeline(target, tmp_path):
    run = Run(tmp_path, target, draft={"heads": 3})
    with running_trainer(run.folder, run.job) as trainer, pytest.raises(Refusal, match=r"draft\.heads=3"):
        trainer.wait(None)
    assert "Traceback" not in (run.folder / "train.log").read_text()
