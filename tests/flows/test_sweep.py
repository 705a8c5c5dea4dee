"""`--multirun` and `evaluate` under real Prefect."""

import json
import shutil
import subprocess
import sys

import pytest

from eagle3pipe.manage.status import run_status
from eagle3pipe.system.errors import Refusal
from flows.config import sweep
from tests import tiny
from tests.flows.commands import Command, flow_run_of
from tests.pipeline.runs import Job

pytestmark = pytest.mark.slow


def test_a_sweep_is_every_combination_and_leaves_lists_and_paths_alone():
    fixed = ["+model=custom", "engine.devices=[0,1]", "data.path='a,b.jsonl'"]
    assert sweep([*fixed, "train.lr=1e-3,1e-4,1e-3", "train.seed=range(2)"]) == [
        [*fixed, f"train.lr={lr}", f"train.seed={seed}"] for lr in (0.001, 0.0001) for seed in (0, 1)
    ]
    with pytest.raises(Refusal, match="lists no values"):
        sweep(["train.lr=interval(0,1)"])


def test_a_sweep_makes_one_load_outlives_a_diverged_run_and_shows_its_scores(llama, prefect, tmp_path):
    data = tiny.save_conversations(tmp_path / "chats.jsonl", 90)
    job = Job(tmp_path / "run", f"model.path={llama}", f"data.path={data}", "retries.train=0")
    job.overrides.remove("train.lr=3e-3")
    with Command(job, "--multirun", "train.lr=1e-2,-1") as typo:
        assert "train.lr=-1" in typo.ends_with(2) and not job.folder.exists()
    with Command(job, "--multirun", "train.lr=1e-2,1e30,1e-6") as command:
        output = command.ends_with(1)
    assert "1 of 3 runs failed: train.lr=1e+30" in output and run_status(job.folder)["engine_loads"] == 1

    def ask(*arguments):
        return subprocess.check_output([sys.executable, "-m", "flows.cli", *map(str, arguments)], text=True)

    best, worst = json.loads(ask("drafts", job.folder, "--json"))
    assert (best["settings"], best["best"], worst["best"]) == ({"train.lr": 0.01}, True, False)
    name = flow_run_of(prefect, command.flow_run)["name"]
    assert name.endswith(f"train.lr=0.01 acceptance {best['acceptance_length']:.3f}")
    output = ask("evaluate", worst["path"], *job.overrides, best["path"])
    assert f"Acceptance length:  {worst['acceptance_length']:.3f}" in output and "model loads: 1" in output
    assert "train.lr=0.01" in (job.folder / "report.html").read_text()


def test_a_sweep_neither_redoes_nor_repeats_a_failure_that_all_its_runs_share(llama, prefect, tmp_path):
    data = tiny.save_conversations(tmp_path / "chats.jsonl", 30)
    job = Job(tmp_path / "run", f"model.path={llama}", f"data.path={data}")
    sweeping = ["--multirun", "train.seed=1,2"]
    with Command(job, *sweeping, "redo=train") as command:
        assert "one run at a time" in command.ends_with(2)
    with Command(job, *sweeping, "timeouts.extract=0.01", "retries.extract=0") as command:
        output = command.ends_with(1)
    assert "The sweep ends here" in output and "Run 2 of 2" not in output


def test_a_sweep_keeps_its_snapshot_although_a_file_arrives_and_the_logs_go(llama, prefect, tmp_path):
    (tmp_path / "logs").mkdir()
    tiny.save_conversations(tmp_path / "logs/a.jsonl", 30)
    job = Job(tmp_path / "run", f"model.path={llama}", f"data.path={tmp_path}/logs", "engine.keep=true")
    job.overrides.remove("data.max_length=128")
    sweeping = ["--multirun", "data.max_length=128,120,112"]
    with Command(job, *sweeping) as command:
        command.until(lambda: "prepare: done" in command.output)
        tiny.save_conversations(tmp_path / "logs/b.jsonl", 30, seed=2)
        command.until(lambda: "Run 3 of 3" in command.output)
    shutil.rmtree(tmp_path / "logs")
    with Command(job, *sweeping) as command:
        output = command.ends_with(0)
    assert output.count("samples from 30 rows") >= 3 and "60 rows" not in output
    assert output.count("train: reused") == 2 and not list(job.folder.glob("snapshot/*"))
