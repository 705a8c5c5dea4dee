"""Matrix products in FP8, with one scale for each tensor, taken from its largest value."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from eagle3pipe.drafts.ops.weights import Matrix
from eagle3pipe.system.errors import Refusal

VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
ALIGNMENT = 16
TILE = 128


class Quantised(NamedTuple):
    """FP8 products contract along contiguous memory, so the backward pass needs the transposed copy."""

    straight: Tensor  # [N, width]
    transposed: Tensor | None  # [width, N], N padded with zeros to the alignment
    scale: Tensor


@triton.jit
def _tile(
    X: tl.tensor, count: tl.tensor, stride: tl.tensor,
    WIDTH: tl.constexpr, TILE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    row = (tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE))[:, None]
    column = (tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE))[None, :]
    return row, column, tl.load(X + row * stride + column, (row < count) & (column < WIDTH), 0.0)


@triton.jit(do_not_specialize=["count"])
def _find_scale(
    X: tl.tensor, Scale: tl.tensor, count: tl.tensor, stride: tl.tensor,
    LARGEST: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    _, _, x = _tile(X, count, stride, WIDTH, TILE)
    tl.atomic_max(Scale, tl.max(tl.abs(x)).to(tl.float32) / LARGEST, sem="relaxed")


@triton.jit(do_not_specialize=["count"])
def _cast(
    X: tl.tensor, Scale: tl.tensor, Straight: tl.tensor, Transposed: tl.tensor, count: tl.tensor,
    padded: tl.tensor, stride: tl.tensor,
    WIDTH: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    row, column, x = _tile(X, count, stride, WIDTH, TILE)
    small = (x.to(tl.float32) * (1 / tl.load(Scale))).to(Straight.dtype.element_ty)
    tl.store(Straight + row * WIDTH + column, small, (row < count) & (column < WIDTH))
    if Transposed is not None:
        tl.store(Transposed + column * padded + row, small, (row < padded) & (column < WIDTH))


def quantise(x: Tensor, dtype: torch.dtype, transpose: bool) -> Quantised:
    count, width = x.shape
    padded = triton.cdiv(count, ALIGNMENT) * ALIGNMENT
    straight = x.new_empty(count, width, dtype=dtype)
    transposed = x.new_empty(width, padded, dtype=dtype) if transpose else None
    scale = x.new_full((), 1e-30, dtype=torch.float32)
    grid = (triton.cdiv(width, TILE), triton.cdiv(count, TILE))
    _find_scale[grid](x, scale, count, x.stride(0), torch.finfo(dtype).max, width, TILE, num_warps=8)
    _cast[grid](x, scale, straight, transposed, count, padded, x.stride(0), width, TILE, num_warps=8)
    return Quantised(straight, transposed, scale)


def _product(a: Tensor | None, b: Tensor | None, *scales: Tensor, fast: bool = False) -> Tensor:
    """`a @ b.T` in bf16. `fast` sums in less than float32, which long sums of gradients cannot bear."""
    assert a is not None and b is not None
    return torch._scaled_mm(a, b.T, scales[0], scales[1], out_dtype=torch.bfloat16, use_fast_accum=fast)


class Fp8Matrix(Matrix):
    def __init__(self, value: Tensor, grad: Tensor | None) -> None:
        if any(size % ALIGNMENT for size in value.shape):
            raise Refusal(
                f"train.fp8 needs sizes that {ALIGNMENT} divides, but the draft has a matrix of shape "
                f"{list(value.shape)}.",
                "Change draft.vocab_size or the draft's shape, or set train.fp8=false.",
            )
        super().__init__(value, grad)
        self.small = quantise(value, VALUES, transpose=True)

    def begin_step(self) -> None:
        super().begin_step()
        if self.grad is not None:
            self.small = quantise(self.value, VALUES, transpose=True)

    def forward(self, x: Tensor) -> tuple[Tensor, tuple[Tensor | None, Tensor]]:
        straight, transposed, scale = quantise(x, VALUES, transpose=self.grad is not None)
        y = _product(straight, self.small.straight, scale, self.small.scale, fast=True)
        return y, (transposed, scale)

    def backward(self, dy: Tensor, kept: tuple[Tensor | None, Tensor]) -> Tensor:
        straight, transposed, scale = quantise(dy, GRADIENTS, transpose=self.grad is not None)
        if self.grad is not None:
            grad = _product(transposed, kept[0], scale, kept[1])
            if self.filled:
                self.grad.add_(grad)
            else:
                self.grad.copy_(grad)
            self.filled = True
        return _product(straight, self.small.transposed, scale, self.small.scale)
