"""Text made safe to show, log or store: without secrets, and without characters that a terminal obeys."""

import os
import re
from itertools import pairwise
from typing import Any

HIDDEN = "***"
_KINDS = "(?:key|token|secret|password|passwd|auth_string|credentials?)"
_SECRET_NAME = re.compile(rf"(^|[_.-]){_KINDS}$", re.IGNORECASE)
_NAMED_SECRET = re.compile(
    rf"""((?:[_.-]{_KINDS}['"]?[=:] ?|--[\w-]{{0,40}}{_KINDS}['"]?[, ] ?)['"]?)[^\s,}}\]'"]{{8,}}""",
    re.IGNORECASE,
)
_URL_PASSWORD = re.compile(r"(?<=://)[^/\s@]+(?=@)")
# Any part of such an address may be its secret. One that `${oc.env:NAME}` stands for has no `://`.
_NOTIFY_ADDRESSES = re.compile(r"(\bnotify[.\w]*=)(?!\*\*\*)(?=.*://).*", re.DOTALL)
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def hide(text: str) -> str:
    """Hides secret environment variables' values, `A_TOKEN=value`, `--a-key value` and passwords in URLs."""
    text = _NOTIFY_ADDRESSES.sub(lambda match: match[1] + HIDDEN, text)
    for name, value in os.environ.items():
        if len(value) >= 8 and _SECRET_NAME.search(name):
            text = text.replace(value, HIDDEN)
    text = _NAMED_SECRET.sub(lambda match: match[1] + HIDDEN, text)
    return _URL_PASSWORD.sub(HIDDEN, text)


def _is_secret_name(name: str) -> bool:
    """A bare "token:" or "key:" is ordinary prose here."""
    found = _SECRET_NAME.search(name)
    return found is not None and bool(found[1])


def hide_in(value: Any) -> Any:
    """Hide the secrets in a JSON value, as `hide` does in text."""
    if isinstance(value, dict):
        return {
            name: HIDDEN if _is_secret_name(name) and isinstance(each, str) else hide_in(each)
            for name, each in value.items()
        }
    if isinstance(value, list):
        return [
            HIDDEN if str(before).startswith("--") and _is_secret_name(before) else hide_in(each)
            for before, each in pairwise(["", *value])
        ]
    return hide(value) if isinstance(value, str) else value
