"""Token counts of the samples that are known before the first step but not in its round."""

from pathlib import Path

import numpy as np
import numpy.typing as npt

from eagle3pipe.store.ids import SampleIds
from eagle3pipe.store.split import Split
from eagle3pipe.system.files import read_if_whole, write_json

Counts = npt.NDArray[np.int64]  # [2, V]: how often each token is supervised, and how often it occurs at all

_MOST_SAMPLES = 30_000


def counts_path(training: Path) -> Path:
    return training / "later_tokens.json"


def count_into(counts: Counts, input_ids: npt.ArrayLike, loss_mask: npt.ArrayLike) -> None:
    ids = np.asarray(input_ids)
    np.add.at(counts[0], ids, np.asarray(loss_mask, np.int64))
    np.add.at(counts[1], ids, 1)


def save_counts(training: Path, split: Split, later: SampleIds, target_size: int) -> None:
    """Count the tokens of `later` samples. Of many, the first stand for all: ids are random hashes."""
    counts, drawn = np.zeros((2, target_size), np.int64), later[:_MOST_SAMPLES]
    for sample in map(split.samples.get, drawn):
        for tokens in split.known_tokens(sample) or []:
            count_into(counts, tokens.input_ids, tokens.loss_mask)
    write_json(counts_path(training), {"counts": (counts * len(later) // max(len(drawn), 1)).tolist()})


def load_counts(training: Path) -> Counts | None:
    stored = read_if_whole(counts_path(training))
    return np.array(stored["counts"], np.int64) if stored else None
