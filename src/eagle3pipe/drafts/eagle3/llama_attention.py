"""The Llama draft's attention, readable and fast. It equals speculators' but for the window.

Theirs keeps the window where it is at the first draft position. Ours moves it on, as the servers do.
"""

import copy
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaRMSNorm, LlamaRotaryEmbedding, rotate_half

from eagle3pipe.drafts.eagle3.llama import LlamaShape
from eagle3pipe.drafts.eagle3.model import Attention
from eagle3pipe.drafts.eagle3.step import ATTENTION, Attend, LayerInput, LayerWeights, OwnKeys
from eagle3pipe.drafts.ops.plain import Rows
from eagle3pipe.drafts.ops.weights import Matrix, linear


class LlamaWeights(LayerWeights):
    shape: LlamaShape

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype, matrix: type[Matrix]) -> None:
        super().__init__(model, device, dtype, matrix)
        self.q_of_token, self.q_of_state = self.halves(f"{ATTENTION}.q_proj")
        self.kv_of_token, self.kv_of_state = self.halves(f"{ATTENTION}.k_proj", f"{ATTENTION}.v_proj")
        self.q_norm = self.vector(f"{ATTENTION}.q_norm") if self.shape.qk_norm else None
        self.k_norm = self.vector(f"{ATTENTION}.k_norm") if self.shape.qk_norm else None
        self.rotary = copy.deepcopy(model.layer.self_attn.rotary).to(device)

    def angles(self, positions: Tensor) -> Tensor:
        cos, sin = self.rotary(self.target_norm, positions[None])  # in the norm's dtype, each half repeated
        half = self.shape.head_dim // 2
        return torch.cat([cos[0, :, :half], sin[0, :, :half]], 1)

    def attention(self, ops: ModuleType, context: LayerInput, rows: Rows) -> Attend:
        shape = self.shape

        def project(x: LayerInput, matrix: Matrix, token: Tensor, norm: Tensor | None, turned: int) -> Tensor:
            """[N, all heads, D], of which the first `turned` heads are normalised and rotated."""
            own = linear(x.normed, matrix)
            if norm is None:
                return ops.add_rotate(own, token, x.angles, turned)
            first, values = (own + token).tensor_split([turned * len(norm)], 1)
            first = first.contiguous().view(-1, len(norm))
            _, first = ops.add_norm(first, None, norm, shape.norm_eps, self.dtype, False)
            return ops.add_rotate(torch.cat([first.view(len(own), -1), values], 1), None, x.angles, turned)

        def keys_and_values(x: LayerInput) -> tuple[Tensor]:
            return (project(x, self.kv_of_state, x.token_kv, self.k_norm, shape.kv_heads),)

        cache = OwnKeys(keys_and_values, context)

        def attend(x: LayerInput, token_q: Tensor) -> Tensor:
            queries = project(x, self.q_of_state, token_q, self.q_norm, shape.heads)
            (own,) = cache.add(x)
            return ops.attend(queries, *cache.context, own, rows.within(shape.window, len(own)))

        return attend


class LlamaAttention(Attention):
    norm_type = LlamaRMSNorm
    fast_type = LlamaWeights

    def __init__(self, shape: LlamaShape, target_vocab_size: int, width: int, max_positions: int) -> None:
        super().__init__(shape, target_vocab_size, width, max_positions)
        self.shape = shape
        self.scaling = shape.head_dim**-0.5
        with torch.device("cpu"):  # its frequencies are not among the tensors that are loaded
            self.rotary = LlamaRotaryEmbedding(shape.layer_config(target_vocab_size, width, max_positions))

    def project(self: Any, joined: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        def by_head(x: Tensor) -> Tensor:
            return x.view(len(x), self.shape.kv_heads, -1, self.shape.head_dim).permute(1, 2, 0, 3)

        query, key, value = (by_head(each(joined)) for each in (self.q_proj, self.k_proj, self.v_proj))
        if self.shape.qk_norm:
            query, key = self.q_norm(query), self.k_norm(key)
        cos, sin = self.rotary(joined, positions[None])
        return query * cos + rotate_half(query) * sin, key * cos + rotate_half(key) * sin, value
