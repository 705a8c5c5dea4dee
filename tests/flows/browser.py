"""A page in a real Chromium, driven through its DevTools protocol."""

import itertools
import json
import os
import subprocess
from contextlib import contextmanager

import httpx
from websockets.sync.client import connect

from tests.pipeline.runs import wait_for


class Tab:
    def __init__(self, socket):
        self._socket = socket
        self._ids = itertools.count(1)

    def call(self, method, **params):
        id = next(self._ids)
        self._socket.send(json.dumps({"id": id, "method": method, "params": params}))
        return next(reply for reply in map(json.loads, self._socket) if reply.get("id") == id)

    def evaluate(self, script):
        """None while the page is loading."""
        return (
            self.call("Runtime.evaluate", expression=script).get("result", {}).get("result", {}).get("value")
        )

    @property
    def text(self):
        return self.evaluate("document.body.innerText") or ""

    def log_in(self, password):
        wait_for(lambda: self.evaluate("!document.querySelector('[type=password]').focus()"), seconds=120)
        self.call("Input.insertText", text=password)
        self.call("Input.dispatchKeyEvent", type="keyDown", key="Enter", text="\r")


@contextmanager
def browsing(url, profile):
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    flags = ["--headless", "--no-first-run", *(f"--disable-{each}" for each in quiet)]
    flags += ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    flags += [f"--user-data-dir={profile}", "--remote-debugging-port=0", "--window-size=1400,900"]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")

    def pages():
        tabs = httpx.get(f"http://127.0.0.1:{port}/json", trust_env=False, timeout=60).json()
        return [tab["webSocketDebuggerUrl"] for tab in tabs if tab["type"] == "page"]

    with subprocess.Popen(["chromium", *flags, url], stderr=subprocess.DEVNULL) as chromium:
        try:
            port = wait_for(lambda: (profile / "DevToolsActivePort").read_text().split(), chromium)[0]
            with connect(wait_for(pages, chromium)[0], proxy=None) as socket:
                yield Tab(socket)
        finally:
            chromium.terminate()
