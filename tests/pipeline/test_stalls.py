"""Engines that are up but do no work, and a trainer that dies while the pipeline is busy with one."""

import signal
import threading

import pytest

from eagle3pipe.engine.registry import list_engines
from eagle3pipe.store.record import loads_of
from eagle3pipe.store.rounds import count_published
from eagle3pipe.system.errors import StageFailure, Stalled
from eagle3pipe.system.files import size_of
from eagle3pipe.training.launch import training_mark
from tests.conftest import at_home
from tests.pipeline.proxy import proxied
from tests.pipeline.runs import Job, once_extracted

pytestmark = pytest.mark.slow

# Once the flag is there, the engine that first sees it never computes again. Its HTTP server goes on.
HANG = """
import os, pathlib, queue, time
class Inbox(queue.SimpleQueue):
    def put(self, item):
        flag = pathlib.Path(__file__).with_name("flag")
        if flag.exists() and not flag.read_text():
            flag.write_text(str(os.getpid()))
        if not flag.exists() or flag.read_text() != str(os.getpid()):
            super().put(item)
queue.SimpleQueue = Inbox
"""


@pytest.fixture
def hanging(job, tmp_path):
    """With engines of its own."""
    (tmp_path / "sitecustomize.py").write_text(HANG)
    with at_home(tmp_path / "home"):
        yield job.but(f"engine.env.PYTHONPATH={tmp_path}", "until=extract", "engine.concurrency=2")


def test_an_engine_that_answers_health_but_no_request_is_ended_however_that_shows(hanging, tmp_path):
    job, flag = hanging, tmp_path / "flag"
    job.run("data.max_samples=5")
    flag.touch()
    with pytest.raises(Stalled, match=r"answers /health, but no request.*request_timeout"):
        job.run("engine.request_timeout=2")  # it attaches, and the canary meets it
    assert not list_engines()

    stalled = pytest.raises(Stalled, match="The engine stalled while extracting: no progress")
    with stalled, once_extracted(5, lambda: flag.write_text("")):
        job.run("timeouts.stall=4")
    assert not list_engines()

    stuck = pytest.raises(Stalled, match="answers /health, but no request")
    with stuck, once_extracted(5, lambda: flag.write_text("")):
        job.run("engine.request_timeout=10", "engine.max_set_aside=1")
    assert not list_engines() and not job.artifacts().training_split.set_aside()
    assert len(loads_of(job.folder)) == 3


def test_replicas_that_stall_are_named_and_left_alone(job):
    thawed = threading.Event()
    with proxied(job, lambda request, _: request.get("stop_token_ids") and not thawed.wait(600)) as job:
        with pytest.raises(Stalled, match="The engine stalled while extracting"):
            job.run("timeouts.stall=10", "until=extract")
        thawed.set()
        assert job.run("until=extract") == ["extract"]


def test_the_death_of_the_trainer_ends_the_extraction_beside_it(finished, tmp_path):
    budget = size_of(finished.folder / "shards") * 3 // 4
    job = Job(tmp_path / "run", *finished.overrides, f"shards.disk_budget={budget}", "until=train")
    thawed, training = threading.Event(), []

    def kill_the_trainer_and_hang(request, _reply):
        if training and request.get("stop_token_ids"):
            for process in training_mark(training[0].resolve(), 0).processes():
                process.signal(signal.SIGKILL)
            thawed.wait(600)

    with proxied(job, kill_the_trainer_and_hang) as job:
        job.run("until=extract")
        training.append(job.artifacts().training_folder)
        with pytest.raises(StageFailure, match="The trainer was killed by SIGKILL"):
            job.run()
        assert count_published(training[0]) == 1 and not list(job.folder.rglob("*.partial"))
        thawed.set()
