"""The Llama draft's readable forward pass."""

from speculators.models.eagle3 import Eagle3DraftModel
from torch import Tensor
from transformers.models.llama.modeling_llama import rotate_half

from eagle3pipe.drafts.llama.model import window_of
from eagle3pipe.drafts.reference import unroll


def forward(model: Eagle3DraftModel, states: Tensor, input_ids: Tensor, after: Tensor, count: int) -> Tensor:
    """See `Kind.forward`."""
    attention, config = model.layers[0].self_attn, model.config.transformer_layer_config

    def project(joined: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        cos, sin = model.rotary_emb(joined, positions[None])
        query, key, value = (
            projection(joined)
            .view(len(joined), config.num_key_value_heads, -1, config.head_dim)
            .permute(1, 2, 0, 3)
            for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        if hasattr(attention, "q_norm"):
            query, key = attention.q_norm(query), attention.k_norm(key)
        return query * cos + rotate_half(query) * sin, key * cos + rotate_half(key) * sin, value

    return unroll(model, project, states, input_ids, after, count, window_of(model))
