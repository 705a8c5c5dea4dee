"""The real hub client against a small hub on loopback that fails when told to."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from eagle3pipe.drafts.io.given import find_draft
from eagle3pipe.settings.model import ModelSettings
from eagle3pipe.system.errors import Refusal, Stalled
from eagle3pipe.system.hub import HubTrouble, download, hub_errors
from eagle3pipe.system.processes import free_port
from eagle3pipe.target.resolve import resolve_target
from tests import tiny
from tests.pipeline.runs import Job, wait_for
from tests.preflight.bench import checks_for

pytestmark = pytest.mark.slow

NAME, COMMIT, WEIGHTS = "owner/model", "c0ffee" + "0" * 34, "model.safetensors"


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.errors = []  # statuses for the next requests
        self.transfer = None  # a status for downloads, but not for questions about them
        self.flowing = threading.Event()  # else the weights stop halfway
        self.flowing.set()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        name = path.rpartition("/")[2]
        if hub.errors and NAME in path:
            self.reply(hub.errors.pop(), b"{}")
        elif hub.transfer and self.command == "GET":
            self.reply(hub.transfer, b"{}")
        elif path.startswith(f"/api/models/{NAME}"):
            siblings = [{"rfilename": file, "size": len(content)} for file, content in hub.files.items()]
            self.reply(200, json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode())
        elif path.startswith(f"/{NAME}/resolve/") and name in hub.files:
            self.reply(200, hub.files[name])
        else:
            self.reply(404, b"{}")

    do_HEAD = do_GET

    def reply(self, status, content):
        self.send_response(status)
        self.send_header("Content-Length", len(content))
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            if self.path.endswith(WEIGHTS) and not self.server.flowing.is_set():
                self.server.flowing.wait()
            else:
                self.wfile.write(content)

    def log_message(self, *_):
        pass


def point_at(monkeypatch, url, cache):
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    values = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(cache)}
    for name, value in (values | {"HF_HUB_OFFLINE": False}).items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
    for name, value in {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    with Hub(llama) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        point_at(monkeypatch, server.url, tmp_path / "cache")
        yield server
        server.flowing.set()
        server.shutdown()


@pytest.fixture
def job(tmp_path):
    data = tiny.save_conversations(tmp_path / "chats.jsonl", 10)
    return Job(tmp_path / "run", f"model.path={NAME}", f"data.path={data}", "until=fetch")


@pytest.mark.parametrize(
    ("status", "kind"),
    [
        *((each, HubTrouble) for each in (408, 429, 500, 502, 503, 504)),
        *((each, Refusal) for each in (401, 403, 404)),
    ],
)
def test_only_an_error_that_cannot_pass_is_a_refusal(hub, tmp_path, status, kind):
    hub.errors = [status]
    with pytest.raises(kind, match=f"(?s)hub did not give it.*{status}"):
        resolve_target(ModelSettings(path=NAME), tmp_path)


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_refused_draft_is_told_by_the_hubs_answer_and_not_blamed_on_the_connection(hub, tmp_path, status):
    hub.errors = [status]
    with pytest.raises(Refusal, match=rf"did not give it \((Client error .)?{status}"):
        find_draft(NAME, tmp_path)


def test_a_hub_out_of_reach_may_come_back_but_an_offline_one_will_not(tmp_path, monkeypatch):
    point_at(monkeypatch, f"http://127.0.0.1:{free_port()}", tmp_path / "cache")
    with pytest.raises(HubTrouble):
        resolve_target(ModelSettings(path=NAME), tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(Refusal):
        download(NAME, WEIGHTS, COMMIT)


@pytest.mark.parametrize(("status", "kind"), [(200, HubTrouble), (403, HubTrouble), (404, Refusal)])
def test_a_transfer_that_breaks_is_tried_again_unless_the_file_is_gone(hub, status, kind):
    hub.transfer = status  # with two bytes in place of the weights
    with pytest.raises(kind, match=f"did not give {WEIGHTS}"):
        download(NAME, WEIGHTS, COMMIT)


def test_a_model_is_found_in_a_process_that_has_not_used_the_hub_client_yet(hub, tmp_path):
    """The client loads its parts lazily, so what is there depends on what was imported before."""
    command = [sys.executable, "-m", "flows.cli", "engine", "command", "+model=custom", f"model.path={NAME}"]
    places = [f"run.dir={tmp_path / 'run'}", f"engine.handover_dir={tmp_path}"]
    assert "--layer-ids" in subprocess.check_output([*command, *places], text=True)


def test_a_full_disk_is_not_blamed_on_the_hub():
    with pytest.raises(OSError, match="No space"), hub_errors("", ""), open("/dev/full", "wb", 0) as full:  # noqa: PTH123
        full.write(b"weights")


def test_preflight_asks_a_busy_hub_again(hub, job, caplog):
    hub.errors = [503] * 4
    with job.opened() as run, pytest.raises(HubTrouble, match="503"):
        run.run_stage("preflight")
    assert not hub.errors and "Retry 3 of 3" in caplog.text
    hub.errors = [503, 429]
    with job.but("preflight.waive=[weights,tensors,head]").opened() as run:  # this hub serves no ranges
        assert run.run_stage("preflight")
    assert {check.id: check.status for check in run.checks}["model"] == "pass"


def test_a_lasting_fault_is_refused_without_waiting_for_the_hub(hub, job):
    hub.errors = [503] * 4
    with job.but("data.path=./absent.jsonl").opened() as run, pytest.raises(Refusal, match="model, data"):
        run.run_stage("preflight")
    assert len(hub.errors) == 3


def test_a_warm_start_asks_a_busy_hub_again(hub, job):
    hub.errors = [502]
    with pytest.raises(Refusal, match="num_hidden_layers=8"), job.but(f"train.init_from={NAME}").opened():
        pass


@pytest.mark.parametrize("left", ["tensors.safetensors.partial", ".tmpAb12Cd", "target.json.partial"])
def test_what_a_kill_left_in_the_run_folder_is_not_asked_of_the_hub(hub, job, left):
    job.run("until=prepare")
    folder = job.artifacts().target.folder
    (folder / left).write_bytes(b"half")
    assert job.run() == ["fetch"]
    assert (folder / left).exists() == left.startswith("target")  # the large ones are deleted


@pytest.mark.parametrize("name", ["config.json", "target.json"])
def test_an_emptied_copy_of_a_hub_file_is_fetched_again(hub, job, name):
    job.run()
    path = job.artifacts().target.folder / name
    whole = path.read_bytes()
    path.write_bytes(b"")
    assert job.run() == [] and path.read_bytes() == whole


def test_a_download_that_hangs_is_a_stall(hub, job):
    job.run("until=prepare")
    hub.flowing.clear()
    with pytest.raises(Stalled, match="Stage fetch stalled"):
        job.run("timeouts.stall=3")
    hub.flowing.set()
    assert job.run() == ["fetch"]


def test_a_run_that_only_has_to_train_needs_neither_the_weights_nor_the_hub(hub, job, tmp_path):
    job.run()
    shutil.rmtree(tmp_path / "cache")
    hub.errors = [503]
    assert {check.status for check in checks_for(job.settings(), ["train"])} == {"pass", "skip"}
    assert hub.errors


def test_killed_downloads_leave_one_part_at_most_and_none_in_the_end(hub, job, tmp_path):
    def parts():
        return set(tmp_path.glob("cache/*/blobs/*.incomplete"))

    hub.flowing.clear()
    script = f"from eagle3pipe.system.hub import download; download({NAME!r}, {WEIGHTS!r}, {COMMIT!r})"
    for _ in range(2):
        before = parts()
        with subprocess.Popen([sys.executable, "-c", script], env=os.environ) as killed:
            [part] = wait_for(lambda before=before: parts() - before, killed)
            download(NAME, "config.json", COMMIT)
            assert parts() == {part}  # one that is still being written is left alone
            killed.kill()
    hub.flowing.set()
    assert job.run() == ["prepare", "fetch"] and parts() == set()
