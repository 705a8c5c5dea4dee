"""The MLA draft's modules, under the names that the servers load."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle3pipe.drafts.mla.rope import softmax_scale
from eagle3pipe.drafts.mla.shape import MlaShape
from eagle3pipe.drafts.tensor_names import CHOSEN, EMBEDDING, OFFSETS
from eagle3pipe.states import DRAFT_LAYERS


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class LatentAttention(nn.Module):
    def __init__(self, shape: MlaShape, width: int) -> None:
        super().__init__()
        self.scaling = softmax_scale(shape.rope, shape.key_dim)
        for name, size in shape.attention_modules(width).items():
            self.add_module(
                name, nn.RMSNorm(size[0], shape.norm_eps) if len(size) == 1 else _linear(*size[::-1])
            )


class Mlp(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = _linear(width, inner), _linear(width, inner)
        self.down_proj = _linear(inner, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class MlaLayer(nn.Module):
    def __init__(self, shape: MlaShape, width: int) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(width, shape.norm_eps)  # of the token's embedding
        self.hidden_norm = nn.RMSNorm(width, shape.norm_eps)  # of the state
        self.self_attn = LatentAttention(shape, width)
        self.post_attention_layernorm = nn.RMSNorm(width, shape.norm_eps)
        self.mlp = Mlp(width, shape.mlp_size)


class MlaDraftModel(nn.Module):
    """`reference.py` has its forward pass."""

    def __init__(self, shape: MlaShape, target_vocab_size: int, width: int) -> None:
        super().__init__()
        self.config, self.input_norm, self.fc_norm = shape, None, None
        if shape.input_norm == "per_layer":
            self.fc_norm = nn.ModuleList(nn.RMSNorm(width, shape.norm_eps) for _ in range(DRAFT_LAYERS))
        self.fc = _linear(DRAFT_LAYERS * width, width)
        self.embed_tokens = nn.Embedding(target_vocab_size, width)
        self.layers = nn.ModuleList([MlaLayer(shape, width)])
        self.norm, self.lm_head = nn.RMSNorm(width, shape.norm_eps), _linear(width, shape.vocab_size)
        # The target's, which teach it. Only a model in training has them.
        self.verifier_norm = nn.RMSNorm(width, shape.norm_eps)
        self.verifier_lm_head = _linear(width, shape.vocab_size)
        if shape.vocab_size != target_vocab_size:
            self.register_buffer(OFFSETS, torch.zeros(shape.vocab_size, dtype=torch.int64))
            self.register_buffer(CHOSEN, torch.zeros(target_vocab_size, dtype=torch.bool))


def assemble(shape: MlaShape, tensors: Mapping[str, Tensor]) -> MlaDraftModel:
    """Build the model around these tensors, without copying or allocating any."""
    with torch.device("meta"):
        model = MlaDraftModel(shape, *tensors[EMBEDDING].shape)
    if "verifier_norm.weight" not in tensors:
        del model.verifier_lm_head, model.verifier_norm
    model.load_state_dict(tensors, assign=True)
    return model
