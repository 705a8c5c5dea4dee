import json
import socket
import struct
from dataclasses import replace

import pytest

from eagle3pipe.settings.train import WandbSettings
from eagle3pipe.store.training import save_job
from eagle3pipe.system.processes import Mark
from eagle3pipe.training import tracking
from eagle3pipe.training.tracking import following_metrics, log_evaluation, wandb_mode
from tests.training.runs import Run
from tests.training.wandb_server import wandb_server

ROWS = list(enumerate([1, 1, 2, 2, 3, 3, 3], 1))  # each step, its validation, and then the evaluation


@pytest.fixture(autouse=True)
def _not_logged_in(tmp_path, monkeypatch):
    for name in ("WANDB_API_KEY", "WANDB_MODE", "WANDB_BASE_URL", "WANDB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    for name in ("NETRC", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))


def history(path):
    """The rows in an offline run's file: a 7-byte header, then records, each after 7 bytes of its own."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at = path.read_bytes(), 7
    while at < len(content):
        _, size, _ = struct.unpack_from("<IHB", content, at)
        record = Record.FromString(content[at + 7 : at + 7 + size])
        at += 7 + size
        if record.HasField("history"):
            yield {
                item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item
            }


def tracked(target, tmp_path, mode="auto"):
    run = Run(tmp_path, target, max_steps=3)
    run.job = replace(run.job, wandb=WandbSettings(mode=mode))
    save_job(run.folder, run.job)
    return run


def test_it_is_online_only_when_asked_and_logged_in(tmp_path, monkeypatch):
    assert [wandb_mode(WandbSettings(mode=mode)) for mode in ("auto", "online")] == ["offline"] * 2
    (tmp_path / "netrc").write_text("machine api.wandb.ai login user password not-a-key")
    monkeypatch.setenv("WANDB_MODE", "online")
    modes = [wandb_mode(WandbSettings(mode=mode)) for mode in ("auto", "offline", "online")]
    assert modes == ["offline", "offline", "online"]
    monkeypatch.setenv("WANDB_MODE", "disabled")
    assert wandb_mode(WandbSettings()) == "disabled"


def test_a_logged_in_user_gets_one_offline_run_across_processes(target, tmp_path, monkeypatch):
    monkeypatch.setattr(tracking, "CLOSING_SECONDS", 300)
    run = tracked(target, tmp_path)
    with wandb_server() as (url, uploaded):
        monkeypatch.setenv("WANDB_BASE_URL", url)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        with following_metrics(run.folder, run.job):
            run.train()
        log_evaluation(run.folder, {"acceptance_length": 1.5})
    assert not uploaded
    files = sorted(run.folder.glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name
    rows = [row for path in files for row in history(path)]
    assert [(row["_step"], row["step"]) for row in rows] == ROWS
    assert [row["train/loss"] for row in rows[:6:2]] == [record["loss"] for record in run.metrics()]
    wanted = ("lr", "tokens_per_second", "memory_bytes", "loss_by_position/3", "accuracy_by_position/1")
    assert all(f"train/{name}" in rows[0] for name in wanted) and "validation/loss" in rows[5]
    assert rows[6]["evaluation/acceptance_length"] == 1.5


@pytest.mark.parametrize("forgetful", [False, True], ids=["", "step reads 0 after a resume"])
def test_an_online_run_gets_each_line_once(target, tmp_path, monkeypatch, caplog, forgetful):
    monkeypatch.setattr(tracking, "CLOSING_SECONDS", 300)
    if forgetful:
        (tmp_path / "sitecustomize.py").write_text("import wandb\nwandb.Run.step = 0")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    run = tracked(target, tmp_path, "online")
    with wandb_server() as (url, runs):
        monkeypatch.setenv("WANDB_BASE_URL", url)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        with following_metrics(run.folder, run.job):
            run.train()
        log_evaluation(run.folder, {"acceptance_length": 1.5})
    [rows] = [list(map(json.loads, lines)) for lines in runs.values()]
    assert [(row["_step"], row["step"]) for row in rows] == ROWS
    assert [row["train/loss"] for row in rows[:6:2]] == [record["loss"] for record in run.metrics()]
    assert rows[6]["evaluation/acceptance_length"] == 1.5 and "W&B did not" not in caplog.text


def test_a_server_that_never_answers_costs_a_warning(target, tmp_path, monkeypatch, caplog):
    run = tracked(target, tmp_path, "online")
    monkeypatch.setattr(tracking, "CLOSING_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        silent.settimeout(300)
        with following_metrics(run.folder, run.job):
            connection, _ = silent.accept()
            assert run.train() == "finished"
        connection.close()
    assert "W&B did not get all metrics" in caplog.text
    assert not Mark("tracking", str(run.folder.resolve())).processes()


def test_logging_an_evaluation_never_raises(tmp_path, caplog):
    log_evaluation(tmp_path / "absent", {"acceptance_length": 1.5})
    assert "not logged" in caplog.text
