"""A draft's forward pass in plain torch, after each token of an answer and for all tokens at once.

A proposal counts only while the ones before it were right. So each draft position can be fed the
answer's own token, and no decoding is needed. The kinds differ only in their queries, keys and values.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# From the layer's input [N, 2H] and its positions [N]: queries [KV, G, N, D], and keys and values
# [KV, 1, N, D], where G heads share each of the KV keys.
Project = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]

_STATE_ROWS = 4096
_ROWS = 256  # at once: each holds a score for every head and earlier token


def unroll(
    model: Any,
    project: Project,
    states: Tensor,
    input_ids: Tensor,
    after: Tensor,
    count: int,
    window: int | None = None,
) -> Tensor:
    """See `Kind.forward`. A query sees the keys that are less than `window` positions before it."""
    layer, last = model.layers[0], len(input_ids) - 1
    window = window or last + count
    first = max(int(after[0]) - window, 0)  # no query sees an earlier row

    def read(hidden: Tensor, tokens: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
        """The residual, queries, keys and values."""
        normed = layer.hidden_norm(hidden)
        joined = torch.cat([layer.input_layernorm(model.embed_tokens(tokens)), normed], dim=-1)
        return normed if model.config.norm_before_residual else hidden, *project(joined, positions)

    # The draft's cache: row t has read the target's state t and token t + 1. A server replaces a
    # rejected or accepted proposal's entry by this one before it drafts again.
    fused = torch.cat([_fuse(model, part) for part in states[first:].split(_STATE_ROWS)])  # [cached, H]
    cached = torch.arange(first, last, device=states.device)
    parts = [read(fused[at - first], input_ids[at + 1], at)[2:] for at in cached.split(_STATE_ROWS)]
    keys, values = (torch.cat(each, dim=2) for each in zip(*parts, strict=True))  # [KV, 1, cached, D]
    outputs = []
    for rows in (after - 1).split(_ROWS):
        near = slice(max(int(rows[0]) + 1 - window - first, 0), int(rows[-1]) + 1 - first)
        behind, seen = rows[:, None] - cached[near], near.stop - near.start
        hidden, own_keys, own_values, by_depth = fused[rows - first], list[Tensor](), list[Tensor](), []
        for depth in range(count):
            fed = input_ids[(rows + depth + 1).clamp(max=last)]
            residual, query, key, value = read(hidden, fed, rows + depth)
            if depth:
                own_keys, own_values = [*own_keys, key][-window:], [*own_values, value][-window:]
            unseen = (behind < 0) | (behind + depth >= window)
            scores = (query @ keys[:, :, near].mT).masked_fill(unseen, -torch.inf)
            scores = torch.cat([scores, *((query * key).sum(-1, keepdim=True) for key in own_keys)], dim=-1)
            shares = (scores * layer.self_attn.scaling).softmax(-1)  # [KV, G, rows, seen + own]
            mixed = shares[..., :seen] @ values[:, :, near]
            for number, value in enumerate(own_values):
                mixed += shares[..., seen + number, None] * value
            hidden = residual + layer.self_attn.o_proj(mixed.permute(2, 0, 1, 3).flatten(1))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
            normed = model.norm(hidden)
            hidden = normed if model.config.norm_output else hidden
            by_depth.append(normed)
        outputs.append(torch.stack(by_depth, dim=1))
    return torch.cat(outputs)


def _fuse(model: Any, states: Tensor) -> Tensor:
    states = states.to(model.fc.weight.dtype)
    if model.input_norm is not None:
        states = model.input_norm(states)
    if model.fc_norm is not None:
        parts = zip(model.fc_norm, states.chunk(len(model.fc_norm), -1), strict=True)
        states = torch.cat([norm(part) for norm, part in parts], -1)
    fused: Tensor = model.fc(states)
    return fused
