"""The loss and its gradient in one kernel, which writes over the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eagle3pipe.drafts.ops.plain import HYBRID_SHARPNESS

COLUMNS, WARPS = 2048, 4


@triton.jit
def _load(Row: tl.tensor, start: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Beyond the end comes a logit of probability 0 that, unlike -inf, can be subtracted from itself."""
    columns = start + tl.arange(0, BLOCK)
    return tl.load(Row + columns, columns < VOCAB, -1e30).to(tl.float32)


@triton.jit
def _scan(Row: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A row's log-sum-exp and its first best token."""
    top, best_start, total = -1e30, 0, tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCAB, BLOCK):
        logits = _load(Row, start, VOCAB, BLOCK)
        new_top = tl.maximum(top, tl.max(logits))
        total = total * tl.exp(top - new_top) + tl.exp(logits - new_top)
        best_start = tl.where(new_top > top, start, best_start)
        top = new_top
    return top + tl.log(tl.sum(total)), best_start + tl.argmax(_load(Row, best_start, VOCAB, BLOCK), 0)


@triton.jit
def _summarise(
    Logits: tl.tensor, Lse: tl.tensor, Best: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    lse, best = _scan(Logits + row * VOCAB, VOCAB, BLOCK)
    tl.store(Lse + row, lse)
    tl.store(Best + row, best)


@triton.jit(do_not_specialize=["TargetLse", "TargetBest", "Weights"])
def _compare(
    Logits: tl.tensor, Targets: tl.tensor, TargetLse: tl.tensor, TargetBest: tl.tensor, Weights: tl.tensor,
    Losses: tl.tensor, Hits: tl.tensor,
    SHARPNESS: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    Row, Target = Logits + row * VOCAB, Targets + row * VOCAB
    lse, best = _scan(Row, VOCAB, BLOCK)
    target_lse, weight = tl.load(TargetLse + row), tl.load(Weights + row)
    tl.store(Hits + row, best == tl.load(TargetBest + row))

    blend, overlap, shortfall = 1.0, 1.0, 0.0
    if SHARPNESS is not None:
        overlaps, shortfalls = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
        for start in range(0, VOCAB, BLOCK):
            q = tl.exp(_load(Row, start, VOCAB, BLOCK) - lse)
            p = tl.exp(_load(Target, start, VOCAB, BLOCK) - target_lse)
            overlaps += tl.minimum(p, q)
            shortfalls += tl.where(q < p, q, 0.0)
        overlap, shortfall = tl.sum(overlaps), tl.sum(shortfalls)
        blend = tl.exp(-SHARPNESS * overlap)

    tl.debug_barrier()  # every read of the row so far comes before the first write
    divergences = tl.zeros([BLOCK], tl.float32)
    for done in range(0, VOCAB, BLOCK):
        start = (VOCAB - 1) // BLOCK * BLOCK - done  # from the end, which is still in the cache
        log_q = _load(Row, start, VOCAB, BLOCK) - lse
        log_p = _load(Target, start, VOCAB, BLOCK) - target_lse
        q, p = tl.exp(log_q), tl.exp(log_p)
        divergences += p * (log_p - log_q)
        gradient = q - p
        if SHARPNESS is not None:
            gradient = blend * gradient + (1 - blend) * q * (shortfall - tl.where(q < p, 1.0, 0.0))
        columns = start + tl.arange(0, BLOCK)
        tl.store(Row + columns, gradient * weight, columns < VOCAB)
    tl.store(Losses + row, blend * tl.sum(divergences) + (1 - blend) * (1 - overlap))


def target_statistics(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    rows, vocabulary = logits.shape
    lse, best = logits.new_empty(rows, dtype=torch.float32), logits.new_empty(rows, dtype=torch.int32)
    _summarise[(rows,)](logits, lse, best, vocabulary, COLUMNS, num_warps=WARPS)
    return logits, lse, best


def loss_and_gradient(
    logits: Tensor, target: list[Tensor], weights: Tensor, hybrid: bool
) -> tuple[Tensor, Tensor, Tensor]:
    rows, vocabulary = logits.shape
    losses, hits = weights.new_empty(rows), weights.new_empty(rows, dtype=torch.bool)
    sharpness = HYBRID_SHARPNESS if hybrid else None
    _compare[(rows,)](logits, *target, weights, losses, hits, sharpness, vocabulary, COLUMNS, num_warps=WARPS)
    return losses, hits, logits
