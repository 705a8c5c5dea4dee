"""The optimizer, shared out between ranks.

Every rank holds the working weights and computes whole gradients. Each piece of a parameter has one owner,
which alone keeps its float32 master and its moments, receives its summed gradient, updates it and sends it
back. Checkpoints hold whole tensors, so they do not depend on the number of ranks.
"""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from eagle3pipe.drafts.eagle3.shape import HEAD
from eagle3pipe.drafts.ops.weights import Parameter
from eagle3pipe.settings.train import StepSettings
from eagle3pipe.store.checkpoints import WEIGHTS
from eagle3pipe.system import files
from eagle3pipe.system.errors import Refusal

MOMENTS = "optimizer.safetensors"

MUON_MOMENTUM = 0.95
ITERATIONS = 5  # of Newton-Schulz
QUINTIC = (3.4445, -4.7750, 2.0315)
BANDS = 8
NARROWEST_BAND = 512  # below which a product no longer fills a GPU


def muon_cost(shape: torch.Size) -> int:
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
        left, right = (x, factor) if tall else (factor, x)
        x = torch.addmm(x, left, right, beta=a, alpha=b)
    return x


def muon(
    value: Tensor,
    master: Tensor,
    grad: Tensor,
    momentum: Tensor,
    clip: float,
    lr: float,
    decay: float,
    ops: ModuleType,
) -> None:
    """Update `master` and `momentum`, and copy to `value`. `grad` is used up.

    It is the update of `torch.optim.Muon` with `match_rms_adamw`: momentum, made orthogonal.
    """
    direction = orthogonalise(ops.nesterov(grad, momentum, clip, MUON_MOMENTUM, value.dtype), ops)
    ops.descend(value, master, direction, 1.0 - lr * decay, lr * 0.2 * math.sqrt(max(master.shape)))


@dataclass
class Piece:
    """Rows of one parameter. `state` is the owner's: the master, then the moments."""

    name: str
    rows: slice
    owner: int
    value: Tensor
    grad: Tensor
    due: int = 0  # the owner's work, up to the end of this piece's update
    state: list[Tensor] = field(default_factory=list)


def assign_owners(parameters: dict[str, Parameter], whole: set[str], ranks: int) -> list[Piece]:
    """Give each piece of the parameters an owner.

    Muon needs `whole` matrices, so the costliest goes to the least busy rank. The rest is cut evenly.
    """
    pieces = []
    load = [0] * ranks
    for name in sorted(whole, key=lambda name: (-muon_cost(parameters[name].value.shape), name)):
        parameter = parameters[name]
        owner = load.index(min(load))
        load[owner] += muon_cost(parameter.value.shape)
        pieces.append(Piece(name, slice(None), owner, parameter.value, parameter.grad, load[owner]))
    for name, parameter in parameters.items():
        if name not in whole:
            length = len(parameter.value)
            size = math.ceil(length / ranks) if parameter.value.ndim == 2 else length
            for owner, low in enumerate(range(0, length, size)):
                rows = slice(low, low + size)
                pieces.append(Piece(name, rows, owner, parameter.value[rows], parameter.grad[rows]))
    return pieces


def rank_and_count() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


class RankExchange:
    """What the ranks send each other in a step: gradients to their owners, and the new weights back.

    Collectives are matched by their order alone, so that order is fixed beforehand. Only the moment at which
    a rank starts one depends on its batches. `order` has every parameter's name, best in the order in which
    their gradients are complete.
    """

    def __init__(self, pieces: list[Piece], order: Sequence[str]) -> None:
        self.rank, self.ranks = rank_and_count()
        self._by_gradient = sorted(pieces, key=lambda piece: order.index(piece.name))
        self._by_update = sorted(pieces, key=lambda piece: piece.due)
        self._sent: list[tuple[Piece, Tensor, Any]] = []  # each with its handle

    def send(self, complete: Container[str]) -> None:
        """Start to sum the gradients whose turn it is, as far as they are complete."""
        if self.ranks == 1:
            return
        for piece in self._by_gradient[len(self._sent) :]:
            if piece.name not in complete:
                return
            sent = self.to_send(piece)
            self._sent.append((piece, sent, dist.reduce(sent, piece.owner, async_op=True)))

    def to_send(self, piece: Piece) -> Tensor:
        """The gradient in the working precision. The products that made it were rounded as much."""
        return piece.grad.to(piece.value.dtype)

    def collect(self) -> None:
        """Send the remaining gradients. Each owner then has the sum over all ranks."""
        self.send({piece.name for piece in self._by_gradient})
        for piece, summed, work in self._sent:
            work.wait()
            if piece.owner == self.rank:
                piece.grad.copy_(summed)
        self._sent.clear()

    def update_and_broadcast(self, update: Callable[[Piece], None]) -> None:
        """Owners update their pieces. Those that are done first travel while the others are worked on."""
        sent: list[Any] = []
        for piece in self._by_update:
            if piece.owner == self.rank:
                update(piece)
            if self.ranks > 1:
                sent.append(dist.broadcast(piece.value, piece.owner, async_op=True))
        for work in sent:
            work.wait()


class Optimizer:
    def __init__(
        self, parameters: dict[str, Parameter], order: list[str], settings: StepSettings, ops: ModuleType
    ) -> None:
        self.parameters = parameters
        self.settings = settings
        self.ops = ops
        self.rank, self.ranks = rank_and_count()
        self.updates = 0
        matrices = {name for name, p in parameters.items() if p.value.ndim == 2} - {HEAD}
        self.by_muon = matrices if settings.optimizer == "muon" else set()
        self.pieces = assign_owners(parameters, self.by_muon, self.ranks)
        self.exchange = RankExchange(self.pieces, order)
        self.owned = [piece for piece in self.pieces if piece.owner == self.rank]
        for piece in self.owned:
            master = piece.value if piece.value.dtype == torch.float32 else torch.empty_like(piece.grad)
            piece.state = [master, *(torch.zeros_like(piece.grad) for _ in self._moments(piece.name))]

    def _moments(self, name: str) -> list[str]:
        return [f"{name}.momentum"] if name in self.by_muon else [f"{name}.mean", f"{name}.square"]

    def set_weights(self, name: str, weights: Tensor) -> None:
        """Set a parameter to rank 0's `weights`."""
        weights = weights.detach().to(self.parameters[name].grad, copy=True).contiguous()
        if self.ranks > 1:
            dist.broadcast(weights, 0)
        self.parameters[name].value.copy_(weights)
        for piece in self.owned:
            if piece.name == name:
                piece.state[0].copy_(weights[piece.rows])

    def collect(self) -> Tensor:
        """Sum the gradients on their owners. Returns this rank's share of their squared norm."""
        self.exchange.collect()
        norm = torch.nn.utils.get_total_norm([piece.grad for piece in self.owned])
        return norm.square().to(self.pieces[0].grad.device)

    def update(self, lr: float, grad_norm: float) -> None:
        self.updates += 1
        clip = min(1.0, self.settings.max_grad_norm / (grad_norm + 1e-6))
        self.exchange.update_and_broadcast(lambda piece: self.update_piece(piece, clip, lr))

    def update_piece(self, piece: Piece, clip: float, lr: float) -> None:
        master, *moments = piece.state
        decay = self.settings.weight_decay if master.ndim == 2 else 0.0
        if piece.name in self.by_muon:
            muon(piece.value, master, piece.grad, moments[0], clip, lr, decay, self.ops)
        else:
            self.ops.adamw(piece.value, master, piece.grad, moments, clip, lr, decay, self.updates)

    def save(self, folder: Path, resumable: bool = True) -> None:
        """Write the float32 weights, and the moments if `resumable`.

        All ranks must call it, and rank 0 writes. The caller makes the folder atomic.
        """
        # For each file, its keys: their parameter, and their index in a piece's `state`.
        contents = {WEIGHTS: {name: (name, 0) for name in self.parameters}}
        if resumable:
            contents[MOMENTS] = {
                key: (name, i) for name in self.parameters for i, key in enumerate(self._moments(name), 1)
            }
        metadata = {"format": "pt", "version": str(files.FORMAT), "updates": str(self.updates)}
        for file, keys in contents.items():
            tensors = {key: self._gather(*source) for key, source in keys.items()}
            if self.rank == 0:
                save_file(tensors, folder / file, metadata)
            del tensors
        if self.ranks > 1:
            dist.barrier()

    def _gather(self, name: str, index: int) -> Tensor:
        """One tensor of a parameter's state, whole, on rank 0's CPU. Other ranks get an empty one."""
        whole = torch.empty(self.parameters[name].value.shape if self.rank == 0 else (0,))
        for piece in self.pieces:
            if piece.name == name:
                # Between steps the gradient's buffer is free.
                part = piece.state[index] if piece.state else piece.grad
                if piece.owner != 0:
                    dist.broadcast(part, piece.owner)
                if self.rank == 0:
                    whole[piece.rows].copy_(part)
        return whole

    def load(self, folder: Path) -> None:
        """Go on from what `save` wrote, on any number of ranks."""
        try:
            with safe_open(folder / WEIGHTS, "pt") as weights, safe_open(folder / MOMENTS, "pt") as moments:
                files.check_format(int(moments.metadata()["version"]), folder / MOMENTS)
                for name, parameter in self.parameters.items():
                    for file, key in [(weights, name), *((moments, key) for key in self._moments(name))]:
                        shape = file.get_slice(key).get_shape()
                        if shape != list(parameter.value.shape):
                            raise ValueError(f"{key} has shape {shape}, not {list(parameter.value.shape)}")
                for name in self.parameters:
                    self.set_weights(name, weights.get_tensor(name))
                for piece in self.owned:
                    for moment, key in zip(piece.state[1:], self._moments(piece.name), strict=True):
                        moment.copy_(moments.get_slice(key)[piece.rows])
                self.updates = int(moments.metadata()["updates"])
        except (SafetensorError, FileNotFoundError, KeyError, TypeError, ValueError) as error:
            raise Refusal(
                f"The checkpoint {folder} is damaged, or is of another draft or optimizer ({error}).",
                "Restore it, or delete it to go on from the one before.",
            ) from error
