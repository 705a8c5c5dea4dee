"""A row as it was read, the limits on one, and how one is turned down."""

import json
from dataclasses import dataclass
from typing import Any

from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.units import counted

MAX_ROW_CHARACTERS = 4_000_000
MAX_NESTING = 64
TOO_LARGE = "row too large"
_MOST_PADDING = 2_000_000  # a spreadsheet may write all of its 1,048,576 rows


class BadRow(Exception):
    """`reason` is one of a few fixed phrases, by which rows are counted. `detail` is about this row."""

    def __init__(self, reason: str, detail: str, fits: int = 0) -> None:
        super().__init__(reason, detail, fits)
        self.fits = fits  # a data.max_length with which the row would be taken, if that is all it lacks
        self.reason = reason
        self.detail = detail


@dataclass(frozen=True)
class Row:
    file: str
    number: int  # from 1: the line in JSON Lines and CSV, the position in anything else
    content: str | dict[str, Any] | BadRow  # text is JSON, left for the workers to parse
    size: int = 0  # characters


def text_row(file: str, number: int, text: str) -> Row:
    return (
        Row(file, number, text, len(text))
        if len(text) <= MAX_ROW_CHARACTERS
        else Row(file, number, too_large())
    )


def table_row(file: str, number: int, cells: dict[str, Any]) -> Row:
    try:
        return Row(file, number, cells, check_limits(cells))
    except BadRow as error:
        return Row(file, number, error.with_traceback(None))


class Padding:
    """Counts blank lines and separators, and refuses a flood: a small archive can unpack to days of them."""

    def __init__(self, file: str) -> None:
        self._file, self._amount = file, 0

    def skip(self, amount: int, rows: int) -> None:
        """Count `amount` more. The limit grows with the `rows` that have been read so far."""
        self._amount += amount
        if self._amount > _MOST_PADDING + 100 * rows:
            raise Refusal(
                f"{self._file} has over {_MOST_PADDING:,} blank lines or separators beside "
                f"{counted(rows, 'row')}, so it was not read to its end.",
                "Remove them, or check that it is the file you meant.",
            )


def too_large() -> BadRow:
    return BadRow(
        TOO_LARGE,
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


def check_limits(value: object) -> int:
    """Reject a value that is too large or too deep. Returns its size."""
    level, size = [value], 0
    for _ in range(MAX_NESTING + 1):
        size += sum(len(item) if isinstance(item, str) else 1 for item in level)
        if size > MAX_ROW_CHARACTERS:
            raise too_large()
        nested = [item for item in level if isinstance(item, dict | list)]
        if not nested:
            return size
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    raise too_deep()
