"""The step's operations in plain torch: what a CPU runs, and the reference for `kernels`."""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

LOGITS_AT_ONCE = 2**23
HYBRID_SHARPNESS = 3.0
BETAS = (0.9, 0.999)
ADAM_EPS = 1e-8
QUERIES_AT_ONCE = 128


@dataclass(frozen=True)
class Rows:
    """The R tokens whose drafts are scored. All others only give keys and values.

    At draft position k, the row at token t is fed token t + k and scored against the target at t + k, if
    that is supervised and in the same document. Every token between the two is then a row as well, so what
    row r needs is found at row r + k: a slice. Where that slice crosses a gap, the row is scored no more.
    """

    at: Tensor  # [R] the row's token, ascending
    padded: Tensor  # [R + steps - 1] `at`, long enough for every slice
    scored: Tensor  # [steps, R] bool
    start: Tensor  # [R] first token of the row's document: it attends from `start` to `at`
    first_reader: Tensor  # [T] first row that attends to the token
    end_reader: Tensor  # [T] one past the last such row
    positions: Tensor  # [T] in the document, from 1

    def within(self, window: int | None, position: int) -> "Rows":
        """The rows with their attention limited to `window`, at a draft position that uses up some of it."""
        if window is None:
            return self
        reach = window - position  # tokens up to the row's own
        assert reach > 0, "every row must see a token of the context"
        beyond = torch.arange(reach, reach + len(self.positions), device=self.at.device)
        return replace(
            self,
            start=torch.maximum(self.start, self.at - (reach - 1)),
            end_reader=torch.minimum(self.end_reader, torch.searchsorted(self.at, beyond)),
        )


def normalise(x: Tensor, weight: Tensor | None, width: int, eps: float) -> Tensor:
    """RMS norm of each run of `width` columns, for inputs that need no gradient."""
    unit = F.rms_norm(x.unflatten(1, (-1, width)), (width,), eps=eps).flatten(1)
    return unit if weight is None else unit * weight


def add_norm(
    stream: Tensor, update: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype, carry_norm: bool
) -> tuple[Tensor, Tensor]:
    """The residual stream that goes on, and the norm of `stream + update` in `dtype`, for the next product.

    The stream is the sum, or with `carry_norm` its norm. Rounding it to bf16 would add a third to the
    gradients' error.
    """
    total = stream if update is None else stream.float() + update
    normed = F.rms_norm(total.float(), weight.shape, weight, eps)
    return normed if carry_norm else total, normed.to(dtype)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, 1)
    return F.silu(gate) * up


def add_rotate(x: Tensor, other: Tensor | None, angles: Tensor, rotated: int) -> Tensor:
    """The sum [N, heads * D] as [N, heads, D], with RoPE on the first `rotated` heads.

    `angles` is [N, D]: the cosines, then the sines.
    """
    heads = (x if other is None else x + other).unflatten(1, (-1, angles.shape[1]))
    turned, rest = heads.split([rotated, heads.shape[1] - rotated], 1)
    a, b = turned.chunk(2, 2)
    cos, sin = angles[:, None].chunk(2, 2)
    return torch.cat([torch.cat([a * cos - b * sin, b * cos + a * sin], 2), rest], 1)


def attend(
    queries: Tensor,
    context: Tensor,
    own: Tensor,
    rows: Rows,
    scale: float | None = None,
    shared: tuple[Tensor, Tensor, Tensor] | None = None,
) -> Tensor:
    """Each row attends to the tokens from its start to itself, and to its own earlier draft positions.

    queries: [R, heads, D]. context: [T, 2 * KV, D], keys then values. own: [k, R, 2 * KV, D].
    `shared` lengthens the queries by [R, heads, E], and every head's keys by the same [T, E] and [k, R, E].
    """
    kv_heads = context.shape[1] // 2
    scale = scale or context.shape[2] ** -0.5
    all_keys, all_values = context.chunk(2, 1)
    my_keys, my_values = own.transpose(0, 1).chunk(2, 2)
    if shared is not None:
        queries = torch.cat([queries, shared[0]], 2)
        all_keys = torch.cat([all_keys, shared[1][:, None].expand(-1, kv_heads, -1)], 2)
        my_keys = torch.cat([my_keys, shared[2].transpose(0, 1)[:, :, None].expand(-1, -1, kv_heads, -1)], 3)
    grouped = queries.unflatten(1, (kv_heads, -1)) * scale
    parts = (t.split(QUERIES_AT_ONCE) for t in (grouped, my_keys, my_values, rows.start, rows.at))
    outputs = []
    for q, own_keys, own_values, start, at in zip(*parts, strict=True):
        low, high = int(start[0]), int(at[-1]) + 1
        tokens = torch.arange(low, high, device=q.device)
        hidden = (tokens < start[:, None]) | (tokens > at[:, None])
        keys, values = all_keys[low:high], all_values[low:high]
        scores = torch.einsum("rhgd,thd->hrgt", q, keys).masked_fill(hidden[:, None], -torch.inf)
        scores = torch.cat([scores, torch.einsum("rhgd,rkhd->hrgk", q, own_keys)], 3)
        shares, own_shares = scores.softmax(3).split([len(tokens), len(own)], 3)
        outputs.append(
            torch.einsum("hrgt,thd->rhgd", shares, values)
            + torch.einsum("hrgk,rkhd->rhgd", own_shares, own_values)
        )
    return torch.cat(outputs).flatten(1)


def target_statistics(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """What `loss_and_gradient` needs of the target's logits, row by row."""
    log_p = logits.log_softmax(1)
    p = log_p.exp()
    return p, log_p.mul_(p).sum(1), logits.max(1).indices


def loss_and_gradient(
    logits: Tensor, target: list[Tensor], weights: Tensor, hybrid: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss, whether its best token is the target's, and the gradient of the weighted losses.

    `logits` is used up. The hybrid loss blends KL and total variation by a factor that has no gradient.
    """
    p, negative_entropy, best = target
    hits = logits.max(1).indices == best
    log_q = logits.log_softmax(1)
    losses = negative_entropy - torch.mul(p, log_q, out=logits).sum(1)
    q = log_q.exp_()
    if not hybrid:
        return losses, hits, q.sub_(p).mul_(weights[:, None])
    overlap = torch.minimum(p, q, out=logits).sum(1)
    blend = torch.exp(-HYBRID_SHARPNESS * overlap)
    short = torch.lt(q, p, out=logits).mul_(q)  # q where it is below p, else 0
    pull, push = (weights * blend)[:, None], (weights * (1 - blend))[:, None]
    gradient = q.mul_(pull + push * short.sum(1, keepdim=True)).addcmul_(p, -pull).addcmul_(short, -push)
    return blend * losses + (1 - blend) * (1 - overlap), hits, gradient


def split_gradient(product: Tensor, matrix: Tensor, weight: Tensor, grad: Tensor, add: bool) -> Tensor:
    """Split the gradient of `matrix * weight`: the matrix's goes to `grad`, the weight's is returned."""
    if not add:
        grad.zero_()
    grad.addcmul_(product, weight)
    return (product * matrix).sum(0)


def adamw(
    value: Tensor,
    master: Tensor,
    grad: Tensor,
    moments: list[Tensor],
    clip: float,
    lr: float,
    decay: float,
    count: int,
) -> None:
    """Update number `count` of `master` and its moments, copied to `value`. `grad` is used up."""
    mean, square = moments
    mean.lerp_(grad.mul_(clip), 1 - BETAS[0])
    square.lerp_(grad.square_(), 1 - BETAS[1])
    spread = torch.sqrt(square, out=grad).div_(math.sqrt(1 - BETAS[1] ** count)).add_(ADAM_EPS)
    master.mul_(1 - lr * decay).addcdiv_(mean, spread, value=-lr / (1 - BETAS[0] ** count))
    value.copy_(master)


def nesterov(grad: Tensor, momentum: Tensor, clip: float, beta: float, dtype: torch.dtype) -> Tensor:
    """Update `momentum`, and return it one update further on. `grad` is used up."""
    momentum.lerp_(grad.mul_(clip), 1 - beta)
    return grad.lerp_(momentum, beta).to(dtype)


def descend(value: Tensor, master: Tensor, direction: Tensor, keep: float, rate: float) -> None:
    value.copy_(master.mul_(keep).add_(direction, alpha=-rate))


def mirror(square: Tensor, band: int) -> None:
    """Fill in a symmetric matrix of which each band of rows is known up to the diagonal."""
    for low in range(band, len(square), band):
        square[:low, low : low + band] = square[low : low + band, :low].T
