"""The draft's vocabulary: which of the target's tokens it can propose."""

import logging
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from eagle3pipe.store.shards import Location, ShardStore
from eagle3pipe.store.training import Counts, count_into

log = logging.getLogger(__name__)


def choose_vocabulary(
    store: ShardStore,
    located: Mapping[str, list[Location]],
    size: int,
    target_size: int,
    later: Counts | None = None,
) -> list[int]:
    """The most frequent supervised tokens of these samples and of `later` ones, in rising order.

    Where those are too few, the prompts' tokens follow, then the lowest ids: tokenizers number the
    common tokens first.
    """
    if size == target_size:
        return list(range(size))
    by_shard = defaultdict(list)
    for sequences in located.values():
        for at in sequences:
            by_shard[at.shard.name].append(at)
    counts = np.zeros((2, target_size), np.int64) if later is None else later.copy()
    for sequences in by_shard.values():
        reader = store.reader(sequences[0].shard)
        for at in sequences:
            span = slice(*reader.offsets[at.index : at.index + 2])
            count_into(counts, reader.input_ids[span], reader.loss_mask[span])
    supervised, anywhere = counts
    chosen = np.sort(np.lexsort((-anywhere, -supervised))[:size])
    covered = supervised[chosen].sum() / max(supervised.sum(), 1)
    log.info("The draft's %d tokens cover %.1f%% of the supervised ones.", size, 100 * covered)
    return [int(token) for token in chosen]
