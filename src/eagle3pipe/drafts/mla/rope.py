"""RoPE and YaRN as vLLM's latent attention has them.

YaRN stretches a context by `factor`: slow frequencies are divided by it, fast ones stay, and those between
are blended. It also sharpens the softmax, at every position and not only beyond the original length.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from eagle3pipe.drafts.flat_config import require_above

if TYPE_CHECKING:
    from torch import Tensor

Rope = dict[str, Any]

_YARN_DEFAULTS = {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 0.0}


def spelled_out(rope: Rope, max_positions: int) -> Rope:
    """Exactly the RoPE keys that vLLM uses, with its defaults. It treats every scaled RoPE as YaRN."""
    require_above(1, rope, "rope_theta")
    plain = {"rope_type": "default", "rope_theta": float(rope["rope_theta"])}
    if rope["rope_type"] == "default":
        return plain
    yarn = {key: float(rope.get(key, default)) for key, default in _YARN_DEFAULTS.items()}
    yarn |= {"attention_factor": 1.0} if rope.get("attention_factor") == 1 else {}
    original = int(rope.get("original_max_position_embeddings", max_positions))
    stretch = {"factor": rope.get("factor"), "original_max_position_embeddings": original}
    require_above(0, stretch | yarn, *stretch, "beta_fast", "beta_slow")
    return plain | {"rope_type": "yarn"} | stretch | yarn


def softmax_scale(rope: Rope, key_dim: int) -> float:
    sharpening = 1 if "attention_factor" in rope else _magnitude(rope, "mscale_all_dim") ** 2
    return float(key_dim**-0.5 * sharpening)


def cos_and_sin(rope: Rope, dim: int, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Each [positions, dim / 2], in float32."""
    import torch

    pairs = torch.arange(dim // 2, device=positions.device, dtype=torch.float32)
    frequencies = 1 / rope["rope_theta"] ** (2 * pairs / dim)
    if rope["rope_type"] == "yarn":

        def pair_that_turns(times: float) -> float:
            """The index of the pair that turns that many times within the original length."""
            wavelength = rope["original_max_position_embeddings"] / times
            return dim / 2 * math.log(wavelength / math.tau, rope["rope_theta"])

        first = max(math.floor(pair_that_turns(rope["beta_fast"])), 0)
        last = min(math.ceil(pair_that_turns(rope["beta_slow"])), dim - 1)
        slowed = ((pairs - first) / (last - first or 1e-3)).clamp(0, 1)
        frequencies = frequencies.lerp(frequencies / rope["factor"], slowed)
    angles = positions[:, None] * frequencies
    size = _magnitude(rope, "mscale") / _magnitude(rope, "mscale_all_dim")
    return size * angles.cos(), size * angles.sin()


def _magnitude(rope: Rope, key: str) -> float:
    return 1 + 0.1 * float(rope.get(key, 0)) * math.log(max(rope.get("factor", 1), 1))
