"""Weights laid out for the step, and products whose gradient goes straight into a float32 buffer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn


class Matrix:
    """Weights [out, in] in the working precision, and their float32 gradient if they are trained."""

    def __init__(self, value: Tensor, grad: Tensor | None) -> None:
        self.value = value
        self.grad = grad
        self.filled = False  # whether a product of this step has written the gradient
        self.pending = 0  # products that autograd has yet to go back through
        self.on_complete: Callable[[], None] | None = None

    @property
    def complete(self) -> bool:
        """Whether the gradient holds the share of every product so far."""
        return self.filled and not self.pending

    def finish_backward(self) -> None:
        self.pending -= 1
        if self.on_complete is not None and self.complete:
            self.on_complete()

    def begin_step(self) -> None:
        """The step's first product overwrites the gradient, which saves clearing it."""
        self.filled = False
        self.pending = 0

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
        matrix.pending += 1
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, None, None]:
        kept, ctx.kept = ctx.kept, None  # so that it is freed as soon as it is used
        dx = ctx.matrix.backward(dy, kept) if ctx.needs_input_grad[0] else ctx.matrix.accumulate(dy, kept)
        ctx.matrix.finish_backward()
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
        matrix.pending += 1
        return ops.normalise(x, weight, width, eps) @ matrix.value.T

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        width, eps, matrix, ops = ctx.rest
        product = torch.mm(dy.T, ops.normalise(x, None, width, eps), **_in_float32(x))
        dweight = ops.split_gradient(product, matrix.value, weight, matrix.grad, matrix.filled)
        matrix.filled = True
        matrix.finish_backward()
        return None, dweight, None, None, None, None


@dataclass(frozen=True)
class Parameter:
    """One trained tensor of the model, as views of the tensors that the step uses."""

    value: Tensor
    grad: Tensor


class Weights:
    """Matrices in `dtype`, norms in float32. The optimizer fills in the values of `trained`.

    A subclass lays the model out, and keeps each `Matrix` as an attribute.
    """

    def __init__(self, model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.trained: dict[str, Parameter] = {}
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        self._vectors: list[Tensor] = []

    def stack(self, *modules: str, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
        """One value and one gradient for the weights of modules that have the same input."""
        shapes = [self._shapes[f"{module}.weight"] for module in modules]
        sizes = [shape[0] for shape in shapes]
        value = torch.empty(sum(sizes), *shapes[0][1:], device=self.device, dtype=dtype or self.dtype)
        grad = torch.zeros_like(value, dtype=torch.float32)
        for module, *views in zip(modules, value.split(sizes), grad.split(sizes), strict=True):
            self.trained[f"{module}.weight"] = Parameter(*views)
        return value, grad

    def vector(self, *modules: str) -> Tensor:
        """A norm's weight, whose gradient autograd adds up."""
        value, grad = self.stack(*modules, dtype=torch.float32)
        leaf = value.detach().requires_grad_()
        leaf.grad = grad
        self._vectors.append(grad)
        return leaf

    def begin_step(self) -> None:
        for matrix in self._matrices():
            matrix.begin_step()
        for grad in self._vectors:
            grad.zero_()

    def end_step(self) -> None:
        for matrix in self._matrices():
            matrix.end_step()

    @contextmanager
    def reporting(self, tell: Callable[[set[str]], None]) -> Iterator[None]:
        """Around a backward pass: tells which matrices have their whole gradient, whenever those grow."""

        def report() -> None:
            tell({name for name, parts in self._parts.items() if all(part.complete for part in parts)})

        report()  # the head's backward pass is over already
        for matrix in self._matrices():
            matrix.on_complete = report
        try:
            yield
        finally:
            for matrix in self._matrices():
                matrix.on_complete = None

    @cached_property
    def _parts(self) -> dict[str, list[Matrix]]:
        """Of each trained matrix, those that write to the stack that holds its gradient."""

        def stack_of(grad: Tensor | None) -> int | None:
            return None if grad is None else grad.untyped_storage().data_ptr()

        return {
            name: [matrix for matrix in self._matrices() if stack_of(matrix.grad) == stack_of(parameter.grad)]
            for name, parameter in self.trained.items()
            if parameter.grad.ndim == 2
        }

    def _matrices(self) -> list[Matrix]:
        return [member for member in vars(self).values() if isinstance(member, Matrix)]
