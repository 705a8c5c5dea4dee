"""A row as it was read, the limits on one, and how one is rejected."""

import json
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import xxhash

from eagle3pipe.system.redaction import as_quote

MAX_ROW_CHARACTERS = 4_000_000
MAX_NESTING = 64
TOO_LARGE = "row too large"


class BadRow(Exception):
    """Rejects a row. `reason` is one of a few fixed phrases, by which rows are counted."""

    def __init__(self, reason: str, detail: str, fitting_length: int = 0) -> None:
        super().__init__(reason, detail, fitting_length)
        self.reason = reason
        self.detail = detail
        self.fitting_length = fitting_length  # the data.max_length that it needs, if that is all it lacks

    def detached(self) -> "BadRow":
        """Return a copy that keeps no stack frames alive."""
        return BadRow(*self.args)


@dataclass(frozen=True)
class Row:
    file: str
    number: int  # from 1: the line in JSON Lines and CSV, the position in anything else
    content: str | dict[str, Any] | BadRow  # text is JSON, left for the workers to parse
    size: int = 0  # characters

    @property
    def digest(self) -> str:
        """Of its content alone, so it is the same after its file is renamed or compressed."""
        text = self.content if isinstance(self.content, str) else json.dumps(self.content, default=_in_short)
        return xxhash.xxh3_64_hexdigest(text.encode(errors="surrogatepass"))


def _in_short(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(value) if isinstance(value, array) else repr(value)


def text_row(file: str, number: int, text: str) -> Row:
    if len(text) > MAX_ROW_CHARACTERS:
        return Row(file, number, too_large())
    return Row(file, number, text, len(text))


def table_row(file: str, number: int, cells: dict[str, Any]) -> Row:
    try:
        return Row(file, number, cells, _checked_size(cells))
    except BadRow as error:
        return Row(file, number, error.detached())


def too_large() -> BadRow:
    advice = "if it is a whole dataset, write one row a line"
    return BadRow(TOO_LARGE, f"a row may have {MAX_ROW_CHARACTERS:,} characters; {advice}")


def _too_deep() -> BadRow:
    return BadRow("nested too deeply", f"a row may have {MAX_NESTING} levels of lists and objects")


def quoted(value: object) -> str:
    """Return a piece of the user's data for a message: short, on one line, and marked to stay out of logs."""
    text = repr(value)
    return as_quote(text if len(text) <= 100 else text[:97] + "...")


def checked_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = quoted(text[max(error.start - 20, 0) : error.end])
        raise BadRow("not UTF-8", f"the text is not Unicode at {near}; save the file as UTF-8") from None
    return text


def parse_json(text: str, what: str = "the row") -> Any:
    try:
        value = json.loads(text, strict=False)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        cause = str(error)
        if isinstance(error, json.JSONDecodeError):
            cause = f"{error.msg}, character {error.pos + 1}"
        raise BadRow("broken JSON", f"{what} is not valid JSON ({cause})") from None
    if text.count("[") + text.count("{") > MAX_NESTING:
        _checked_size(value)
    return value


def _checked_size(value: object) -> int:
    """Return a value's size. Rejects one that is too large or too deep."""
    size = 0
    for depth, level in enumerate(levels_of(value)):
        if depth > MAX_NESTING:
            raise _too_deep()
        size += sum(len(item) if isinstance(item, str) else 1 for item in level)
        if size > MAX_ROW_CHARACTERS:
            raise too_large()
    return size


def levels_of(value: object) -> Iterator[list[Any]]:
    """Yield the value, then all that it holds, then all that those hold, and so on."""
    level = [value]
    yield level
    while nested := [item for item in level if isinstance(item, (dict, list))]:
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
        yield level
