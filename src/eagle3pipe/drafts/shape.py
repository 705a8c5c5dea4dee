"""What the shapes of all kinds of draft have in common: everything around the attention."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from eagle3pipe.settings.train import DraftSettings
from eagle3pipe.states import DRAFT_LAYERS
from eagle3pipe.target.facts import Target

Sizes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Shape(ABC):
    """A draft's sizes and options, every one spelled out. Each kind adds those of its attention."""

    kind: ClassVar[str]
    uses_mla: ClassVar[bool] = False
    takes_window: ClassVar[bool] = False  # whether the servers can give it one
    vocab_size: int
    heads: int
    mlp_size: int
    rope: dict[str, Any]  # transformers' `rope_parameters`
    norm_eps: float
    input_norm: Literal["per_layer", "joint", "none"]
    norm_before_residual: bool
    norm_output: bool
    window: int | None = field(default=None, kw_only=True)  # tokens that it attends to, its newest included

    @abstractmethod
    def attention_modules(self, width: int) -> Sizes:
        """The weight shape of each attention module. Its input is the embedding and the state, joined."""

    @abstractmethod
    def describe(self) -> str: ...

    def unknown_to_sglang(self) -> str | None:
        """An option that its draft classes ignore, in words."""
        return "norm_before_residual" if self.norm_before_residual else None

    def tensors(self, width: int) -> Sizes:
        """The draft's own weights: all but the embedding and the vocabulary maps."""
        input_norms: dict[str, Sizes] = {
            "per_layer": {f"fc_norm.{layer}": (width,) for layer in range(DRAFT_LAYERS)},
            "joint": {"input_norm": (DRAFT_LAYERS * width,)},
            "none": {},
        }
        modules = {
            **input_norms[self.input_norm],
            "fc": (width, DRAFT_LAYERS * width),
            "layers.0.input_layernorm": (width,),
            "layers.0.hidden_norm": (width,),
            **{f"layers.0.self_attn.{name}": size for name, size in self.attention_modules(width).items()},
            "layers.0.post_attention_layernorm": (width,),
            "layers.0.mlp.gate_proj": (self.mlp_size, width),
            "layers.0.mlp.up_proj": (self.mlp_size, width),
            "layers.0.mlp.down_proj": (width, self.mlp_size),
            "norm": (width,),
            "lm_head": (self.vocab_size, width),
        }
        return {f"{module}.weight": size for module, size in modules.items()}

    def parameters(self, width: int) -> int:
        return sum(map(math.prod, self.tensors(width).values()))


def common_sizes(draft: DraftSettings, target: Target) -> dict[str, Any]:
    """The fields that every kind chooses alike, for training from nothing."""
    width = target.hidden_size
    return {
        "vocab_size": min(draft.vocab_size or target.vocab_size, target.vocab_size),
        "mlp_size": draft.mlp_size
        or min(target.text_config.get("intermediate_size") or 3 * width, 4 * width),
        "norm_eps": target.norm_eps,
        "input_norm": draft.input_norm,
        "norm_before_residual": draft.norm_before_residual,
        "norm_output": draft.norm_output,
    }
