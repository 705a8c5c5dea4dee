"""The draft of one layer with latent attention (MLA), as DeepSeek and Kimi have it: its shape and config."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from eagle3pipe.drafts.eagle3.config import Config, reading, require_above, require_plain, rope_of, served_as
from eagle3pipe.drafts.eagle3.layer_ids import with_layer_ids
from eagle3pipe.drafts.eagle3.shape import Shape, Sizes
from eagle3pipe.settings.train import DraftSettings
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.units import counted
from eagle3pipe.target.facts import Target

_ARCHITECTURE = "Eagle3DeepseekV2ForCausalLM"
_MODEL_TYPE = "kimi_k2"  # for any target: vLLM takes a draft of the type deepseek_v3 for an MTP head
_YARN_DEFAULTS = {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 0.0}
# DeepSeek-V3's and Kimi's, by their keys in a config. The servers' kernels are made for these.
_USUAL_SIZES = {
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

    kind = "mla"
    formats = f"an {_ARCHITECTURE}"
    uses_mla = True

    q_lora_rank: int
    kv_lora_rank: int
    qk_nope_head_dim: int  # the plain part
    qk_rope_head_dim: int  # the rotated part
    v_head_dim: int

    @property
    def key_dim(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    @classmethod
    def from_settings(cls, draft: DraftSettings, target: Target) -> Self:
        """It copies an MLA target's sizes, so that the server's kernels fit the draft too."""
        if draft.input_norm == "joint":
            raise Refusal(
                "No server reads draft.input_norm=joint in an MLA draft.", "Set it to per_layer or none."
            )
        theirs: Config = target.text_config if target.uses_mla else {"rope_theta": draft.rope_theta}
        usual = _USUAL_SIZES | {"q_lora_rank": min(_USUAL_SIZES["q_lora_rank"], target.hidden_size)}
        sizes: Config = {key: theirs.get(key) or size for key, size in usual.items()}
        return cls(
            heads=draft.heads or target.num_heads,
            rope=_rope(theirs, target.max_positions),
            **sizes,
            **cls._common_fields(draft, target),
        )

    @staticmethod
    def reads(config: Config) -> bool:
        return bool({_ARCHITECTURE, "Eagle3DeepseekV3ForCausalLM"} & served_as(config))

    @classmethod
    def from_config(cls, config: Config, target_vocab_size: int, width: int) -> Self:
        return cls(
            vocab_size=int(config.get("draft_vocab_size") or target_vocab_size),
            heads=int(config["num_attention_heads"]),
            mlp_size=int(config["intermediate_size"]),
            rope=_rope(config, cls.max_positions(config)),
            norm_eps=float(config.get("rms_norm_eps", 1e-6)),
            input_norm="per_layer" if config.get("fc_norm") else "none",
            norm_before_residual=bool(config.get("norm_before_residual")),
            norm_output=bool(config.get("norm_output")),
            **{key: int(config.get(key, size)) for key, size in _USUAL_SIZES.items()},
        )

    @classmethod
    def read_shape(cls, config: Config, target: Target) -> Self:
        require_plain(config, target, index_topk=None)  # with that key, the attention would be sparse
        if config.get("q_lora_rank", True) is None:
            raise Refusal(
                "it has no q_lora_rank, and vLLM loads an MLA draft only with one.", "Choose another draft."
            )
        with reading():
            return cls.from_config(config, target.vocab_size, target.hidden_size)

    @staticmethod
    def max_positions(config: Config) -> int:
        return int(config.get("max_position_embeddings") or 4096)

    @staticmethod
    def corrected_for_vllm(config: Config) -> Config:
        return config | {"model_type": _MODEL_TYPE}

    def flat_config(self, target: Target, dtype: str) -> Config:
        return {
            "architectures": [_ARCHITECTURE],
            "model_type": _MODEL_TYPE,
            **self._common_keys(target, dtype),
            "num_key_value_heads": self.heads,
            **{key: getattr(self, key) for key in _USUAL_SIZES},
        }

    def write_config(self, target: Target, layer_ids: list[int], dtype: str, path: Path) -> None:
        config = with_layer_ids(self.flat_config(target, dtype), layer_ids, target)
        path.write_text(json.dumps(config, indent=2))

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


def _rope(config: Config, max_positions: int) -> dict[str, Any]:
    """Exactly the RoPE keys that vLLM uses, with its defaults. It treats every scaled RoPE as YaRN."""
    rope = rope_of(config)
    require_above(1, rope, "rope_theta")
    theta = float(rope["rope_theta"])
    if rope["rope_type"] == "default":
        return {"rope_type": "default", "rope_theta": theta}
    yarn = {
        "rope_type": "yarn",
        "rope_theta": theta,
        "factor": rope.get("factor"),
        "original_max_position_embeddings": int(rope.get("original_max_position_embeddings", max_positions)),
        **{key: float(rope.get(key, default)) for key, default in _YARN_DEFAULTS.items()},
    }
    if rope.get("attention_factor") == 1:
        yarn["attention_factor"] = 1.0
    require_above(0, yarn, "factor", "original_max_position_embeddings", "beta_fast", "beta_slow")
    return yarn
