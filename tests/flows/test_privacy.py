"""Real commands with planted secrets and customers' words, on a local Prefect server of their own."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import asdict
from types import SimpleNamespace

import httpx
import psutil
import pytest

from eagle3pipe.system.files import write_json
from eagle3pipe.system.processes import Process, free_port, home
from flows.server import find_or_start, stop_local
from tests import tiny
from tests.conftest import at_home
from tests.flows.browser import browsing
from tests.flows.commands import Command
from tests.flows.receiver import TOKEN, receiving
from tests.pipeline.proxy import PATH_KEY, proxied
from tests.pipeline.runs import Job, wait_for

pytestmark = pytest.mark.slow

CUSTOMER = "my card number"
SECRETS = [
    "engine.env.OPENAI_APIKEY=planted-1",
    "hardware.env.pw=planted-2",
    "engine.flags.model_loader_extra_config={s3:planted-3}",
    "engine.args=['--hf-token=planted-4',--dtype,float32]",
]


def cli(*arguments):
    return subprocess.check_output([sys.executable, "-m", "flows.cli", *map(str, arguments)], text=True)


def leave_an_earlier_releases_server():
    """Its record has no password. Any process can stand for it, since it is not asked anything."""
    process = subprocess.Popen(["sleep", "600"])
    record = {"api": f"http://127.0.0.1:{free_port()}/api", "process": asdict(Process.of(process.pid))}
    write_json(home() / "prefect/server.json", record)
    return process


def repeating_one_prompt():
    """Spoils every reply to one prompt, as a server does that quotes a request in its error."""
    chosen = []

    def spoil(request, reply):
        if request.get("max_tokens", 0) > 2 and not chosen:  # else it is a trial
            chosen.append(request["prompt"])
        if request.get("prompt") in chosen:
            reply.clear()
            reply["error"] = f"{CUSTOMER} at /{PATH_KEY}"
            return 400

    return spoil


@pytest.fixture(scope="module")
def story(llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("production")
    data = tiny.save_conversations(root / "chats.jsonl", 30)
    with data.open("a") as file:
        file.write(json.dumps({"messages": [{"role": CUSTOMER, "content": "hi"}]}) + "\n")
    with at_home(root / "home"), pytest.MonkeyPatch.context() as patch, receiving() as (address, received):
        patch.setenv("PREFECT_API_URL", f"http://127.0.0.1:{free_port()}/planted-5/api?key=planted-6")
        patch.setenv("CACHE_KEY", "production")
        given = f"model.path={llama}", f"data.path={data}", f"notify.urls=[{address}]", *SECRETS
        job = Job(root / "run", *given, "data.max_rejected=0.5", "engine.max_set_aside=0.5")
        earlier = leave_an_earlier_releases_server()
        try:
            with Command(job, "data.max_rejected=0", "engine.flags.api_key=[planted-7,planted-8]") as refused:
                terminal = refused.ends_with(2)
            with proxied(job, repeating_one_prompt(), setting="engine.answer_urls") as relayed:
                [url] = relayed.settings().engine.answer_urls
                said = cli("train", *job.overrides, f"engine.answer_urls=['{url}/{PATH_KEY}']", "--detach")
                detached = Process.of(int(re.search(r"pid (\d+)", said)[1]))
                wait_for(lambda: not detached.alive)
            with Command(job, "engine.args=[--api-key,planted-9,planted-10]", "until=prepare") as last:
                terminal += last.ends_with(0)
            wait_for(lambda: len(received) == 3)
            patch.delenv("PREFECT_API_URL")
            yield SimpleNamespace(
                root=root,
                run=job.folder,
                terminal=terminal,
                received=received,
                earlier_has_ended=earlier.poll() is not None,
                server=find_or_start(),
                ui=cli("ui"),
            )
        finally:
            earlier.kill()
            earlier.wait()
            with at_home(root / "home"):
                stop_local()


def holders(story, text):
    """Which files of the run folder and the home folder have this text, and whether notifications do."""
    files = [
        path for folder in ("run", "home") for path in (story.root / folder).rglob("*") if path.is_file()
    ]
    contents = {str(path.relative_to(story.root)): path.read_bytes() for path in files}
    contents["notifications"] = str(story.received).encode()
    return {name for name, content in contents.items() if text.encode() in content}


def test_no_byte_of_a_secret_is_stored_sent_or_shown(story):
    assert [each["type"] for each in story.received] == ["failure", "success", "success"]
    named = holders(story, "OPENAI_APIKEY")
    assert {"run/settings.json", "run/commands.log"} <= named and any("prefect.db" in name for name in named)
    assert holders(story, "planted") == holders(story, TOKEN) == set()
    assert "planted" not in story.terminal


def test_the_serve_command_keeps_its_paths_and_usual_options(story):
    printed = (story.run / "logs/console.log").read_text()
    assert f'"model": "{story.run}/drafts/' in printed and "--dtype float32" in printed
    exported = cli("export", story.run, story.root / "out")
    assert f'"model": "{story.root}/out"' in exported and "--dtype float32" in exported


def test_a_customers_words_reach_only_the_terminal_and_the_list_of_rejected_rows(story):
    assert CUSTOMER in story.terminal
    assert {name.split("/")[-1] for name in holders(story, CUSTOMER)} == {"rejected.jsonl", "summary.json"}
    for log in ("run.log", "console.log"):
        assert "answered 400: «…»" in (story.run / "logs" / log).read_text()


def test_each_command_is_kept_with_its_date(story):
    kept = re.findall(r"# \d{4}-\d\d-\d\d [\d:]+ in /.*\n(.*)\n", (story.run / "commands.log").read_text())
    assert len(kept) == 3 and all("train.lr=3e-3" in line for line in kept)
    assert kept[1].startswith("eagle3pipe train +model=custom ") and kept[2].endswith(" until=prepare")


def test_the_local_server_answers_only_its_owner(story):
    assert story.earlier_has_ended and story.server.answers()
    for auth in (None, ("admin", "")):
        reply = httpx.post(f"{story.server.api}/flow_runs/filter", auth=auth, trust_env=False, timeout=60)
        assert reply.status_code == 401
    secret = story.server.password.partition(":")[2]
    assert holders(story, secret) == {"home/prefect/password"} and secret not in story.terminal
    assert (story.root / "home/prefect/password").stat().st_mode & 0o077 == 0
    assert secret not in str(psutil.Process(story.server.process.pid).cmdline())


def test_the_local_server_needs_no_password_where_the_user_has_named_it(story, monkeypatch):
    monkeypatch.setitem(os.environ, "PREFECT_API_URL", story.server.api.replace("127.0.0.1", "localhost"))
    with at_home(story.root / "home"):
        assert find_or_start() == story.server


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_a_browser_gets_in_with_what_the_ui_command_prints(story, tmp_path):
    url, password = re.fullmatch(r"The Prefect UI is at (\S+).*\nIts password is (\S+)\n", story.ui).groups()
    with browsing(url, tmp_path / "profile") as tab:
        tab.log_in(password)
        wait_for(lambda: " acceptance " in tab.text, seconds=120)
