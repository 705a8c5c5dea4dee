"""States in half the bytes: each vector as FP8 (E4M3) values and one bfloat16 scale.

A vector's largest value becomes 256, so it is kept exactly, however massive. Values down to 1/16,384 of it
keep four significant bits, so an outlier channel costs the others nothing.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from eagle3pipe.states import States, to_float

if TYPE_CHECKING:
    from torch import Tensor

Codes = npt.NDArray[np.uint8]  # [T, layers, H], the bits of E4M3
Scales = npt.NDArray[np.uint16]  # [T, layers], the bits of bfloat16

_BY_256 = 8 << 7  # subtracting this from the bits of a bfloat16 divides it by 256
_LEAST_PEAK = 0x1000  # 2^-95, so that a vector of zeros has a scale too
_VALUES_AT_ONCE = 2**20  # as float32, these stay in the processor's cache


def narrow(states: States) -> tuple[Codes, Scales]:
    """Convert bfloat16 states to FP8 codes and their scales."""
    import torch

    codes, scales = np.empty(states.shape, np.uint8), np.empty(states.shape[:-1], np.uint16)
    rounded = torch.from_numpy(codes).view(torch.float8_e4m3fn)
    tokens = max(_VALUES_AT_ONCE // (states.shape[1] * states.shape[2]), 1)
    for start in range(0, len(states), tokens):
        here = slice(start, start + tokens)
        scales[here] = (states[here] & 0x7FFF).max(-1, initial=_LEAST_PEAK) - _BY_256
        values = to_float(states[here])
        values /= to_float(scales[here, :, None])
        rounded[here] = torch.from_numpy(values)
    return codes, scales


def widen_tensor(codes: Tensor, scales: Tensor) -> Tensor:
    """FP8 [..., n x H] and bfloat16 [..., n] give bfloat16 [..., n x H], with the same bits on any device."""
    vectors = codes.unflatten(-1, (scales.shape[-1], -1)).to(scales.dtype)
    return vectors.mul_(scales.unsqueeze(-1)).flatten(-2)


def widen(codes: Codes, scales: Scales) -> States:
    import torch

    values = widen_tensor(
        torch.from_numpy(codes).view(torch.float8_e4m3fn),
        torch.tensor(scales[..., None]).view(torch.bfloat16),
    )
    return values.view(torch.uint16).numpy()
