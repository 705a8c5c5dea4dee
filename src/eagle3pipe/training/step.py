"""Everything between a packed batch and updated weights."""

import math
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from types import ModuleType

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from eagle3pipe.drafts.eagle3.batch import Batch, Upload, find_rows
from eagle3pipe.drafts.eagle3.model import DraftModel
from eagle3pipe.drafts.ops import plain
from eagle3pipe.drafts.ops.weights import Matrix
from eagle3pipe.settings.train import StepSettings
from eagle3pipe.system.errors import Refusal
from eagle3pipe.training.optimizer import Optimizer

COUNT_EPS = 1e-5  # as in speculators: a draft position may have no scored token


@dataclass(frozen=True)
class StepResult:
    """Means over the scored tokens of all ranks."""

    loss: float
    loss_by_position: list[float]  # before `ttt_decay`
    accuracy_by_position: list[float]  # of the best token, each position on its own: not an acceptance rate
    grad_norm: float  # before clipping
    skipped: bool  # nothing was updated: the loss or gradient was not finite, or no token was supervised


class TrainStep:
    """Trains a copy of a draft's model, on all ranks if torch.distributed is initialised.

    It starts from rank 0's weights. `model` is not updated: `optimizer.save` writes the trained weights.
    A GPU works in bf16 with Triton kernels, anything else in float32 with plain torch.
    """

    def __init__(self, model: DraftModel, settings: StepSettings, device: torch.device | None = None) -> None:
        self.settings = settings
        self.device = torch.device(device or next(model.parameters()).device)
        capability = torch.cuda.get_device_capability(self.device) if self.device.type == "cuda" else (0, 0)
        if settings.fp8 and capability < (8, 9):
            raise Refusal("train.fp8 needs a GPU of compute capability 8.9 or later.", "Set train.fp8=false.")
        self.ops: ModuleType = plain
        dtype = torch.float32
        matrix = Matrix
        if capability >= (8, 0):
            # Triton does not come with torch's CPU builds.
            from eagle3pipe.drafts.ops import kernels

            self.ops = kernels
            dtype = torch.bfloat16
            matrix = kernels.Fp8Matrix if settings.fp8 else Matrix
        self.weights = model.fast_weights(self.device, dtype, matrix)
        self.optimizer = Optimizer(self.weights.trained, self.weights.completion_order(), settings, self.ops)
        for name in self.weights.trained:
            self.optimizer.set_weights(name, model.get_parameter(name))
        self._decay = settings.ttt_decay ** torch.arange(settings.ttt_steps, device=self.device)
        self._stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        self._ahead: Upload | None = None  # of the next batch, begun early

    def step(self, batches: Sequence[Batch], lr: float, upcoming: Batch | None = None) -> StepResult:
        """One update from this rank's micro-batches, which may be none.

        `upcoming` is the next step's first batch, if known: it is copied to the GPU meanwhile.
        """
        result = self.backward(batches, upcoming)
        if not result.skipped:
            self.optimizer.update(lr, result.grad_norm)
        return result

    def backward(self, batches: Sequence[Batch], upcoming: Batch | None = None) -> StepResult:
        """Leave the gradients of the mean loss with their owners. Waits for the device only at the end."""
        counts = torch.zeros(self.settings.ttt_steps, dtype=torch.int64)
        for batch in batches:
            counts += find_rows(batch, self.settings.ttt_steps).scored.sum(1)
        counts = self._sum_over_ranks(counts.to(self.device, non_blocking=True))
        shares = self._decay / (counts + COUNT_EPS)
        sums = torch.zeros(2, self.settings.ttt_steps, device=self.device)
        self.weights.begin_step()
        for i, batch in enumerate(batches):
            upload = self._ahead if self._ahead and self._ahead.batch is batch else self._upload(batch)
            self._ahead = None
            last = i + 1 == len(batches)
            sums += self._run(upload, shares, last)
            following = upcoming if last else batches[i + 1]
            if following is not None:
                self._ahead = self._upload(following)
        self.weights.end_step()
        totals = self._sum_over_ranks(torch.cat([sums.flatten(), self.optimizer.collect()[None]]))
        return self._result(totals[:-1].view_as(sums), counts, math.sqrt(totals[-1].item()))

    @torch.no_grad()
    def measure(self, batches: Iterable[Batch]) -> StepResult:
        """Loss and accuracy over all ranks' batches, without noise and without FP8."""
        counts = torch.zeros(self.settings.ttt_steps, dtype=torch.int64)
        sums = torch.zeros(2, self.settings.ttt_steps, device=self.device)
        for batch in batches:
            counts += find_rows(batch, self.settings.ttt_steps).scored.sum(1)
            sums += self._run(self._upload(batch), None)
            if self._stream is not None:
                torch.cuda.synchronize(self.device)  # else the copies of all batches would pile up there
        return self._result(self._sum_over_ranks(sums), self._sum_over_ranks(counts.to(self.device)), 0.0)

    @torch.no_grad()
    def propose(self, batch: Batch) -> Tensor:
        """[T, steps] rows of the head, on the CPU: the draft after each supervised token."""
        upload = self._upload(batch)
        proposals = torch.zeros(len(batch.input_ids), self.settings.ttt_steps, dtype=torch.int64)
        if len(upload.rows.at):
            upload.wait()
            states = upload.states.to(self.weights.dtype)
            outputs = self.weights.unroll(self.ops, states, upload.input_ids, upload.rows, max(batch.lengths))
            best = [self.weights.best_rows(output) for output in outputs]
            proposals[upload.rows.at.cpu()] = torch.stack(best, 1).cpu()
        return proposals

    def _upload(self, batch: Batch) -> Upload:
        return Upload(batch, self.settings.ttt_steps, self.device, self._stream)

    def _run(self, upload: Upload, shares: Tensor | None, last: bool = False) -> Tensor:
        """Sums of losses and hits [2, steps]. With `shares`, the backward pass too.

        During that of a step's `last` batch, each gradient leaves for its owner as soon as it is complete.
        """
        weights = self.weights
        rows = upload.rows
        if not len(rows.at):
            return torch.zeros(2, self.settings.ttt_steps, device=self.device)
        upload.wait()
        states = upload.states.to(weights.dtype)
        if shares is not None and self.settings.input_noise:
            states = self._noise(states, upload.batch).add_(states)
        outputs = weights.unroll(self.ops, states, upload.input_ids, rows, max(upload.batch.lengths))
        hybrid = self.settings.loss == "lk_hybrid"
        sums, gradients = weights.score(self.ops, outputs, upload.last_states, rows, shares, hybrid)
        if shares is not None:
            with weights.reporting(self.optimizer.exchange.send) if last else nullcontext():
                torch.autograd.backward(outputs, gradients)
        return sums

    def _noise(self, states: Tensor, batch: Batch) -> Tensor:
        """Input noise, seeded by the update's number and the tokens, so no resume or rank changes it."""
        seed = xxhash.xxh32_intdigest(batch.input_ids.numpy().tobytes(), self.optimizer.updates)
        generator = torch.Generator(self.device).manual_seed(seed)
        width = self.settings.input_noise
        return torch.empty_like(states).uniform_(-width, width, generator=generator)

    def _sum_over_ranks(self, tensor: Tensor) -> Tensor:
        if self.optimizer.ranks > 1:
            dist.all_reduce(tensor)
        return tensor

    def _result(self, sums: Tensor, counts: Tensor, grad_norm: float) -> StepResult:
        counts = counts.cpu()
        losses, accuracies = (sums.cpu() / (counts + COUNT_EPS)).tolist()
        loss = sum(value * self.settings.ttt_decay**k for k, value in enumerate(losses))
        usable = math.isfinite(loss) and math.isfinite(grad_norm) and bool(counts.any())
        return StepResult(loss, losses, accuracies, grad_norm, skipped=not usable)
