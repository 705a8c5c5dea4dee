"""What preflight makes of the answers of the servers in `engine.urls`."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from eagle3pipe.system.processes import free_port


class Models(BaseHTTPRequestHandler):
    def do_GET(self):
        known = self.path == "/v1/models" and self.headers["Authorization"] == "Bearer right"
        self.send_response(200 if known else 401)
        self.end_headers()
        self.wfile.write(json.dumps({"data": [{"id": "target", "max_model_len": 200}]}).encode())


@pytest.fixture
def url():
    with HTTPServer(("127.0.0.1", 0), Models) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}/v1/"
        server.shutdown()


@pytest.mark.parametrize(
    ("key", "length", "one_down", "status", "words"),
    [
        ("right", 128, False, "pass", "serves target"),
        ("right", 128, True, "warn", "does not answer"),
        ("wrong", 128, False, "fail", "refuses our key"),
        ("right", 256, False, "fail", "takes 200 tokens"),
    ],
)
def test_a_server_that_is_down_warns_and_a_wrong_one_fails(bench, url, key, length, one_down, status, words):
    bench.env("VLLM_API_KEY", key)
    urls = [url] + [f"http://127.0.0.1:{free_port()}"] * one_down
    bench.set(engine__urls=urls, data__max_length=length).remaining = ["extract"]
    checks = bench.run()
    assert (checks["servers"].status, words in checks["servers"].message) == (status, True)
    assert {"gpus", "handover", "weights"}.isdisjoint(checks)
