"""Everything between a packed batch and updated weights."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from speculators.losses import resolve_loss_config
from torch import Tensor

from eagle3pipe.settings.step import StepSettings


@dataclass(frozen=True)
class Batch:
    """One packed row on the CPU, its documents already shifted, without padding."""

    states: Tensor  # [T, 3H] bf16
    last_states: Tensor  # [T, H] bf16, before the norm
    input_ids: Tensor  # [T] int64
    loss_mask: Tensor  # [T] bool
    lengths: list[int]  # of the documents


@dataclass(frozen=True)
class StepResult:
    loss: float
    loss_by_position: list[float]
    accuracy_by_position: list[float]
    grad_norm: float
    skipped: bool


class Learner:
    def __init__(self, model: Any, settings: StepSettings, device: torch.device | None = None) -> None:
        self.model, self.settings = model.float(), settings
        self.trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.optimizer = torch.optim.AdamW(self.trained.values(), weight_decay=settings.weight_decay)

    def _run(self, batches: list[Batch], train: bool) -> Tensor:
        steps = self.settings.ttt_steps
        documents = [
            parts
            for b in batches
            for parts in zip(
                *(t.split(b.lengths) for t in (b.states, b.last_states, b.input_ids, b.loss_mask)),
                strict=True,
            )
        ]
        counts = torch.tensor([sum(int(d[3][k:].sum()) for d in documents) for k in range(steps)]).float()
        sums = torch.zeros(2, steps)
        if dist.is_initialized():
            dist.all_reduce(counts)
        counts = counts.clamp(min=1)
        for states, last, ids, mask in documents:
            seen: list[Tensor] = []

            def term(logits: Tensor, targets: Tensor, seen: list[Tensor] = seen) -> Tensor:
                seen.append(
                    resolve_loss_config(self.settings.loss, "eager")[self.settings.loss][0](logits, targets)
                )
                return seen[-1]

            with torch.set_grad_enabled(train):
                _, _, metrics = self.model(
                    hidden_states=states.float()[None], input_ids=ids[None], loss_mask=mask[None],
                    document_ids=torch.zeros_like(ids)[None], verifier_last_hidden_states=last.float()[None],
                    ttt_steps=min(steps, len(ids)), loss_config={"term": (term, 1.0)},
                )  # fmt: skip
                losses = [(value[0] * mask[k:]).sum() / counts[k] for k, value in enumerate(seen)]
                if train:
                    torch.stack(
                        [v * self.settings.ttt_decay**k for k, v in enumerate(losses)]
                    ).sum().backward()
            for k, value in enumerate(losses):
                sums[0, k] += value.detach()
                sums[1, k] += metrics[f"full_acc_{k}_sum"] / counts[k]
        if dist.is_initialized():
            dist.all_reduce(sums)
        return sums

    def _result(self, sums: Tensor, norm: float, skipped: bool) -> StepResult:
        losses, accuracies = sums.tolist()
        loss = sum(value * self.settings.ttt_decay**k for k, value in enumerate(losses))
        return StepResult(loss, losses, accuracies, norm, skipped)

    def step(self, batches: list[Batch], lr: float) -> StepResult:
        for p in self.trained.values():
            p.grad = torch.zeros_like(p)
        sums = self._run(batches, train=True)
        for p in self.trained.values() if dist.is_initialized() else []:
            dist.all_reduce(p.grad)
        norm = torch.nn.utils.clip_grad_norm_(self.trained.values(), self.settings.max_grad_norm)
        if norm.isfinite():
            self.optimizer.param_groups[0]["lr"] = lr
            self.optimizer.step()
        return self._result(sums, norm.item(), not norm.isfinite())

    def measure(self, batches: Iterable[Batch]) -> StepResult:
        return self._result(self._run(list(batches), train=False), 0.0, False)

    def save(self, folder: Path) -> None:
        if not dist.is_initialized() or dist.get_rank() == 0:
            save_file({name: p.detach() for name, p in self.trained.items()}, folder / "weights.safetensors")
            state = self.optimizer.state_dict()["state"]
            flat = {f"{i}.{key}": value for i, entry in state.items() for key, value in entry.items()}
            save_file(flat, folder / "optimizer.safetensors")
        if dist.is_initialized():
            dist.barrier()

    def load(self, folder: Path) -> None:
        self.model.load_state_dict(load_file(folder / "weights.safetensors"), strict=False)
        for key, value in load_file(folder / "optimizer.safetensors").items():
            index, name = key.split(".")
            self.optimizer.state[list(self.trained.values())[int(index)]][name] = value.clone()
