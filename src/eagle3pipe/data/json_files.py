"""JSON Lines and JSON documents, told apart by their content, since their names often lie."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import TextIO

from eagle3pipe.data.columns import KNOWN_NAMES, ROLE_KEYS, plain_name
from eagle3pipe.data.rows import MAX_NESTING, MAX_ROW_CHARACTERS, Padding, Row, quoted, text_row, too_large
from eagle3pipe.data.shapes import MESSAGES_AS_TEXT
from eagle3pipe.system.errors import Refusal

_MAX_VALUE_CHARACTERS = 2**27  # in a document, where a value cannot be skipped without parsing it
_MAX_SKIPPED_CHARACTERS = 2**30
_BLOCK = 2**16
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_ARRAY = re.compile(r'\[\s*([\[\]{"]|\Z)')
_OPENING_LINE = re.compile(r"^[\[{]", re.MULTILINE)
_DECODER = json.JSONDecoder(strict=False)


def read_json_rows(text: TextIO, name: str) -> Iterator[Row]:
    head = text.read(_BLOCK)
    opening = _OPENING_LINE.search(head)
    if opening and head.lstrip()[0] not in '[{"' and _is_document(head[opening.start() :]):
        title = quoted(head.strip().partition("\n")[0])
        raise Refusal(f"{name} has text that is not JSON above its data: {title}.", "Remove it.")
    rows = (_document if _is_document(head.lstrip()) else _lines)(head, text, name)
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
    """The rows inside a file's only object, if that is an envelope such as {"data": [rows]}."""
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


def _lines(head: str, text: TextIO, name: str) -> Iterator[Row]:
    *whole, begun = head.split("\n")
    padding, rows = Padding(name), 0
    for number, line in enumerate(chain(whole, _bounded_lines(begun, text, name)), 1):
        # Files joined with `cat` have byte-order marks inside; lines cut from an array end in commas.
        if len(line) > MAX_ROW_CHARACTERS or (line := line.strip().lstrip("\ufeff").removesuffix(",")):
            rows += 1
            yield text_row(name, number, line)
        else:
            padding.skip(1, rows)


def _bounded_lines(begun: str, text: TextIO, name: str) -> Iterator[str]:
    """The remaining lines. An overlong one is cut, but stays long enough to be rejected."""
    while line := begun + (piece := text.readline(MAX_ROW_CHARACTERS + 1)):
        skipped = 0
        while piece and not piece.endswith("\n"):
            piece = text.readline(_BLOCK)
            if (skipped := skipped + len(piece)) > _MAX_SKIPPED_CHARACTERS:
                raise Refusal(f"A line of {name} is too large even to be skipped: {too_large().detail}.")
        yield line.removesuffix("\n")
        begun = ""


def _document(buffer: str, text: TextIO, name: str) -> Iterator[Row]:
    """The entries of arrays, or objects one after another, without holding the whole file."""
    position, number, lines_before, in_array, ended = 0, 0, 0, False, False
    padding = Padding(name)
    while True:
        gap = _BETWEEN_VALUES.match(buffer, position)
        assert gap is not None
        padding.skip(len(gap[0]) + 1, number)
        position = gap.end()
        if buffer.startswith("]" if in_array else "[", position):
            position, in_array = position + 1, not in_array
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
            raise Refusal(
                f"Row {number + 1} of {name} has over {MAX_NESTING} levels.", "Remove it."
            ) from None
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
            raise Refusal(
                f"Row {number + 1} of {name} is too large to read.", "Write the file as JSON Lines."
            )
        lines_before += buffer.count("\n", 0, position)
        more = text.read(max(_BLOCK, len(buffer) - position))
        buffer, position, ended = buffer[position:] + more, 0, not more
