"""Which of the target's layers a stored draft reads. vLLM and SGLang look for them under different keys.

Results count as vLLM does: id i is the input of layer i.
"""

import operator
from typing import Any

from eagle3pipe.system.errors import Refusal
from eagle3pipe.target.facts import Target

KEY = "eagle_aux_hidden_state_layer_ids"  # vLLM's at the top level, and SGLang's under `eagle_config`


def vllm_layer_ids(config: dict[str, Any], target: Target) -> list[int]:
    return _named_for_vllm(config) or target.default_layer_ids


def sglang_layer_ids(config: dict[str, Any], target: Target) -> list[int]:
    """The layers that SGLang would take from this config, counted as vLLM counts.

    SGLang names a layer by its output, so its ids are one lower. For Kimi and DeepSeek it does that only if
    the first id is 1.
    """
    ids = _named_for_sglang(config)
    if not ids:
        return target.default_layer_ids
    shift = 1 if _always_shifted(target) or ids[0] == 1 else 0
    return [layer + shift for layer in ids]


def read_layer_ids(config: dict[str, Any], target: Target) -> list[int]:
    """The layers that the draft was trained on, as far as its config tells."""
    ids, _ = _chosen(config, target)
    try:
        return target.layout(ids or None).draft_layers
    except Refusal:
        if not ids:
            raise
        raise _unfit(f"{ids} are not three rising ones of the target's {target.num_layers}") from None


def disagreement(config: dict[str, Any], target: Target) -> str | None:
    """Which layers are used and why, if the two servers would not take the same from this config."""
    try:
        vllm, sglang = vllm_layer_ids(config, target), sglang_layer_ids(config, target)
    except Refusal:  # only SGLang's key is unreadable, or the draft would have been refused
        return None
    if vllm == sglang or "speculators_model_type" in config:  # SGLang refuses that format
        return None
    ids, reason = _chosen(config, target)
    return f"vLLM would give it layers {vllm} and SGLang {sglang}; {ids} are used, since {reason}"


def with_layer_ids(config: dict[str, Any], layer_ids: list[int], target: Target) -> dict[str, Any]:
    """A flat config from which both servers take these layers, if SGLang's counting can name them."""
    shift = 1 if _always_shifted(target) or layer_ids[0] == 2 else 0
    nested = {KEY: [layer - shift for layer in layer_ids], "use_aux_hidden_state": True}
    return config | {KEY: layer_ids, "eagle_config": eagle_config(config) | nested}


def eagle_config(config: dict[str, Any]) -> dict[str, Any]:
    nested = config.get("eagle_config") or {}
    if not isinstance(nested, dict):
        raise Refusal(f"its eagle_config is {nested!r}, and an object is needed.", "Download it again.")
    return nested


def _always_shifted(target: Target) -> bool:
    """Whether SGLang always adds one to the ids.

    Only its DeepSeek class does not, which serves all targets with latent attention but the two named here.
    """
    return not target.uses_mla or target.architecture.startswith(("LongcatFlash", "Glm5Next"))


def _chosen(config: dict[str, Any], target: Target) -> tuple[list[int], str]:
    """The layers that we take from a config, and why. No ids if it names none."""
    if ids := _named_for_vllm(config):
        return ids, "its config names them for vLLM"
    ids = _named_for_sglang(config)
    if not ids or ids == target.default_layer_ids:  # TorchSpec's exports for vLLM
        return ids, "its config names exactly vLLM's default, and so seems to count as vLLM does"
    return sglang_layer_ids(config, target), "its config names them for SGLang, and names none for vLLM"


def _named_for_vllm(config: dict[str, Any]) -> list[int]:
    return (
        _ids(config.get(KEY))
        or [layer + 1 for layer in _ids(config.get("target_layer_ids"))]
        or _ids(eagle_config(config).get("layer_ids"))
    )


def _named_for_sglang(config: dict[str, Any]) -> list[int]:
    return _ids(eagle_config(config).get(KEY))


def _ids(value: Any) -> list[int]:
    try:
        return [operator.index(layer) for layer in value or []]
    except TypeError:
        raise _unfit(f"{value!r} are not a list of whole numbers") from None


def _unfit(problem: str) -> Refusal:
    return Refusal(f"its layers {problem}.", "Choose a draft that was made for this target.")
