"""The rows of a source, one at a time and in bounded memory, whatever its format."""

import io
import json
import logging
import os
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import zstandard

from eagle3pipe.data import hub
from eagle3pipe.data.csv_files import read_csv
from eagle3pipe.data.json_files import read_json_rows
from eagle3pipe.data.locations import BUNDLED, JSON_SUFFIXES, UNREADABLE, decompressed, locate, suffix_of
from eagle3pipe.data.rows import MAX_ROW_CHARACTERS, BadRow, Row, table_row, too_large
from eagle3pipe.data.sglang_logs import SGLANG_LINE, finished_requests
from eagle3pipe.settings.data import Source
from eagle3pipe.store.recordings import RECORDING_SUFFIX, read_recording
from eagle3pipe.system.errors import Refusal

log = logging.getLogger(__name__)

_TEST_SPLIT = re.compile(r"(?<![a-z])(test|validation|valid|val|eval|dev)(?![a-z])", re.IGNORECASE)
_TABLES = (".parquet", ".arrow")
_ESTIMATE_BYTES = 2**22
_OPEN_FILES = 64


def read_source(source: Source, commit: str | None, setting: str = "data.path") -> Iterator[Row]:
    location = locate(source, setting)
    if location.kind == "repository":
        yield from _numbered(str(source.path), hub.stream_rows(source, commit, setting))
    elif location.kind == "saved":
        for first in location.files[:1]:
            yield from _numbered(str(first.parent), chain.from_iterable(map(_table_rows, location.files)))
    else:
        _warn_of_test_files(location.files, source, setting)
        for path in location.files:
            yield from (row for row, _ in _read_file(path, source))


def read_in_turns(source: Source, commit: str | None, setting: str) -> Iterator[tuple[int, Row]]:
    """A row of each file in turn, so that the first rows of a folder come from all of its files."""
    location = locate(source, setting)
    if location.kind in ("repository", "saved"):
        return interleave([read_source(source, commit, setting)], [1])
    groups = [location.files[start::_OPEN_FILES] for start in range(min(len(location.files), _OPEN_FILES))]
    streams = [(row for path in group for row, _ in _read_file(path, source)) for group in groups]
    return ((0, row) for _, row in interleave(list(streams), [1] * len(streams)))


def _warn_of_test_files(files: list[Path], source: Source, setting: str) -> None:
    """A downloaded dataset's folder holds its test split too."""
    common = Path(os.path.commonpath([path.absolute() for path in files]))
    tests = [path for path in files if _TEST_SPLIT.search(str(path.absolute().relative_to(common)))]
    if setting == "data.path" and 0 < len(tests) < len(files):
        log.warning(
            "All files of data.path=%s are trained on, also %s. To leave it out, set data.split=train for "
            "a folder, or give a narrower glob.",
            *(source.path, tests[0]),
        )


def interleave(streams: list[Iterator[Row]], weights: list[float]) -> Iterator[tuple[int, Row]]:
    """Rows with the index of their stream. Every prefix is in proportion, until a stream runs out."""
    taken = dict.fromkeys(range(len(streams)), 0)
    while taken:
        index = min(taken, key=lambda index: (taken[index] + 0.5) / weights[index])
        if (row := next(streams[index], None)) is None:
            del taken[index]
        else:
            taken[index] += 1
            yield index, row


def estimate_rows(source: Source, setting: str = "data.path") -> int | None:
    """Exact for Parquet and for small files; else scaled up from the first megabytes."""
    location = locate(source, setting)
    if location.kind == "repository":
        return hub.count_rows(source, setting)
    rows, read = 0, 0
    for path in location.files:
        size = path.stat().st_size
        if suffix_of(path) in _TABLES:
            rows += sum(batch.num_rows for batch in _batches(path, counting=True))
        else:
            for _, position in _read_file(path, source):
                rows += 1
                if position > _ESTIMATE_BYTES:
                    size = position
                    break
        read += size
        if read > _ESTIMATE_BYTES:
            break
    return round(rows * sum(path.stat().st_size for path in location.files) / max(read, 1))


def _read_file(path: Path, source: Source) -> Iterator[tuple[Row, int]]:
    """Each row, and how many bytes of a text file have been read."""
    name = "bundled prompts" if path == BUNDLED else str(path)
    if suffix_of(path) in _TABLES:
        yield from ((row, 0) for row in _numbered(name, _table_rows(path)))
        return
    if suffix_of(path) in (".xlsx", ".xls", ".ods", ".zip", ".tar", ".tgz"):
        raise Refusal(f"{name} is a workbook or an archive.", "Save it as CSV, or unpack it, and give that.")
    try:
        with path.open("rb") as raw, io.BufferedReader(decompressed(raw, path), 2**16) as data:
            if suffix_of(path) == RECORDING_SUFFIX:
                yield from ((row, raw.tell()) for row in _recorded_rows(data, path))
                return
            head = data.peek(4096)[:4096]
            encoding = json.detect_encoding(head)
            start = head.decode(encoding, "ignore").lstrip()
            if start.startswith("version https://git-lfs"):
                raise Refusal(f"{name} is a Git LFS pointer, not the data.", "Run `git lfs pull`.")
            # Undecodable bytes travel with their row, which is then rejected by its line.
            text = io.TextIOWrapper(data, encoding, errors="surrogateescape")
            if SGLANG_LINE.match(start):
                rows = finished_requests(read_json_rows(text, name))
            elif suffix_of(path) in JSON_SUFFIXES or start.startswith(("{", "[{", "[\n", "[\r")):
                rows = read_json_rows(text, name)
            else:
                rows = read_csv(
                    text, name, "," if suffix_of(path) == ".csv" else "\t", source.columns.values()
                )
            for row in rows:
                yield row, raw.tell()
    except UNREADABLE as error:
        raise _unreadable(name, error) from error


def _recorded_rows(lines: Iterator[bytes], path: Path) -> Iterator[Row]:
    """A power cut can damage the end of a recording, which must not cost the rows before it."""
    name, number = str(path), 1
    try:
        for number, fields in read_recording(lines, path):
            if "request" in fields:
                yield table_row(name, number, fields)
            else:
                yield Row(name, number, fields, len(fields["prompt_token_ids"]))
    except (zstandard.ZstdError, ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        if "checksum" in str(error):  # any of the rows may be wrong
            raise
        yield Row(name, number + 1, BadRow("damaged recording", f"the rest of the file is lost ({error})"))


def _unreadable(name: str, error: Exception) -> Refusal:
    return Refusal(f"Cannot read {name} ({error}).", "Check that it is whole and what its name says.")


def _batches(path: Path, counting: bool = False) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        if suffix_of(path) == ".parquet":
            # A row at a time: a file of 2 kB may repeat a value of 20 MB in every row.
            with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
                yield from [file.metadata] if counting else file.iter_batches(1, use_threads=False)
            return
        with pyarrow.OSFile(str(path)) as file:
            seekable = file.read(6) == b"ARROW1"
            file.seek(0)
            if seekable:
                reader = pyarrow.ipc.open_file(file)
                yield from map(reader.get_batch, range(reader.num_record_batches))
            else:
                yield from pyarrow.ipc.open_stream(file)
    except MemoryError as error:
        raise Refusal(
            f"{path} unpacks to more than the free memory ({error}).",
            "Remove its largest rows, or write it in smaller pages or batches.",
        ) from error
    except (OSError, pyarrow.ArrowException) as error:
        raise _unreadable(str(path), error) from error


def _table_rows(path: Path) -> Iterator[dict[str, Any] | BadRow]:
    kind, has_json = None, False
    for batch in _batches(path):
        if kind is None:
            kind = batch.to_struct_array().type
            has_json = "arrow.json" in str(kind)
        if batch.num_rows == 1 and batch.nbytes > 16 * MAX_ROW_CHARACTERS:  # Python's objects take far more
            yield too_large()
            continue
        for number in range(batch.num_rows):
            (record,) = batch.slice(number, 1).to_pylist()
            yield _parsed(record, kind) if has_json else record


def _parsed(value: Any, kind: Any) -> Any:
    """Parse the fields that `datasets` stored as JSON text, because their type differs between rows."""
    if isinstance(value, dict):
        return {key: _parsed(entry, kind.field(key).type) for key, entry in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_parsed(entry, kind.value_type) for entry in value]
    return json.loads(value) if isinstance(value, str) and "arrow.json" in str(kind) else value


def _numbered(name: str, records: Iterator[dict[str, Any] | BadRow]) -> Iterator[Row]:
    for number, record in enumerate(records, 1):
        if isinstance(record, BadRow):
            yield Row(name, number, record)
            continue
        yield table_row(name, number, {column: _without_nulls(value) for column, value in record.items()})


def _without_nulls(value: Any) -> Any:
    """Drop null keys. A table gives each object all the others' keys, which would show in tool calls."""
    if isinstance(value, dict):
        return {key: _without_nulls(entry) for key, entry in value.items() if entry is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return [_without_nulls(entry) for entry in value]
    return value
