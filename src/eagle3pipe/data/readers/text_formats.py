"""Rows from text: JSON, CSV and SGLang's request log."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice, takewhile
from typing import TextIO

from eagle3pipe.data.parsing.columns import KNOWN_NAMES, ROLE_KEYS, plain_name
from eagle3pipe.data.parsing.logs import sglang_reply
from eagle3pipe.data.parsing.messages import MESSAGES_AS_TEXT
from eagle3pipe.data.rows import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    BadRow,
    Row,
    parse_json,
    quoted,
    table_row,
    text_row,
    too_large,
)
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.units import counted

SGLANG_LINE = re.compile(r'\[\d{4}-\d\d-\d\d [\d:]{8}\] (?=\{"timestamp": "[^"]*", "event": "([\w.]+)")')

_MAX_BLANKS = 2_000_000  # a spreadsheet may write all of its 1,048,576 rows
_MAX_VALUE_CHARACTERS = 2**27  # in a document, where a value cannot be skipped without parsing it
_MAX_SKIPPED_CHARACTERS = 2**30
_BLOCK = 2**16
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_ARRAY = re.compile(r'\[\s*([\[\]{"]|\Z)')
_OPENING_LINE = re.compile(r"^[\[{]", re.MULTILINE)
_DECODER = json.JSONDecoder(strict=False)
_SEPARATORS = ",;\t|"
_HEADER_LINES = 20


def _check_blanks(name: str, blanks: int, rows: int) -> None:
    """Refuse a flood of blank lines and separators: a small archive can unpack to days of them."""
    if blanks > _MAX_BLANKS + 100 * rows:
        raise Refusal(
            f"{name} has over {_MAX_BLANKS:,} blank lines or separators beside {counted(rows, 'row')}, "
            "so it was not read to its end.",
            "Remove them, or check that it is the file you meant.",
        )


def read_json_rows(text: TextIO, name: str) -> Iterator[Row]:
    """Read JSON Lines or a JSON document. The content tells them apart, since their names often lie."""
    head = text.read(_BLOCK)
    opening = _OPENING_LINE.search(head)
    if opening and head.lstrip()[0] not in '[{"' and _is_document(head[opening.start() :]):
        title = quoted(head.strip().partition("\n")[0])
        raise Refusal(f"{name} has text that is not JSON above its data: {title}.", "Remove it.")
    read = _document_rows if _is_document(head.lstrip()) else _line_rows
    rows = read(head, text, name)
    start = list(islice(rows, 2))
    yield from _unwrapped(start[0]) if len(start) == 1 else chain(start, rows)


def _is_document(head: str) -> bool:
    """Whether it is an array of rows, or objects spread over lines, and so not JSON Lines."""
    first, _, rest = head.partition("\n")
    if head.startswith("["):
        return bool(_ARRAY.match(head)) and not MESSAGES_AS_TEXT.match(first)
    goes_on = not first.rstrip().endswith("}") and rest.lstrip("\n")[:1] not in ("{", "")
    return head.startswith("{") and (goes_on or first.rstrip().endswith("["))


def _unwrapped(row: Row) -> list[Row]:
    """Return the rows inside a file's only object, if that is an envelope such as {"data": [rows]}."""
    try:
        value = _DECODER.decode(row.content) if isinstance(row.content, str) else None
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        return [row]
    keys = [key for key, entry in value.items() if _holds_rows(entry)]
    if len(keys) != 1 or any(plain_name(key) in KNOWN_NAMES for key in value if key != keys[0]):
        return [row]
    return [text_row(row.file, number, json.dumps(entry)) for number, entry in enumerate(value[keys[0]], 1)]


def _holds_rows(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    names = set(map(plain_name, first)) if isinstance(first, dict) else set()
    return bool(names & KNOWN_NAMES) and names.isdisjoint(ROLE_KEYS)


def _line_rows(head: str, text: TextIO, name: str) -> Iterator[Row]:
    *whole, begun = head.split("\n")
    rows = 0
    for number, line in enumerate(chain(whole, _bounded_lines(begun, text, name)), 1):
        if len(line) <= MAX_ROW_CHARACTERS:
            # Files joined with `cat` have byte-order marks inside; lines cut from an array end in commas.
            line = line.strip().lstrip("\ufeff").removesuffix(",")
        if line:
            rows += 1
            yield text_row(name, number, line)
        else:
            _check_blanks(name, number - rows, rows)


def _bounded_lines(begun: str, text: TextIO, name: str) -> Iterator[str]:
    """Yield the remaining lines. An overlong one is cut, but stays long enough to be rejected."""
    while True:
        piece = text.readline(MAX_ROW_CHARACTERS + 1)
        line = begun + piece
        if not line:
            return
        skipped = 0
        while piece and not piece.endswith("\n"):
            piece = text.readline(_BLOCK)
            skipped += len(piece)
            if skipped > _MAX_SKIPPED_CHARACTERS:
                raise Refusal(f"A line of {name} is too large even to be skipped: {too_large().detail}.")
        yield line.removesuffix("\n")
        begun = ""


def _document_rows(buffer: str, text: TextIO, name: str) -> Iterator[Row]:
    """Yield the entries of arrays, or objects one after another, without holding the whole file."""
    position = number = lines_before = blanks = 0
    in_array = ended = False
    while True:
        gap = _BETWEEN_VALUES.match(buffer, position)
        assert gap is not None
        blanks += len(gap[0]) + 1
        _check_blanks(name, blanks, number)
        position = gap.end()
        if buffer.startswith("]" if in_array else "[", position):
            position += 1
            in_array = not in_array
            continue
        if ended and position == len(buffer) and not in_array:
            return
        try:
            end = _DECODER.raw_decode(buffer, position)[1]
            if end < len(buffer) or ended:  # a number may go on in the next block
                number += 1
                yield text_row(name, number, buffer[position:end])
                position = end
                continue
        except RecursionError:
            finding = f"Row {number + 1} of {name} has over {MAX_NESTING} levels."
            raise Refusal(finding, "Remove it.") from None
        except ValueError as error:
            place = getattr(error, "pos", position)
            cut_short = place > len(buffer) - 16 or str(error).startswith("Unterminated")
            if ended or not cut_short:
                line = lines_before + buffer.count("\n", 0, place) + 1
                raise Refusal(
                    f"{name} is not valid JSON at line {line}, in row {number + 1} "
                    f"({getattr(error, 'msg', error)}).",
                    "Correct it there, or check that the file is whole.",
                ) from None
        if len(buffer) - position > _MAX_VALUE_CHARACTERS:
            finding = f"Row {number + 1} of {name} is too large to read."
            raise Refusal(finding, "Write the file as JSON Lines.")
        lines_before += buffer.count("\n", 0, position)
        more = text.read(max(_BLOCK, len(buffer) - position))
        buffer = buffer[position:] + more
        position = 0
        ended = not more


def read_sglang_log(text: TextIO, name: str) -> Iterator[Row]:
    """Yield each answered request of what `--log-requests-format json` writes, and no other event."""
    for row in read_json_rows(text, name):
        if not isinstance(row.content, str):
            yield row
            continue
        start = SGLANG_LINE.match(row.content)
        if start is None or start[1] != "request.finished":
            continue
        try:
            if reply := sglang_reply(parse_json(row.content[start.end() :])):
                yield replace(row, content=reply)
        except BadRow as error:
            yield replace(row, content=error.detached())


def read_csv(text: TextIO, name: str, usual_separator: str, named: Iterable[str]) -> Iterator[Row]:
    """Read CSV or TSV. The header is the line that names the most known columns; it settles the separator."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = _csv_lines(text, name)
    rows = blanks = 0
    for first in lines:
        if not first.isspace():
            break
        blanks += 1
        _check_blanks(name, blanks, rows)
    else:
        return
    head = [first, *islice(lines, _HEADER_LINES - 1)]
    known = KNOWN_NAMES | set(map(plain_name, named))
    index, separator = _find_header(head, usual_separator, known, name)
    padded = separator + " " in head[index]
    reader = csv.reader(chain(head[index:], lines), delimiter=separator, skipinitialspace=padded, strict=True)
    header = _column_names(head[index], separator)
    above = blanks + index  # lines above the header
    if twice := [column for column in header if column in known and header.count(column) > 1]:
        raise Refusal(f"{name} has two columns named {quoted(twice[0])} in line {above + 1}.", "Rename one.")
    while True:
        line = above + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            last = above + reader.line_num
            detail = f"{error} in lines {line} to {last}; quote such a cell and double the quotes in it"
            fault = too_large() if "field limit" in str(error) else BadRow("broken CSV", detail)
            # A stray quote swallows the lines after it, and each of them may have been a row.
            yield from (Row(name, number, fault) for number in range(line, last + 1))
            continue
        if not any(cell.strip() for cell in cells) or _is_header(cells, header):
            blanks += 1
            _check_blanks(name, blanks, rows)
            continue
        rows += 1
        if any(cell.strip() for cell in cells[len(header) :]) or any(header[len(cells) :]):
            found = f"{counted(len(cells), 'cell')} under {counted(len(header), 'column')}"
            detail = f"{found}; quote cells that hold {quoted(separator)}"
            yield Row(name, line, BadRow("broken CSV", detail))
        else:
            yield table_row(name, line, dict(zip(header, cells, strict=False)))


def _csv_lines(text: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(16 * MAX_ROW_CHARACTERS), ""), 1):
        if len(line) == 16 * MAX_ROW_CHARACTERS:
            raise Refusal(f"Line {number} of {name} is too large: {too_large().detail}.")
        yield line


def _is_header(cells: list[str], header: list[str]) -> bool:
    """Whether a line repeats the header, as in files that were joined."""
    return len(cells[0]) < 200 and [plain_name(cell.lstrip("\ufeff")[:200]) for cell in cells] == header


def _column_names(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])
    return [plain_name(cell[:200]) for cell in cells]


def _find_header(head: list[str], usual: str, known: set[str], name: str) -> tuple[int, str]:
    candidates = [(index, separator) for index in range(len(head)) for separator in usual + _SEPARATORS]
    scores = [
        len(known.intersection(_column_names(head[index], separator))) for index, separator in candidates
    ]
    index, separator = candidates[scores.index(max(scores))]
    # One known name right below a line as wide is a value, such as `user` under `role`.
    widths = [
        sum(map(bool, _column_names(line, separator))) for line in takewhile(str.strip, head[index::-1])
    ]
    if not max(scores) or (max(scores) == 1 and widths[0] > 1 and widths[0] in widths[1:]):
        raise Refusal(
            f"{name} is not JSON, and none of its first {_HEADER_LINES} lines is a header with a column "
            f"such as prompt, question or messages; it starts with {quoted(head[0].strip())}.",
            "Add a header, or name the columns with +data.columns.prompt=NAME and +data.columns.answer=NAME.",
        )
    return index, separator
