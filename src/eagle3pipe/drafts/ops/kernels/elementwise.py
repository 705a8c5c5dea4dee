"""SwiGLU and RoPE."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

COLUMNS = 2048
HEADS_PER_PROGRAM = 16


@triton.jit
def _swiglu(
    GateUp: tl.tensor, Out: tl.tensor,
    WIDTH: tl.constexpr, BACKWARD: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Backward, `Out` holds its own gradient and `GateUp` is overwritten with its own."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    Gate, inside = GateUp + row * 2 * WIDTH + columns, columns < WIDTH
    gate = tl.load(Gate, inside).to(tl.float32)
    up = tl.load(Gate + WIDTH, inside).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    if BACKWARD:
        dout = tl.load(Out + row * WIDTH + columns, inside).to(tl.float32)
        tl.store(Gate, dout * up * sigmoid * (1 + gate * (1 - sigmoid)), inside)
        tl.store(Gate + WIDTH, dout * gate * sigmoid, inside)
    else:
        tl.store(Out + row * WIDTH + columns, gate * sigmoid * up, inside)


def _run_swiglu(gate_up: Tensor, out: Tensor, backward: bool) -> None:
    rows, width = out.shape
    _swiglu[(rows, triton.cdiv(width, COLUMNS))](gate_up, out, width, backward, COLUMNS, num_warps=8)


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
        _run_swiglu(gate_up, out, backward=False)
        ctx.save_for_backward(gate_up)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> Tensor:
        gate_up = ctx.saved_tensors[0].detach()
        _run_swiglu(gate_up, dout.contiguous(), backward=True)
        return gate_up


@triton.jit
def _rotate(
    X: tl.tensor, Other: tl.tensor, Angles: tl.tensor, Out: tl.tensor,
    HEADS: tl.constexpr, ROTATED: tl.constexpr, HALF: tl.constexpr, SIGN: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    column = tl.arange(0, BLOCK_HALF)[None, :]
    at, inside = (row * HEADS + head) * 2 * HALF + column, (head < HEADS) & (column < HALF)
    a = tl.load(X + at, inside).to(tl.float32)
    b = tl.load(X + at + HALF, inside).to(tl.float32)
    if Other is not None:
        a += tl.load(Other + at, inside).to(tl.float32)
        b += tl.load(Other + at + HALF, inside).to(tl.float32)
    Cos, turned = Angles + row * 2 * HALF + column + 0 * head, inside & (head < ROTATED)
    cos, sin = tl.load(Cos, turned, 1.0), SIGN * tl.load(Cos + HALF, turned, 0.0)
    tl.store(Out + at, a * cos - b * sin, inside)
    tl.store(Out + at + HALF, b * cos + a * sin, inside)


def _run_rotate(x: Tensor, other: Tensor | None, angles: Tensor, rotated: int, sign: int) -> Tensor:
    out, half = torch.empty_like(x), angles.shape[1] // 2
    heads = x.shape[1] // (2 * half)
    _rotate[(len(x), triton.cdiv(heads, HEADS_PER_PROGRAM))](
        x, other, angles, out, heads, rotated, half, sign, HEADS_PER_PROGRAM, triton.next_power_of_2(half)
    )
    return out


class _AddRotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, other: Tensor | None, angles: Tensor, rotated: int) -> Tensor:
        ctx.angles, ctx.rotated, ctx.added = angles, rotated, other is not None
        return _run_rotate(x, other, angles, rotated, 1)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        dx = _run_rotate(dout.contiguous(), None, ctx.angles, ctx.rotated, -1)
        return dx, dx if ctx.added else None, None, None


def add_rotate(x: Tensor, other: Tensor | None, angles: Tensor, rotated: int) -> Tensor:
    return _AddRotate.apply(x, other, angles, rotated).unflatten(1, (-1, angles.shape[1]))


swiglu = _Swiglu.apply
