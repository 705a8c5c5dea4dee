"""A Llama draft's config, in speculators' layout or the flat one, read as vLLM reads it."""

import copy
from typing import Any

from eagle3pipe.drafts.flat_config import flat_keys, reading, require_above, require_plain, rope_of, served_as
from eagle3pipe.drafts.layer_ids import eagle_config
from eagle3pipe.drafts.llama.shape import LlamaShape
from eagle3pipe.system.errors import Refusal, one_line
from eagle3pipe.target.facts import Target

_QWEN3 = "Eagle3Qwen3ForCausalLM"
# vLLM runs all but the first as a plain Llama layer, whatever their `model_type`.
_ARCHITECTURES = {
    _QWEN3,
    "LlamaForCausalLMEagle3",
    "Eagle3LlamaForCausalLM",
    "Eagle3MiniMaxM2ForCausalLM",
    "Eagle3Qwen2_5vlForCausalLM",
    "Eagle3Qwen3vlForCausalLM",
}
_YARN_OPTIONS = {"beta_fast", "beta_slow", "mscale", "mscale_all_dim", "attention_factor"}
_NO_BIASES = dict.fromkeys(["attention_bias", "qkv_bias", "mlp_bias", "bias"], False)
_TYPED = ("rms_norm_eps", "rope_parameters", "head_dim", "hidden_act", "layer_types", "sliding_window")
# Supported RoPE types, with the numbers that each needs. Other types depend on the server's context length.
_ROPES = {
    "default": [],
    "linear": ["factor"],
    "dynamic": ["factor"],  # which vLLM never applies, unless `alpha` or `max_trained_positions` is there
    "llama3": ["factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"],
    "yarn": ["factor", "original_max_position_embeddings"],
}


def layer_of(config: dict[str, Any]) -> dict[str, Any] | None:
    """The part of a config that describes the layer. None if it is no Llama draft's."""
    if "speculators_model_type" not in config:
        return config if _ARCHITECTURES & served_as(config) else None
    layer = config.get("transformer_layer_config")
    return layer if config["speculators_model_type"] == "eagle3" and isinstance(layer, dict) else None


@reading()
def read_shape(config: dict[str, Any], target: Target) -> LlamaShape:
    layer, of_speculators = layer_of(config) or {}, "speculators_model_type" in config
    qk_norm = layer.get("model_type") == "qwen3" if of_speculators else _QWEN3 in served_as(config)
    if of_speculators:  # only there does the type choose the layer
        require_plain(config | layer, target, model_type="qwen3" if qk_norm else "llama")
    stored, layer = layer, _completed(layer)
    require_plain(layer, target, is_causal=True, **_NO_BIASES)
    joint = eagle_config(config).get("norm_before_fc", config.get("norm_before_fc"))
    if joint and config.get("fc_norm"):
        raise Refusal("it has both fc_norm and norm_before_fc.", "Choose a draft with at most one of them.")
    heads = int(layer["num_attention_heads"])
    return LlamaShape(
        vocab_size=int(config.get("draft_vocab_size") or target.vocab_size),
        heads=heads,
        kv_heads=int(layer.get("num_key_value_heads") or heads),
        head_dim=int(layer.get("head_dim") or target.hidden_size // heads),
        qk_norm=qk_norm,
        mlp_size=int(layer["intermediate_size"]),
        rope=_rope(layer),
        norm_eps=float(layer.get("rms_norm_eps", 1e-6)),
        input_norm="per_layer" if config.get("fc_norm") else "joint" if joint else "none",
        # Where the key is absent, this is what vLLM assumes for each format.
        norm_before_residual=bool(config.get("norm_before_residual", of_speculators)),
        norm_output=bool(config.get("norm_output")),
        window=window_in(stored if of_speculators else layer),  # speculators' layout gets no defaults
    )


def window_in(layer: dict[str, Any]) -> int | None:
    """The layer's window. vLLM ignores `sliding_window` unless the layer's type asks for it."""
    if (layer.get("layer_types") or [None])[0] != "sliding_attention" or layer["sliding_window"] is None:
        return None
    if type(window := layer["sliding_window"]) is not int or window < 1:
        raise Refusal(
            f"it has sliding_window={window!r}, and a whole number above 0 is needed.",
            "Download it again, or correct its config.json.",
        )
    return window


def window_keys(shape: LlamaShape) -> dict[str, Any]:
    if shape.window is None:
        return {}
    switch = {"use_sliding_window": True} if shape.qk_norm else {}  # else Qwen3's config drops the size
    return {"layer_types": ["sliding_attention"], "sliding_window": shape.window, **switch}


def _completed(layer: dict[str, Any]) -> dict[str, Any]:
    """The layer's config with the defaults of its `model_type` filled in, as vLLM gets it."""
    if layer.get("model_type", "llama") == "llama":
        return layer
    from transformers import CONFIG_MAPPING

    if str(layer["model_type"]) not in CONFIG_MAPPING:
        return layer
    no_tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])  # it would warn of its own
    try:
        typed = CONFIG_MAPPING[layer["model_type"]].from_dict(copy.deepcopy(layer) | no_tokens).to_dict()
    except Exception as error:  # its validators have errors of their own
        cause = one_line(str(error), 300)
        raise Refusal(f"transformers refuses its config.json ({cause}).", "Download it again.") from error
    return layer | {"rope_scaling": None} | {key: typed[key] for key in _TYPED if key in typed}


def _rope(layer: dict[str, Any]) -> dict[str, Any]:
    rope = rope_of(layer)
    if rope["rope_type"] not in _ROPES or rope.keys() & {"alpha", "max_trained_positions"}:
        raise Refusal(f"its RoPE is {rope}.", "Choose a draft with plain, linear, Llama 3 or YaRN scaling.")
    if rope["rope_type"] in ("llama3", "yarn"):  # else it would follow the positions that an export gets
        rope.setdefault("original_max_position_embeddings", layer.get("max_position_embeddings") or 2048)
    require_above(1, rope, "rope_theta")
    require_above(0, rope, *_ROPES[rope["rope_type"]])
    require_above(-1, {key: rope[key] or 0 for key in rope}, *rope.keys() & _YARN_OPTIONS)
    return rope


def flat_config(shape: LlamaShape, target: Target, dtype: str) -> dict[str, Any]:
    return {
        "architectures": [_QWEN3 if shape.qk_norm else "LlamaForCausalLMEagle3"],
        "model_type": "qwen3" if shape.qk_norm else "llama",
        **flat_keys(shape, target, dtype),
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "norm_before_fc": shape.input_norm == "joint",
        **window_keys(shape),
    }
