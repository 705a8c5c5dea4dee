"""The maps between a draft's vocabulary and the target's, as the servers read them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from eagle3pipe.drafts.tensor_names import CHOSEN, OFFSETS


def vocabulary_maps(token_ids: list[int], target_size: int) -> dict[str, Tensor]:
    """`d2t` holds offsets, not ids; `t2d` marks the chosen. A full vocabulary has neither."""
    if len(token_ids) == target_size:
        return {}
    ids = torch.tensor(token_ids)
    chosen = torch.zeros(target_size, dtype=torch.bool).index_fill_(0, ids, True)
    return {OFFSETS: ids - torch.arange(len(ids)), CHOSEN: chosen}


def mapped_ids(tensors: Mapping[str, Tensor], size: int, target_size: int) -> list[int]:
    """The target's id for each row of a stored draft's head. Raises ValueError if its maps are wrong."""
    if size == target_size:  # vLLM then ignores any map
        return list(range(size))
    if OFFSETS not in tensors or tensors[OFFSETS].shape != (size,):
        raise ValueError(f"it has no d2t of {size} entries, so the rows of its head name no tokens")
    ids: list[int] = (tensors[OFFSETS].long() + torch.arange(size)).tolist()
    if min(ids) < 0 or max(ids) >= target_size or len(set(ids)) < size:
        raise ValueError("its d2t does not hold offsets to distinct tokens of the target")
    if CHOSEN in tensors and tensors[CHOSEN].nonzero().flatten().tolist() != sorted(ids):
        raise ValueError("its d2t and t2d name different tokens")
    return ids
