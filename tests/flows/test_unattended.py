"""The real command, left alone with its faults."""

import os
import re
import shutil
import signal

import psutil
import pytest

from eagle3pipe.manage.status import run_status
from eagle3pipe.store.checkpoints import read_position
from eagle3pipe.system.errors import Refusal, StageFailure
from eagle3pipe.system.processes import Mark, Process
from eagle3pipe.training.launch import training_mark
from flows.config import load_settings
from flows.console import plain
from flows.defaults import keep_defaults
from flows.notify import Notifier
from flows.presets import CONF
from tests import tiny
from tests.flows.commands import Command, cable_to, flow_run_of, hold_extraction, seen
from tests.flows.receiver import TOKEN, receiving
from tests.pipeline.runs import Job, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("prefect")]


@pytest.fixture
def job(llama, tmp_path):
    data = tiny.save_conversations(tmp_path / "chats.jsonl", 120)
    return Job(tmp_path / "run", f"model.path={llama}", f"data.path={data}", "evaluate.max_samples=3")


@pytest.fixture
def receiver():
    with receiving() as found:
        yield found


def position(job):
    return read_position(next(job.folder.glob("checkpoints/*"), job.folder))


def trainers(job):
    return training_mark(next(job.folder.glob("checkpoints/*")).resolve(), 0).processes()


def titles(received):
    return [(each["type"], each["title"].split(" ", 2)[2]) for each in received]


def test_retries_count_only_the_failures_since_the_last_progress(job):
    job = job.but("retries.train=1", "shards.disk_budget=1MB", "shards.placement=together", "until=train")
    with Command(job) as command:
        for rounds in (2, 6):
            command.until(lambda rounds=rounds: position(job).round >= rounds)
            trainers(job)[0].signal(signal.SIGKILL)
        output = command.ends_with(0)
    assert len(re.findall(r"killed by SIGKILL.*Retry 1 of 1", output)) == 2
    job.assert_each_sample_was_trained_on_once_an_epoch()


def test_a_suspended_engine_and_a_suspended_rank_each_cost_one_retry_and_are_told(job, receiver, prefect):
    address, received = receiver
    job = job.but("engine.concurrency=1", "train.nproc=2", "train.checkpoint_every=5", "timeouts.stall=8")
    mark = Mark("test", str(job.folder))
    with Command(job, f"notify.urls=[{address}]", env=os.environ | mark.env) as command:
        engine = hold_extraction(job, command)
        command.until(lambda: position(job).step)
        [rank] = [each for each in trainers(job) if psutil.Process(each.pid).environ().get("RANK") == "1"]
        rank.signal(signal.SIGSTOP)
        output = command.ends_with(0)
    first, second = re.findall(r"\w+ failed: .*", output)
    assert re.match(
        rf"extract failed: The engine stalled while extracting.* {engine.pid} is suspended", first
    )
    assert re.match(
        rf"train failed: The trainer stalled while .* rank 1 \(pid {rank.pid}\) is suspended", second
    )
    assert "memory" not in first + second and run_status(job.folder)["engine_loads"] == 2
    job.assert_each_sample_was_trained_on_once_an_epoch()

    wait_for(lambda: not mark.processes())
    assert titles(received) == [("warning", "has stalled")] * 2 + [("success", "has finished")]
    assert "rank 1" in received[1]["message"] and "Acceptance length" in received[2]["message"]
    stored = [path.read_bytes() for path in job.folder.rglob("*") if path.is_file()]
    shown = output, flow_run_of(prefect, command.flow_run), seen(prefect, "logs", command.flow_run)
    assert not any(TOKEN.encode() in each for each in [*stored, str(shown).encode()])


def test_a_kill_a_slip_and_a_dead_prefect_server(job, receiver, prefect):
    address, received = receiver
    job = job.but("engine.concurrency=1", "until=extract", f"notify.urls={address}")
    with Command(job) as killed:
        engine = hold_extraction(job, killed)
        for each in psutil.Process(killed.process.pid).children(recursive=True):
            Process.of(each.pid).signal(signal.SIGKILL)
        os.killpg(killed.process.pid, signal.SIGKILL)
    engine.server.signal(signal.SIGCONT)
    assert "killed during extract" in wait_for(lambda: received)[0]["message"]

    with cable_to(prefect) as (api, pull):
        with Command(job, "data.temperature=6", env=os.environ | {"PREFECT_API_URL": api}) as slipped:
            hold_extraction(job, slipped)
            pull()
            slipped.process.terminate()
            slipped.process.wait(45)  # Prefect's client alone would wait for twice as long
            output = slipped.ends_with(128 + signal.SIGTERM)
        engine.server.signal(signal.SIGCONT)
    assert re.match(r".*Run folder.*\n.*leaves unfinished work behind.* with data.temperature=0.0\.", output)
    assert "server was not told" in output and "notify.urls=***" in output and TOKEN not in output
    wait_for(lambda: len(received) == 2)
    assert titles(received) == [("failure", "was killed"), ("info", "was stopped")]


def test_a_failure_is_told_with_its_cause_whatever_the_other_addresses_do(job, receiver, caplog):
    address, received = receiver
    others = f"{address.replace(TOKEN, 'refused')},nonsense://{TOKEN}"
    job.folder.mkdir()
    settings = job.but(f"notify.urls=[{others},{address}]").settings()
    with pytest.raises(StageFailure), Notifier(settings) as notifier:
        notifier.stage = "train"
        raise StageFailure("The disk is full.", "Free some space.")
    assert "during train: The disk is full. Free some space." in wait_for(lambda: received)[0]["message"]
    wait_for(lambda: "Address 1 of notify.urls did not take" in caplog.text)
    assert "cannot read address 2" in caplog.text and TOKEN not in caplog.text


def test_a_run_that_was_cut_off_with_its_messenger_is_told_by_the_next(job, receiver, monkeypatch):
    address, received = receiver
    monkeypatch.setenv("NOTIFY", address)
    job.folder.mkdir()
    settings = job.but("notify.urls=[${oc.env:NOTIFY}]", "until=extract").settings()
    before = Notifier(settings)
    before._messenger.mark.end(0)
    with Notifier(settings):
        pass
    wait_for(lambda: len(received) == 2)
    assert titles(received) == [("warning", "resumes"), ("success", "has stopped after extract, as asked")]


@pytest.mark.parametrize(
    "typed",
    [
        [f"notify.urls=[json://h/{TOKEN}${{]"],
        [f"notify.urls={{a:json://h/{TOKEN}}}"],
        [f"notify.urls=[[json://h/{TOKEN}]]"],
        [f"notify.url=[json://h/{TOKEN}?a=b]"],
        ["notify.urls=[json://h/a,", f"json://h/{TOKEN}?a=b]"],
    ],
)
def test_a_mistyped_address_is_not_shown(typed):
    with pytest.raises(Refusal) as refusal:
        load_settings(["+model=smollm2_135m", *typed])
    assert TOKEN not in plain(str(refusal.value))


def test_addresses_with_options_need_no_quotes(job, receiver):
    address, received = receiver
    job.folder.mkdir()
    with Notifier(job.but(f"notify.urls=[{address}?rto=9&cto=9, {address}/2]").settings()):
        pass
    wait_for(lambda: len(received) == 2, seconds=60)


def test_an_address_in_a_bundled_preset_is_not_stored(tmp_path, monkeypatch):
    conf = shutil.copytree(CONF, tmp_path / "conf")
    (conf / "model/mine.yaml").write_text(f"notify: {{urls: ['json://h/{TOKEN}']}}")
    monkeypatch.setattr("flows.defaults.CONF", conf)
    keep_defaults(tmp_path)
    stored = (tmp_path / "defaults.json").read_text()
    assert "kimi_k25.yaml" in stored and TOKEN not in stored
