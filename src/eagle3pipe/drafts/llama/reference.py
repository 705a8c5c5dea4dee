"""The draft's forward pass in plain torch, after each token of an answer and for all tokens at once.

A proposal counts only while the ones before it were right. So each draft position can be fed the
answer's own token, and no decoding is needed.
"""

import torch
from speculators.models.eagle3 import Eagle3DraftModel
from torch import Tensor
from transformers.models.llama.modeling_llama import rotate_half

_STATE_ROWS = 4096
_ROWS = 256  # at once: each holds a score for every head and earlier token


@torch.inference_mode()
def forward(model: Eagle3DraftModel, states: Tensor, input_ids: Tensor, after: Tensor, count: int) -> Tensor:
    """See `Kind.forward`."""
    layer, last = model.layers[0], len(input_ids) - 1
    # The draft's cache: row t has read the target's state t and token t + 1. A server replaces a
    # rejected or accepted proposal's entry by this one before it drafts again.
    fused = torch.cat([_fuse(model, part) for part in states.split(_STATE_ROWS)])  # [T - 1, H]
    everywhere = torch.arange(last, device=states.device)
    parts = [_project(model, fused[at], input_ids[at + 1], at)[2:] for at in everywhere.split(_STATE_ROWS)]
    keys, values = (torch.cat(cached, dim=2) for cached in zip(*parts, strict=True))  # [KV, 1, T - 1, D]
    outputs = []
    for rows in (after - 1).split(_ROWS):
        seen = int(rows[-1]) + 1
        hidden, own_keys, own_values, by_depth = fused[rows], [], [], []
        for depth in range(count):
            fed = input_ids[(rows + depth + 1).clamp(max=last)]
            residual, query, key, value = _project(model, hidden, fed, rows + depth)
            if depth:
                own_keys.append(key)
                own_values.append(value)
            scores = (query @ keys[:, :, :seen].mT).masked_fill(everywhere[:seen] > rows[:, None], -torch.inf)
            scores = torch.cat([scores, *((query * key).sum(-1, keepdim=True) for key in own_keys)], dim=-1)
            shares = (scores * layer.self_attn.scaling).softmax(-1)  # [KV, G, rows, seen + depth]
            mixed = shares[..., :seen] @ values[:, :, :seen]
            for number, value in enumerate(own_values):
                mixed += shares[..., seen + number, None] * value
            hidden = residual + layer.self_attn.o_proj(mixed.permute(2, 0, 1, 3).flatten(1))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
            normed = model.norm(hidden)
            hidden = normed if model.config.norm_output else hidden
            by_depth.append(normed)
        outputs.append(torch.stack(by_depth, dim=1))
    return torch.cat(outputs)


def _fuse(model: Eagle3DraftModel, states: Tensor) -> Tensor:
    states = states.to(model.fc.weight.dtype)
    if model.input_norm is not None:
        states = model.input_norm(states)
    if model.fc_norm is not None:
        states = torch.cat(
            [
                norm(part)
                for norm, part in zip(model.fc_norm, states.chunk(len(model.fc_norm), -1), strict=True)
            ],
            -1,
        )
    fused: Tensor = model.fc(states)
    return fused


def _project(
    model: Eagle3DraftModel, hidden: Tensor, tokens: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The residual [N, H], queries [KV, G, N, D], and keys and values [KV, 1, N, D]."""
    layer, config = model.layers[0], model.config.transformer_layer_config
    normed = layer.hidden_norm(hidden)
    joined = torch.cat([layer.input_layernorm(model.embed_tokens(tokens)), normed], dim=-1)
    cos, sin = model.rotary_emb(joined, positions[None])
    query, key, value = (
        projection(joined)
        .view(len(tokens), config.num_key_value_heads, -1, config.head_dim)
        .permute(1, 2, 0, 3)
        for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj)
    )
    query, key = (part * cos + rotate_half(part) * sin for part in (query, key))
    return normed if model.config.norm_before_residual else hidden, query, key, value
