"""Passes over whole weight matrices."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from eagle3pipe.drafts.ops.plain import ADAM_EPS, BETAS

ELEMENTS = 1024
TILE = (32, 128)
MIRROR_TILE = 64


@triton.jit
def _adamw(
    Value: tl.tensor, Master: tl.tensor, Grad: tl.tensor, Mean: tl.tensor, Square: tl.tensor, size: tl.tensor,
    clip: tl.tensor, keep: tl.tensor, rate: tl.tensor, correction: tl.tensor,
    BETA1: tl.constexpr, BETA2: tl.constexpr, EPS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    grad = tl.load(Grad + at, inside) * clip
    mean, square, master = (
        tl.load(Mean + at, inside),
        tl.load(Square + at, inside),
        tl.load(Master + at, inside),
    )
    mean += (grad - mean) * (1 - BETA1)
    square += (grad * grad - square) * (1 - BETA2)
    master = master * keep - rate * mean / (tl.sqrt(square) / correction + EPS)
    tl.store(Mean + at, mean, inside)
    tl.store(Square + at, square, inside)
    tl.store(Master + at, master, inside)
    tl.store(Value + at, master, inside)


def adamw(
    value: Tensor,
    master: Tensor,
    grad: Tensor,
    moments: list[Tensor],
    clip: float,
    lr: float,
    decay: float,
    count: int,
) -> None:
    rate, correction = lr / (1 - BETAS[0] ** count), math.sqrt(1 - BETAS[1] ** count)
    _adamw[(triton.cdiv(value.numel(), ELEMENTS),)](
        value, master, grad, *moments, value.numel(), clip, 1.0 - lr * decay, rate, correction,
        *BETAS, ADAM_EPS, ELEMENTS,
    )  # fmt: skip


@triton.jit
def _nesterov(
    Grad: tl.tensor, Momentum: tl.tensor, Out: tl.tensor, size: tl.tensor, clip: tl.tensor, beta: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    grad = tl.load(Grad + at, inside) * clip
    momentum = grad + (tl.load(Momentum + at, inside) - grad) * beta
    tl.store(Momentum + at, momentum, inside)
    tl.store(Out + at, grad + (momentum - grad) * beta, inside)


def nesterov(grad: Tensor, momentum: Tensor, clip: float, beta: float, dtype: torch.dtype) -> Tensor:
    out = torch.empty_like(grad, dtype=dtype)
    _nesterov[(triton.cdiv(out.numel(), ELEMENTS),)](grad, momentum, out, out.numel(), clip, beta, ELEMENTS)
    return out


@triton.jit
def _descend(
    Value: tl.tensor, Master: tl.tensor, Direction: tl.tensor, size: tl.tensor, keep: tl.tensor,
    rate: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    master = tl.load(Master + at, inside) * keep - rate * tl.load(Direction + at, inside).to(tl.float32)
    tl.store(Master + at, master, inside)
    tl.store(Value + at, master, inside)


def descend(value: Tensor, master: Tensor, direction: Tensor, keep: float, rate: float) -> None:
    size = value.numel()
    _descend[(triton.cdiv(size, ELEMENTS),)](value, master, direction, size, keep, rate, ELEMENTS)


@triton.jit
def _mirror(Square: tl.tensor, size: tl.tensor, band: tl.tensor, TILE: tl.constexpr) -> None:
    top, left = tl.program_id(1) * TILE, tl.program_id(0) * TILE
    if left < top // band * band:
        row, column = (top + tl.arange(0, TILE))[:, None], (left + tl.arange(0, TILE))[None, :]
        tl.store(Square + column * size + row, tl.load(Square + row * size + column, row < size), row < size)


def mirror(square: Tensor, band: int) -> None:
    assert band % MIRROR_TILE == 0
    tiles = triton.cdiv(len(square), MIRROR_TILE)
    _mirror[(tiles, tiles)](square, len(square), band, MIRROR_TILE)


@triton.jit
def _split_gradient(
    Product: tl.tensor, Matrix: tl.tensor, Weight: tl.tensor, Grad: tl.tensor, DWeights: tl.tensor,
    height: tl.tensor, width: tl.tensor, stride: tl.tensor,
    ADD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    band, column = tl.program_id(1).to(tl.int64), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    row = (band * ROWS + tl.arange(0, ROWS))[:, None]
    inside = (row < height) & (column < width)[None, :]
    product = tl.load(Product + row * width + column[None, :], inside, 0.0)
    at = row * stride + column[None, :]
    matrix = tl.load(Matrix + at, inside, 0.0).to(tl.float32)
    grad = product * tl.load(Weight + column, column < width)[None, :]
    if ADD:
        grad += tl.load(Grad + at, inside)
    tl.store(Grad + at, grad, inside)
    tl.store(DWeights + band * width + column, tl.sum(product * matrix, 0), column < width)


def split_gradient(product: Tensor, matrix: Tensor, weight: Tensor, grad: Tensor, add: bool) -> Tensor:
    height, width = matrix.shape
    bands = triton.cdiv(height, TILE[0])
    dweights = weight.new_empty(bands, width)
    _split_gradient[(triton.cdiv(width, TILE[1]), bands)](
        product, matrix, weight, grad, dweights, height, width, matrix.stride(0), add, *TILE
    )
    return dweights.sum(0)
