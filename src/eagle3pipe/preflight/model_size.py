"""How large the target is: by its weight files where they are listed, and else by `config.json`."""

import json
import re
from contextlib import suppress

from eagle3pipe.system.errors import Refusal
from eagle3pipe.target.facts import Target, read_model_json
from eagle3pipe.target.weights import INDEX_FILE, weight_map

_BITS = re.compile(r'bits": (\d+)|fp([48])', re.IGNORECASE)  # as in `"num_bits": 4`, `fp8` and `NVFP4`
_SCALE_BITS = 0.5  # for each weight of under 8 bits: a 16-bit scale for 32 weights, or an 8-bit one for 16


def weight_bytes(target: Target) -> int | None:
    """The size of the files that are loaded. None if they are not listed, which `weights` reports."""
    with suppress(Refusal):
        path = target.folder / INDEX_FILE
        index = read_model_json(path, target.path) if path.exists() else {}
        names = set(weight_map(target).values()) if index else target.weight_files
        sizes = [target.weight_files.get(name, 0) for name in names]  # a mirror may list sizes as 0
        if sizes and all(sizes):
            return sum(sizes)
        total = (index.get("metadata") or {}).get("total_size")  # may be stale, so it comes second
        return total if isinstance(total, int) and total > 0 else None
    return None


def likely_weight_bytes(target: Target) -> int:
    """For the plan, which does not wait for the weights."""
    return weight_bytes(target) or _bytes_by_config(target)


def active_parameters(target: Target) -> int:
    """Those of the layers that one token passes through."""
    return _layer_parameters(target, target.text_config.get("num_experts_per_tok") or 0)


def _bytes_by_config(target: Target) -> int:
    """In a quantized mixture of experts, all but the routed experts are taken to have 16 bits."""
    layers = _layer_parameters(target, target.experts)
    quantized = layers - _layer_parameters(target, 0) if target.experts else layers
    tables = 1 if target.text_config.get("tie_word_embeddings") else 2
    others = layers - quantized + tables * target.vocab_size * target.hidden_size
    return round(quantized * _bits(target) / 8) + 2 * others


def _bits(target: Target) -> float:
    scheme = dict(target.text_config.get("quantization_config") or {}, kv_cache_scheme=None)
    bits = min((int(named or fp) for named, fp in _BITS.findall(json.dumps(scheme))), default=16)
    return bits + _SCALE_BITS * (bits < 8)


def _layer_parameters(target: Target, routed_experts: int) -> int:
    """Of all layers together, counting so many routed experts in each layer that has any."""
    config, width = target.text_config, target.hidden_size
    dense = config.get("intermediate_size") or 4 * width
    experts = routed_experts + (config.get("n_shared_experts") or 0)
    sparse = experts * (config.get("moe_intermediate_size") or dense)
    inner = target.dense_layers * dense + (target.num_layers - target.dense_layers) * sparse
    return int(target.num_layers * _attention_parameters(target) + 3 * width * inner)


def _attention_parameters(target: Target) -> int:
    config, width, heads = target.text_config, target.hidden_size, target.num_heads
    head = config.get("head_dim") or width // heads
    if not target.uses_mla:
        return int(2 * width * head * (heads + (config.get("num_key_value_heads") or heads)))
    plain, value = config.get("qk_nope_head_dim") or head, config.get("v_head_dim") or head
    rotated, latent = config.get("qk_rope_head_dim") or 0, config["kv_lora_rank"]
    queries, rank = heads * (plain + rotated), config.get("q_lora_rank")
    return int(
        (rank * (width + queries) if rank else width * queries)
        + width * (latent + rotated)
        + heads * (latent * (plain + value) + value * width)
    )
