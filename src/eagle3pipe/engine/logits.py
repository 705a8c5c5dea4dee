"""Our own logits from an engine's last states, to compare with its tokens and log-probabilities.

Unless the request was preempted, both come from the same pass, so expert routing cannot make them differ.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from eagle3pipe.engine.client import Completion
from eagle3pipe.engine.shortfall import Shortfall
from eagle3pipe.states import States, to_float
from eagle3pipe.target.facts import Target
from eagle3pipe.target.weights import TargetTensors

if TYPE_CHECKING:
    from torch import Tensor

# Stored states are bfloat16, so a token this close to the best (in spreads of the logits) is a tie.
_TIE = 0.05
WIDEST_NUCLEUS = 0.999  # a sound sampler leaves it once in a thousand tokens
# bfloat16 rounds a logit by up to 2**-8 of its size, and so the gap between two by 2**-7. Twice that.
_ROUNDING = 2**-6


@dataclass(frozen=True)
class Head:
    norm: Tensor  # [H]
    weight: Tensor  # [V, H]
    eps: float

    @staticmethod
    def load(target: Target) -> Head:
        tensors = TargetTensors.load(target)
        return Head(tensors.norm.float(), tensors.head, target.norm_eps)

    def agreement(self, completions: list[Completion], temperature: float = 0, top_p: float = 1) -> float:
        """The share of the answers' tokens that are the best by their states; if sampled, in the nucleus."""
        import torch

        normed = torch.cat([self._before_answer(each) for each in completions])
        answers = torch.tensor([token for each in completions for token in each.answer])
        logits = torch.cat([normed @ rows.float().T for rows in self.weight.split(8192)], dim=1)
        better = logits > logits.gather(1, answers[:, None]) + _TIE * logits.std(1, keepdim=True)
        if not temperature:
            return float((~better.any(1)).float().mean())
        ahead = ((logits / temperature).softmax(1) * better).sum(1)
        return float((ahead < min(top_p, WIDEST_NUCLEUS)).float().mean())

    def logprob_errors(self, completions: list[Completion]) -> np.ndarray:
        """[tokens, 2]: how far the engine's log-probabilities are from ours, and how far rounding can go.

        The gaps between a token's candidates are compared. That needs only their rows of the head, and so
        is cheap enough for whole answers.
        """
        errors = []
        for completion in completions:
            for normed, theirs in zip(self._before_answer(completion), completion.logprobs, strict=False):
                terms = self.weight[list(theirs)].float() * normed  # [candidates, H]
                ours = terms.sum(1)
                size = ours.abs().max() + terms.norm(dim=1).max()  # large terms round, even if they cancel
                errors.append([np.ptp(ours.numpy() - list(theirs.values())), _ROUNDING * float(size)])
        return np.array(errors).reshape(-1, 2)

    def shortfall(self, last: States, tokens: list[int], temperature: float, top_p: float) -> Shortfall:
        """`last` [T, H] are the last layer's states before those tokens."""
        import torch

        return Shortfall.of(self._normed(last), self.weight, torch.tensor(tokens), temperature, top_p)

    def _before_answer(self, completion: Completion) -> Tensor:
        """The normed states from which each token of the answer was predicted."""
        return self._normed(completion.states[-len(completion.answer) :, -1])

    def _normed(self, last: States) -> Tensor:
        import torch

        return torch.rms_norm(torch.from_numpy(to_float(last)), self.norm.shape, self.norm, self.eps)
