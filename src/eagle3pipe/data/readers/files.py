"""The rows of one file, whatever its format and compression."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import zstandard

from eagle3pipe.data.readers.text_formats import SGLANG_LINE, read_csv, read_json_rows, read_sglang_log
from eagle3pipe.data.rows import MAX_ROW_CHARACTERS, BadRow, Row, table_row, too_large
from eagle3pipe.settings.data import Source
from eagle3pipe.store.recordings import RECORDING_SUFFIX, read_recording
from eagle3pipe.system.errors import Refusal

BUNDLED = Path(__file__).parents[1] / "prompts.jsonl"
BUNDLED_NAME = "bundled prompts"
_JSON = (".json", ".jsonl", ".ndjson")
_TABLES = (".parquet", ".arrow")
DATA_SUFFIXES = (*_JSON, ".csv", ".tsv", *_TABLES, RECORDING_SUFFIX)
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_ROTATED = re.compile(r"(.+\.[a-zA-Z]+)[-._](\d[\d._:TZ-]*)")
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_UNREADABLE = (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, zstandard.ZstdError)


def split_rotation(path: Path) -> tuple[Path, str]:
    """Return a file's name from before it was rotated and compressed, and the number or date that it got."""
    if path.suffix.lower() in _COMPRESSED:
        path = path.with_suffix("")
    rotated = _ROTATED.fullmatch(path.name)
    return (path.with_name(rotated[1]), re.sub(r"\D", "", rotated[2])) if rotated else (path, "")


def suffix_of(path: Path) -> str:
    """Return the suffix that names the format: `.jsonl` for `chat.JSONL.gz` and for `chat.jsonl.1`."""
    return split_rotation(path)[0].suffix.lower()


def is_data_file(path: Path) -> bool:
    """Whether to read this file of a folder. Of files named like logs, only SGLang's are read."""
    if suffix_of(path) in DATA_SUFFIXES:
        return path.name not in _NOT_DATA
    if ".log" in path.suffixes and path.is_file():
        with suppress(*_UNREADABLE), path.open("rb") as raw:
            return bool(SGLANG_LINE.match(_as_text(_decompressed(raw, path).read(512))))
    return False


def read_file(path: Path, source: Source, name: str | None = None) -> Iterator[tuple[Row, int]]:
    """Yield each row, and how many bytes of a text file have been read. A copy has its original's `name`."""
    name = BUNDLED_NAME if path == BUNDLED else name or str(path)
    suffix = suffix_of(path)
    if suffix in _TABLES:
        yield from ((row, 0) for row in numbered(name, table_records(path, name)))
        return
    if suffix in (".xlsx", ".xls", ".ods", ".zip", ".tar", ".tgz"):
        raise Refusal(f"{name} is a workbook or an archive.", "Save it as CSV, or unpack it, and give that.")
    try:
        with path.open("rb") as raw, io.BufferedReader(_decompressed(raw, path), 2**16) as data:
            if suffix == RECORDING_SUFFIX:
                rows = _recorded_rows(data, Path(name))
            else:
                rows = _text_rows(data, name, suffix, source)
            yield from ((row, raw.tell()) for row in rows)
    except _UNREADABLE as error:
        raise _unreadable(name, error) from error


def count_first_rows(path: Path, source: Source, max_bytes: int) -> tuple[int, int]:
    """Return how many rows a file has in about its first `max_bytes`, and the bytes that they take."""
    if suffix_of(path) in _TABLES:
        return sum(batch.num_rows for batch in _batches(path, str(path), counting=True)), path.stat().st_size
    rows = 0
    for _, position in read_file(path, source):
        rows += 1
        if position > max_bytes:
            return rows, position
    return rows, path.stat().st_size


def _decompressed(raw: IO[bytes], path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix not in (".zst", ".zstd"):
        openers: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
        return openers[suffix](raw) if suffix in openers else raw
    if suffix_of(path) == RECORDING_SUFFIX:  # it has no end while it grows, or after a kill
        return zstandard.ZstdDecompressor().stream_reader(raw)
    import pyarrow

    return pyarrow.CompressedInputStream(raw, "zstd")  # unlike zstandard, it notices a cut-off file


def _as_text(head: bytes) -> str:
    return head.decode(json.detect_encoding(head), "ignore").lstrip()


def _text_rows(data: io.BufferedReader, name: str, suffix: str, source: Source) -> Iterator[Row]:
    head = data.peek(4096)[:4096]
    start = _as_text(head)
    if start.startswith("version https://git-lfs"):
        raise Refusal(f"{name} is a Git LFS pointer, not the data.", "Run `git lfs pull`.")
    # Undecodable bytes travel with their row, which is then rejected by its line.
    text = io.TextIOWrapper(data, json.detect_encoding(head), errors="surrogateescape")
    if SGLANG_LINE.match(start):
        return read_sglang_log(text, name)
    if suffix in _JSON or start.startswith(("{", "[{", "[\n", "[\r")):
        return read_json_rows(text, name)
    return read_csv(text, name, "," if suffix == ".csv" else "\t", source.columns.values())


def _recorded_rows(lines: Iterator[bytes], path: Path) -> Iterator[Row]:
    """A power cut can damage the end of a recording, which must not cost the rows before it."""
    name = str(path)
    number = 1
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


def table_records(path: Path, name: str | None = None) -> Iterator[dict[str, Any] | BadRow]:
    """Yield the records of a Parquet or Arrow file."""
    kind = None
    has_json = False
    for batch in _batches(path, name or str(path)):
        if kind is None:
            kind = batch.to_struct_array().type
            has_json = "arrow.json" in str(kind)
        if batch.num_rows == 1 and batch.nbytes > 16 * MAX_ROW_CHARACTERS:  # Python's objects take far more
            yield too_large()
            continue
        for number in range(batch.num_rows):
            (record,) = batch.slice(number, 1).to_pylist()
            yield _with_json_parsed(record, kind) if has_json else record


def _batches(path: Path, name: str, counting: bool = False) -> Iterator[Any]:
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
            f"{name} unpacks to more than the free memory ({error}).",
            "Remove its largest rows, or write it in smaller pages or batches.",
        ) from error
    except (OSError, pyarrow.ArrowException) as error:
        raise _unreadable(name, error) from error


def _with_json_parsed(value: Any, kind: Any) -> Any:
    """Parse the fields that `datasets` stored as JSON text, because their type differs between rows."""
    if isinstance(value, dict):
        return {key: _with_json_parsed(entry, kind.field(key).type) for key, entry in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_with_json_parsed(entry, kind.value_type) for entry in value]
    return json.loads(value) if isinstance(value, str) and "arrow.json" in str(kind) else value


def numbered(name: str, records: Iterator[dict[str, Any] | BadRow]) -> Iterator[Row]:
    """Yield the records of a table as rows."""
    for number, record in enumerate(records, 1):
        if isinstance(record, BadRow):
            yield Row(name, number, record)
        else:
            yield table_row(name, number, {column: _without_nulls(cell) for column, cell in record.items()})


def _without_nulls(value: Any) -> Any:
    """Drop null keys. A table gives each object all the others' keys, which would show in tool calls."""
    if isinstance(value, dict):
        return {key: _without_nulls(entry) for key, entry in value.items() if entry is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return [_without_nulls(entry) for entry in value]
    return value
