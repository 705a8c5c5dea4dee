"""Listens to one request and its reply on their way through the proxy."""

import json
import time
from collections.abc import Callable, Mapping
from functools import partial

from eagle3pipe.recorder.options import Json, missing_options, unwanted_fields, without_fields
from eagle3pipe.recorder.rows import is_complete, rows_of
from eagle3pipe.recorder.streams import add_chunk

UNREADABLE = "the request or its reply could not be read"


class Dropped(Exception):
    """Says why a request gives no row. The reason is counted, so it holds nothing of the request."""


class Tap:
    """Whatever it cannot understand passes unchanged, and costs only the row."""

    def __init__(self, route: str, body: bytes, headers: Mapping[str, str]) -> None:
        self._route, self._body, self._headers = route, body, headers
        self._began = time.time()
        self._request: Json = {}
        self._reply: Json = {}
        self._unreadable = False
        self._unfinished_line = b""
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
        """Take note of the next bytes of a stream, and return those for the client. Empty `data` ends it."""
        if not data:
            return self._unfinished_line
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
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

    def rows(self, if_incomplete: str) -> list[Json]:
        """Return the rows to record. Raises Dropped if there are none."""
        if self._unreadable:
            raise Dropped(UNREADABLE)
        if not is_complete(self._reply):
            raise Dropped(if_incomplete)
        rows = rows_of(self._route, self._request, self._headers, self._reply)
        if not rows:
            raise Dropped("a completion came without token ids")
        return [{"began": round(self._began, 3), "ended": round(time.time(), 3)} | row for row in rows]


def _as_json(value: Json) -> bytes:
    """Written as the servers write it. Half of a surrogate pair becomes the escape that it came as."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")
