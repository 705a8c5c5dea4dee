"""Checkpoints that ask for an FP8 KV cache, which vLLM cannot be trusted to run on SM120.

SM120 has one attention backend for MLA models such as Kimi, TRITON_MLA. Old releases refuse FP8 there.
Later ones accept it, but their decode kernel may then need more shared memory than the card has, which
shows only after the load. So a flag overrides the checkpoint's choice; its files are never edited.
"""

from collections.abc import Iterator
from typing import Any

from eagle3pipe.target.facts import Target, read_model_json


def fp8_kv_settings(target: Target) -> list[str]:
    """Where the checkpoint asks for it, such as `config.json: quantization_config.kv_cache_scheme`."""
    return [
        f"{name}: {key}"
        for name in ("config.json", "hf_quant_config.json")
        if (target.folder / name).exists()
        for key in _fp8_keys(read_model_json(target.folder / name, target.path))
    ]


def kv_cache_dtype(target: Target) -> str | None:
    """Our value for `--kv-cache-dtype`, or None where the checkpoint's own choice can stand."""
    return "bfloat16" if target.uses_mla and fp8_kv_settings(target) else None


def _fp8_keys(config: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in config.items():
        if key in ("kv_cache_scheme", "kv_cache_quant_algo") and _is_fp8(value):
            yield prefix + key
        elif isinstance(value, dict):
            yield from _fp8_keys(value, f"{prefix}{key}.")


def _is_fp8(scheme: object) -> bool:
    if isinstance(scheme, dict):
        return scheme.get("type") == "float" and scheme.get("num_bits") == 8
    return str(scheme).lower().startswith("fp8")
