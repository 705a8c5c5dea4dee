"""Whether tokens are ones that the target would write, by its own logits and nothing from their writer.

A token's shortfall is how far its logit lies below the mean logit of what the target samples there; if
greedy, below the best. It averages zero over the target's own tokens. Rounding swaps only tokens that nearly
tie, and so adds little, while another model's tokens fall short by tenths of a nat or more.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

_ALLOWED = 0.1  # nats a token, for rounding and another quantization
_DEVIATIONS = 3  # standard errors of the mean that are put down to sampling
_MOST = 10.0  # nats that one token can count for; the limit allows one such token
_CANDIDATES = 2048  # a wider nucleus is taken to be the whole vocabulary
_ROWS = 256  # of logits at once


@dataclass(frozen=True)
class Shortfall:
    tokens: int
    mean: float
    spread: float  # the standard deviation of one token's, if the target had sampled it

    @staticmethod
    def of(normed: Tensor, head: Tensor, tokens: Tensor, temperature: float, top_p: float) -> Shortfall:
        """`normed` [T, H] are the last states before the tokens [T], after the final norm."""
        import torch

        shortfalls, variances = [], []
        for states, written in zip(normed.split(_ROWS), tokens.split(_ROWS), strict=True):
            logits = torch.cat([states @ rows.float().T for rows in head.split(8192)], dim=1)
            logits -= logits.amax(1, keepdim=True)
            chances = _chances(logits, temperature, top_p) if temperature else torch.zeros(1)
            mean = (chances * logits).sum(1)
            shortfalls.append((mean - logits.gather(1, written[:, None])[:, 0]).clamp(max=_MOST))
            variances.append((chances * (logits - mean[:, None]).square()).sum(1))
        spread = torch.cat(variances).mean().sqrt()
        return Shortfall(len(tokens), float(torch.cat(shortfalls).mean()), float(spread))

    def limit(self, own: Shortfall | None = None) -> float:
        """The largest mean that passes.

        `own` is the shortfall of the engine's own answers, which is above zero if decoding and a prefill
        choose different experts.
        """
        luck = _DEVIATIONS * self.spread / float(np.sqrt(self.tokens)) + _MOST / self.tokens
        return _ALLOWED + luck + (2 * max(own.mean, 0) if own else 0)


def _chances(logits: Tensor, temperature: float, top_p: float) -> Tensor:
    chances = (logits / temperature).softmax(1)
    best = chances.topk(min(_CANDIDATES, chances.shape[1])).values
    inside = best.cumsum(1) - best < top_p
    least = best.where(inside, 1).amin(1, keepdim=True) * ~inside[:, -1:]
    chances *= chances >= least
    return chances / chances.sum(1, keepdim=True)
