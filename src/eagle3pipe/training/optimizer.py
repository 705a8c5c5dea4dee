"""The optimizer, shared out between ranks.

Every rank holds the working weights and computes whole gradients. Each piece of a parameter has one owner,
which alone keeps its float32 master and its moments, receives its summed gradient, updates it and sends it
back. Checkpoints hold whole tensors, so they do not depend on the number of ranks.
"""

from pathlib import Path
from types import ModuleType

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from eagle3pipe.drafts.step.weights import Parameter, Weights
from eagle3pipe.drafts.tensor_names import HEAD
from eagle3pipe.settings.step import StepSettings
from eagle3pipe.store.checkpoints import WEIGHTS
from eagle3pipe.system import files
from eagle3pipe.system.errors import Refusal
from eagle3pipe.training import muon
from eagle3pipe.training.exchange import Piece, RankExchange, place

MOMENTS = "optimizer.safetensors"


def share_out(parameters: dict[str, Parameter], whole: set[str], ranks: int) -> list[Piece]:
    """Give each piece of the parameters an owner.

    Muon needs `whole` matrices, so the costliest goes to the least busy rank. The rest is cut evenly.
    """
    pieces, load = [], [0] * ranks
    for name in sorted(whole, key=lambda name: (-muon.cost(parameters[name].value.shape), name)):
        parameter, owner = parameters[name], load.index(min(load))
        load[owner] += muon.cost(parameter.value.shape)
        pieces.append(Piece(name, slice(None), owner, parameter.value, parameter.grad, load[owner]))
    for name, parameter in parameters.items():
        if name not in whole:
            length = len(parameter.value)
            size = -(-length // ranks) if parameter.value.ndim == 2 else length
            for owner, low in enumerate(range(0, length, size)):
                rows = slice(low, low + size)
                pieces.append(Piece(name, rows, owner, parameter.value[rows], parameter.grad[rows]))
    return pieces


class Optimizer:
    def __init__(self, weights: Weights, settings: StepSettings, ops: ModuleType) -> None:
        self.parameters = parameters = weights.trained
        self.settings, self.ops = settings, ops
        self.rank, self.ranks = place()
        self.updates = 0
        matrices = {name for name, p in parameters.items() if p.value.ndim == 2} - {HEAD}
        self.by_muon = matrices if settings.optimizer == "muon" else set()
        self.pieces = share_out(parameters, self.by_muon, self.ranks)
        self.exchange = RankExchange(self.pieces, weights.completion_order())
        self.owned = [piece for piece in self.pieces if piece.owner == self.rank]
        for piece in self.owned:
            master = piece.value if piece.value.dtype == torch.float32 else torch.empty_like(piece.grad)
            piece.state = [master, *(torch.zeros_like(piece.grad) for _ in self._moments(piece.name))]

    def _moments(self, name: str) -> list[str]:
        return [f"{name}.momentum"] if name in self.by_muon else [f"{name}.mean", f"{name}.square"]

    def adopt(self, name: str, weights: Tensor) -> None:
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
        self.exchange.spread(lambda piece: self.update_piece(piece, clip, lr))

    def update_piece(self, piece: Piece, clip: float, lr: float) -> None:
        master, *moments = piece.state
        decay = self.settings.weight_decay if master.ndim == 2 else 0.0
        if piece.name in self.by_muon:
            muon.update(piece.value, master, piece.grad, moments[0], clip, lr, decay, self.ops)
        else:
            self.ops.adamw(piece.value, master, piece.grad, moments, clip, lr, decay, self.updates)

    def save(self, folder: Path, resumable: bool = True) -> None:
        """Rank 0 writes. The caller makes the folder atomic."""
        weights = {name: (name, 0) for name in self.parameters}
        moments = {key: (name, i) for name in self.parameters for i, key in enumerate(self._moments(name), 1)}
        metadata = {"format": "pt", "version": str(files.FORMAT), "updates": str(self.updates)}
        for file, keys in [(WEIGHTS, weights)] + [(MOMENTS, moments)] * resumable:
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
        try:
            with safe_open(folder / WEIGHTS, "pt") as weights, safe_open(folder / MOMENTS, "pt") as moments:
                files.check_format(int(moments.metadata()["version"]), folder / MOMENTS)
                for name, parameter in self.parameters.items():
                    for file, key in [(weights, name), *((moments, key) for key in self._moments(name))]:
                        if (shape := file.get_slice(key).get_shape()) != list(parameter.value.shape):
                            raise ValueError(f"{key} has shape {shape}, not {list(parameter.value.shape)}")
                for name in self.parameters:
                    self.adopt(name, weights.get_tensor(name))
                for piece in self.owned:
                    for moment, key in zip(piece.state[1:], self._moments(piece.name), strict=True):
                        moment.copy_(moments.get_slice(key)[piece.rows])
                self.updates = int(moments.metadata()["updates"])
        except (SafetensorError, FileNotFoundError, KeyError, TypeError, ValueError) as error:
            raise Refusal(
                f"The checkpoint {folder} is damaged, or is of another draft or optimizer ({error}).",
                "Restore it, or delete it to go on from the one before.",
            ) from error
