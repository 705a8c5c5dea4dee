"""The MLA draft's attention, readable and fast, with RoPE and YaRN as vLLM's latent attention has them.

The latents are expanded to each head's keys and values. Attending to the latents themselves, as a server
does when it decodes, saves memory but takes over three times the arithmetic.
"""

import math
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle3pipe.drafts.eagle3.mla import MlaShape
from eagle3pipe.drafts.eagle3.model import Attention
from eagle3pipe.drafts.eagle3.step import ATTENTION, Attend, LayerInput, LayerWeights, OwnKeys
from eagle3pipe.drafts.ops.plain import Rows
from eagle3pipe.drafts.ops.weights import Matrix, linear


def softmax_scale(shape: MlaShape) -> float:
    """YaRN sharpens the softmax, at every position and not only beyond the original length."""
    sharpening = 1 if "attention_factor" in shape.rope else _magnitude(shape.rope, "mscale_all_dim") ** 2
    return shape.key_dim**-0.5 * sharpening


def cos_and_sin(shape: MlaShape, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Each [positions, rotated / 2], in float32.

    YaRN stretches a context by `factor`: slow frequencies are divided by it, fast ones stay, and those
    between are blended.
    """
    rope = shape.rope
    dim = shape.qk_rope_head_dim
    pairs = torch.arange(dim // 2, device=positions.device, dtype=torch.float32)
    frequencies = 1 / rope["rope_theta"] ** (2 * pairs / dim)
    if rope["rope_type"] == "yarn":

        def pair_that_turns(times: float) -> float:
            """The index of the pair that turns that many times within the original length."""
            wavelength = rope["original_max_position_embeddings"] / times
            return dim / 2 * math.log(wavelength / math.tau, rope["rope_theta"])

        first = max(math.floor(pair_that_turns(rope["beta_fast"])), 0)
        last = min(math.ceil(pair_that_turns(rope["beta_slow"])), dim - 1)
        slowed = ((pairs - first) / (last - first or 1e-3)).clamp(0, 1)
        frequencies = frequencies.lerp(frequencies / rope["factor"], slowed)
    angles = positions[:, None] * frequencies
    size = _magnitude(rope, "mscale") / _magnitude(rope, "mscale_all_dim")
    return size * angles.cos(), size * angles.sin()


def _magnitude(rope: dict[str, Any], key: str) -> float:
    return 1 + 0.1 * float(rope.get(key, 0)) * math.log(max(rope.get("factor", 1), 1))


class MlaWeights(LayerWeights):
    shape: MlaShape

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype, matrix: type[Matrix]) -> None:
        super().__init__(model, device, dtype, matrix)
        self.q_of_token, self.q_of_state = self.halves(f"{ATTENTION}.q_a_proj")
        self.kv_of_token, self.kv_of_state = self.halves(f"{ATTENTION}.kv_a_proj_with_mqa")
        self.q_norm = self.vector(f"{ATTENTION}.q_a_layernorm")
        self.kv_norm = self.vector(f"{ATTENTION}.kv_a_layernorm")
        self.q_up = matrix(*self.stack(f"{ATTENTION}.q_b_proj"))
        self.kv_up = matrix(*self.stack(f"{ATTENTION}.kv_b_proj"))

    def angles(self, positions: Tensor) -> Tensor:
        return torch.cat(cos_and_sin(self.shape, positions), 1)

    def attention(self, ops: ModuleType, context: LayerInput, rows: Rows) -> Attend:
        shape = self.shape
        scale = softmax_scale(shape)
        heads, plain, rotated = shape.heads, shape.qk_nope_head_dim, shape.qk_rope_head_dim
        common = max(plain, shape.v_head_dim)  # `attend` takes plain keys and values of one size

        def widen(x: Tensor) -> Tensor:
            return x if x.shape[2] == common else F.pad(x, (0, common - x.shape[2]))

        def rotate(x: Tensor, angles: Tensor) -> Tensor:
            """[N, heads, rotated]. Pairs become halves, in queries and keys alike, which changes no score."""
            halves = x.unflatten(2, (-1, 2)).mT.contiguous().flatten(1)
            return ops.add_rotate(halves, None, angles, x.shape[1])

        def expand(latent: Tensor, share: Tensor | None, norm: Tensor, up: Matrix) -> Tensor:
            _, normed = ops.add_norm(latent.contiguous(), share, norm, shape.norm_eps, self.dtype, False)
            return linear(normed, up).unflatten(1, (heads, -1))

        def keys_and_values(x: LayerInput) -> tuple[Tensor, Tensor]:
            both = linear(x.normed, self.kv_of_state) + x.token_kv
            latent, shared = both.split([shape.kv_lora_rank, rotated], 1)
            keys, values = expand(latent, None, self.kv_norm, self.kv_up).split([plain, shape.v_head_dim], 2)
            return torch.cat([widen(keys), widen(values)], 1), rotate(shared[:, None], x.angles)[:, 0]

        cache = OwnKeys(keys_and_values, context)

        def attend(x: LayerInput, token_q: Tensor) -> Tensor:
            expanded = expand(linear(x.normed, self.q_of_state), token_q, self.q_norm, self.q_up)
            queries, turning = expanded.split([plain, rotated], 2)
            known, known_shared = cache.context
            own, own_shared = cache.add(x)
            shared = rotate(turning, x.angles), known_shared, own_shared
            mixed = ops.attend(widen(queries).contiguous(), known, own, rows, scale, shared)
            return mixed.unflatten(1, (heads, -1))[..., : shape.v_head_dim].flatten(1)

        return attend


class MlaAttention(Attention):
    norm_type = nn.RMSNorm
    fast_type = MlaWeights

    def __init__(self, shape: MlaShape, target_vocab_size: int, width: int, max_positions: int) -> None:
        super().__init__(shape, target_vocab_size, width, max_positions)
        self.shape = shape
        self.scaling = softmax_scale(shape)

    def project(self: Any, joined: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries and keys [heads, 1, N, plain + rotated], and values [heads, 1, N, value]."""
        shape = self.shape
        plain, rotated = shape.qk_nope_head_dim, shape.qk_rope_head_dim
        cos, sin = cos_and_sin(shape, positions)

        def by_head(x: Tensor) -> Tensor:
            return x.view(len(x), shape.heads, 1, -1).permute(1, 2, 0, 3)

        def rotate(x: Tensor) -> Tensor:
            """Neighbouring values form a pair, and not the two halves as in Llama."""
            even, odd = x[..., 0::2], x[..., 1::2]
            return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2).to(x.dtype)

        query = by_head(self.q_b_proj(self.q_a_layernorm(self.q_a_proj(joined))))
        latent, shared_key = self.kv_a_proj_with_mqa(joined).split([shape.kv_lora_rank, rotated], -1)
        key, value = by_head(self.kv_b_proj(self.kv_a_layernorm(latent))).tensor_split([plain], -1)
        return (
            torch.cat([query[..., :plain], rotate(query[..., plain:])], -1),
            torch.cat([key, rotate(shared_key).expand(shape.heads, 1, -1, -1)], -1),
            value,
        )
