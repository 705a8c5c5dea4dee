"""The order in which rows are taken when `data.max_samples` leaves some out."""

import pickle
import tempfile
from array import array
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import IO, Any

import numpy as np

from eagle3pipe.data.convert import Converter, Task
from eagle3pipe.data.rows import Row
from eagle3pipe.data.scan import clues_of_row
from eagle3pipe.data.sides import Sessions, digest
from eagle3pipe.data.workers import Workers
from eagle3pipe.system.progress import track


def shuffled(rows: Iterator[Row], wanted: int, scratch: Path, label: str) -> Iterator[Row]:
    """Yield rows that never change in a random order. A larger draw continues the same order."""
    with tempfile.TemporaryFile(dir=scratch) as file:
        spool = _Spool(file, rows, label)
        yield from spool.in_order(np.random.PCG64(0).random_raw(len(spool)), wanted)


def drawn_by_session(
    rows: Iterator[Row], converter: Converter, source: int, wanted: int, scratch: Path, label: str
) -> Iterator[Row]:
    """Yield the rows session by session, in an order that no other session's coming or going changes."""
    with (
        tempfile.TemporaryFile(dir=scratch) as file,
        tempfile.TemporaryFile(dir=scratch) as clue_file,
        closing(Sessions()) as sessions,
        closing(Workers(converter)) as workers,
    ):

        def scanned() -> Iterator[Row]:
            for task, clues in workers.map(clues_of_row, (Task(source, row) for row in rows)):
                pickle.dump(clues, clue_file)
                if clues:
                    sessions.add(clues)
                yield task.row

        spool = _Spool(file, scanned(), label)
        clue_file.seek(0)
        keys = np.zeros(len(spool), np.int64)
        for index in range(len(spool)):
            clues = pickle.load(clue_file)
            keys[index] = digest("draw", sessions.find(clues).session if clues else index)
        workers.close()
        yield from spool.in_order(keys, wanted)


class _Spool:
    """All rows, in a temporary file."""

    def __init__(self, file: IO[bytes], rows: Iterator[Row], label: str) -> None:
        self._file = file
        self._starts = array("Q")
        with track(label, None, "rows") as progress:
            for row in rows:
                self._starts.append(file.tell())
                pickle.dump(row, file)
                if len(self) % 1024 == 0:
                    progress.update(len(self))
            progress.update(len(self))

    def __len__(self) -> int:
        return len(self._starts)

    def in_order(self, keys: "np.ndarray[Any, Any]", wanted: int) -> Iterator[Row]:
        """Yield the rows by their keys, or as they came if all are `wanted`."""
        for index in keys.argsort(kind="stable") if len(self) > wanted else range(len(self)):
            self._file.seek(self._starts[index])
            yield pickle.load(self._file)
