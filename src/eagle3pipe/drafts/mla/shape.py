"""The MLA draft's shape."""

from dataclasses import dataclass
from typing import Any

from eagle3pipe.drafts.flat_config import rope_of
from eagle3pipe.drafts.mla.rope import spelled_out
from eagle3pipe.drafts.shape import Shape, Sizes, common_sizes
from eagle3pipe.settings.train import DraftSettings
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.units import counted
from eagle3pipe.target.facts import Target

# DeepSeek-V3's and Kimi's, by their keys in a config. The servers' kernels are made for these.
USUAL_SIZES = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}


@dataclass(frozen=True)
class MlaShape(Shape):
    """Queries, and keys with values, each pass through a narrow latent. A key is a plain part of its head's
    own, and a rotated part that all heads share."""

    kind, uses_mla = "mla", True
    q_lora_rank: int
    kv_lora_rank: int
    qk_nope_head_dim: int  # the plain part
    qk_rope_head_dim: int  # the rotated part
    v_head_dim: int

    @property
    def key_dim(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    def describe(self) -> str:
        return (
            f"one MLA layer, {counted(self.heads, 'head')} with keys of {self.key_dim} "
            f"and values of {self.v_head_dim}, MLP of {self.mlp_size:,}"
        )

    def attention_modules(self, width: int) -> Sizes:
        return {
            "q_a_proj": (self.q_lora_rank, 2 * width),
            "q_a_layernorm": (self.q_lora_rank,),
            "q_b_proj": (self.heads * self.key_dim, self.q_lora_rank),
            "kv_a_proj_with_mqa": (self.kv_lora_rank + self.qk_rope_head_dim, 2 * width),
            "kv_a_layernorm": (self.kv_lora_rank,),
            "kv_b_proj": (self.heads * (self.qk_nope_head_dim + self.v_head_dim), self.kv_lora_rank),
            "o_proj": (width, self.heads * self.v_head_dim),
        }


def sized_for(draft: DraftSettings, target: Target) -> MlaShape:
    """A new draft's shape. It copies an MLA target's sizes, so that the server's kernels fit it too."""
    if draft.input_norm == "joint":
        raise Refusal(
            "No server reads draft.input_norm=joint in an MLA draft.", "Set it to per_layer or none."
        )
    theirs: dict[str, Any] = target.text_config if target.uses_mla else {"rope_theta": draft.rope_theta}
    usual = USUAL_SIZES | {"q_lora_rank": min(USUAL_SIZES["q_lora_rank"], target.hidden_size)}
    sizes: dict[str, Any] = {key: theirs.get(key) or size for key, size in usual.items()}
    return MlaShape(
        heads=draft.heads or target.num_heads,
        rope=spelled_out(rope_of(theirs), target.max_positions),
        **sizes,
        **common_sizes(draft, target),
    )
