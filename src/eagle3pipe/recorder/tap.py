"""Listens to one request and its reply on their way through the proxy."""

import json
import time
from collections.abc import Callable, Mapping
from functools import partial

from eagle3pipe.recorder.options import Json, missing_options, unwanted_fields, without_fields
from eagle3pipe.recorder.rows import is_complete, rows_of
from eagle3pipe.recorder.streams import add_chunk


class Tap:
    """Whatever it cannot understand passes unchanged, and costs only the row."""

    def __init__(self, route: str, body: bytes, headers: Mapping[str, str]) -> None:
        self._route, self._body, self._headers = route, body, headers
        self._began = time.time()
        self._request: Json = {}
        self._reply: Json = {}
        self._unreadable = False
        self.unfinished_line = b""
        self._after_removed_chunk = False
        self._missing: set[str] = set()
        self.refused: set[str] = set()  # options that the server does not take
        try:
            self._request = {**json.loads(body)}
            self._missing = missing_options(route, self._request, headers)
        except Exception:
            self._unreadable = True

    @property
    def kind(self) -> tuple[str, bool]:
        """Requests of one kind take the same options."""
        return self._route, bool(self._request.get("stream"))

    @property
    def added(self) -> set[str]:
        """The options that we add to the client's request."""
        return self._missing - self.refused

    def request_body(self) -> bytes:
        if not self.added:
            return self._body
        return _as_json(self._request | dict.fromkeys(sorted(self.added), True))

    def pass_body(self, body: bytes) -> bytes:
        """Take note of an unstreamed reply, and return it as the client is to get it."""
        return self._pass_json(body, self._reply.update) or body

    def pass_events(self, data: bytes) -> bytes:
        """Take note of the next bytes of a stream, and return those for the client."""
        *lines, self.unfinished_line = (self.unfinished_line + data).split(b"\n")
        return b"".join(map(self._pass_line, lines))

    def _pass_line(self, line: bytes) -> bytes:
        ends_removed_chunk = self._after_removed_chunk and not line.strip()
        self._after_removed_chunk = False
        if ends_removed_chunk:
            return b""
        payload = line.removeprefix(b"data:").strip()
        if not line.startswith(b"data:") or payload in (b"", b"[DONE]"):
            return line + b"\n"
        shown = self._pass_json(payload, partial(add_chunk, self._reply))
        if not shown:
            self._after_removed_chunk = True
            return b""
        return line.replace(payload, shown) + b"\n"

    def _pass_json(self, text: bytes, note: Callable[[Json], None]) -> bytes:
        """Return a reply or chunk without what our options added. Empty, if they added all of it."""
        passed = text
        try:
            original = json.loads(text)
            shown = without_fields(original, unwanted_fields(self.added, self._request))
            if shown != original:
                passed = _as_json(shown) if shown else b""
            note(original)
        except Exception:
            self._unreadable = True
        return passed

    def rows(self) -> list[Json]:
        """Return the rows to record: none if the reply is incomplete. Raises if it cannot be read."""
        if self._unreadable:
            raise ValueError("the request or its reply is not what the API describes")
        if not is_complete(self._reply):
            return []
        times = {"began": round(self._began, 3), "ended": round(time.time(), 3)}
        return [times | row for row in rows_of(self._route, self._request, self._headers, self._reply)]


def _as_json(value: Json) -> bytes:
    """Written as the servers write it. Half of a surrogate pair becomes the escape that it came as."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")
