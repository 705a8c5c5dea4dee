"""Text made safe to show or store: without keys, the user's data, or characters that a terminal obeys.

`settings/public.py` decides which settings are safe.
"""

import re
from collections.abc import Iterable

HIDDEN = "***"
# It ends before the next address of a list, and before the punctuation of its sentence.
_ADDRESS = re.compile(r"""\b([a-z][a-z\d+]*)://((?:(?!,\w+://)[^\s'"<>«»])*[^\s'"<>«».,;:)\]])""", re.I)
_SERVER = re.compile(r"(?P<login>[^/]*@)?(?P<host>(?:[\w.-]+|\[[\da-fA-F:]+\])(?::\d+)?)(?P<path>[/?#].*)?")
_SAFE_PATH = re.compile(r"(/v\d|/api)?(/runs(/flow-run/[\w-]+)?|/deployments)?/?")  # OpenAI's and Prefect's
_PUBLIC_SITES = ("huggingface.co", "hydra.cc", "docs.vllm.ai", "pytorch.org")  # that errors point to
_QUOTE = re.compile("«[^»]*»?")  # a message that was cut short may lack the closing mark
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def hide(text: str) -> str:
    """Cut each address down to its host and port, since any other part may be a key."""
    return _ADDRESS.sub(_public_address, text)


def _public_address(address: re.Match[str]) -> str:
    scheme = address[1]
    server = _SERVER.fullmatch(address[2])
    if scheme not in ("http", "https", "tcp") or server is None:  # in Apprise's, even the host is a key
        return f"{scheme}://{HIDDEN}"
    login = f"{HIDDEN}@" if server["login"] else ""
    path = server["path"] or ""
    is_public_page = server["host"] in _PUBLIC_SITES and "?" not in path
    if not (is_public_page or _SAFE_PATH.fullmatch(path)):
        path = f"/{HIDDEN}"
    return f"{scheme}://{login}{server['host']}{path}"


def without_words(text: str, words: Iterable[str]) -> str:
    """For the output of a program that was given these words, and may repeat them."""
    for word in words:
        text = text.replace(word, HIDDEN)
    return text


def as_quote(text: str) -> str:
    """Mark a part of a message that may hold the user's data. It is shown on the terminal alone."""
    return "«" + text.replace("»", r"\xbb") + "»"


def storable(text: str) -> str:
    """Return a message as it may be logged or sent. Those copies outlive the data that it quotes."""
    return hide(_QUOTE.sub("«…»", text))
