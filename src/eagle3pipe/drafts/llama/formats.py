"""Reading a Llama draft that speculators or another trainer stored, as vLLM reads it."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from eagle3pipe.drafts.llama.shape import LlamaShape
from eagle3pipe.errors import Refusal
from eagle3pipe.target.facts import Target

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

_ARCHITECTURES = {"LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM", "LlamaForCausalLM"}


def layer_of(config: dict[str, Any]) -> dict[str, Any] | None:
    """The part of a config that describes the layer. None if it is no Llama draft's."""
    if "speculators_model_type" not in config:
        return config if _ARCHITECTURES & set(config.get("architectures") or []) else None
    layer = config.get("transformer_layer_config")
    return layer if config["speculators_model_type"] == "eagle3" and isinstance(layer, dict) else None


def own_names(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    renamed = {name.removeprefix("model.").replace("midlayer.", "layers.0."): stored[name] for name in stored}
    return {
        name: renamed[name]
        for name in renamed
        if not name.startswith("verifier_") and "rotary_emb" not in name
    }


def read_shape(config: dict[str, Any], target: Target) -> LlamaShape:
    layer = layer_of(config) or {}
    nested = config.get("eagle_config") or {}
    needed = {
        "hidden_size": target.hidden_size,
        "vocab_size": target.vocab_size,
        "num_hidden_layers": 1,
        "model_type": "llama",
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
    }
    for key, value in needed.items():
        if layer.get(key, value) != value:
            raise Refusal(
                f"it has {key}={layer[key]!r}, and {value!r} is needed.",
                "Choose a draft of one plain Llama layer that was made for this target.",
            )
    if "sliding_attention" in (layer.get("layer_types") or []):
        log.warning("This draft has a sliding window; it is measured, trained and exported without one.")
    joint = nested.get("norm_before_fc", config.get("norm_before_fc"))
    try:
        heads = int(layer["num_attention_heads"])
        rope = dict(layer.get("rope_parameters") or layer.get("rope_scaling") or {})
        rope.setdefault("rope_type", rope.pop("type", "default"))
        rope.setdefault("rope_theta", layer.get("rope_theta", 10000.0))
        return LlamaShape(
            vocab_size=int(config.get("draft_vocab_size") or target.vocab_size),
            heads=heads,
            kv_heads=int(layer.get("num_key_value_heads") or heads),
            head_dim=int(layer.get("head_dim") or target.hidden_size // heads),
            mlp_size=int(layer["intermediate_size"]),
            rope=rope,
            norm_eps=float(layer.get("rms_norm_eps", 1e-6)),
            input_norm="per_layer" if config.get("fc_norm") else "joint" if joint else "none",
            # Where the key is absent, this is what vLLM assumes for each format.
            norm_before_residual=bool(config.get("norm_before_residual", "speculators_model_type" in config)),
            norm_output=bool(config.get("norm_output")),
        )
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise Refusal(f"its config.json is incomplete ({error!r}).", "Download it again.") from error
