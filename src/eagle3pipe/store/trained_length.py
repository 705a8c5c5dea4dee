"""`length.json`: how long the samples are that a training from nothing began on."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from eagle3pipe.store.job import load_job
from eagle3pipe.system.files import read_if_whole, write_json


def length_of(lengths: Sequence[int]) -> int:
    """The 99th percentile of the lengths: a few long samples teach a draft little."""
    return int(np.quantile(lengths, 0.99, method="higher"))


def save_trained_length(training: Path, lengths: Sequence[int]) -> None:
    write_json(training / "length.json", {"tokens": length_of(lengths)})


def trained_length(training: Path) -> int | None:
    """The samples' length in a training, or its data.max_length if that was not recorded.

    None for a warm start, which may have learnt longer contexts before.
    """
    job = load_job(training)
    if job.train.init_from is not None:
        return None
    stored = read_if_whole(training / "length.json")
    length: int | None = stored["tokens"] if stored else job.settings.get("data", {}).get("max_length")
    return length
