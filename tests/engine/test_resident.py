"""Starting, finding and stopping an engine. The server here is a stand-in that only answers /health."""

import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from eagle3pipe.engine.launch import Launch
from eagle3pipe.engine.registry import list_engines, registered
from eagle3pipe.engine.resident import release, use_engine
from eagle3pipe.engine.stalls import give_up, why_it_was_lost
from eagle3pipe.settings.engine import EngineSettings
from eagle3pipe.store.record import loads_of
from eagle3pipe.system import progress
from eagle3pipe.system.errors import Refusal, StageFailure, Stalled
from eagle3pipe.system.processes import Mark
from eagle3pipe.system.watchdog import watching_stage
from tests.pipeline.runs import wait_for

pytestmark = pytest.mark.slow

SERVER = """
import http.server, subprocess, sys
subprocess.Popen(["sleep", "600"], start_new_session=True)  # a worker that outlives the server
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
http.server.HTTPServer((sys.argv[-3], int(sys.argv[-1])), Handler).serve_forever()
"""
LAUNCH, SETTINGS = Launch([sys.executable, "-c", SERVER]), EngineSettings()


def started(target, launch=LAUNCH, settings=SETTINGS, run_dir=None):
    with use_engine(launch, target, settings, run_dir) as engine:
        return engine


def test_only_an_engine_of_the_same_model_and_command_is_attached_to(target, tmp_path):
    on_cpu = replace(LAUNCH, env={"CUDA_VISIBLE_DEVICES": ""})
    first = started(target, on_cpu, run_dir=tmp_path)
    assert started(target, on_cpu, run_dir=tmp_path) == first and len(loads_of(tmp_path)) == 1
    assert started(replace(target, revision="other"), on_cpu) != first
    assert started(target, replace(on_cpu, command=[*LAUNCH.command, "--more"])) != first
    assert (first.folder / "key").stat().st_mode & 0o077 == 0


def test_a_secret_that_the_server_repeats_reaches_neither_its_log_nor_the_failure(target):
    dying = "import os; raise ValueError('no such key: ' + os.environ['APIKEY'])"
    launch = Launch([sys.executable, "-c", dying], {"APIKEY": "hunter2"}, secrets=["hunter2"])
    with pytest.raises(StageFailure, match=r"ValueError: no such key: \*\*\*") as failure:
        started(target, launch)
    assert "hunter2" not in failure.value.log.read_text()


def test_no_second_engine_starts_on_occupied_gpus(target, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").touch(mode=0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    first = started(target, replace(LAUNCH, env={"CUDA_VISIBLE_DEVICES": "0,1"}))
    for overlapping in ({"CUDA_VISIBLE_DEVICES": "1,2"}, {}):
        with pytest.raises(Refusal, match=rf"holds the GPUs \(pid {first.pid}"):
            started(target, replace(LAUNCH, env=overlapping))
    started(target, replace(LAUNCH, env={"CUDA_VISIBLE_DEVICES": "2"}))
    assert len(list_engines()) == 2


def test_the_workers_of_a_killed_server_are_ended_and_its_files_removed(target, tmp_path):
    engine = started(target, replace(LAUNCH, handover=tmp_path / "handover"))
    assert len(Mark("engine", engine.id).processes()) == 2
    engine.server.signal(signal.SIGKILL)
    wait_for(lambda: not registered())
    assert not Mark("engine", engine.id).processes() and not (tmp_path / "handover").exists()


def test_an_engine_stays_while_it_is_used_and_stops_when_it_is_idle(target):
    with use_engine(LAUNCH, target, EngineSettings(idle_timeout=0)) as engine:
        release(engine)
        assert engine.server.alive
    wait_for(lambda: not registered())
    assert not engine.server.alive and "idle_timeout" in engine.log.read_text()


def test_files_of_a_killed_runs_requests_are_swept_on_attaching(target, tmp_path):
    launch = replace(LAUNCH, handover=tmp_path / "handover")
    started(target, launch)
    (launch.handover / "cmpl-stray.safetensors").touch()
    started(target, launch)
    assert not list(launch.handover.iterdir())
    assert launch.handover.stat().st_mode & 0o077 == 0


def test_the_longest_idle_timeout_holds_until_the_engine_ends(target):
    first = started(target, settings=EngineSettings(idle_timeout=500))
    assert started(target, settings=EngineSettings(idle_timeout=0)) == first
    time.sleep(2)  # its keeper looks twice a second
    assert first.server.alive and first.idle_timeout == 500
    first.stop()
    assert started(target, settings=EngineSettings(idle_timeout=100)).idle_timeout == 100


def test_an_engine_that_is_suspended_when_a_run_attaches_is_ended(target):
    engine = started(target)
    engine.server.signal(signal.SIGSTOP)
    with pytest.raises(Stalled, match=f"{engine.pid} is suspended"), watching_stage("extract", 3, 120, print):
        started(target)
    assert not registered() and started(target) != engine


def test_one_that_is_found_suspended_after_a_request_is_not_said_to_lack_memory(target):
    engine = started(target)
    engine.log.write_text("terminate called in a helper, which the server got past")
    assert "answers again" in str(why_it_was_lost(engine, "now")) and engine.server.alive
    engine.server.signal(signal.SIGSTOP)
    wait_for(lambda: engine.server.suspended)
    assert "suspended by a signal" in str(why_it_was_lost(engine, "now")) and not registered()


def test_a_warm_up_is_shown_as_one_and_without_an_estimate(target, tmp_path, monkeypatch):
    seen, shown = tmp_path / "seen", []
    warm_up = f"""
import os, time
print("Loading safetensors checkpoint shards: 100% Completed | 1/1\\nCapturing CUDA graphs")
while not os.path.exists({str(seen)!r}):
    time.sleep(0.01)
"""

    def note(work):
        if work.done:
            shown.append((work.note, work.rate, work.seconds_left))
            seen.touch()

    monkeypatch.setattr(progress, "watchers", [note])
    started(target, Launch([sys.executable, "-c", warm_up + SERVER]))
    assert re.fullmatch(r"vLLM has been warming up for \d+ s, now capturing CUDA graphs", shown[0][0])
    assert shown[0][1:] == (0, None) and shown[-1][0].startswith("ready after")


def test_a_load_that_does_nothing_is_ended(target):
    asleep = Launch([sys.executable, "-c", "import time; time.sleep(600)"])
    with pytest.raises(Stalled, match="while loading the model"), watching_stage("extract", 3, 120, print):
        started(target, asleep)
    assert not registered()


def test_an_engine_that_answers_another_run_is_not_given_up(target):
    engine = started(target)
    other = "from eagle3pipe.engine.registry import list_engines; list_engines()[0].note_answer()"
    subprocess.run([sys.executable, "-c", other], check=True)
    give_up(engine, silent_for=600)
    assert engine.server.alive
    engine.note_answer()
    give_up(engine, silent_for=600)
    assert not engine.server.alive
