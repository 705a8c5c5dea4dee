"""A server without a model that replies as vLLM does. Its answers count up from the prompt's end."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROBE = "abc", [97, 98, 99]


class Script:
    """Change its fields, or replace a method, to make it another server."""

    def __init__(self, **changes):
        self.cards = [{"id": "chat", "root": "/models/Tiny-1", "max_model_len": 200, "owned_by": "vllm"}]
        self.key, self.most_new, self.beyond_the_end = None, 1000, 0
        self.completions, self.in_flight, self.most_in_flight = [], 0, 0
        vars(self).update(changes)

    def tokenize(self, text):
        return list(text.encode())

    def before(self, path, request):
        """May return a status to fail with, or "drop"."""

    def reply(self, path, request):
        if path == "/v1/models":
            return {"data": self.cards}
        if path == "/tokenize":
            return {"tokens": self.tokenize(request["prompt"])}
        return {"choices": [self.choice(request)]} if path == "/v1/completions" else None

    def choice(self, request):
        self.completions.append(request)
        prompt = self.tokenize(request["prompt"]) if isinstance(request["prompt"], str) else request["prompt"]
        coming = range(prompt[-1] + 1, prompt[-1] + 1 + min(request["max_tokens"], self.most_new))
        stop = next((token for token in coming if token in (request.get("stop_token_ids") or ())), None)
        answer = list(range(coming[0], (stop or coming[-1]) + 1 + self.beyond_the_end))
        return {
            "token_ids": answer,
            "prompt_token_ids": prompt,
            "finish_reason": "stop" if stop else "length",
        }


@contextmanager
def serving(script, port=0):
    counting = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            with counting:
                script.in_flight += 1
                script.most_in_flight = max(script.most_in_flight, script.in_flight)
            refused = script.key and self.headers["Authorization"] != f"Bearer {script.key}"
            status = 401 if refused else script.before(self.path, request)
            reply = None if status else script.reply(self.path, request)
            with counting:
                script.in_flight -= 1
            if status != "drop":
                with suppress(ConnectionError):
                    self.send_response(status or (200 if reply else 404))
                    self.end_headers()
                    self.wfile.write(json.dumps(reply).encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
