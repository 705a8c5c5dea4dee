"""The real command in a process of its own, and what the Prefect server saw of it."""

import itertools
import os
import re
import select
import signal
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import httpx

from eagle3pipe.engine.registry import list_engines
from tests.pipeline.runs import wait_for

_numbers = itertools.count()


class Command:
    def __init__(self, job, *more, **options):
        self._output = job.folder.with_name(f"output-{next(_numbers)}.txt")
        with self._output.open("w") as file:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "flows.train", *job.overrides, *more],
                cwd=job.folder.parent,
                stdout=file,
                stderr=file,
                start_new_session=True,
                **options,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        print(self.output)

    @property
    def output(self):
        return self._output.read_text()

    @property
    def flow_run(self):
        return re.search(r"/runs/flow-run/([\w-]+)", self.output)[1]

    def until(self, condition):
        return wait_for(condition, self.process)

    def ends_with(self, status):
        assert self.process.wait(600) == status, self.output
        assert "Traceback" not in self.output
        return self.output


def login():
    return tuple(os.environ["PREFECT_API_AUTH_STRING"].split(":"))


def ask(method, address, body=None):
    """The server answers 503 while another request writes to its database. So this asks again."""

    def answered():
        response = httpx.request(method, address, json=body, auth=login(), timeout=60, trust_env=False)
        return response.status_code != 503 and response

    return wait_for(answered).raise_for_status().json()


def seen(api, kind, flow_run):
    """The task runs, logs or artifacts of a flow run."""
    match = {"any_": [flow_run]}
    body = {"logs": {"flow_run_id": match}} if kind == "logs" else {"flow_runs": {"id": match}}
    return ask("POST", f"{api}/{kind}/filter", body)


def flow_run_of(api, flow_run):
    return ask("GET", f"{api}/flow_runs/{flow_run}")


def cancel(api, flow_run):
    """As the UI's button does."""
    body = {"state": {"type": "CANCELLING", "name": "Cancelling"}}
    ask("POST", f"{api}/flow_runs/{flow_run}/set_state", body)


@contextmanager
def cable_to(api):
    """Yields another address of the server, and a function that cuts it off for good."""
    cut = threading.Event()

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError), socket.create_connection(("127.0.0.1", httpx.URL(api).port)) as far:
                other = {self.request: far, far: self.request}
                while not cut.is_set():
                    for ready in select.select(list(other), [], [], 0.05)[0]:
                        if not (data := ready.recv(65536)):
                            return
                        other[ready].sendall(data)

    def pull():
        cut.set()
        relay.shutdown()
        relay.server_close()

    relay = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay)
    threading.Thread(target=relay.serve_forever, daemon=True).start()
    try:
        yield f"http://127.0.0.1:{relay.server_address[1]}/api", pull
    finally:
        pull()


def hold_extraction(job, command, more_shards=2):
    """Freeze the engine in the midst of extraction, so that what follows does not race with its end."""
    before = len(job.shard_files())
    command.until(lambda: len(job.shard_files()) >= before + more_shards)
    [engine] = list_engines()
    engine.server.signal(signal.SIGSTOP)
    return engine
