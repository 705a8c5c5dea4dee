"""A loopback server that takes Apprise's JSON notifications."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "s3cr3t-t0ken"


@contextmanager
def receiving():
    """Yields its address for notify.urls, and the list that the notifications go into."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            if TOKEN in self.path:
                received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200 if TOKEN in self.path else 500)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"json://127.0.0.1:{server.server_port}/{TOKEN}", received
        finally:
            server.shutdown()
