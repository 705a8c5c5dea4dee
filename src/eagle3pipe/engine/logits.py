"""Our own logits from an engine's last states, to compare with its tokens and log-probabilities.

Unless the request was preempted, both come from the same pass, so expert routing cannot make them differ.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from eagle3pipe.engine.client import Completion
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

_ALLOWED_SHORTFALL = 0.1  # nats a token, for rounding and another quantization
_DEVIATIONS = 3  # standard errors of the mean that are put down to sampling
_MOST_SHORTFALL = 10.0  # nats that one token can count for; the limit allows one such token
_MOST_IN_NUCLEUS = 2048  # tokens; a wider nucleus is taken to be the whole vocabulary
_ROWS = 256  # of logits at once


@dataclass(frozen=True)
class Head:
    """The target's final norm and output layer."""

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
        logits = _logits(normed, self.weight)
        better = logits > logits.gather(1, answers[:, None]) + _TIE * logits.std(1, keepdim=True)
        if not temperature:
            return float((~better.any(1)).float().mean())
        ahead = (logits / temperature).softmax(1).where(better, 0).sum(1)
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


@dataclass(frozen=True)
class Shortfall:
    """Whether tokens are ones that the target would write, by its own logits and nothing from their writer.

    A token's shortfall is how far its logit lies below the mean logit of what the target samples there; if
    greedy, below the best. It averages zero over the target's own tokens. Rounding swaps only tokens that
    nearly tie, and so adds little, while another model's tokens fall short by tenths of a nat or more.
    """

    tokens: int
    mean: float
    spread: float  # the standard deviation of one token's, if the target had sampled it

    @staticmethod
    def of(normed: Tensor, head: Tensor, tokens: Tensor, temperature: float, top_p: float) -> Shortfall:
        """`normed` [T, H] are the last states before the tokens [T], after the final norm."""
        import torch

        shortfalls, variances = [], []
        for states, written in zip(normed.split(_ROWS), tokens.split(_ROWS), strict=True):
            logits = _logits(states, head)
            logits -= logits.amax(1, keepdim=True)
            chances = _chances(logits, temperature, top_p) if temperature else torch.zeros(1)
            mean = (chances * logits).sum(1)
            shortfalls.append((mean - logits.gather(1, written[:, None])[:, 0]).clamp(max=_MOST_SHORTFALL))
            variances.append((chances * (logits - mean[:, None]).square()).sum(1))
        spread = torch.cat(variances).mean().sqrt()
        return Shortfall(len(tokens), float(torch.cat(shortfalls).mean()), float(spread))

    def limit(self, own: Shortfall | None = None) -> float:
        """The largest mean that passes.

        `own` is the shortfall of the engine's own answers, which is above zero if decoding and a prefill
        choose different experts.
        """
        luck = _DEVIATIONS * self.spread / float(np.sqrt(self.tokens)) + _MOST_SHORTFALL / self.tokens
        routing = 2 * max(own.mean, 0) if own else 0
        return _ALLOWED_SHORTFALL + luck + routing


def _chances(logits: Tensor, temperature: float, top_p: float) -> Tensor:
    """[T, V]: the probabilities with which the target samples."""
    chances = (logits / temperature).softmax(1)
    best = chances.topk(min(_MOST_IN_NUCLEUS, chances.shape[1])).values
    inside = best.cumsum(1) - best < top_p
    least = best.where(inside, 1).amin(1, keepdim=True)
    least[inside[:, -1]] = 0  # the nucleus is wider than `best`
    chances[chances < least] = 0
    return chances / chances.sum(1, keepdim=True)


def _logits(normed: Tensor, head: Tensor) -> Tensor:
    """[T, V] in float32. The head is cast a part at a time, since it is large."""
    import torch

    return torch.cat([normed @ rows.float().T for rows in head.split(8192)], dim=1)
