"""The draft's shape, every number spelled out: a config derived from Kimi's would get a wrong one."""

from dataclasses import dataclass
from typing import Any, Literal

from eagle3pipe.drafts.kind import Shape
from eagle3pipe.errors import Refusal
from eagle3pipe.settings.train import DraftSettings
from eagle3pipe.states import DRAFT_LAYERS
from eagle3pipe.target.facts import Target


@dataclass(frozen=True)
class LlamaShape(Shape):
    kind = "llama"
    heads: int
    kv_heads: int
    head_dim: int
    mlp_size: int
    rope: dict[str, Any]  # transformers' `rope_parameters`
    norm_eps: float
    input_norm: Literal["per_layer", "joint", "none"]
    norm_before_residual: bool
    norm_output: bool

    def describe(self) -> str:
        return (
            f"one Llama layer, {self.heads} heads ({self.kv_heads} for keys and values) "
            f"of {self.head_dim}, MLP of {self.mlp_size:,}"
        )

    def tensors(self, width: int) -> dict[str, tuple[int, ...]]:
        """Under speculators' names."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        input_norms: dict[str, dict[str, tuple[int, ...]]] = {
            "per_layer": {f"fc_norm.{layer}": (width,) for layer in range(DRAFT_LAYERS)},
            "joint": {"input_norm": (DRAFT_LAYERS * width,)},
            "none": {},
        }
        modules = {
            **input_norms[self.input_norm],
            "fc": (width, DRAFT_LAYERS * width),
            "layers.0.input_layernorm": (width,),
            "layers.0.hidden_norm": (width,),
            "layers.0.self_attn.q_proj": (queries, 2 * width),
            "layers.0.self_attn.k_proj": (keys, 2 * width),
            "layers.0.self_attn.v_proj": (keys, 2 * width),
            "layers.0.self_attn.o_proj": (width, queries),
            "layers.0.post_attention_layernorm": (width,),
            "layers.0.mlp.gate_proj": (self.mlp_size, width),
            "layers.0.mlp.up_proj": (self.mlp_size, width),
            "layers.0.mlp.down_proj": (width, self.mlp_size),
            "norm": (width,),
            "lm_head": (self.vocab_size, width),
        }
        return {f"{module}.weight": size for module, size in modules.items()}


def sized_for(draft: DraftSettings, target: Target) -> LlamaShape:
    config, width = target.text_config, target.hidden_size
    heads = draft.heads or _divisor(width, target.num_heads)
    kv_heads = draft.kv_heads or _divisor(heads, min(config.get("num_key_value_heads") or heads, 8))
    if width % heads:
        raise Refusal(
            f"draft.heads={heads} does not divide the target's width of {width};",
            f"use {_divisor(width, heads)}, or leave it unset.",
        )
    if heads % kv_heads:
        raise Refusal(
            f"draft.kv_heads={kv_heads} does not divide the draft's {heads} heads;",
            f"use {_divisor(heads, kv_heads)}, or leave it unset.",
        )
    head_dim = 128 if target.uses_mla else config.get("head_dim") or width // target.num_heads
    return LlamaShape(
        vocab_size=min(draft.vocab_size or target.vocab_size, target.vocab_size),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=draft.head_dim or head_dim,
        mlp_size=draft.mlp_size or min(config.get("intermediate_size") or 3 * width, 4 * width),
        rope={"rope_type": "default", "rope_theta": draft.rope_theta},
        norm_eps=target.norm_eps,
        input_norm=draft.input_norm,
        norm_before_residual=draft.norm_before_residual,
        norm_output=draft.norm_output,
    )


def _divisor(number: int, at_most: int) -> int:
    return max(candidate for candidate in range(1, at_most + 1) if number % candidate == 0)
