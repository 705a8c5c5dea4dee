"""Watches on real processes that sleep, spin or are suspended."""

import multiprocessing
import os
import signal
import sys
import time
from contextlib import contextmanager, suppress

import pytest

from eagle3pipe.system import watchdog
from eagle3pipe.system.errors import Stalled
from eagle3pipe.system.processes import Child, Mark, Process, end
from eagle3pipe.system.progress import track
from eagle3pipe.system.watchdog import Watch, raising, watching_stage
from tests.pipeline.runs import wait_for

pytestmark = pytest.mark.slow

SPIN, SLEEP = "while True: pass", "import time; time.sleep(600)"
SPIN_IN_A_THREAD = f"import threading; threading.Thread(target=exec, args=[{SPIN!r}]).start()"


@contextmanager
def watched(code, pace, seconds=3):
    child = Child([sys.executable, "-c", code], Mark("test"), os.environ | {"RANK": "3"}, None, "dies")
    try:
        with raising(Watch("It", "testing", pace, seconds, child.mark.processes, child.end, longest=7)):
            yield child
    finally:
        child.end()


@pytest.mark.parametrize(("code", "pace"), [(SLEEP, "slow"), (SPIN, "steady")])
def test_a_stall_ends_the_processes_and_the_wait_for_them(code, pace):
    stalled = pytest.raises(Stalled, match=r"It stalled while testing: no progress.*raise timeouts.stall")
    with stalled, watched(code, pace) as child:
        time.sleep(600)
    assert child.poll() is not None


def test_a_slow_phase_may_work_for_longer_than_the_limit_but_not_for_ever():
    with pytest.raises(Stalled, match=r"no progress for [789] s"), watched(SPIN_IN_A_THREAD, "slow"):
        time.sleep(600)


def test_a_suspended_process_is_named_long_before_a_long_limit(monkeypatch):
    monkeypatch.setattr(watchdog, "_SUSPENDED_SECONDS", 1)
    with (
        pytest.raises(Stalled, match=r"rank 3 \(pid \d+\) is suspended"),
        watched(SPIN, "slow", 9999) as child,
    ):
        wait_for(child.mark.processes)
        child.send_signal(signal.SIGSTOP)
        time.sleep(600)


def test_a_stage_stalls_only_once_its_progress_ends_and_its_workers_end_with_it():
    told, worker = [], multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
    stalled = pytest.raises(Stalled, match="Stage prepare stalled while at 30 rows of `read`")
    with (
        stalled as stall,
        watching_stage("prepare", 1, 0, told.append),
        track("read", None, "rows") as progress,
    ):
        worker.start()
        for _ in range(30):
            time.sleep(0.1)
            progress.advance()
        worker.join()
    assert progress.done == 30 and told == [stall.value] and not Process.of(worker.pid).alive


@pytest.mark.parametrize(
    ("pace", "stalls"), [("steady", []), ("waiting", ["Stage train stalled while working"])]
)
def test_a_childs_progress_is_the_stages_unless_it_waits_for_the_stage(pace, stalls):
    told = []
    with (
        suppress(Stalled),
        watching_stage("train", 1, 0, told.append),
        Watch("It", "testing", pace, 1, list, list) as watch,
    ):
        for _ in range(30):
            time.sleep(0.1)
            watch.moved()
    assert [stall.cause.split(":")[0] for stall in told] == stalls


def test_a_limit_of_zero_is_none():
    with (
        watching_stage("prepare", 0, 0, pytest.fail),
        Watch("It", "testing", "steady", 0.1, list, list) as watch,
    ):
        time.sleep(1.5)
    assert watch.failure is None


def test_a_suspended_process_gets_to_act_on_the_request_to_end():
    child = Child([sys.executable, "-c", SLEEP], Mark("test"), os.environ, None, "dies")
    child.send_signal(signal.SIGSTOP)
    wait_for(lambda: Process.of(child.pid).suspended)
    end([Process.of(child.pid)], grace=30)
    assert child.wait() == -signal.SIGTERM


def test_a_start_may_be_given_longer_than_the_limit():
    with Watch("It", "starting", "slow", 0.5, list, list, first=600) as watch:
        time.sleep(2)
        assert watch.failure is None
        watch.moved()
        wait_for(lambda: watch.failure)
