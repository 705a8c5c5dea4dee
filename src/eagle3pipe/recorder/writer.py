"""Writes rows to rotating files, in a thread of its own, so that no request ever waits for the disk."""

import queue
import stat
import threading
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from eagle3pipe.recorder.rows import Json
from eagle3pipe.recorder.status import Traffic
from eagle3pipe.store.recordings import RECORDING_SUFFIX, RecordingFile
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import size_of

_SUFFIX = f"{RECORDING_SUFFIX}.zst"
_MOST_WAITING = 1024  # requests, which bounds the memory that a slow disk can take
_MOST_FILE_BYTES = 500_000_000  # of JSON. A run holds one file's distinct tokens in memory.
_FILES_IN_CAP = 8
_CLOSING_SECONDS = 10


class RowWriter:
    def __init__(self, folder: Path, max_bytes: int, traffic: Traffic) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._traffic = traffic
        self._file_bytes = min(max_bytes // _FILES_IN_CAP, _MOST_FILE_BYTES)
        self._file: RecordingFile | None = None
        self._waiting: queue.SimpleQueue[list[Json] | None] = queue.SimpleQueue()
        try:
            self._make_private_folder()
        except OSError as error:
            finding = f"Cannot record to {folder}: {error.strerror}."
            raise Refusal(finding, "Name a folder of your own.") from error
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def submit(self, rows: list[Json]) -> None:
        if self._waiting.qsize() < _MOST_WAITING:
            self._waiting.put(rows)
        else:
            self._traffic.drop("the disk is too slow", len(rows))

    def close(self) -> None:
        self._waiting.put(None)
        self._thread.join(_CLOSING_SECONDS)

    def _work(self) -> None:
        for rows in iter(self._waiting.get, None):
            for row in rows:
                try:
                    self._current_file().append(row)
                except Exception as error:
                    cause = error.strerror if isinstance(error, OSError) else type(error).__name__
                    self._traffic.drop(f"writing failed: {cause}")
                    self._close_file(finish=False)
                else:
                    self._traffic.count_row(row)
        self._close_file()

    def _current_file(self) -> RecordingFile:
        """Start a new file each day, and when the last one is full or the user has taken it away."""
        now = datetime.now(UTC)
        if self._file:
            is_todays = self._file.path.name.startswith(f"{now:%Y-%m-%d}")
            if is_todays and self._file.json_bytes < self._file_bytes and self._file.path.exists():
                return self._file
        self._close_file()
        self._make_private_folder()
        self._delete_oldest()
        self._file = RecordingFile(self._folder / f"{now:%Y-%m-%dT%H%M%S-%f}{_SUFFIX}")
        return self._file

    def _close_file(self, finish: bool = True) -> None:
        if self._file:
            with suppress(OSError):
                self._file.close(finish)
        self._file = None

    def _make_private_folder(self) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        if self._folder.stat().st_mode & stat.S_ISVTX:
            raise PermissionError(0, "all users share it")
        self._folder.chmod(0o700)

    def _delete_oldest(self) -> None:
        """Make room under the cap for one more file."""
        room = self._max_bytes - self._file_bytes
        for path in sorted(self._folder.glob(f"????-??-??T*{_SUFFIX}"), reverse=True):
            room -= size_of(path)
            if room < 0:
                path.unlink(missing_ok=True)
