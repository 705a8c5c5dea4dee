"""The MLA draft's readable forward pass."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from eagle3pipe.drafts.mla.model import MlaDraftModel
from eagle3pipe.drafts.mla.rope import cos_and_sin
from eagle3pipe.drafts.mla.shape import MlaShape
from eagle3pipe.drafts.reference import unroll


def forward(model: MlaDraftModel, states: Tensor, input_ids: Tensor, after: Tensor, count: int) -> Tensor:
    """See `Kind.forward`."""
    attention = model.get_submodule("layers.0.self_attn")
    return unroll(model, partial(project, model.config, attention), states, input_ids, after, count)


def project(
    shape: MlaShape, attention: Any, joined: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Queries and keys [heads, 1, N, plain + rotated], and values [heads, 1, N, value]."""
    plain, rotated = shape.qk_nope_head_dim, shape.qk_rope_head_dim
    cos, sin = cos_and_sin(shape.rope, rotated, positions)

    def by_head(x: Tensor) -> Tensor:
        return x.view(len(x), shape.heads, 1, -1).permute(1, 2, 0, 3)

    def rotate(x: Tensor) -> Tensor:
        """Neighbouring values form a pair, and not the two halves as in Llama."""
        even, odd = x[..., 0::2], x[..., 1::2]
        return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2).to(x.dtype)

    query = by_head(attention.q_b_proj(attention.q_a_layernorm(attention.q_a_proj(joined))))
    latent, shared_key = attention.kv_a_proj_with_mqa(joined).split([shape.kv_lora_rank, rotated], -1)
    key, value = by_head(attention.kv_b_proj(attention.kv_a_layernorm(latent))).tensor_split([plain], -1)
    return (
        torch.cat([query[..., :plain], rotate(query[..., plain:])], -1),
        torch.cat([key, rotate(shared_key).expand(shape.heads, 1, -1, -1)], -1),
        value,
    )
