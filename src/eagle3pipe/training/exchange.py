"""What the ranks send each other in a step: gradients to their owners, and the new weights back.

Collectives are matched by their order alone, so that order is fixed beforehand. Only the moment at which a
rank starts one depends on its batches.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch import Tensor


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


class RankExchange:
    """`order` has every parameter's name, best in the order in which their gradients are complete."""

    def __init__(self, pieces: list[Piece], order: Sequence[str]) -> None:
        self.rank, self.ranks = place()
        self._by_gradient = sorted(pieces, key=lambda piece: order.index(piece.name))
        self._by_update = sorted(pieces, key=lambda piece: piece.due)
        self._sent: list[tuple[Piece, Tensor, Any]] = []  # each with its handle

    def send(self, complete: Container[str]) -> None:
        """Start to sum the gradients whose turn it is, as far as they are complete."""
        for piece in self._by_gradient[len(self._sent) :] if self.ranks > 1 else []:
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

    def spread(self, update: Callable[[Piece], None]) -> None:
        """Owners update their pieces. Those that are done first travel while the others are worked on."""
        sent: list[Any] = []
        for piece in self._by_update:
            if piece.owner == self.rank:
                update(piece)
            if self.ranks > 1:
                sent.append(dist.broadcast(piece.value, piece.owner, async_op=True))
        for work in sent:
            work.wait()


def place() -> tuple[int, int]:
    """This rank, and how many there are."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
