"""Flash attention for scattered rows of packed documents, plus each row's own earlier draft positions.

A query is one head of one row. The heads that share a key head lie side by side in a tile, so a tile spans
few rows and wastes little at the causal edge, whatever the mask. Scores are kept in base 2.
"""

import math
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from eagle3pipe.drafts.step.batch import Rows

# Queries, keys, warps and pipeline stages of a tile. The large ones are the fastest on Hopper;
# the small ones fit SM120's 101,376 bytes of shared memory a block, and its registers.
TILES = {
    "large": {"forward": (64, 64, 4, 3), "queries": (64, 64, 4, 2), "keys": (64, 64, 4, 2)},
    "small": {"forward": (128, 32, 8, 3), "queries": (64, 32, 4, 3), "keys": (32, 64, 8, 3)},
    "wide heads": {"forward": (32, 32, 4, 1), "queries": (32, 32, 4, 1), "keys": (32, 32, 4, 1)},
}
LARGE_TILES_NEED = 227 * 1024
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _locate(
    query: tl.tensor, kv_head: tl.tensor,
    KV: tl.constexpr, GROUP: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """A key head's query number as its row, and as an index into [R, heads]."""
    row = query // GROUP
    return row, (row * KV + kv_head) * GROUP + query % GROUP


@triton.jit
def _vectors(X: tl.tensor, index: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return X + index[:, None] * DIM + tl.arange(0, DIM)[None, :]


@triton.jit
def _keys_and_values(
    X: tl.tensor, token: tl.tensor, kv_head: tl.tensor,
    KV: tl.constexpr, DIM: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    Keys = _vectors(X, token * 2 * KV + kv_head, DIM)
    return tl.load(Keys), tl.load(Keys + KV * DIM)


@triton.jit
def _query_tile(
    Start: tl.tensor, At: tl.tensor, count: tl.tensor,
    KV: tl.constexpr, GROUP: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """This program's queries, and the keys they see: all see `low` to `clear`, some `clear` to `high`."""
    # Late rows see the most keys, so they go first. Beyond the end, the last query is repeated.
    query = (tl.num_programs(0) // KV - 1 - tl.program_id(0) // KV) * M + tl.arange(0, M)
    kv_head = tl.program_id(0) % KV
    row, index = _locate(tl.minimum(query, count * GROUP - 1), kv_head, KV, GROUP)
    start, at = tl.load(Start + row).to(tl.int32), tl.load(At + row).to(tl.int32)
    low = tl.min(start)
    clear = tl.where(tl.max(start) == low, low + (tl.min(at) + 1 - low) // N * N, low)
    return kv_head, row, index, (query < count * GROUP)[:, None], start, at, low, clear, tl.max(at) + 1


@triton.jit(do_not_specialize=["count", "earlier"])
def _forward(
    Q: tl.tensor, Context: tl.tensor, Own: tl.tensor, Start: tl.tensor, At: tl.tensor, Out: tl.tensor,
    Lse: tl.tensor, count: tl.tensor, earlier: tl.tensor, scale: tl.tensor,
    KV: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    kv_head, row, index, real, start, at, low, clear, high = _query_tile(Start, At, count, KV, GROUP, M, N)
    q = tl.load(_vectors(Q, index, DIM))
    scale *= LOG2_E
    top, total, out = (
        tl.full([M], -1e30, tl.float32),
        tl.zeros([M], tl.float32),
        tl.zeros([M, DIM], tl.float32),
    )
    for edge in tl.static_range(2):
        for first in range(clear if edge else low, high if edge else clear, N):
            token = first + tl.arange(0, N)
            k, v = _keys_and_values(Context, tl.minimum(token, high - 1) if edge else token, kv_head, KV, DIM)
            scores = tl.dot(q, tl.trans(k))
            if edge:
                seen = (token[None, :] >= start[:, None]) & (token[None, :] <= at[:, None])
                scores = tl.where(seen, scores, -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, 1) * scale)
            shares, fade = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
            out = tl.dot(shares.to(v.dtype), v, out * fade[:, None])
            top, total = new_top, total * fade + tl.sum(shares, 1)
    for position in tl.range(earlier, num_stages=1):
        k, v = _keys_and_values(Own, position * count + row, kv_head, KV, DIM)
        score = tl.sum(q.to(tl.float32) * k.to(tl.float32), 1) * scale
        new_top = tl.maximum(top, score)
        share, fade = tl.exp2(score - new_top), tl.exp2(top - new_top)
        out = out * fade[:, None] + share[:, None] * v.to(tl.float32)
        top, total = new_top, total * fade + share
    tl.store(_vectors(Out, index, DIM), out / total[:, None], real)
    tl.store(Lse + index, top + tl.log2(total))


@triton.jit(do_not_specialize=["count", "earlier"])
def _backward_own(
    Q: tl.tensor, Own: tl.tensor, Out: tl.tensor, DOut: tl.tensor, Lse: tl.tensor, Delta: tl.tensor,
    DQ: tl.tensor, DOwn: tl.tensor, count: tl.tensor, earlier: tl.tensor, scale: tl.tensor,
    KV: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One row and key head: gradients through the row's own keys, and `Delta` for the other kernels."""
    row, kv_head, member = tl.program_id(0) // KV, tl.program_id(0) % KV, tl.arange(0, BLOCK)
    index, real = tl.program_id(0) * GROUP + member, member < GROUP
    q = tl.load(_vectors(Q, index, DIM), real[:, None], 0.0).to(tl.float32)
    dout = tl.load(_vectors(DOut, index, DIM), real[:, None], 0.0).to(tl.float32)
    delta = tl.sum(dout * tl.load(_vectors(Out, index, DIM), real[:, None], 0.0).to(tl.float32), 1)
    lse = tl.load(Lse + index, real, 0.0)
    dq = tl.zeros([BLOCK, DIM], tl.float32)
    for position in range(earlier):
        key = ((position * count + row) * 2 * KV + kv_head) * DIM + tl.arange(0, DIM)
        k, v = (
            tl.load(Own + key).to(tl.float32)[None, :],
            tl.load(Own + key + KV * DIM).to(tl.float32)[None, :],
        )
        share = tl.exp2(tl.sum(q * k, 1) * (scale * LOG2_E) - lse)
        dscore = (share * (tl.sum(dout * v, 1) - delta) * scale)[:, None]
        dq += dscore * k
        tl.store(DOwn + key, tl.sum(dscore * q, 0))
        tl.store(DOwn + key + KV * DIM, tl.sum(share[:, None] * dout, 0))
    tl.store(_vectors(DQ, index, DIM), dq, real[:, None])
    tl.store(Delta + index, delta, real)


@triton.jit(do_not_specialize=["count"])
def _backward_queries(
    Q: tl.tensor, Context: tl.tensor, Start: tl.tensor, At: tl.tensor, DOut: tl.tensor, Lse: tl.tensor,
    Delta: tl.tensor, DQ: tl.tensor, count: tl.tensor, scale: tl.tensor,
    KV: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    kv_head, _, index, real, start, at, low, clear, high = _query_tile(Start, At, count, KV, GROUP, M, N)
    q, dout = tl.load(_vectors(Q, index, DIM)), tl.load(_vectors(DOut, index, DIM))
    lse, delta = tl.load(Lse + index)[:, None], tl.load(Delta + index)[:, None]
    dq = tl.zeros([M, DIM], tl.float32)
    for edge in tl.static_range(2):
        for first in range(clear if edge else low, high if edge else clear, N):
            token = first + tl.arange(0, N)
            k, v = _keys_and_values(Context, tl.minimum(token, high - 1) if edge else token, kv_head, KV, DIM)
            shares = tl.exp2(tl.dot(q, tl.trans(k)) * (scale * LOG2_E) - lse)
            if edge:
                seen = (token[None, :] >= start[:, None]) & (token[None, :] <= at[:, None])
                shares = tl.where(seen, shares, 0.0)
            dscores = shares * (tl.dot(dout, tl.trans(v)) - delta)
            dq = tl.dot(dscores.to(k.dtype), k, dq)
    Mine = _vectors(DQ, index, DIM)
    tl.store(Mine, dq * scale + tl.load(Mine).to(tl.float32), real)


@triton.jit(do_not_specialize=["tokens"])
def _backward_keys(
    Q: tl.tensor, Context: tl.tensor, FirstReader: tl.tensor, EndReader: tl.tensor, Order: tl.tensor,
    DOut: tl.tensor, Lse: tl.tensor, Delta: tl.tensor, DContext: tl.tensor, tokens: tl.tensor,
    scale: tl.tensor,
    KV: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    kv_head = tl.program_id(0) % KV
    token = tl.load(Order + tl.program_id(0) // KV).to(tl.int32) * N + tl.arange(0, N)
    within = tl.minimum(token, tokens - 1)
    k, v = _keys_and_values(Context, within, kv_head, KV, DIM)
    begin = tl.load(FirstReader + within).to(tl.int32) * GROUP
    end = tl.load(EndReader + within).to(tl.int32) * GROUP
    high = tl.max(end)
    dk, dv = tl.zeros([N, DIM], tl.float32), tl.zeros([N, DIM], tl.float32)
    for first in range(tl.min(begin), high, M):
        query = first + tl.arange(0, M)
        _, index = _locate(tl.minimum(query, high - 1), kv_head, KV, GROUP)
        q, dout = tl.load(_vectors(Q, index, DIM)), tl.load(_vectors(DOut, index, DIM))
        shares = tl.exp2(tl.dot(k, tl.trans(q)) * (scale * LOG2_E) - tl.load(Lse + index)[None, :])
        shares = tl.where((query[None, :] >= begin[:, None]) & (query[None, :] < end[:, None]), shares, 0.0)
        dv = tl.dot(shares.to(q.dtype), dout, dv)
        dscores = shares * (tl.dot(v, tl.trans(dout)) - tl.load(Delta + index)[None, :])
        dk = tl.dot(dscores.to(q.dtype), q, dk)
    DKeys, real = _vectors(DContext, token * 2 * KV + kv_head, DIM), (token < tokens)[:, None]
    tl.store(DKeys, dk * scale, real)
    tl.store(DKeys + KV * DIM, dv, real)


@cache
def shared_memory(device: torch.device) -> int:
    """Bytes that one block may use."""
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.shared_memory_per_block_optin


def _shape(queries: Tensor, context: Tensor) -> dict[str, int]:
    kv_heads = context.shape[1] // 2
    return {"KV": kv_heads, "GROUP": queries.shape[1] // kv_heads, "DIM": queries.shape[2]}


def _tile(kernel: str, queries: Tensor) -> dict[str, int]:
    size = "large" if shared_memory(queries.device) >= LARGE_TILES_NEED else "small"
    tile = TILES["wide heads" if queries.shape[2] > 128 else size][kernel]
    return dict(zip(("M", "N", "num_warps", "num_stages"), tile, strict=True))


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, context: Tensor, own: Tensor, rows: Rows, scale: float) -> Tensor:
        out, lse = torch.empty_like(q), q.new_empty(q.shape[:2], dtype=torch.float32)
        shape, tile = _shape(q, context), _tile("forward", q)
        _forward[(triton.cdiv(len(q) * shape["GROUP"], tile["M"]) * shape["KV"],)](
            q, context, own, rows.start, rows.at, out, lse, len(q), len(own), scale, **shape, **tile
        )
        ctx.save_for_backward(q, context, own, out, lse)
        ctx.rows, ctx.scale = rows, scale
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        (q, context, own, out, lse), rows, scale = ctx.saved_tensors, ctx.rows, ctx.scale
        dq, dcontext, down, delta = (torch.empty_like(tensor) for tensor in (q, context, own, lse))
        dout, shape = dout.contiguous(), _shape(q, context)
        _backward_own[(len(q) * shape["KV"],)](
            q, own, out, dout, lse, delta, dq, down, len(q), len(own), scale,
            **shape, BLOCK=triton.next_power_of_2(shape["GROUP"]), num_warps=1,
        )  # fmt: skip
        tile = _tile("queries", q)
        _backward_queries[(triton.cdiv(len(q) * shape["GROUP"], tile["M"]) * shape["KV"],)](
            q, context, rows.start, rows.at, dout, lse, delta, dq, len(q), scale, **shape, **tile
        )
        tile = _tile("keys", q)
        # The keys with the most readers go first, or their programs would finish long after the rest.
        order = (rows.first_reader[:: tile["N"]] - rows.end_reader[:: tile["N"]]).argsort()
        _backward_keys[(len(order) * shape["KV"],)](
            q, context, rows.first_reader, rows.end_reader, order, dout, lse, delta, dcontext,
            len(context), scale, **shape, **tile,
        )  # fmt: skip
        return dq, dcontext, down, None, None


def attend(queries: Tensor, context: Tensor, own: Tensor, rows: Rows) -> Tensor:
    dim = queries.shape[2]
    if missing := max(triton.next_power_of_2(dim), 16) - dim:
        queries, context, own = (F.pad(tensor, (0, missing)) for tensor in (queries, context, own))
    out = _Attend.apply(queries, context, own, rows, dim**-0.5)
    return (out[:, :, :dim].contiguous() if missing else out).flatten(1)
