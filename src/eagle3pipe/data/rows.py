"""A row as it was read, the limits on one, and how one is turned down."""

import json
from dataclasses import dataclass
from typing import Any

MAX_ROW_CHARACTERS = 4_000_000
MAX_NESTING = 64


class BadRow(Exception):
    """`reason` is one of a few fixed phrases, by which rows are counted. `detail` is about this row."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail


@dataclass(frozen=True)
class Row:
    file: str
    number: int  # from 1: the line in JSON Lines and CSV, the position in anything else
    content: str | dict[str, Any] | BadRow  # text is JSON, left for the workers to parse


def too_large() -> BadRow:
    return BadRow(
        "row too large",
        f"a row may have {MAX_ROW_CHARACTERS:,} characters; if it is a whole dataset, write one row a line",
    )


def too_deep() -> BadRow:
    return BadRow("nested too deeply", f"a row may have {MAX_NESTING} levels of lists and objects")


def quoted(value: object) -> str:
    """A piece of the user's data for a message: short, on one line and without control characters."""
    text = repr(value)
    return text if len(text) <= 100 else text[:97] + "..."


def parse_json(text: str, what: str = "the row") -> Any:
    try:
        value = json.loads(text, strict=False)
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        cause = (
            f"{error.msg}, character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        )
        raise BadRow("broken JSON", f"{what} is not valid JSON ({cause})") from None
    if text.count("[") + text.count("{") > MAX_NESTING:
        check_limits(value)
    return value


def check_limits(value: object) -> None:
    level, size = [value], 0
    for _ in range(MAX_NESTING + 1):
        size += sum(len(item) if isinstance(item, str) else 1 for item in level)
        if size > MAX_ROW_CHARACTERS:
            raise too_large()
        nested = [item for item in level if isinstance(item, dict | list)]
        if not nested:
            return
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    raise too_deep()
