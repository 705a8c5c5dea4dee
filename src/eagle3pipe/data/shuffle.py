"""A fair draw from a dataset that may be sorted by topic."""

import pickle
import tempfile
from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from eagle3pipe.data.rows import Row
from eagle3pipe.system.progress import track


def drawn(rows: Iterator[Row], wanted: int, scratch: Path, label: str) -> Iterator[Row]:
    """The rows, shuffled if there are more than `wanted`. A larger draw continues the same order."""
    with tempfile.TemporaryFile(dir=scratch) as spool:
        starts = array("Q")
        with track(label, None, "rows") as progress:
            for row in rows:
                starts.append(spool.tell())
                pickle.dump(row, spool)
                if len(starts) % 1024 == 0:
                    progress.update(len(starts))
            progress.update(len(starts))
        # Unlike a permutation, sorted keys keep the order of the old rows when new ones are appended.
        keys = np.random.PCG64(0).random_raw(len(starts))
        for index in keys.argsort() if len(starts) > wanted else range(len(starts)):
            spool.seek(starts[index])
            yield pickle.load(spool)
