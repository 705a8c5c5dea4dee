"""An MLA draft's config, which is flat, read as vLLM reads it."""

from typing import Any

from eagle3pipe.drafts.flat_config import flat_keys, reading, require_plain, rope_of, served_as
from eagle3pipe.drafts.mla.rope import spelled_out
from eagle3pipe.drafts.mla.shape import USUAL_SIZES, MlaShape
from eagle3pipe.system.errors import Refusal
from eagle3pipe.target.facts import Target

ARCHITECTURE = "Eagle3DeepseekV2ForCausalLM"
MODEL_TYPE = "kimi_k2"  # for any target: vLLM takes a draft of the type deepseek_v3 for an MTP head


def reads(config: dict[str, Any]) -> bool:
    return bool({ARCHITECTURE, "Eagle3DeepseekV3ForCausalLM"} & served_as(config))


def max_positions(config: dict[str, Any]) -> int:
    return int(config.get("max_position_embeddings") or 4096)


def read_shape(config: dict[str, Any], target: Target) -> MlaShape:
    require_plain(config, target, index_topk=None)  # with that key, the attention would be sparse
    if config.get("q_lora_rank", True) is None:
        raise Refusal(
            "it has no q_lora_rank, and vLLM loads an MLA draft only with one.", "Choose another draft."
        )
    return shape_in({"vocab_size": target.vocab_size} | config)


def shape_in(config: dict[str, Any]) -> MlaShape:
    with reading():
        return MlaShape(
            vocab_size=int(config.get("draft_vocab_size") or config["vocab_size"]),
            heads=int(config["num_attention_heads"]),
            mlp_size=int(config["intermediate_size"]),
            rope=spelled_out(rope_of(config), max_positions(config)),
            norm_eps=float(config.get("rms_norm_eps", 1e-6)),
            input_norm="per_layer" if config.get("fc_norm") else "none",
            norm_before_residual=bool(config.get("norm_before_residual")),
            norm_output=bool(config.get("norm_output")),
            **{key: int(config.get(key, size)) for key, size in USUAL_SIZES.items()},
        )


def flat_config(shape: MlaShape, target: Target, dtype: str) -> dict[str, Any]:
    return {
        "architectures": [ARCHITECTURE],
        "model_type": MODEL_TYPE,
        **flat_keys(shape, target, dtype),
        "num_key_value_heads": shape.heads,
        **{key: getattr(shape, key) for key in USUAL_SIZES},
    }
