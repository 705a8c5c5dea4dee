"""A model's weights, laid out for the step. A kind of draft chooses the layout and adds the forward pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from eagle3pipe.drafts.step.batch import Rows
from eagle3pipe.drafts.step.matrix import Matrix
from eagle3pipe.drafts.tensor_names import EMBEDDING, HEAD


@dataclass(frozen=True)
class Parameter:
    """One trained tensor of the model, as views of the tensors that the step uses."""

    value: Tensor
    grad: Tensor


class Weights(ABC):
    """Matrices in `dtype`, norms in float32. The optimizer fills in the values of `trained`.

    `matrix` is the class for those that read the draft's own activations, which may work in FP8.
    """

    eps: float  # of the norms
    target_norm: Tensor
    target_head: Tensor
    head: Matrix

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype, matrix: type[Matrix]) -> None:
        self.device, self.dtype, self.matrix = device, dtype, matrix
        self.embedding = model.get_parameter(EMBEDDING).detach().to(device, dtype)
        self.trained: dict[str, Parameter] = {}
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        self._vectors: list[Tensor] = []

    @abstractmethod
    def unroll(
        self, ops: ModuleType, states: Tensor, input_ids: Tensor, rows: Rows, longest: int
    ) -> list[Tensor]:
        """The head's input [R, H] at each draft position. No document has more than `longest` tokens."""

    @abstractmethod
    def completion_order(self) -> list[str]:
        """All of `trained`, as the backward pass completes their gradients. Another order only costs time."""

    def stack(self, *modules: str, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
        """One value and one gradient for the weights of modules that have the same input."""
        shapes = [self._shapes[f"{module}.weight"] for module in modules]
        sizes = [shape[0] for shape in shapes]
        value = torch.empty(sum(sizes), *shapes[0][1:], device=self.device, dtype=dtype or self.dtype)
        grad = torch.zeros_like(value, dtype=torch.float32)
        for module, *views in zip(modules, value.split(sizes), grad.split(sizes), strict=True):
            self.trained[f"{module}.weight"] = Parameter(*views)
        return value, grad

    def halves(self, *modules: str) -> tuple[Matrix, Matrix]:
        """The columns that read the token's embedding, and those that read the state."""
        values, grads = (tensor.chunk(2, 1) for tensor in self.stack(*modules))
        return Matrix(values[0], grads[0]), self.matrix(values[1], grads[1])

    def vector(self, *modules: str) -> Tensor:
        """A norm's weight, whose gradient autograd adds up."""
        value, grad = self.stack(*modules, dtype=torch.float32)
        leaf = value.detach().requires_grad_()
        leaf.grad = grad
        self._vectors.append(grad)
        return leaf

    def add_heads(self, head: Tensor, target_norm: Tensor, target_head: Tensor) -> None:
        self.target_norm = target_norm.detach().to(self.device, torch.float32)
        self.target_head = target_head.detach().to(self.device, self.dtype)
        if head.requires_grad:
            self.head = self.matrix(*self.stack(HEAD.removesuffix(".weight")))
        else:
            head = head.detach().to(self.device, self.dtype)
            self.head = self.matrix(self.target_head if torch.equal(head, self.target_head) else head, None)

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
