"""Muon: momentum, made orthogonal. The same update as `torch.optim.Muon` with `match_rms_adamw`."""

import math
from itertools import pairwise

import torch
from torch import Tensor

MOMENTUM = 0.95
ITERATIONS = 5
QUINTIC = (3.4445, -4.7750, 2.0315)
BANDS = 4


def cost(shape: torch.Size) -> int:
    short, long = sorted(shape)
    return short * short * (2 * long + short)


def symmetric_product(x: Tensor) -> Tensor:
    """`x @ x.T`, multiplying only the bands' parts up to the diagonal: five eighths of the work."""
    size = len(x)
    product = x.new_empty(size, size)
    band = math.ceil(size / BANDS / 16) * 16
    for low, high in pairwise([*range(0, size, band), size]):
        torch.mm(x[low:high], x[:high].T, out=product[low:high, :high])
        product[:low, low:high] = product[low:high, :low].T
    return product


def orthogonalise(update: Tensor) -> Tensor:
    """Push the singular values towards 1 by Newton-Schulz iteration."""
    a, b, c = QUINTIC
    tall = update.shape[0] > update.shape[1]
    x = update / update.norm().clamp(min=1e-7)
    for _ in range(ITERATIONS):
        gram = symmetric_product(x.T if tall else x)
        factor = gram.add_(symmetric_product(gram), alpha=c / b)
        x = torch.addmm(x, *((x, factor) if tall else (factor, x)), beta=a, alpha=b)
    return x


def update(
    value: Tensor, master: Tensor, grad: Tensor, momentum: Tensor, clip: float, lr: float, decay: float
) -> None:
    """Update `master` and `momentum`, and copy to `value`. `grad` is used up."""
    momentum.lerp_(grad.mul_(clip), 1 - MOMENTUM)
    direction = orthogonalise(grad.lerp_(momentum, MOMENTUM).to(value.dtype))
    master.mul_(1 - lr * decay).add_(direction, alpha=-lr * 0.2 * math.sqrt(max(master.shape)))
    value.copy_(master)
