"""The draft's head and loss, equal to speculators' but only on the rows that are scored."""

import math
from types import ModuleType

import torch
from torch import Tensor

from eagle3pipe.drafts.step.batch import Rows
from eagle3pipe.drafts.step.matrix import linear
from eagle3pipe.drafts.step.weights import Weights

_ROWS = 1024  # whose logits are held at once, to propose tokens


@torch.no_grad()
def score(
    w: Weights,
    ops: ModuleType,
    outputs: list[Tensor],
    last_states: Tensor,
    rows: Rows,
    shares: Tensor | None,
    hybrid: bool,
) -> tuple[Tensor, list[Tensor]]:
    """Sums of losses and of hits [2, steps], and the gradient of each output.

    `shares` [steps] is the weight of one row's loss; without it there are no gradients. The head's backward
    follows its forward at once, so only one chunk of the draft's logits and of the target's ever exists.
    """
    steps, count = rows.scored.shape
    weights = rows.scored.float() if shares is None else rows.scored * shares[:, None]
    targets = last_states[rows.padded].to(w.dtype)
    targets = ops.normalise(targets, w.target_norm, len(w.target_norm), w.eps)
    chunks = math.ceil(count * len(w.target_head) / ops.LOGITS_AT_ONCE)
    size = math.ceil(count / chunks)
    results = torch.empty(2, steps, count, device=w.device)
    gradients: list[list[Tensor]] = [[] for _ in outputs]
    for low in range(0, count, size):
        high = min(low + size, count)
        summary = ops.summarise(targets[low : high + steps - 1] @ w.target_head.T)
        for k, output in enumerate(outputs):
            x = output[low:high]
            logits, kept = (linear(x, w.head), None) if shares is None else w.head.forward(x)
            target = [part[k : k + high - low] for part in summary]
            losses, hits, logits = ops.compare(logits, target, weights[k, low:high], hybrid)
            results[0, k, low:high], results[1, k, low:high] = losses, hits
            if shares is not None:
                gradients[k].append(w.head.backward(logits, kept))
            del logits, target
        del summary
    joined = [parts[0] if len(parts) == 1 else torch.cat(parts) for parts in gradients if parts]
    return (results * rows.scored).sum(2), joined


def best_rows(w: Weights, output: Tensor) -> Tensor:
    """[R] the row of the head with the highest logit."""
    return torch.cat([linear(part, w.head).argmax(1) for part in output.split(_ROWS)])
