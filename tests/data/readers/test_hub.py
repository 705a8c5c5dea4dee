"""The real `datasets` client against a small hub on loopback."""

import hashlib
import io
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pyarrow
import pyarrow.parquet
import pytest

NAME, COMMIT = "owner/chats", "c0ffee" + "0" * 34
CARD = b"""---
configs:
- config_name: quiz
  default: true
  data_files:
  - {split: train, path: train-*}
  - {split: test, path: test-*}
- config_name: other
  data_files: other-*
---
"""


def parquet(word, count):
    rows = [{"prompt": f"{word} {number}"} for number in range(count)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO(), row_group_size=100)
    return file.getvalue()


FILES = {"README.md": CARD} | {
    f"{word}-0.parquet": parquet(word, count) for word, count in (("train", 5000), ("test", 3), ("other", 3))
}
TREE = [{"type": "file", "path": path, "size": len(content), "oid": "0"} for path, content in FILES.items()]


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        form = unquote(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        name = path.removeprefix(f"/datasets/{NAME}/resolve/{COMMIT}/")  # only the pinned commit has files
        if name in FILES:
            wanted = re.match(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-"))
            piece = FILES[name][int(wanted[1]) : int(wanted[2] or len(FILES[name])) + 1]
            self.reply(206 if "Range" in self.headers else 200, piece, ETag=hashlib.sha1(piece).hexdigest())
        elif path in (f"/api/datasets/{NAME}", f"/api/datasets/{NAME}/revision/{COMMIT}"):
            self.reply(200, json.dumps({"id": NAME, "sha": COMMIT}).encode())
        elif path == f"/api/datasets/{NAME}/tree/{COMMIT}":
            self.reply(200, json.dumps(TREE).encode())
        elif path == f"/api/datasets/{NAME}/paths-info/{COMMIT}":
            self.reply(200, json.dumps([entry for entry in TREE if entry["path"] in form]).encode())
        else:
            self.reply(404, b"{}", **{"X-Error-Code": "EntryNotFound" if NAME in path else "RepoNotFound"})

    do_HEAD = do_POST = do_GET

    def reply(self, status, body, **headers):
        self.send_response(status)
        for header in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **headers}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


CLIENT = """
import sys
from pathlib import Path
import datasets
from eagle3pipe.data import snapshot
from eagle3pipe.data.readers import sources
from eagle3pipe.system.errors import Refusal
from eagle3pipe.settings.data import Source

datasets.config.USE_PARQUET_EXPORT = False  # another host serves that

def first_prompt(setting="data.path", path="owner/chats", **settings):
    source = Source(path=path, **settings)
    try:
        location = snapshot.Snapshot(Path(sys.argv[1])).take(source, setting)
        rows = sources.read_source(source, location, setting)
        print(next(rows).content["prompt"])
    except Refusal as refusal:
        print(refusal)

first_prompt(split="test")
first_prompt("evaluate.path")
first_prompt(config="other")
first_prompt(split="dev")
first_prompt(path="owner/absent")
first_prompt()
"""


def test_a_hub_dataset_is_streamed_at_one_commit_and_may_be_left_unfinished(hub, tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": hub, "HF_HOME": str(tmp_path), "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    environment |= {"no_proxy": "127.0.0.1", "USE_TORCH": "0"}
    command = [sys.executable, "-c", CLIENT, tmp_path / "run"]
    client = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert client.returncode == 0, client.stderr
    *chosen, no_split, no_dataset, default = client.stdout.splitlines()
    assert [*chosen, default] == ["test 0", "test 0", "other 0", "train 0"]
    assert "no split dev, only train, test" in no_split
    assert "owner/absent is not a local file or folder, and the hub did not give it" in no_dataset
