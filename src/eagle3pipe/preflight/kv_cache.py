"""Whether an FP8 KV cache that the checkpoint or the user asks for can run on these GPUs."""

from pathlib import Path

from eagle3pipe.engine.installed import INSTALL_FIX
from eagle3pipe.engine.kv_cache import fp8_kv_settings, kv_cache_dtype
from eagle3pipe.preflight.cards import show_version
from eagle3pipe.preflight.case import PreflightContext
from eagle3pipe.preflight.check import Finding, Status
from eagle3pipe.target.facts import Target

_QUANT_FILE = "hf_quant_config.json"
NATIVE_FP8 = (8, 9)


def check_kv_cache(case: PreflightContext) -> Finding:
    target = case.target
    lost = _lost_quant_file(target)
    asked = fp8_kv_settings(target)
    chosen = case.option("--kv-cache-dtype") if case.needs_vllm else None
    forced = (chosen or "").startswith("fp8")
    if not asked and not forced:
        if lost:
            message = f"{_QUANT_FILE} of this checkpoint is missing, so its kv_cache_quant_algo is unknown."
            return Finding("warn", message, "Download it again.")
        return Finding("pass", "The checkpoint does not ask for an FP8 KV cache.")

    asked += [f"--kv-cache-dtype {chosen}"] * forced
    capability = min((card.capability for card in case.engine_cards or case.cards), default=None)
    sm120 = capability is not None and capability[0] == 12
    breaks = sm120 and target.uses_mla
    found = f"An FP8 KV cache is asked for ({'; '.join(asked)})"
    if breaks:
        found += ", which SM120's only MLA backend cannot run."
    else:
        found += f", on capability {show_version(capability)}." if capability else ", and no GPU is here."
    status: Status = "pass" if capability and capability >= NATIVE_FP8 and not sm120 else "warn"

    if not case.needs_vllm:
        instead = (
            f" vLLM would be given --kv-cache-dtype {dtype}." if (dtype := kv_cache_dtype(target)) else ""
        )
        return Finding(
            status, f"{found} The embedded engine ignores it and keeps an unquantized cache.{instead}"
        )
    if breaks and case.found_vllm and case.found_vllm.outdated:
        message = f"{found} vLLM {case.found_vllm.version} is too old for the flag that overrides it."
        return Finding("fail", message, INSTALL_FIX)
    dtype = chosen or kv_cache_dtype(target)
    if dtype and dtype != "auto" and not forced:
        message = f"{found} vLLM is given --kv-cache-dtype {dtype} instead; no file is edited."
        return Finding(status, message, "None is needed; `memory` counts the larger cache.")
    if breaks:
        message = f"{found} Your --kv-cache-dtype {chosen} keeps it, so decoding would fail after the load."
        return Finding("fail", message, "Remove the option, or set it to bfloat16.")
    fix = "If the load fails on it, add engine.args=[--kv-cache-dtype=bfloat16]." if status == "warn" else ""
    return Finding(status, f"{found} It is left to vLLM, which has FP8 backends for such attention.", fix)


def _lost_quant_file(target: Target) -> bool:
    """ModelOpt writes the file with every checkpoint, and a broken link shows that there was one."""
    method = str((target.text_config.get("quantization_config") or {}).get("quant_method"))
    expected = method.startswith("modelopt") or (target.local and Path(target.path, _QUANT_FILE).is_symlink())
    return expected and not (target.folder / _QUANT_FILE).exists()
