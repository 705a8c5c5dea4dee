"""How large the target and its cache are: by the weight files where they are listed, else by its config."""

import json
import re

from eagle3pipe.system.errors import Refusal
from eagle3pipe.target.facts import Target, read_model_json
from eagle3pipe.target.weights import INDEX_FILE, weight_map

_BITS = re.compile(r'bits": (\d+)|fp([48])', re.IGNORECASE)  # as in `"num_bits": 4`, `fp8` and `NVFP4`
_SCALE_BITS = 0.5  # for each weight of under 8 bits: a 16-bit scale for 32 weights, or an 8-bit one for 16


def weight_bytes(target: Target) -> int | None:
    """The size of the files that are loaded. None if they are not listed, which `weights` reports."""
    path = target.folder / INDEX_FILE
    try:
        index = read_model_json(path, target.path) if path.exists() else {}
        names = set(weight_map(target).values()) if index else target.weight_files
    except Refusal:
        return None
    sizes = [target.weight_files.get(name, 0) for name in names]  # a mirror may list sizes as 0
    if sizes and all(sizes):
        return sum(sizes)
    total = (index.get("metadata") or {}).get("total_size")  # may be stale, so it comes second
    return total if isinstance(total, int) and total > 0 else None


def likely_weight_bytes(target: Target) -> int:
    """The size of the weights, also if their files are not listed.

    In a quantized mixture of experts, all but the routed experts are then taken to have 16 bits.
    """
    if exact := weight_bytes(target):
        return exact
    layers = _layer_parameters(target, target.experts)
    quantized = layers - _layer_parameters(target, 0) if target.experts else layers
    tables = 1 if target.text_config.get("tie_word_embeddings") else 2
    others = layers - quantized + tables * target.vocab_size * target.hidden_size
    return round(quantized * _bits(target) / 8) + 2 * others


def active_parameters(target: Target) -> int:
    """The layers' parameters that one token passes through."""
    return _layer_parameters(target, target.text_config.get("num_experts_per_tok") or 0)


def rank_bytes(target: Target, ranks: int) -> float:
    """The weights on one of so many GPUs. Each has all of the routers and of MLA's first projections."""
    weights = likely_weight_bytes(target)
    rows = (target.num_layers - target.dense_layers) * target.experts
    if target.uses_mla:
        latent = ("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim")
        rows += target.num_layers * sum(target.text_config.get(key) or 0 for key in latent)
    replicated = min(2 * rows * target.hidden_size, weights)
    return replicated + (weights - replicated) / ranks


def kv_bytes_per_token(target: Target, ranks: int) -> int:
    """The attention cache in bfloat16, on one of so many GPUs."""
    if target.uses_mla:
        values = target.text_config["kv_lora_rank"] + target.text_config.get("qk_rope_head_dim", 0)
    else:
        values = 2 * _head_dim(target) * max(kv_heads(target) // ranks, 1)
    return int(2 * values * target.num_layers)


def kv_heads(target: Target) -> int:
    return int(target.text_config.get("num_key_value_heads") or target.num_heads)


def _head_dim(target: Target) -> int:
    return int(target.text_config.get("head_dim") or target.hidden_size // target.num_heads)


def _bits(target: Target) -> float:
    scheme = dict(target.text_config.get("quantization_config") or {}, kv_cache_scheme=None)
    bits = min((int(named or fp) for named, fp in _BITS.findall(json.dumps(scheme))), default=16)
    return bits + _SCALE_BITS if bits < 8 else bits


def _layer_parameters(target: Target, routed_experts: int) -> int:
    """The parameters of all layers, counting so many routed experts in each layer that has any."""
    config = target.text_config
    dense = config.get("intermediate_size") or 4 * target.hidden_size
    experts = routed_experts + (config.get("n_shared_experts") or 0)
    sparse = experts * (config.get("moe_intermediate_size") or dense)
    inner = target.dense_layers * dense + (target.num_layers - target.dense_layers) * sparse
    return int(target.num_layers * _attention_parameters(target) + 3 * target.hidden_size * inner)


def _attention_parameters(target: Target) -> int:
    config = target.text_config
    width, heads, head_dim = target.hidden_size, target.num_heads, _head_dim(target)
    if not target.uses_mla:
        return 2 * width * head_dim * (heads + kv_heads(target))
    nope_dim = config.get("qk_nope_head_dim") or head_dim
    rope_dim = config.get("qk_rope_head_dim") or 0
    value_dim = config.get("v_head_dim") or head_dim
    query_size = heads * (nope_dim + rope_dim)
    q_rank, kv_rank = config.get("q_lora_rank"), config["kv_lora_rank"]
    queries = q_rank * (width + query_size) if q_rank else width * query_size
    keys_and_values = width * (kv_rank + rope_dim) + kv_rank * heads * (nope_dim + value_dim)
    return int(queries + keys_and_values + heads * value_dim * width)
