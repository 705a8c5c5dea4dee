"""Products with a weight matrix, whose gradient goes straight into a float32 buffer."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor


class Matrix:
    """Weights [out, in] in the working precision, and their float32 gradient if they are trained."""

    def __init__(self, value: Tensor, grad: Tensor | None) -> None:
        self.value, self.grad = value, grad
        self.filled = False
        self.awaited = 0  # products that autograd has yet to go back through
        self.on_complete: Callable[[], None] | None = None

    @property
    def complete(self) -> bool:
        """Whether the gradient holds the share of every product so far."""
        return self.filled and not self.awaited

    def went_back(self) -> None:
        self.awaited -= 1
        if self.on_complete is not None and self.complete:
            self.on_complete()

    def begin_step(self) -> None:
        """The step's first product overwrites the gradient, which saves clearing it."""
        self.filled, self.awaited = False, 0

    def end_step(self) -> None:
        if self.grad is not None and not self.filled:
            self.grad.zero_()

    def forward(self, x: Tensor) -> tuple[Tensor, Any]:
        """The product, and what `backward` needs of `x`."""
        return x @ self.value.T, x

    def backward(self, dy: Tensor, kept: Any) -> Tensor:
        """Add to the weights' gradient, and return the input's."""
        self.accumulate(dy, kept)
        return dy @ self.value

    def accumulate(self, dy: Tensor, x: Tensor) -> None:
        if self.grad is not None:
            torch.addmm(self.grad, dy.T, x, beta=int(self.filled), out=self.grad, **_in_float32(x))
            self.filled = True


def _in_float32(x: Tensor) -> dict[str, Any]:
    return {} if x.dtype == torch.float32 else {"out_dtype": torch.float32}


def linear(x: Tensor, matrix: Matrix) -> Tensor:
    if not torch.is_grad_enabled():
        return x @ matrix.value.T
    # Autograd does not know the matrix, and would skip its gradient if the input needed none.
    return _Linear.apply(x, matrix, torch.empty(0, requires_grad=True))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Matrix, _anchor: Tensor) -> Tensor:
        y, ctx.kept = matrix.forward(x)
        ctx.matrix = matrix
        matrix.awaited += 1
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, None, None]:
        kept, ctx.kept = ctx.kept, None
        dx = ctx.matrix.backward(dy, kept) if ctx.needs_input_grad[0] else ctx.matrix.accumulate(dy, kept)
        ctx.matrix.went_back()
        return dx, None, None


def normed_linear(
    x: Tensor, weight: Tensor, width: int, eps: float, matrix: Matrix, ops: ModuleType
) -> Tensor:
    """RMS norm of each `width` columns of a frozen input, then the product.

    The norm's weight scales the matrix's columns, so both gradients follow from one product, not two.
    """
    return _NormedLinear.apply(x, weight, width, eps, matrix, ops)


class _NormedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, width: int, eps: float, matrix: Matrix, ops: ModuleType
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.rest = width, eps, matrix, ops
        matrix.awaited += 1
        return ops.normalise(x, weight, width, eps) @ matrix.value.T

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (width, eps, matrix, ops) = ctx.saved_tensors, ctx.rest
        product = torch.mm(dy.T, ops.normalise(x, None, width, eps), **_in_float32(x))
        dweight = ops.unfold(product, matrix.value, weight, matrix.grad, matrix.filled)
        matrix.filled = True
        matrix.went_back()
        return None, dweight, None, None, None, None
