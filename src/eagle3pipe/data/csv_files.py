"""CSV and TSV. The header is the line that names the most known columns; it settles the separator."""

import csv
from collections.abc import Iterable, Iterator
from itertools import chain, islice, takewhile
from typing import TextIO

from eagle3pipe.data.columns import KNOWN_NAMES, plain_name
from eagle3pipe.data.rows import MAX_ROW_CHARACTERS, BadRow, Padding, Row, quoted, table_row, too_large
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.units import counted

_SEPARATORS = ",;\t|"
_HEADER_LINES = 20


def read_csv(text: TextIO, name: str, usual_separator: str, named: Iterable[str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = _lines(text, name)
    padding, rows, blank = Padding(name), 0, 0
    while (first := next(lines, "")).isspace():
        blank += 1
        padding.skip(1, rows)
    if not first:
        return
    head = [first, *islice(lines, _HEADER_LINES - 1)]
    known = KNOWN_NAMES | set(map(plain_name, named))
    index, separator = _find_header(head, usual_separator, known, name)
    padded = separator + " " in head[index]
    reader = csv.reader(chain(head[index:], lines), delimiter=separator, skipinitialspace=padded, strict=True)
    header = _names(head[index], separator)
    index += blank
    if twice := [column for column in header if column in known and header.count(column) > 1]:
        raise Refusal(f"{name} has two columns named {quoted(twice[0])} in line {index + 1}.", "Rename one.")
    while True:
        line = index + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            last = index + reader.line_num
            detail = f"{error} in lines {line} to {last}; quote such a cell and double the quotes in it"
            fault = too_large() if "field limit" in str(error) else BadRow("broken CSV", detail)
            # A stray quote swallows the lines after it, and each of them may have been a row.
            yield from (Row(name, number, fault) for number in range(line, last + 1))
            continue
        if not any(cell.strip() for cell in cells) or _is_header(cells, header):
            padding.skip(1, rows)
            continue
        rows += 1
        if any(cell.strip() for cell in cells[len(header) :]) or any(header[len(cells) :]):
            found = f"{counted(len(cells), 'cell')} under {counted(len(header), 'column')}"
            detail = f"{found}; quote cells that hold {quoted(separator)}"
            yield Row(name, line, BadRow("broken CSV", detail))
        else:
            yield table_row(name, line, dict(zip(header, cells, strict=False)))


def _lines(text: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(16 * MAX_ROW_CHARACTERS), ""), 1):
        if len(line) == 16 * MAX_ROW_CHARACTERS:
            raise Refusal(f"Line {number} of {name} is too large: {too_large().detail}.")
        yield line


def _is_header(cells: list[str], header: list[str]) -> bool:
    """Whether a line repeats the header, as in files that were joined."""
    return len(cells[0]) < 200 and [plain_name(cell.lstrip("\ufeff")[:200]) for cell in cells] == header


def _names(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])
    return [plain_name(cell[:200]) for cell in cells]


def _find_header(head: list[str], usual: str, known: set[str], name: str) -> tuple[int, str]:
    candidates = [(index, separator) for index in range(len(head)) for separator in usual + _SEPARATORS]
    scores = [len(known.intersection(_names(head[index], separator))) for index, separator in candidates]
    index, separator = candidates[scores.index(max(scores))]
    # One known name right below a line as wide is a value, such as `user` under `role`.
    widths = [sum(map(bool, _names(line, separator))) for line in takewhile(str.strip, head[index::-1])]
    if not max(scores) or (max(scores) == 1 and widths[0] > 1 and widths[0] in widths[1:]):
        raise Refusal(
            f"{name} is not JSON, and none of its first {_HEADER_LINES} lines is a header with a column "
            f"such as prompt, question or messages; it starts with {quoted(head[0].strip())}.",
            "Add a header, or name the columns with +data.columns.prompt=NAME and +data.columns.answer=NAME.",
        )
    return index, separator
