"""The Prefect server: the user's own if PREFECT_API_URL is set, else a local one that outlives the run."""

import getpass
import logging
import os
import secrets
import sys
import threading
import time
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path

import httpx

from eagle3pipe.system.errors import StageFailure
from eagle3pipe.system.files import has_content, locked, make_private, read_if_whole, write_json, write_secret
from eagle3pipe.system.processes import Child, Mark, Process, claimed_port, end, home

log = logging.getLogger(__name__)

_USUAL_PORT = 4200
_START_SECONDS = 600
_CLOSING_SECONDS = 60
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
}


@dataclass(frozen=True)
class Server:
    api: str
    process: Process | None = None  # of the local one
    password: str = field(default="", repr=False)  # of the local one, as Prefect's `USER:SECRET`
    _gone: threading.Event = field(default_factory=threading.Event, compare=False)

    @cached_property
    def ui(self) -> str | None:
        """None if the server says that it has no UI."""
        named = os.environ.get("PREFECT_UI_URL")
        if named and not self.process:
            return named
        root = self.api.removesuffix("/").removesuffix("/api")
        try:  # a server may have two, and defaults to one
            about = httpx.get(f"{root}/ui-settings", timeout=10, trust_env=not self.process).json()
            base = about[f"{about['default_ui']}_base_url"]
        except (httpx.HTTPError, ValueError, KeyError, TypeError):
            return root
        return base and root + base.rstrip("/").removeprefix(httpx.URL(root).path.rstrip("/"))

    @property
    def login_hint(self) -> str:
        return "\n`eagle3pipe ui` prints its password." if self.password else ""

    def answers(self, timeout: float = 30) -> bool:
        """The local one is asked something that needs its database, which may have been deleted."""
        try:
            if self.process is None:
                reply = httpx.get(f"{self.api.rstrip('/')}/health", timeout=min(timeout, 10))
                return reply.status_code < 500
            if not self.process.listens_on(httpx.URL(self.api).port or 0):  # a stranger may have got the port
                return False
            user, _, secret = self.password.partition(":")
            with httpx.Client(auth=(user, secret), timeout=timeout, trust_env=False, verify=False) as client:
                return client.post(f"{self.api}/flows/count").is_success
        except (httpx.HTTPError, httpx.InvalidURL):
            return False

    def is_given_up(self, since: float) -> bool:
        """After a run's end. Only a server that answers is waited for, and for a minute at most."""
        waited = time.monotonic() - since
        if waited > 1 and not self._gone.is_set():
            if waited > _CLOSING_SECONDS or not self.answers(timeout=5):
                self._gone.set()
            self._gone.wait(0.5)
        return self._gone.is_set()

    def exit_even_if_gone(self, status: int) -> None:
        """At exit Prefect's client sends what it has left, and tries that for minutes."""

        def leave() -> None:
            exiting.wait()
            since = time.monotonic()
            time.sleep(0.5)
            while not self.is_given_up(since):
                time.sleep(0.1)
            os._exit(status)

        exiting = threading.Event()
        threading.Thread(target=leave, daemon=True).start()
        # Prefect's client uses this hook, which runs before atexit's. The last to register is called first.
        threading._register_atexit(exiting.set)  # type: ignore[attr-defined]

    def wait(self) -> None:
        """Return once the local server has started."""
        if self.process is None:
            return
        deadline = time.monotonic() + _START_SECONDS
        while not self.answers():
            if not self.process.alive or time.monotonic() > deadline:
                raise StageFailure(
                    f"The local Prefect server did not start. Its folder {_folder()} holds only the history "
                    "that the UI shows, so you may delete it. Or set PREFECT_API_URL to another server.",
                    log=_folder() / "server.log",
                )
            time.sleep(0.3)
        (_folder() / "answered").touch()

    def connect(self) -> None:
        """Point Prefect at this server. It reads its settings on import, so call this before."""
        os.environ.update(_NO_TELEMETRY, PREFECT_API_URL=self.api)
        os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")  # we show our own lines
        os.environ.setdefault("PREFECT_LOGGING_INTERNAL_LEVEL", "CRITICAL")
        os.environ.setdefault("PREFECT_CLIENT_MAX_RETRIES", "3")  # more would delay the exit in an outage
        if self.process:
            os.environ.update(PREFECT_HOME=str(_folder()), PREFECT_API_AUTH_STRING=self.password)
            direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
            os.environ["no_proxy"] = f"{direct},127.0.0.1" if direct else "127.0.0.1"

    def address(self, path: str = "") -> str:
        """With the tunnel to open first, if the user has come over SSH."""
        if self.ui is None:
            return f"{self.api} (this Prefect server has no UI; set PREFECT_UI_URL if it has one elsewhere)"
        url = httpx.URL(self.ui)
        ssh = os.environ.get("SSH_CONNECTION", "").split()  # the client's host and port, then ours
        if len(ssh) != 4 or url.host not in ("127.0.0.1", "localhost"):
            return self.ui + path
        port = "" if ssh[3] == "22" else f" -p {ssh[3]}"
        tunnel = f"ssh -N -L {url.port}:127.0.0.1:{url.port}{port} {getpass.getuser()}@{ssh[2]}"
        return f"{self.ui}{path}  (from your own machine, first run: {tunnel})"


def find_or_start() -> Server:
    """Returns at once; a local server that is still starting is awaited with `wait`."""
    api = os.environ.get("PREFECT_API_URL")
    if api and not _is_local(api):
        if Server(api).answers():
            return Server(api)
        log.warning("PREFECT_API_URL=%s does not answer; using a local Prefect server instead.", api)
    make_private(_folder())  # also where the home folder is shared
    with locked(_folder() / "start.lock"):
        if server := _local():
            starting = not (_folder() / "answered").exists()
            works = starting or ((_folder() / "prefect.db").exists() and server.answers())
            if works and server.password:
                return server
            stop_local(grace=5)
        with claimed_port(_USUAL_PORT) as (port, claim):
            return _start(port, claim)


def stop_local(grace: float = 10) -> bool:
    """Return whether there was a local server to stop."""
    server = _local()
    if server and server.process:
        end([server.process], grace)
    return server is not None


def _folder() -> Path:
    return home() / "prefect"


def _local() -> Server | None:
    record = read_if_whole(_folder() / "server.json")
    if record is None:
        return None
    process = Process(**record["process"])
    if not process.alive:
        return None
    has_password = record.get("has_password") and has_content(_folder() / "password")
    return Server(record["api"], process, _password() if has_password else "")


def _is_local(api: str) -> bool:
    server = _local()
    return server is not None and server.api == api.rstrip("/").replace("//localhost:", "//127.0.0.1:")


def _password() -> str:
    """It outlasts a restart, so that a browser and a running deployment stay logged in."""
    path = _folder() / "password"
    if not has_content(path):
        write_secret(path, f"admin:{secrets.token_hex(16)}")
    return path.read_text()


def _start(port: int, claim: int) -> Server:
    folder = _folder()
    (folder / "answered").unlink(missing_ok=True)
    if not (folder / "prefect.db").exists():
        for orphan in folder.glob("prefect.db-*"):
            orphan.unlink()
    api = f"http://127.0.0.1:{port}/api"
    env = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
    env |= _NO_TELEMETRY | {"PREFECT_HOME": str(folder), "PREFECT_API_URL": api}
    env["PREFECT_SERVER_CORS_ALLOWED_ORIGINS"] = f"http://127.0.0.1:{port},http://localhost:{port}"
    env["PREFECT_SERVER_API_AUTH_STRING"] = _password()
    command = [sys.executable, "-m", "prefect", "server", "start", "--host", "127.0.0.1", "--port", str(port)]
    with (folder / "server.log").open("wb") as output:
        child = Child(command, Mark("prefect"), env, output, "stays", cwd=folder, pass_fds=[claim])
    process = Process.of(child.pid)
    write_json(folder / "server.json", {"api": api, "process": asdict(process), "has_password": True})
    return Server(api, process, _password())
