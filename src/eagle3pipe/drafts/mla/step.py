"""The MLA draft's attention in the fast step.

The latents are expanded to each head's keys and values. Attending to the latents themselves, as a server
does when it decodes, saves memory but takes over three times the arithmetic.
"""

from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle3pipe.drafts.mla.model import MlaDraftModel
from eagle3pipe.drafts.mla.rope import cos_and_sin, softmax_scale
from eagle3pipe.drafts.step.batch import Rows
from eagle3pipe.drafts.step.layer import ATTENTION, Attend, LayerInput, LayerWeights, OwnKeys
from eagle3pipe.drafts.step.matrix import Matrix, linear


class MlaWeights(LayerWeights):
    def __init__(
        self, model: MlaDraftModel, device: torch.device, dtype: torch.dtype, matrix: type[Matrix]
    ) -> None:
        self.shape = model.config
        super().__init__(model, self.shape.norm_eps, device, dtype, matrix)
        self.q_of_token, self.q_of_state = self.halves(f"{ATTENTION}.q_a_proj")
        self.kv_of_token, self.kv_of_state = self.halves(f"{ATTENTION}.kv_a_proj_with_mqa")
        self.q_norm = self.vector(f"{ATTENTION}.q_a_layernorm")
        self.kv_norm = self.vector(f"{ATTENTION}.kv_a_layernorm")
        self.q_up = matrix(*self.stack(f"{ATTENTION}.q_b_proj"))
        self.kv_up = matrix(*self.stack(f"{ATTENTION}.kv_b_proj"))

    def angles(self, positions: Tensor) -> Tensor:
        return torch.cat(cos_and_sin(self.shape.rope, self.shape.qk_rope_head_dim, positions), 1)

    def attention(self, ops: ModuleType, context: LayerInput, rows: Rows) -> Attend:
        shape, scale = self.shape, softmax_scale(self.shape.rope, self.shape.key_dim)
        heads, plain, rotated = shape.heads, shape.qk_nope_head_dim, shape.qk_rope_head_dim
        common = max(plain, shape.v_head_dim)  # `attend` takes plain keys and values of one size

        def widen(x: Tensor) -> Tensor:
            return x if x.shape[2] == common else F.pad(x, (0, common - x.shape[2]))

        def rotate(x: Tensor, angles: Tensor) -> Tensor:
            """[N, heads, rotated]. Pairs become halves, in queries and keys alike, which changes no score."""
            halves = x.unflatten(2, (-1, 2)).mT.contiguous().flatten(1)
            return ops.add_rotate(halves, None, angles, x.shape[1])

        def expand(latent: Tensor, share: Tensor | None, norm: Tensor, up: Matrix) -> Tensor:
            _, normed = ops.add_norm(latent.contiguous(), share, norm, self.eps, self.dtype, False)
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
            (known, known_shared), (own, own_shared) = cache.context, cache.add(x)
            shared = rotate(turning, x.angles), known_shared, own_shared
            mixed = ops.attend(widen(queries).contiguous(), known, own, rows, scale, shared)
            return mixed.unflatten(1, (heads, -1))[..., : shape.v_head_dim].flatten(1)

        return attend
