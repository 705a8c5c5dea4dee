"""Which column of a row holds which part of a conversation."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from eagle3pipe.data.rows import BadRow, quoted
from eagle3pipe.settings.data import RowPart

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
KNOWN_NAMES = {name for names in USUAL_NAMES.values() for name in names} | {"input_ids", "loss_mask"}


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """`System Prompt`, `system-prompt` and `systemPrompt` all become `system_prompt`."""
    return re.sub(r"[\s_-]+|(?<=[a-z]{2})(?=[A-Z][a-z])", "_", name.strip()).lower()


def is_blank(value: object) -> bool:
    """Null in any of its spellings; pandas writes NaN."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or value in ([], {}) or (isinstance(value, float) and math.isnan(value))


def by_plain_name(fields: Mapping[str, Any]) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for name, value in fields.items():
        key = plain_name(name)
        if is_blank(plain.get(key)):
            plain[key] = value
        elif key in KNOWN_NAMES and not is_blank(value) and value != plain[key]:
            raise BadRow("ambiguous columns", f"two columns are named like {quoted(name)}; rename one")
    return plain


class Columns:
    """The fields of one row, asked for by part."""

    def __init__(self, fields: Mapping[str, Any], named: Mapping[RowPart, str]) -> None:
        self.fields = by_plain_name(fields)
        self.named = {part: plain_name(name) for part, name in named.items()}

    def names(self, part: RowPart) -> list[str]:
        """The row's columns for this part, blank ones included."""
        if part in self.named:
            return [self.named[part]] if self.named[part] in self.fields else []
        return [name for name in USUAL_NAMES[part] if name in self.fields and name not in self.named.values()]

    def get(self, part: RowPart) -> Any:
        """None if there is no such column or it is blank."""
        filled = [name for name in self.names(part) if not is_blank(self.fields[name])]
        if any(self.fields[name] != self.fields[filled[0]] for name in filled[1:]):
            raise BadRow(
                "ambiguous columns",
                f"{' and '.join(filled)} could each be the {part}; "
                f"choose one, as in +data.columns.{part}={filled[0]}",
            )
        return self.fields[filled[0]] if filled else None
