"""Flash attention for scattered rows of packed documents, plus each row's own earlier draft positions.

A query is one head of one row. The heads that share a key head lie side by side in a tile, so a tile spans
few rows and wastes little at the causal edge, whatever the mask. Scores are kept in base 2.

Latent attention has keys of 192 and values of 128, and tiles need powers of two. So its 64 rotated columns
are a second product. Their tensors have an S in front, for shared; without them, `EXTRA` is 0.
"""

import math
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from eagle3pipe.drafts.ops.plain import Rows

# Queries, keys, warps and pipeline stages of a tile. The large ones are the fastest on Hopper;
# the small ones fit SM120's 101,376 bytes of shared memory a block, and its registers.
TILES = {
    "large": {"forward": (64, 64, 4, 3), "queries": (64, 64, 4, 2), "keys": (64, 64, 4, 2)},
    "small": {"forward": (128, 32, 8, 3), "queries": (64, 32, 4, 3), "keys": (32, 64, 8, 3)},
    "large latent": {"forward": (128, 64, 8, 3), "queries": (64, 32, 4, 3), "keys": (64, 128, 8, 3)},
    "small latent": {"forward": (128, 32, 8, 2), "queries": (64, 32, 4, 2), "keys": (32, 64, 8, 2)},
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
    Keys = _vectors(X, token.to(tl.int64) * 2 * KV + kv_head, DIM)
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
    Lse: tl.tensor, SQ: tl.tensor, SContext: tl.tensor, SOwn: tl.tensor, count: tl.tensor,
    earlier: tl.tensor, scale: tl.tensor,
    KV: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, EXTRA: tl.constexpr, M: tl.constexpr,
    N: tl.constexpr,
) -> None:  # fmt: skip
    kv_head, row, index, real, start, at, low, clear, high = _query_tile(Start, At, count, KV, GROUP, M, N)
    q = tl.load(_vectors(Q, index, DIM))
    if EXTRA:
        sq = tl.load(_vectors(SQ, index, EXTRA))
    scale *= LOG2_E
    top, total, out = (
        tl.full([M], -1e30, tl.float32),
        tl.zeros([M], tl.float32),
        tl.zeros([M, DIM], tl.float32),
    )
    for edge in tl.static_range(2):
        for first in range(clear if edge else low, high if edge else clear, N):
            token = first + tl.arange(0, N)
            within = tl.minimum(token, high - 1) if edge else token
            k, v = _keys_and_values(Context, within, kv_head, KV, DIM)
            scores = tl.dot(q, tl.trans(k))
            if EXTRA:
                scores = tl.dot(sq, tl.trans(tl.load(_vectors(SContext, within, EXTRA))), scores)
            if edge:
                seen = (token[None, :] >= start[:, None]) & (token[None, :] <= at[:, None])
                scores = tl.where(seen, scores, -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, 1) * scale)
            shares, fade = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
            out = tl.dot(shares.to(v.dtype), v, out * fade[:, None])
            top, total = new_top, total * fade + tl.sum(shares, 1)
    for position in tl.range(earlier, num_stages=1):
        k, v = _keys_and_values(Own, position * count + row, kv_head, KV, DIM)
        score = tl.sum(q.to(tl.float32) * k.to(tl.float32), 1)
        if EXTRA:
            sk = tl.load(_vectors(SOwn, position * count + row, EXTRA))
            score += tl.sum(sq.to(tl.float32) * sk.to(tl.float32), 1)
        score *= scale
        new_top = tl.maximum(top, score)
        share, fade = tl.exp2(score - new_top), tl.exp2(top - new_top)
        out = out * fade[:, None] + share[:, None] * v.to(tl.float32)
        top, total = new_top, total * fade + share
    tl.store(_vectors(Out, index, DIM), out / total[:, None], real)
    tl.store(Lse + index, top + tl.log2(total))


@triton.jit(do_not_specialize=["count", "earlier"])
def _backward_own(
    Q: tl.tensor, Own: tl.tensor, Out: tl.tensor, DOut: tl.tensor, Lse: tl.tensor, Delta: tl.tensor,
    DQ: tl.tensor, DOwn: tl.tensor, SQ: tl.tensor, SOwn: tl.tensor, DSQ: tl.tensor, DSOwn: tl.tensor,
    count: tl.tensor, earlier: tl.tensor, scale: tl.tensor,
    KV: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, EXTRA: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One row and key head: gradients through the row's own keys, and `Delta` for the other kernels."""
    row, kv_head, member = tl.program_id(0) // KV, tl.program_id(0) % KV, tl.arange(0, BLOCK)
    index, real = tl.program_id(0) * GROUP + member, member < GROUP
    q = tl.load(_vectors(Q, index, DIM), real[:, None], 0.0).to(tl.float32)
    dout = tl.load(_vectors(DOut, index, DIM), real[:, None], 0.0).to(tl.float32)
    delta = tl.sum(dout * tl.load(_vectors(Out, index, DIM), real[:, None], 0.0).to(tl.float32), 1)
    lse = tl.load(Lse + index, real, 0.0)
    dq = tl.zeros([BLOCK, DIM], tl.float32)
    if EXTRA:
        sq = tl.load(_vectors(SQ, index, EXTRA), real[:, None], 0.0).to(tl.float32)
        dsq = tl.zeros([BLOCK, EXTRA], tl.float32)
    for position in range(earlier):
        place = position * count + row.to(tl.int64)
        key = (place * 2 * KV + kv_head) * DIM + tl.arange(0, DIM)
        k, v = (
            tl.load(Own + key).to(tl.float32)[None, :],
            tl.load(Own + key + KV * DIM).to(tl.float32)[None, :],
        )
        score = tl.sum(q * k, 1)
        if EXTRA:
            sk = tl.load(SOwn + place * EXTRA + tl.arange(0, EXTRA)).to(tl.float32)[None, :]
            score += tl.sum(sq * sk, 1)
        share = tl.exp2(score * (scale * LOG2_E) - lse)
        dscore = (share * (tl.sum(dout * v, 1) - delta) * scale)[:, None]
        dq += dscore * k
        tl.store(DOwn + key, tl.sum(dscore * q, 0))
        tl.store(DOwn + key + KV * DIM, tl.sum(share[:, None] * dout, 0))
        if EXTRA:
            dsq += dscore * sk
            tl.store(DSOwn + (place * KV + kv_head) * EXTRA + tl.arange(0, EXTRA), tl.sum(dscore * sq, 0))
    tl.store(_vectors(DQ, index, DIM), dq, real[:, None])
    tl.store(Delta + index, delta, real)
    if EXTRA:
        tl.store(_vectors(DSQ, index, EXTRA), dsq, real[:, None])


@triton.jit(do_not_specialize=["count"])
def _backward_queries(
    Q: tl.tensor, Context: tl.tensor, Start: tl.tensor, At: tl.tensor, DOut: tl.tensor, Lse: tl.tensor,
    Delta: tl.tensor, DQ: tl.tensor, SQ: tl.tensor, SContext: tl.tensor, DSQ: tl.tensor, count: tl.tensor,
    scale: tl.tensor,
    KV: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, EXTRA: tl.constexpr, M: tl.constexpr,
    N: tl.constexpr,
) -> None:  # fmt: skip
    kv_head, _, index, real, start, at, low, clear, high = _query_tile(Start, At, count, KV, GROUP, M, N)
    q, dout = tl.load(_vectors(Q, index, DIM)), tl.load(_vectors(DOut, index, DIM))
    lse, delta = tl.load(Lse + index)[:, None], tl.load(Delta + index)[:, None]
    dq = tl.zeros([M, DIM], tl.float32)
    if EXTRA:
        sq, dsq = tl.load(_vectors(SQ, index, EXTRA)), tl.zeros([M, EXTRA], tl.float32)
    for edge in tl.static_range(2):
        for first in range(clear if edge else low, high if edge else clear, N):
            token = first + tl.arange(0, N)
            within = tl.minimum(token, high - 1) if edge else token
            k, v = _keys_and_values(Context, within, kv_head, KV, DIM)
            scores = tl.dot(q, tl.trans(k))
            if EXTRA:
                sk = tl.load(_vectors(SContext, within, EXTRA))
                scores = tl.dot(sq, tl.trans(sk), scores)
            shares = tl.exp2(scores * (scale * LOG2_E) - lse)
            if edge:
                seen = (token[None, :] >= start[:, None]) & (token[None, :] <= at[:, None])
                shares = tl.where(seen, shares, 0.0)
            dscores = (shares * (tl.dot(dout, tl.trans(v)) - delta)).to(k.dtype)
            dq = tl.dot(dscores, k, dq)
            if EXTRA:
                dsq = tl.dot(dscores, sk, dsq)
    Mine = _vectors(DQ, index, DIM)
    tl.store(Mine, dq * scale + tl.load(Mine).to(tl.float32), real)
    if EXTRA:
        SMine = _vectors(DSQ, index, EXTRA)
        tl.store(SMine, dsq * scale + tl.load(SMine).to(tl.float32), real)


@triton.jit(do_not_specialize=["tokens"])
def _backward_keys(
    Q: tl.tensor, Context: tl.tensor, FirstReader: tl.tensor, EndReader: tl.tensor, Order: tl.tensor,
    DOut: tl.tensor, Lse: tl.tensor, Delta: tl.tensor, DContext: tl.tensor, SQ: tl.tensor,
    SContext: tl.tensor, DSContext: tl.tensor, tokens: tl.tensor, scale: tl.tensor,
    KV: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, EXTRA: tl.constexpr, M: tl.constexpr,
    N: tl.constexpr,
) -> None:  # fmt: skip
    kv_head = tl.program_id(0) % KV
    token = tl.load(Order + tl.program_id(0) // KV).to(tl.int32) * N + tl.arange(0, N)
    within = tl.minimum(token, tokens - 1)
    k, v = _keys_and_values(Context, within, kv_head, KV, DIM)
    begin = tl.load(FirstReader + within).to(tl.int32) * GROUP
    end = tl.load(EndReader + within).to(tl.int32) * GROUP
    high = tl.max(end)
    dk, dv = tl.zeros([N, DIM], tl.float32), tl.zeros([N, DIM], tl.float32)
    if EXTRA:
        sk, dsk = tl.load(_vectors(SContext, within, EXTRA)), tl.zeros([N, EXTRA], tl.float32)
    for first in range(tl.min(begin), high, M):
        query = first + tl.arange(0, M)
        _, index = _locate(tl.minimum(query, high - 1), kv_head, KV, GROUP)
        q, dout = tl.load(_vectors(Q, index, DIM)), tl.load(_vectors(DOut, index, DIM))
        scores = tl.dot(k, tl.trans(q))
        if EXTRA:
            sq = tl.load(_vectors(SQ, index, EXTRA))
            scores = tl.dot(sk, tl.trans(sq), scores)
        shares = tl.exp2(scores * (scale * LOG2_E) - tl.load(Lse + index)[None, :])
        shares = tl.where((query[None, :] >= begin[:, None]) & (query[None, :] < end[:, None]), shares, 0.0)
        dv = tl.dot(shares.to(q.dtype), dout, dv)
        dscores = (shares * (tl.dot(v, tl.trans(dout)) - tl.load(Delta + index)[None, :])).to(q.dtype)
        dk = tl.dot(dscores, q, dk)
        if EXTRA:
            dsk = tl.dot(dscores, sq, dsk)
    DKeys, real = _vectors(DContext, token.to(tl.int64) * 2 * KV + kv_head, DIM), (token < tokens)[:, None]
    tl.store(DKeys, dk * scale, real)
    tl.store(DKeys + KV * DIM, dv, real)
    if EXTRA:
        tl.store(_vectors(DSContext, token * KV + kv_head, EXTRA), dsk * scale, real)


@cache
def shared_memory(device: torch.device) -> int:
    """Bytes that one block may use."""
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.shared_memory_per_block_optin


def _shape(queries: Tensor, context: Tensor, shared: Tensor | None) -> dict[str, int]:
    _, heads, dim = queries.shape
    kv_heads = context.shape[1] // 2
    extra = 0 if shared is None else shared.shape[2]
    return {"KV": kv_heads, "GROUP": heads // kv_heads, "DIM": dim, "EXTRA": extra}


def _tile(kernel: str, shape: dict[str, int], device: torch.device) -> dict[str, int]:
    size = "large" if shared_memory(device) >= LARGE_TILES_NEED else "small"
    if shape["DIM"] > 128 or shape["EXTRA"] > 64:
        size = "wide heads"
    elif shape["EXTRA"]:
        size += " latent"
    return dict(zip(("M", "N", "num_warps", "num_stages"), TILES[size][kernel], strict=True))


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Rows, scale: float, q: Tensor, context: Tensor, own: Tensor, *shared: Tensor | None
    ) -> Tensor:
        out, lse = torch.empty_like(q), q.new_empty(q.shape[:2], dtype=torch.float32)
        shape = _shape(q, context, shared[0])
        tile = _tile("forward", shape, q.device)
        _forward[(triton.cdiv(len(q) * shape["GROUP"], tile["M"]) * shape["KV"],)](
            q, context, own, rows.start, rows.at, out, lse, *shared, len(q), len(own), scale, **shape, **tile
        )
        ctx.save_for_backward(q, context, own, out, lse, *shared)
        ctx.rows, ctx.scale = rows, scale
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, context, own, out, lse, sq, scontext, sown = ctx.saved_tensors
        rows, scale = ctx.rows, ctx.scale
        dq, dcontext, down, delta = (torch.empty_like(tensor) for tensor in (q, context, own, lse))
        dout = dout.contiguous()
        shape = _shape(q, context, sq)
        dsq = dscontext = dsown = None
        if sq is not None:  # the shared keys get a gradient from each key head, which is summed below
            dsq = torch.empty_like(sq)
            each_head = shape["KV"], shape["EXTRA"]
            dscontext, dsown = (keys.new_empty(*keys.shape[:-1], *each_head) for keys in (scontext, sown))
        _backward_own[(len(q) * shape["KV"],)](
            q, own, out, dout, lse, delta, dq, down, sq, sown, dsq, dsown, len(q), len(own), scale,
            **shape, BLOCK=triton.next_power_of_2(shape["GROUP"]), num_warps=1,
        )  # fmt: skip
        tile = _tile("queries", shape, q.device)
        _backward_queries[(triton.cdiv(len(q) * shape["GROUP"], tile["M"]) * shape["KV"],)](
            q, context, rows.start, rows.at, dout, lse, delta, dq, sq, scontext, dsq, len(q), scale,
            **shape, **tile,
        )  # fmt: skip
        tile = _tile("keys", shape, q.device)
        # The keys with the most readers go first, or their programs would finish long after the rest.
        order = (rows.first_reader[:: tile["N"]] - rows.end_reader[:: tile["N"]]).argsort()
        _backward_keys[(len(order) * shape["KV"],)](
            q, context, rows.first_reader, rows.end_reader, order, dout, lse, delta, dcontext,
            sq, scontext, dscontext, len(context), scale, **shape, **tile,
        )  # fmt: skip
        summed = (None if each is None else each.sum(-2) for each in (dscontext, dsown))
        return None, None, dq, dcontext, down, dsq, *summed


def _padded(tensor: Tensor) -> Tensor:
    """To a width that tiles can have."""
    missing = max(triton.next_power_of_2(tensor.shape[-1]), 16) - tensor.shape[-1]
    return F.pad(tensor, (0, missing)) if missing else tensor


def attend(
    queries: Tensor,
    context: Tensor,
    own: Tensor,
    rows: Rows,
    scale: float | None = None,
    shared: tuple[Tensor, Tensor, Tensor] | None = None,
) -> Tensor:
    dim = queries.shape[2]
    extra = map(_padded, shared) if shared else [None] * 3
    out = _Attend.apply(rows, scale or dim**-0.5, *map(_padded, (queries, context, own)), *extra)
    return (out if out.shape[2] == dim else out[:, :, :dim].contiguous()).flatten(1)
