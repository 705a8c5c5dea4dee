"""`python -m flows.train` under real Prefect, with real signals."""

import html
import json
import os
import re
import signal
import subprocess
import sys

import httpx
import psutil
import pytest

from eagle3pipe.engine.registry import list_engines
from eagle3pipe.manage.status import run_status
from eagle3pipe.stage_names import STAGES
from eagle3pipe.store.checkpoints import read_position
from eagle3pipe.store.metrics import read_metrics
from eagle3pipe.store.record import is_held
from eagle3pipe.system.processes import Mark
from flows.server import stop_local
from tests import tiny
from tests.flows.commands import Command, ask, cable_to, cancel, flow_run_of, hold_extraction, login, seen
from tests.flows.receiver import receiving
from tests.pipeline.runs import Job, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("prefect")]

SECRET = "hunter2hunter2"


@pytest.fixture
def job(llama, tmp_path):
    data = tiny.save_conversations(tmp_path / "chats.jsonl", 120)
    return Job(tmp_path / "run", f"model.path={llama}", f"data.path={data}", "engine.concurrency=1")


def finished_shards(job):
    return {
        path: written for path, written in job.shard_files().items() if path.with_suffix(".json").exists()
    }


def task_states(api, command, count):
    """The server records tasks a little later."""

    def settled():
        runs = seen(api, "task_runs", command.flow_run)
        return len(runs) == count and all(run["end_time"] for run in runs) and runs

    return {run["name"]: (run["state_name"], run["run_count"]) for run in wait_for(settled)}


def test_the_flow_runs_end_to_end_and_repeating_it_does_nothing(job, prefect, tmp_path):
    job = job.but("data.max_samples=30", "engine.concurrency=8", f"engine.env.HF_TOKEN={SECRET}")
    with Command(job) as first:
        [engine] = first.until(list_engines)
        key, command_line = engine.key, psutil.Process(engine.pid).cmdline()
        output = first.ends_with(0)
    figures = json.loads((job.folder / "evaluation.json").read_text())
    assert re.search(f"Acceptance length: +{figures['acceptance_length']:.3f}", output)
    assert re.search(f"vllm serve .*eagle3.*{job.folder}/draft", output, re.DOTALL) and "\x1b" not in output
    assert {"config.json", "model.safetensors", "README.md"} <= {
        path.name for path in job.folder.glob("draft/*")
    }
    assert run_status(job.folder)["stages"] == dict.fromkeys(STAGES, "done") and not list_engines()

    assert task_states(prefect, first, 7) == dict.fromkeys(STAGES, ("Completed", 1))
    assert not any(task["tags"] for task in seen(prefect, "task_runs", first.flow_run))  # see Monitor.tag
    flow_run, artifacts, logs = (
        flow_run_of(prefect, first.flow_run),
        seen(prefect, "artifacts", first.flow_run),
        seen(prefect, "logs", first.flow_run),
    )
    assert flow_run["tags"] == [job.settings().model_name] and flow_run["state_name"] == "Completed"
    assert {"preflight", "load", "extract", "train", "summary"} <= {artifact["key"] for artifact in artifacts}
    bars = {artifact["key"]: html.unescape(artifact["description"]) for artifact in artifacts}
    assert bars["prepare"].startswith("30 of 30 samples")
    assert "engine: the model is loaded" in str(logs) and "held-out loss" in str(logs)

    files = [path.read_bytes() for path in job.folder.rglob("*") if path.is_file()]
    for shown in [
        *files,
        *(str(each).encode() for each in (output, flow_run, artifacts, logs, command_line)),
    ]:
        assert SECRET.encode() not in shown and key.encode() not in shown

    results = [job.folder / name for name in ("shards", "checkpoints", "drafts", "evaluations", "loads")]
    written = {path: path.stat().st_mtime_ns for folder in results for path in folder.rglob("*")}
    with Command(job) as second:
        assert "Acceptance length" in second.ends_with(0)
    assert task_states(prefect, second, 7) == dict.fromkeys(STAGES, ("Reused", 1))
    assert written == {path: path.stat().st_mtime_ns for folder in results for path in folder.rglob("*")}
    assert len(list((job.folder / "loads").iterdir())) == 1


def test_killed_or_hung_up_on_during_extraction_it_resumes_on_the_same_engine(job, prefect):
    job = job.but("until=extract")
    with Command(job) as killed:
        engine = hold_extraction(job, killed)
        with Command(job) as intruder:
            assert f"is in use by pid {killed.process.pid}" in intruder.ends_with(2)
        os.killpg(killed.process.pid, signal.SIGKILL)
    engine.server.signal(signal.SIGCONT)
    kept = finished_shards(job)
    assert run_status(job.folder)["stages"]["extract"] == "failed"

    with Command(job) as hung_up:
        assert hold_extraction(job, hung_up) == engine
        os.killpg(hung_up.process.pid, signal.SIGHUP)
        output = hung_up.ends_with(128 + signal.SIGHUP)
    engine.server.signal(signal.SIGCONT)
    assert f"still up (pid {engine.pid})" in output and "eagle3pipe engine stop" in output
    assert flow_run_of(prefect, killed.flow_run)["state_name"] == "Crashed"

    with Command(job, "--detach") as detaching:
        assert "Running detached" in detaching.ends_with(0)
    wait_for(
        lambda: "Stopped after" in (job.folder / "logs/console.log").read_text() and not is_held(job.folder)
    )
    assert finished_shards(job).items() > kept.items()
    job.assert_each_sample_is_stored_once()
    assert run_status(job.folder)["engine_loads"] == 1 and not engine.server.alive


def test_a_dead_engine_is_restarted_by_the_retry(job, prefect):
    with Command(job, "until=extract") as command:
        hold_extraction(job, command).server.signal(signal.SIGKILL)
        command.ends_with(0)
    job.assert_each_sample_is_stored_once()
    assert run_status(job.folder)["engine_loads"] == 2
    assert task_states(prefect, command, 4)["extract"] == ("Completed", 2)
    assert re.search(r"extract failed: .*SIGKILL.*Retry 1 of 3", str(seen(prefect, "logs", command.flow_run)))


def test_an_engine_that_keeps_dying_ends_the_run_with_its_root_cause(job, tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/torch.py").write_text(
        "raise ImportError('libcudart.so.13: cannot open shared object file')"
    )
    job = job.but(f"engine.env.PYTHONPATH={tmp_path / 'broken'}", "retries.extract=1", "until=extract")
    with receiving() as (address, received), Command(job, f"notify.urls=[{address}]") as command:
        output = command.ends_with(1)
        [told] = wait_for(lambda: received)
    assert told["type"] == "failure" and re.match("It failed during extract: .*libcudart", told["message"])
    assert re.search(r"Stage extract failed: .*libcudart.*\nLog: .*engine.log\nTo resume, repeat", output)
    assert run_status(job.folder)["engine_loads"] == 2 and not list_engines()


def test_a_stage_that_outlasts_its_timeout_fails_and_its_loading_engine_is_attached_to(job, tmp_path):
    (tmp_path / "slow").mkdir()
    (tmp_path / "slow/torch.py").write_text("import time; time.sleep(600)")
    slow = [f"engine.env.PYTHONPATH={tmp_path / 'slow'}", "timeouts.extract=5", "retries.extract=1"]
    with Command(job, *slow, "until=extract") as command:
        output = command.ends_with(1)
    assert "longer than timeouts.extract" in output and "Attached to the resident engine" in output
    assert run_status(job.folder)["engine_loads"] == 1

    def engine(*arguments):
        return subprocess.check_output([sys.executable, "-m", "flows.cli", "engine", *arguments], text=True)

    [listed] = json.loads(engine("list", "--json"))
    assert list(listed) == ["pid", "model", "url"] and listed["url"].startswith("http://127.0.0.1:")
    assert f"pid {listed['pid']}" in engine("stop") and json.loads(engine("list", "--json")) == []


def test_a_refusal_is_not_retried(job, prefect, tmp_path):
    data = tiny.save_conversations(tmp_path / "mostly_broken.jsonl", 5)
    data.write_text(data.read_text() + "{broken\n" * 20)
    with Command(job, f"data.path={data}", "preflight.waive=[data]", "until=prepare") as command:
        assert "data.max_rejected" in command.ends_with(2)
    assert task_states(prefect, command, 2)["prepare"] == ("Failed", 1)


def test_ctrl_c_sigterm_and_a_cancel_each_checkpoint_the_training(job, prefect):
    job = job.but(
        "data.max_samples=20", "engine.concurrency=8", "train.epochs=5000", "train.checkpoint_every=99999"
    )
    environment = os.environ | Mark("test", str(job.folder)).env
    saved = 0
    for stop, number in [
        (lambda command: os.killpg(command.process.pid, signal.SIGINT), signal.SIGINT),
        (lambda command: command.process.terminate(), signal.SIGTERM),
        (lambda command: cancel(prefect, command.flow_run), signal.SIGTERM),
    ]:
        with Command(job, env=environment) as command:
            command.until(
                lambda past=saved: (
                    (job.folder / "run.json").exists() and run_status(job.folder)["step"] > past
                )
            )
            stop(command)
            output = command.ends_with(128 + number)
        assert "To resume, repeat the command" in output and (
            not saved or f"Resuming from step {saved}." in output
        )
        training = job.artifacts().training_folder
        saved = read_position(training).step
        assert saved == max(line["step"] for line in read_metrics(training))
        assert flow_run_of(prefect, command.flow_run)["state_name"] == "Cancelled"
        assert not Mark("test", str(job.folder)).processes()
    assert run_status(job.folder)["engine_loads"] == 1


def test_losing_the_prefect_server_and_its_history_loses_no_work(job, prefect):
    job = job.but("until=train")
    with cable_to(prefect) as (address, pull):
        environment = os.environ | {"PREFECT_API_URL": address, "PREFECT_CLIENT_MAX_RETRIES": "1"}
        with Command(job, env=environment) as cut_off:
            engine = hold_extraction(job, cut_off)
            pull()
            engine.server.signal(signal.SIGCONT)
            cut_off.ends_with(0)
    job.assert_each_sample_is_stored_once()
    try:
        with Command(job, env=environment) as again:  # on a new local server, which knows nothing
            output = again.ends_with(0)
    finally:
        stop_local()
    assert "using a local Prefect server instead" in output and "extract: reused" in output
    assert "train: reused" in output
    assert run_status(job.folder)["engine_loads"] == 1


def test_a_run_can_be_started_from_the_deployment_with_overrides(job, prefect):
    def deployment():
        return (
            httpx.get(
                f"{prefect}/deployments/name/eagle3pipe/train", auth=login(), timeout=60, trust_env=False
            )
            .json()
            .get("id")
        )

    command = [sys.executable, "-m", "flows.cli", "deploy", *job.overrides]
    environment = os.environ | {"PREFECT_RUNNER_POLL_FREQUENCY": "1"}
    with subprocess.Popen(command, cwd=job.folder.parent, env=environment) as serving:
        try:
            body = {"parameters": {"overrides": [*job.overrides, "until=prepare", "data.max_samples=7"]}}
            address = f"{prefect}/deployments/{wait_for(deployment, serving)}/create_flow_run"
            started = ask("POST", address, body)["id"]
            wait_for(lambda: flow_run_of(prefect, started)["end_time"], serving)
        finally:
            serving.send_signal(signal.SIGINT)
    flow_run = flow_run_of(prefect, started)
    assert (flow_run["state_name"], flow_run["tags"]) == ("Completed", [job.settings().model_name])
    assert "Prepared 7 samples" in (job.folder / "logs/run.log").read_text()
    assert (job.folder / "commands.log").read_text().endswith(" until=prepare data.max_samples=7\n")


def test_over_ssh_the_address_comes_with_its_tunnel(prefect, monkeypatch):
    monkeypatch.setenv("SSH_CONNECTION", "192.0.2.1 50000 192.0.2.2 2222")
    port = httpx.URL(prefect).port
    shown = subprocess.check_output([sys.executable, "-m", "flows.cli", "ui"], text=True)
    assert re.search(rf"ssh -N -L {port}:127.0.0.1:{port} -p 2222 \S+@192.0.2.2", shown)
    assert httpx.get(
        re.search(r"http\S+", shown)[0], headers={"Accept": "text/html"}, trust_env=False
    ).is_success
