"""As much of a W&B server as the real client needs to create a run, resume it and send its history."""

import gzip
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROJECT = {"id": "p", "name": "eagle3pipe", "entity": {"id": "e", "name": "team"}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        runs, data = self.server.runs, {}
        if self.path.endswith("/file_stream"):
            if sent := request.get("files", {}).get("wandb-history.jsonl"):
                runs[self.path.split("/")[-2]][sent["offset"] :] = sent["content"]
        elif "query Viewer" in request["query"]:
            data = {"viewer": {"id": "v", "entity": "team", "username": "team", "flags": "{}"}}
        elif "RunResumeStatus" in request["query"]:
            name = request["variables"]["name"]
            data = {"model": PROJECT | {"bucket": self.bucket(name) if name in runs else None}}
        elif "CreateRunFiles" in request["query"]:
            url = f"http://127.0.0.1:{self.server.server_port}/upload"
            files = [{"name": name, "uploadUrl": url} for name in request["variables"]["files"]]
            data = {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}
        elif "UpsertBucket" in request["query"]:
            name = request["variables"].get("name") or request["variables"]["id"]
            runs.setdefault(name, [])
            data = {"upsertBucket": {"bucket": self.bucket(name), "inserted": True}}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": data}).encode())

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()

    def bucket(self, name):
        history = self.server.runs[name]
        return {
            "id": name,
            "name": name,
            "displayName": name,
            "project": PROJECT,
            "config": "{}",
            "wandbConfig": '{"t": {}}',
            "summaryMetrics": history[-1] if history else "{}",
            "historyLineCount": len(history),
            "historyTail": json.dumps(history[-1:]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
        }

    def log_message(self, *_):
        pass


@contextmanager
def wandb_server():
    """Yields its address, and for each run the lines of its history."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.runs = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", server.runs
        finally:
            server.shutdown()
