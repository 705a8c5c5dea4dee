"""Token counts of the samples that are known before the first step but not in its round. Imports no torch."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import numpy.typing as npt

from eagle3pipe.files import read_json, write_json
from eagle3pipe.samples import Tokens

Counts = npt.NDArray[np.int64]  # [2, V]: how often each token is supervised, and how often it occurs at all


def counts_path(training: Path) -> Path:
    return training / "later_tokens.json"


def count_into(counts: Counts, input_ids: npt.ArrayLike, loss_mask: npt.ArrayLike) -> None:
    np.add.at(counts[0], np.asarray(input_ids), np.asarray(loss_mask, np.int64))
    np.add.at(counts[1], np.asarray(input_ids), 1)


def save_counts(training: Path, sequences: Iterable[Tokens], target_size: int) -> None:
    counts = np.zeros((2, target_size), np.int64)
    for tokens in sequences:
        count_into(counts, tokens.input_ids, tokens.loss_mask)
    write_json(counts_path(training), {"counts": counts.tolist()})


def load_counts(training: Path) -> Counts | None:
    path = counts_path(training)
    return np.array(read_json(path)["counts"], np.int64) if path.exists() else None
