"""The local Prefect server, and flows that never get to their first stage."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import httpx
import pytest

from eagle3pipe.system.processes import Process, claimed_port, free_port
from flows.server import Server, find_or_start, stop_local
from tests import tiny
from tests.conftest import at_home
from tests.flows.commands import Command
from tests.pipeline.runs import Job, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def job(llama, tmp_path):
    data = tiny.save_conversations(tmp_path / "chats.jsonl", 10)
    return Job(tmp_path / "run", f"model.path={llama}", f"data.path={data}", "until=prepare")


def test_a_server_without_a_ui_runs_the_flow(job, tmp_path):
    port = free_port()
    api = f"http://127.0.0.1:{port}/api"
    quiet = {"DO_NOT_TRACK": "1", "PREFECT_SERVER_ANALYTICS_ENABLED": "false"}
    env = os.environ | quiet | {"PREFECT_HOME": str(tmp_path / "prefect"), "PREFECT_API_URL": api}
    start = [sys.executable, "-m", "prefect", "server", "start", "--no-ui"]
    start += ["--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(start, env=env, stdout=subprocess.DEVNULL) as server:
        try:
            wait_for(Server(api).answers, server)
            with Command(job, env=env) as command:
                output = command.ends_with(0)
        finally:
            server.terminate()
    assert "has no UI" in output and "10 samples" in output


def test_a_flow_that_fails_before_its_first_stage_is_no_success(job, prefect, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from flows.server import Server\nServer.address = lambda *_: {}['no address']"
    )
    job.run()  # so that there is a result which could pass for this run's
    with Command(job, env=os.environ | {"PYTHONPATH": str(tmp_path)}) as command:
        output = command.ends_with(1)
    assert "The flow did not start" in output and "no address" in output


def test_two_first_runs_at_once_get_a_server_each(tmp_path, monkeypatch):
    monkeypatch.delenv("PREFECT_API_URL", raising=False)
    with ExitStack() as stack:
        servers = []
        for name in ("one", "two"):
            stack.enter_context(at_home(tmp_path / name))
            stack.callback(stop_local)
            servers.append(find_or_start())  # it returns long before the port is bound
        assert servers[0].api != servers[1].api
        for server in servers:
            wait_for(lambda server=server: server.answers() or not server.process.alive)
            assert server.process.listens_on(httpx.URL(server.api).port)


def test_a_strangers_server_on_our_port_is_not_taken_for_ours(prefect):
    assert Server(prefect).answers() and not Server(prefect, Process.of(os.getpid())).answers()


def test_a_port_is_passed_over_while_it_is_claimed_or_in_use():
    wanted = free_port()
    with claimed_port(wanted) as (first, _), claimed_port(wanted) as (second, _):
        assert first == wanted != second
    with socket.create_server(("127.0.0.1", wanted)), claimed_port(wanted) as (third, _):
        assert third != wanted
    with claimed_port(wanted) as (again, _):
        assert again == wanted
