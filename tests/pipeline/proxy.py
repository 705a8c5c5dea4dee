"""A go-between that lets a test spoil what a real engine answers."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
from safetensors.torch import load_file, save_file

from eagle3pipe.engine.handover import wait_for_writer
from eagle3pipe.engine.launch import launch_for
from eagle3pipe.engine.resident import use_engine

PATH_KEY = "planted-gateway-key"  # a relay's address may end with it, as some gateways' do


@contextmanager
def relaying(url, key, spoil):
    """Yields the relay's address. `spoil(request, reply)` may change the reply, or return a status."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            route = self.path.removeprefix(f"/{PATH_KEY}")
            content, status = client.request(self.command, route, content=body).content, 200
            if body:
                reply = json.loads(content or "{}")
                status = spoil(json.loads(body), reply) or 200
                content = json.dumps(reply).encode()
            with suppress(ConnectionError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(content)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    with (
        httpx.Client(base_url=url, headers=headers, timeout=None, trust_env=False) as client,
        Server(("127.0.0.1", 0), Handler) as server,
    ):
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def proxied(job, spoil, launch=None, setting="engine.urls"):
    """Yields the job with that setting, which leads to its engine through `relaying`."""
    settings, target = job.settings(), job.artifacts().target
    with (
        use_engine(launch or launch_for(settings, target), target, settings.engine) as engine,
        relaying(engine.url, engine.key, spoil) as url,
    ):
        yield job.but(f"{setting}=['{url}']")


def change_states(reply, change):
    if "kv_transfer_params" in reply:
        path = reply["kv_transfer_params"]["hidden_states_path"]
        wait_for_writer(Path(f"{path}.lock"), 60)
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        save_file(tensors | {"hidden_states": change(tensors["hidden_states"]).contiguous()}, path)
