"""RMS norm, of frozen inputs and of the residual stream."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

ROWS_PER_PROGRAM = 8


@triton.jit
def _norm(
    X: tl.tensor, Update: tl.tensor, Weight: tl.tensor, Total: tl.tensor, Exact: tl.tensor, Out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr, RUNS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    run, columns = tl.program_id(0), tl.arange(0, BLOCK)
    at, inside = run.to(tl.int64) * WIDTH + columns, columns < WIDTH
    x = tl.load(X + at, inside, 0.0).to(tl.float32)
    if Update is not None:
        x += tl.load(Update + at, inside, 0.0).to(tl.float32)
        tl.store(Total + at, x, inside)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    if Weight is not None:
        x *= tl.load(Weight + run % RUNS * WIDTH + columns, inside, 0.0)
    if Exact is not None:
        tl.store(Exact + at, x, inside)
    tl.store(Out + at, x, inside)


@triton.jit(do_not_specialize=["count"])
def _norm_backward(
    Total: tl.tensor, Weight: tl.tensor, DOut: tl.tensor, DExact: tl.tensor, DTotal: tl.tensor,
    DStream: tl.tensor, DUpdate: tl.tensor, DWeights: tl.tensor, eps: tl.tensor, count: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    program, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    weight = tl.load(Weight + columns, columns < WIDTH, 0.0)
    dweight = tl.zeros([BLOCK], tl.float32)
    for i in range(ROWS):
        row = program * ROWS + i
        at, inside = row * WIDTH + columns, (columns < WIDTH) & (row < count)
        x = tl.load(Total + at, inside, 0.0).to(tl.float32)
        dout = tl.load(DOut + at, inside, 0.0).to(tl.float32)
        if DExact is not None:
            dout += tl.load(DExact + at, inside, 0.0)
        dx = tl.zeros([BLOCK], tl.float32)
        if DTotal is not None:
            dx = tl.load(DTotal + at, inside, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
        unit, dunit = x * scale, dout * weight
        dweight += dout * unit
        dx += (dunit - unit * (tl.sum(dunit * unit) / WIDTH)) * scale
        tl.store(DStream + at, dx, inside)
        if DUpdate is not None:
            tl.store(DUpdate + at, dx, inside)
    tl.store(DWeights + program * WIDTH + columns, dweight, columns < WIDTH)


def _layout(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 512, 1), 32)}


def normalise(x: Tensor, weight: Tensor | None, width: int, eps: float) -> Tensor:
    x = x.contiguous()
    out, runs = torch.empty_like(x), x.shape[1] // width
    _norm[(len(x) * runs,)](x, None, weight, None, None, out, eps, RUNS=runs, **_layout(width))
    return out


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        stream: Tensor,
        update: Tensor | None,
        weight: Tensor,
        eps: float,
        dtype: torch.dtype,
        carry_norm: bool,
    ) -> tuple[Tensor, Tensor]:
        total = stream if update is None else torch.empty_like(stream, dtype=torch.float32)
        exact = torch.empty_like(stream, dtype=torch.float32) if carry_norm else None
        out = torch.empty_like(stream, dtype=dtype)
        _norm[(len(out),)](stream, update, weight, total, exact, out, eps, RUNS=1, **_layout(len(weight)))
        ctx.save_for_backward(total, weight)
        ctx.set_materialize_grads(False)
        ctx.rest = eps, carry_norm, stream.dtype, update is not None
        return total if exact is None else exact, out

    @staticmethod
    def backward(ctx: Any, dcarried: Tensor | None, dout: Tensor) -> tuple[Tensor | None, ...]:
        total, weight = ctx.saved_tensors
        eps, carry_norm, stream_dtype, updated = ctx.rest
        programs = triton.cdiv(len(total), ROWS_PER_PROGRAM)
        dout = dout.contiguous()
        dcarried = None if dcarried is None else dcarried.contiguous()
        dexact, dtotal = (dcarried, None) if carry_norm else (None, dcarried)
        dstream = torch.empty_like(total, dtype=stream_dtype)
        dupdate = torch.empty_like(dout) if updated else None
        dweights = weight.new_empty(programs, len(weight))
        _norm_backward[(programs,)](
            total, weight, dout, dexact, dtotal, dstream, dupdate, dweights, eps, len(total),
            ROWS=ROWS_PER_PROGRAM, **_layout(len(weight)),
        )  # fmt: skip
        return dstream, dupdate, dweights.sum(0), None, None, None


add_norm = _AddNorm.apply
