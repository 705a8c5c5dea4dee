"""Reading the keys of a draft's config.json that mean the same for every kind."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from eagle3pipe.drafts.eagle3.layer_ids import eagle_config
from eagle3pipe.system.errors import Refusal
from eagle3pipe.target.facts import Target

Config = dict[str, Any]  # the content of a config.json


def served_as(config: Config) -> set[str]:
    """The classes that vLLM looks for when it is given this config as an EAGLE-3 draft's."""
    listed = config.get("architectures")
    names = map(str, listed if isinstance(listed, list) else [])
    return {
        name if name.startswith("Eagle3") or name.endswith("Eagle3") else f"Eagle3{name}" for name in names
    }


@contextmanager
def reading() -> Iterator[None]:
    """Turn the errors that a missing or malformed key causes into a refusal."""
    try:
        yield
    except (KeyError, TypeError, ValueError, ArithmeticError) as error:
        raise Refusal(f"its config.json is incomplete ({error!r}).", "Download it again.") from error


def require_plain(layer: Config, target: Target, **more: Any) -> None:
    """Refuses every key with which vLLM would compute something that we do not."""
    needed = {
        "hidden_size": target.hidden_size,
        "target_hidden_size": target.hidden_size,
        "vocab_size": target.vocab_size,
        "num_hidden_layers": 1,
        "hidden_act": "silu",
        "partial_rotary_factor": 1,
        "use_aux_hidden_state": True,
        "quantization_config": {},
    }
    found = eagle_config(layer) | rope_of(layer) | layer
    scale = found.get("logit_scale")
    if not (isinstance(scale, int | float) and scale > 0):  # a positive scale changes no proposal
        needed["logit_scale"] = 1
    for key, value in (needed | more).items():
        if found.get(key) not in (None, value):
            raise Refusal(
                f"it has {key}={found[key]!r}, and {value!r} is needed.",
                "Choose an unquantized draft of one plain layer that was made for this target.",
            )


def rope_of(layer: Config) -> dict[str, Any]:
    """The layer's RoPE parameters as transformers 5 spells them, from either spelling."""
    with reading():
        rope = dict(layer.get("rope_scaling") or layer.get("rope_parameters") or {})
    rope.setdefault("rope_type", rope.pop("type", "default"))
    rope.setdefault("rope_theta", layer.get("rope_theta") or 10000.0)
    return rope


def require_above(limit: float, values: dict[str, Any], *keys: str) -> None:
    """Refuse values that are not above `limit`. They would otherwise fail after the target's load."""
    for key in keys:
        value = values.get(key)
        if not (isinstance(value, int | float) and limit < value < math.inf):
            raise Refusal(
                f"it has {key}={value!r}, and a number above {limit} is needed.",
                "Download it again, or correct its config.json.",
            )
