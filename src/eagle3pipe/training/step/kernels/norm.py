"""RMS norm, alone or after a residual sum."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

ROWS_PER_PROGRAM = 8


@triton.jit
def _forward(
    X, Residual, Weight, Total, Out, eps, WIDTH: tl.constexpr, RUNS: tl.constexpr, BLOCK: tl.constexpr
):
    run, columns = tl.program_id(0), tl.arange(0, BLOCK)
    at, inside = run.to(tl.int64) * WIDTH + columns, columns < WIDTH
    x = tl.load(X + at, inside, 0.0).to(tl.float32)
    if Residual is not None:
        x += tl.load(Residual + at, inside, 0.0).to(tl.float32)
        tl.store(Total + at, x, inside)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    if Weight is not None:
        x *= tl.load(Weight + run % RUNS * WIDTH + columns, inside, 0.0)
    tl.store(Out + at, x, inside)


@triton.jit(do_not_specialize=["count"])
def _backward(
    X, Weight, DOut, DTotal, DX, DWeights, eps, count,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    program, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    weight = tl.load(Weight + columns, columns < WIDTH, 0.0)
    dweight = tl.zeros([BLOCK], tl.float32)
    for i in range(ROWS):
        row = program * ROWS + i
        at, inside = row * WIDTH + columns, (columns < WIDTH) & (row < count)
        x = tl.load(X + at, inside, 0.0).to(tl.float32)
        dout = tl.load(DOut + at, inside, 0.0).to(tl.float32)
        dx = tl.zeros([BLOCK], tl.float32)
        if DTotal is not None:
            dx = tl.load(DTotal + at, inside, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
        unit, dunit = x * scale, dout * weight
        dweight += dout * unit
        tl.store(DX + at, dx + (dunit - unit * (tl.sum(dunit * unit) / WIDTH)) * scale, inside)
    tl.store(DWeights + program * WIDTH + columns, dweight, columns < WIDTH)


def _layout(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 512, 1), 32)}


def normalise(x: Tensor, weight: Tensor | None, width: int, eps: float) -> Tensor:
    x = x.contiguous()
    out = torch.empty_like(x)
    _forward[(x.numel() // width,)](
        x, None, weight, None, out, eps, RUNS=x.shape[1] // width, **_layout(width)
    )
    return out


def _gradients(
    x: Tensor, weight: Tensor, eps: float, dout: Tensor, dtotal: Tensor | None
) -> tuple[Tensor, Tensor]:
    programs = triton.cdiv(len(x), ROWS_PER_PROGRAM)
    dx, dweights = torch.empty_like(x), weight.new_empty(programs, len(weight))
    dtotal = None if dtotal is None else dtotal.contiguous()
    _backward[(programs,)](
        x, weight, dout.contiguous(), dtotal, dx, dweights, eps, len(x),
        ROWS=ROWS_PER_PROGRAM, **_layout(len(weight)),
    )  # fmt: skip
    return dx, dweights.sum(0)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return normalise(x, weight, len(weight), eps)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        return *_gradients(x, weight, ctx.eps, dout, None), None


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        total, out = torch.empty_like(x), torch.empty_like(x)
        _forward[(len(x),)](x, residual, weight, total, out, eps, RUNS=1, **_layout(len(weight)))
        ctx.save_for_backward(total, weight)
        ctx.set_materialize_grads(False)
        ctx.eps = eps
        return total, out

    @staticmethod
    def backward(ctx: Any, dtotal: Tensor | None, dout: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        total, weight = ctx.saved_tensors
        dx, dweight = _gradients(total, weight, ctx.eps, dout, dtotal)
        return dx, dx, dweight, None


norm = _Norm.apply
add_norm = _AddNorm.apply
