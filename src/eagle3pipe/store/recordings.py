"""A file of recorded traffic: JSON Lines in one zstd stream, which can be read while it grows.

An agent repeats its history in each request. So a row stores only what is new, and names the earlier line of
the same file that holds the rest. docs/recording.md describes the format.
"""

import json
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import xxhash
import zstandard

from eagle3pipe.system.errors import Refusal

RECORDING_SUFFIX = ".recording"
_FORMAT = 1
_BLOCK_BYTES = 4096  # repeats are found in whole blocks, and zstd takes care of the rest
_TOKEN_BYTES = 4


class RecordingFile:
    """Appends rows to a new file, which only its owner can read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.json_bytes = 0  # written so far, before compression
        self._lines = 0
        self._line_of: dict[int, int] = {}  # the first line that holds a prefix, by the prefix's digest
        parameters = zstandard.ZstdCompressionParameters.from_level(
            3, window_log=23, enable_ldm=True, write_checksum=True
        )
        self._compressor = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
        path.touch(0o600, exist_ok=False)
        self._file = path.open("ab")

    def append(self, row: dict[str, Any]) -> None:
        """Write a row that has either `prompt_token_ids` and `token_ids`, or `request` and `response`."""
        if not self._lines:
            self._write_line({"format": _FORMAT})
        stored = dict(row)
        if "request" in row:
            text = json.dumps(stored.pop("request"), separators=(",", ":"))  # ASCII, so a byte is a character
            line, shared = self._longest_prefix(text.encode())
            stored |= {"prefix": [line, shared], "new_text": text[shared:]}
        else:
            prompt = stored.pop("prompt_token_ids")
            tokens = prompt + stored.pop("token_ids")
            line, shared_bytes = self._longest_prefix(tokens.tobytes())
            shared = shared_bytes // _TOKEN_BYTES
            stored |= {"prefix": [line, shared], "new_ids": tokens[shared:].tolist()}
            stored["prompt_length"] = len(prompt)
        self._write_line(stored)

    def close(self, finish: bool) -> None:
        """After a failed write the stream has a gap, so it is not finished. A file without a row goes."""
        if self._lines < 2:
            self.path.unlink(missing_ok=True)
        with self._file:
            if finish:
                self._file.write(self._compressor.flush())

    def _longest_prefix(self, content: bytes) -> tuple[int | None, int]:
        """Return the earlier line that shares most of `content`, and how many bytes. Notes the new blocks."""
        this_line = self._lines + 1
        found, shared = None, 0
        digest = xxhash.xxh3_128()
        for end in range(_BLOCK_BYTES, len(content) + 1, _BLOCK_BYTES):
            digest.update(content[end - _BLOCK_BYTES : end])
            line = self._line_of.setdefault(digest.intdigest(), this_line)
            if line != this_line:
                found, shared = line, end
        return found, shared

    def _write_line(self, fields: dict[str, Any]) -> None:
        line = json.dumps(fields, separators=(",", ":")).encode() + b"\n"
        self._file.write(self._compressor.compress(line))
        self._file.write(self._compressor.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
        self._file.flush()  # from here on, the line survives a kill
        self._lines += 1
        self.json_bytes += len(line)


class _Piece(NamedTuple):
    """A line's content: `shared` bytes of that of the `earlier` line, and then the `rest`."""

    earlier: int | None
    shared: int
    rest: bytes


def read_recording(lines: Iterable[bytes], path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row as it was appended, with its line number. `lines` are those of the unpacked file."""
    pieces: dict[int, _Piece] = {}
    for number, line in enumerate(lines, 1):
        if not line.endswith(b"\n"):  # the recorder is writing it, or was killed while it did
            return
        row = json.loads(line)
        if number == 1:
            if row["format"] > _FORMAT:
                raise Refusal(f"{path} was recorded by a later release.", "Upgrade eagle3pipe.")
            continue
        earlier, shared = row.pop("prefix")
        if earlier is not None and earlier not in pieces:
            raise ValueError(f"line {number} takes its prefix from line {earlier}")
        if "new_text" in row:
            pieces[number] = _Piece(earlier, shared, row.pop("new_text").encode())
            row["request"] = json.loads(_content(pieces, number))
        else:
            pieces[number] = _Piece(earlier, shared * _TOKEN_BYTES, array("I", row.pop("new_ids")).tobytes())
            tokens = array("I", _content(pieces, number))
            start = row.pop("prompt_length")
            row |= {"prompt_token_ids": tokens[:start], "token_ids": tokens[start:]}
        yield number, row


def _content(pieces: dict[int, _Piece], number: int) -> bytes:
    piece = pieces[number]
    parts = [piece.rest]
    while piece.earlier is not None:
        wanted = piece.shared
        piece = pieces[piece.earlier]
        parts.append(piece.rest[: wanted - piece.shared])
    return b"".join(reversed(parts))
