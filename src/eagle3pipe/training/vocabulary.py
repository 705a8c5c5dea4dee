"""The draft's vocabulary: which of the target's tokens it can propose."""

import logging
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from eagle3pipe.shards.store import Location, ShardStore
from eagle3pipe.training.token_counts import Counts, count_into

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


def vocabulary_maps(token_ids: list[int], target_size: int) -> dict[str, Tensor]:
    """`d2t` holds offsets, not ids; `t2d` marks the chosen. A full vocabulary has neither."""
    if len(token_ids) == target_size:
        return {}
    ids = torch.tensor(token_ids)
    chosen = torch.zeros(target_size, dtype=torch.bool).index_fill_(0, ids, True)
    return {"d2t": ids - torch.arange(len(ids)), "t2d": chosen}


def mapped_ids(tensors: Mapping[str, Tensor], size: int, target_size: int) -> list[int]:
    """The target's id for each row of a stored draft's head. Raises ValueError if its maps are wrong."""
    if size == target_size:  # vLLM then ignores any map
        return list(range(size))
    if "d2t" not in tensors or tensors["d2t"].shape != (size,):
        raise ValueError(f"it has no d2t of {size} entries, so the rows of its head name no tokens")
    ids: list[int] = (tensors["d2t"].long() + torch.arange(size)).tolist()
    if min(ids) < 0 or max(ids) >= target_size or len(set(ids)) < size:
        raise ValueError("its d2t does not hold offsets to distinct tokens of the target")
    if "t2d" in tensors and tensors["t2d"].nonzero().flatten().tolist() != sorted(ids):
        raise ValueError("its d2t and t2d name different tokens")
    return ids
