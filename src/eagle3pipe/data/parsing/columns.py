"""Which column of a row holds which part of a conversation, in which type, and which are left unread."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from eagle3pipe.data.rows import BadRow, levels_of, parse_json, quoted
from eagle3pipe.settings.data import RowPart
from eagle3pipe.system.redaction import printable

USUAL_NAMES: dict[RowPart, tuple[str, ...]] = {
    "messages": ("messages", "conversations", "conversation", "chat", "dialog", "dialogue"),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "turns", "user", "human"),
    "context": ("input", "inputs", "context"),
    "answer": (
        *("response", "answer", "output", "outputs", "completion", "solution"),
        *("reply", "assistant", "target", "targets", "chosen"),
    ),
    "system": ("system", "system_prompt", "system_message"),
    "reasoning": ("reasoning", "reasoning_content", "thinking"),
    "tools": ("tools", "functions"),
}
ROLE_KEYS = ("role", "from", "speaker")  # of a message
KNOWN_NAMES = {"input_ids", "loss_mask", "request"}.union(*USUAL_NAMES.values())

# Fields that describe a request or a row, and were never shown to the model.
_BOOKKEEPING = re.compile(
    r"(.*_)?(id|ids|type|signature|reason|effort|time|timestamp|at|date|version|tier|fingerprint|model)"
    r"|role|from|speaker|object|status|created|ts|method|url|endpoint|headers|user|source|category|uuid"
    r"|(usage_)?metadata|usage|logprobs|(matched_)?stop(_sequences?)?|tool_choice|cache_control|error"
    r"|incomplete_details"
    r"|(generation|function_calling)_config|safety_(settings|ratings)|response_format|include|truncation|prompt_cache_key"
)
_MAX_UNREAD = 20  # fields reported for a row; each takes a search through all its text
_TAG = re.compile(r"</?(?:think|tool_call|tool_response)>")


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """`System Prompt`, `system-prompt` and `systemPrompt` all become `system_prompt`."""
    return re.sub(r"[\s_-]+|(?<=[a-z]{2})(?=[A-Z][a-z])", "_", name.strip()).lower()


def is_blank(value: object) -> bool:
    """Whether it is null in any spelling; pandas writes NaN."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or value in ([], {}) or (isinstance(value, float) and math.isnan(value))


def by_plain_name(fields: Mapping[str, Any]) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for name, value in fields.items():
        key = plain_name(name)
        if key not in plain or is_blank(plain[key]):
            plain[key] = value
        elif key in KNOWN_NAMES and not is_blank(value) and value != plain[key]:
            raise BadRow("ambiguous columns", f"two columns are named like {quoted(name)}; rename one")
    return plain


def first_of(fields: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    """Return the value of the first of `keys` that is not blank, or else of the first that is present."""
    present = [fields[key] for key in keys if key in fields]
    if len(present) < 2:
        return present[0] if present else None
    return next((value for value in present if not is_blank(value)), present[0])


def as_text(value: object, what: str) -> str:
    if isinstance(value, str):
        return value
    if is_blank(value):
        return ""
    if isinstance(value, int | float):
        return json.dumps(value)
    raise BadRow("wrong type", f"{what} must be text, and is {quoted(value)}")


def as_list(value: object, what: str) -> list[Any]:
    """Return the value as a list. Tables often hold a list, or each of its entries, as JSON text."""
    value = parse_json(value, what) if isinstance(value, str) else value
    entries = value if isinstance(value, list) else [value]
    return [
        parse_json(entry, what) if isinstance(entry, str) and entry.startswith('{"') else entry
        for entry in entries
        if entry is not None
    ]


def as_fields(value: object, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadRow("wrong type", f"{what} must be an object, and is {quoted(value)}")
    return by_plain_name(value)


def parse_if_json(value: Any) -> Any:
    """Parse an object or a list that is given as JSON text. Anything else is returned as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        with suppress(BadRow):
            return parse_json(value)
    return value


def values_along(fields: dict[str, Any], path: str) -> list[Any]:
    """Return the value at each step of a path such as `response.choices.0.message`, if it is there."""
    values: list[Any] = [fields]
    for step in filter(None, re.split(r"[.\[\]]", path)):
        holder = parse_if_json(values[-1])
        if isinstance(holder, dict):
            holder = by_plain_name(holder)
            values[-1] = holder
        if isinstance(holder, dict) and step in holder:
            values.append(holder[step])
        elif isinstance(holder, list) and step.isdecimal() and int(step) < len(holder):
            values.append(holder[int(step)])
        else:
            return []
    return values


@dataclass(frozen=True)
class Columns:
    """The fields of one row, asked for by part. All names are plain ones."""

    fields: dict[str, Any]
    named: Mapping[RowPart, str]  # by data.columns

    def names(self, part: RowPart) -> list[str]:
        """Return the row's columns for this part, blank ones included."""
        if part in self.named:
            return [self.named[part]] if self.named[part] in self.fields else []
        return [name for name in USUAL_NAMES[part] if name in self.fields and name not in self.named.values()]

    def get(self, part: RowPart) -> Any:
        """Return the value for this part, or None if there is no such column or it is blank."""
        filled = [name for name in self.names(part) if not is_blank(self.fields[name])]
        if any(self.fields[name] != self.fields[filled[0]] for name in filled[1:]):
            raise BadRow(
                "ambiguous columns",
                f"{' and '.join(filled)} could each be the {part}; "
                f"choose one, as in +data.columns.{part}={filled[0]}",
            )
        return self.fields[filled[0]] if filled else None


def unread_fields(row: dict[str, Any], read: list[object]) -> list[str]:
    """Return the paths of the row's fields whose text is nowhere in what was `read`, whatever the layout."""
    known = {item for level in levels_of(read) for item in level if isinstance(item, str)}
    all_text = "\n".join(known)
    found: list[str] = []

    def visit(value: Any, path: tuple[str, ...]) -> None:
        if isinstance(value, dict):
            for key, entry in value.items():
                if not (isinstance(entry, str) and entry in known) and not _is_bookkeeping(key):
                    visit(entry, (*path, key))
        elif isinstance(value, list):
            for entry in value:
                visit(entry, path)
        elif isinstance(value, str) and value not in known:
            inner = parse_if_json(value)
            if inner is not value:
                return visit(inner, path)
            name = printable(".".join(path))[:80]
            if name in found or len(found) == _MAX_UNREAD:
                return
            text = value.strip()
            if text in all_text or json.dumps(text, ensure_ascii=False)[1:-1] in all_text:
                return
            if _TAG.search(text):
                return visit(_TAG.split(text), path)
            found.append(name)

    visit(row, ())
    return found


@lru_cache(maxsize=1024)
def _is_bookkeeping(key: str) -> bool:
    return bool(_BOOKKEEPING.fullmatch(plain_name(key)))
