"""The rule that nothing of a row is lost in silence. It knows no layout and no template.

Reading is checked by looking for each text of the row in the conversation. Rendering is checked by marking
each text of the conversation, and looking for the marks in what the template writes.
"""

import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from eagle3pipe.data.columns import opened, plain_name
from eagle3pipe.data.messages import Message
from eagle3pipe.data.rows import BadRow, quoted
from eagle3pipe.system.redaction import printable

# Fields that describe a request or a row, and were never shown to the model.
_BOOKKEEPING = re.compile(
    r"(.*_)?(id|ids|type|signature|reason|effort|time|timestamp|at|date|version|tier|fingerprint|model)"
    r"|role|from|speaker|object|status|created|ts|method|url|endpoint|headers|user|source|category|uuid"
    r"|(usage_)?metadata|usage|logprobs|(matched_)?stop(_sequences?)?|tool_choice|cache_control|error"
    r"|incomplete_details"
    r"|(generation|function_calling)_config|safety_(settings|ratings)|response_format|include|truncation|prompt_cache_key"
)
_MOST_FIELDS = 20  # unread ones reported for a row; each takes a search through all its text
_TAG = re.compile(r"</?(?:think|tool_call|tool_response)>")
_MARK = re.compile(r"Zq(\d+[az])")


def unread_fields(row: dict[str, Any], read: Iterable[object]) -> list[str]:
    """The paths of the row's fields whose text is nowhere in what was `read` of it."""
    known = set(_texts(list(read)))
    joined = ""
    found: dict[str, None] = {}

    def visit(value: Any, path: tuple[str, ...]) -> None:
        nonlocal joined
        if isinstance(value, dict):
            for key, entry in value.items():
                if not (isinstance(entry, str) and entry in known) and not _is_bookkeeping(key):
                    visit(entry, (*path, key))
        elif isinstance(value, list):
            for entry in value:
                visit(entry, path)
        elif isinstance(value, str) and value not in known:
            if (inner := opened(value)) is not value:
                return visit(inner, path)
            if (name := printable(".".join(path))[:80]) in found or len(found) == _MOST_FIELDS:
                return
            joined = joined or "\n".join(known)
            text = value.strip()
            if text in joined or json.dumps(text, ensure_ascii=False)[1:-1] in joined:
                return
            if len(pieces := _TAG.split(text)) > 1:
                return visit(pieces, path)
            found[name] = None

    visit(row, ())
    return list(found)


@lru_cache(maxsize=1024)
def _is_bookkeeping(key: str) -> bool:
    return bool(_BOOKKEEPING.fullmatch(plain_name(key)))


def _texts(level: list[Any]) -> Iterator[str]:
    while level:
        deeper: list[Any] = []
        for value in level:
            if isinstance(value, str):
                yield value
            elif isinstance(value, dict):
                deeper += value.values()
            elif isinstance(value, list):
                deeper += value
        level = deeper


class Missing(NamedTuple):
    message: int
    what: str
    value: object

    def rejection(self) -> BadRow:
        return BadRow(
            "template drops part of the row",
            f"the model's chat template leaves out all or some of {self.what}, {quoted(self.value)}; "
            "rewrite the row so that the template can show it",
        )


class Marked:
    """A conversation with a mark before and after each text, each call's name and each argument."""

    def __init__(self, messages: list[Message], tools: list[dict[str, Any]]) -> None:
        self._missing: dict[str, Missing] = {}  # by mark
        self.messages: list[Message] = []
        for message in messages:
            self.messages.append(self._message(message))
        self.tools = [{**tool, "function": self._named(tool["function"], "")} for tool in tools]

    def notice(self, rendered: str) -> None:
        for mark in _MARK.findall(rendered):
            self._missing.pop(mark, None)

    @property
    def first_missing(self) -> Missing | None:
        """The first text that no rendering has shown. Tool definitions do not count: see `lacks_tools`."""
        return next((each for each in self._missing.values() if each.what), None)

    @property
    def lacks_tools(self) -> bool:
        """Whether the template leaves out the tool definitions, as it would on a server too."""
        return any(not each.what for each in self._missing.values())

    def _mark(self, value: object, what: str) -> str:
        number = len(self._missing) // 2
        self._missing[f"{number}a"] = self._missing[f"{number}z"] = Missing(len(self.messages), what, value)
        return f"Zq{number}a{value}Zq{number}z"

    def _message(self, message: Message) -> Message:
        marked = dict(message)
        if message["content"].strip():
            marked["content"] = self._mark(message["content"], f"a text of the role {message['role']}")
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        return marked

    def _named(self, function: dict[str, Any], what: str) -> dict[str, Any]:
        return {**function, "name": self._mark(function["name"], what)}

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = self._named(call["function"], "a tool call")
        function["arguments"] = self._arguments(function["arguments"])
        identifier = call["id"].replace(f".{call['function']['name']}:", f".{function['name']}:")
        return {**call, "id": identifier, "function": function}

    def _arguments(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._arguments(entry) for key, entry in value.items()}
        if isinstance(value, list):
            return [self._arguments(entry) for entry in value]
        return self._mark(value, "a call's argument")
