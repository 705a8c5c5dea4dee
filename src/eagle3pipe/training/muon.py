"""Muon: momentum, made orthogonal. The same update as `torch.optim.Muon` with `match_rms_adamw`."""

import math
from itertools import pairwise
from types import ModuleType

import torch
from torch import Tensor

MOMENTUM = 0.95
ITERATIONS = 5
QUINTIC = (3.4445, -4.7750, 2.0315)
BANDS = 8
NARROWEST_BAND = 512  # below which a product no longer fills a GPU


def cost(shape: torch.Size) -> int:
    short, long = sorted(shape)
    return short * short * (3 * long + short)


def symmetric_product(x: Tensor, ops: ModuleType) -> Tensor:
    """`x @ x.T`, multiplying each band of rows only up to the diagonal: little over half the work."""
    size = len(x)
    product = x.new_empty(size, size)
    band = max(math.ceil(size / BANDS / 128) * 128, NARROWEST_BAND)
    for low, high in pairwise([*range(0, size, band), size]):
        torch.mm(x[low:high], x[:high].T, out=product[low:high, :high])
    ops.mirror(product, band)
    return product


def orthogonalise(x: Tensor, ops: ModuleType) -> Tensor:
    """Push the singular values towards 1 by Newton-Schulz iteration. `x` is used up."""
    a, b, c = QUINTIC
    tall = x.shape[0] > x.shape[1]
    x /= x.norm().clamp(min=1e-7)
    for _ in range(ITERATIONS):
        gram = symmetric_product(x.T if tall else x, ops)
        factor = gram.add_(symmetric_product(gram, ops), alpha=c / b)
        x = torch.addmm(x, *((x, factor) if tall else (factor, x)), beta=a, alpha=b)
    return x


def update(
    value: Tensor,
    master: Tensor,
    grad: Tensor,
    momentum: Tensor,
    clip: float,
    lr: float,
    decay: float,
    ops: ModuleType,
) -> None:
    """Update `master` and `momentum`, and copy to `value`. `grad` is used up."""
    direction = orthogonalise(ops.nesterov(grad, momentum, clip, MOMENTUM, value.dtype), ops)
    ops.descend(value, master, direction, 1.0 - lr * decay, lr * 0.2 * math.sqrt(max(master.shape)))
