"""Gradients, with the weights rebuilt from the LSE. One kernel owns dq and one dk and dv, so no sum is atomic."""

from typing import NamedTuple

import triton
import triton.language as tl

from tileattn.device.attend import Queries
from tileattn.device.keys import Keys, load_keys
from tileattn.device.order import my_tile
from tileattn.device.scores import LOG2E, Scoring, head_values, score_factor, score_units, scores, visible
from tileattn.device.sequences import SIZES, Batch, Index, Rows, Sequence, extent, query_rows, sequence
from tileattn.device.softmax import LOWEST, softmax_finish, softmax_start, softmax_step
from tileattn.device.spec import tiled_name
from tileattn.device.tiles import Span, all_edge, any_row, key_span, query_span, tile_count, tile_start, within
from tileattn.device.views import Seal, View, at, load_rows, load_tile, load_values, store_rows

# Up to here the rounding of an LSE moves the weights by less than fp16's own rounding does.
LARGE_LSE = tl.constexpr(512.0)


class Gradients(NamedTuple):
    d_out: View
    d_lse: View  # or None
    dq: View
    dk: View
    dv: View
    d_sinks: View  # each row's share, or None
    # What the first kernel leaves for the second, with consecutive tokens side by side:
    saved: View
    field_stride: int  # from one of a row's RowValues to the next; more views would take registers
    large: tl.tensor  # (sequence, KV head): zero unless some row has a top
    seal: Seal = None


class RowValues(NamedTuple):
    """Where the LSE is large, it is counted from the row's largest x. Elsewhere the top is 0."""

    lse: tl.tensor
    delta: tl.tensor  # the weighted mean of dp, less the LSE's gradient
    top: tl.tensor


@triton.jit
def scored(
    qk: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    first_key: tl.tensor,
    slope: tl.tensor,
    scoring: Scoring,
    exact: tl.constexpr,
    S: tl.constexpr,
) -> tuple:
    """The softmax's x, and the softcap's derivative."""
    if S.plain:
        result = qk, 1.0
    else:
        result = scores(qk * score_factor(scoring, S), query - first_key, key - first_key, slope, scoring, exact, S)
    return result


@triton.jit
def weights_and_gradient(
    x: tl.tensor,
    derivative: tl.tensor,
    dp: tl.tensor,
    row: RowValues,
    seen: tl.tensor,
    scoring: Scoring,
    S: tl.constexpr,
) -> tuple:
    """The softmax's weights, and the gradient of the scaled q·k. Either axis may be the queries'.

    Inner tiles have no mask in `seen`, and no top.
    """
    if seen is not None:
        x -= row.top
    x *= score_units(scoring, S)[0]
    # In fp32, rounding the LSE on its way to log2 units would be the largest error of all.
    p = tl.exp2(tl.fma(row.lse, -LOG2E, x) if S.fp32 else x - row.lse * LOG2E)
    if seen is not None:
        p = tl.where(seen, p, 0.0)
    return p, p * (dp - row.delta) * derivative


@triton.jit
def recount(
    q: tl.tensor,
    d_out: tl.tensor,
    keys: Keys,
    batch: Batch,
    scoring: Scoring,
    seq: Sequence,
    rows: Rows,
    span: Span,
    slope: tl.tensor,
    S: tl.constexpr,
) -> RowValues:
    """From a pass of their own over the keys, so free of the rounding of the LSE and of the output."""
    unit = tl.full([S.block_m], score_units(scoring, S)[0], tl.float32)
    state, mean = softmax_start(tl.full([S.block_m], LOWEST, tl.float32)), tl.zeros_like(unit)
    # This loop seldom runs, so it must take no registers or buffers from those that do.
    for step in tl.range(span.first, span.end, num_stages=1, disable_licm=True):
        start = step * S.block_n
        tile = load_keys(keys, (None, None), batch, seq, rows.kv_head, span, start, True, S)
        qk = tl.dot(q, tile.k[0].T, input_precision="ieee")
        dp = tl.dot(d_out, tile.v[0].T, input_precision="ieee")
        query, key = rows.position[:, None], start + tl.arange(0, S.block_n)[None, :]
        x = scored(qk, query, key, start, slope, scoring, True, S)[0]
        x = tl.where(visible(query, key, seq.k_len, scoring, S), x, -float("inf"))
        state, p, decay = softmax_step(state, x, unit, None)
        mean = mean * decay.ravel() + tl.sum(p * dp, 1)
    top = tl.where(state.total == 0, 0.0, state.top)
    norm, lse = softmax_finish(state, tl.zeros_like(top), sink_above(top, scoring, rows, S))
    return RowValues(lse.top + lse.rest, mean * norm, top)


@triton.jit
def sink_above(top: tl.tensor, scoring: Scoring, rows: Rows, S: tl.constexpr) -> tl.tensor:
    """The rows' sinks counted from their tops, or None."""
    sink = None
    if scoring.sinks is not None:
        sink = head_values(scoring.sinks, 0, rows.head, rows.attends) - tl.fma(top, score_units(scoring, S)[1], 0.0)
    return sink


@triton.jit(do_not_specialize=[*SIZES, "section"], repr=tiled_name("dq_kernel"))
def dq_kernel(
    queries: Queries,
    keys: Keys,
    k_tma: tl.tensor,
    v_tma: tl.tensor,
    grads: Gradients,
    scoring: Scoring,
    index: Index,
    size: int,
    q_size: int,
    k_size: int,
    table_stride: int,
    section: int,
    S: tl.constexpr,
) -> None:
    batch = Batch(index, size, q_size, k_size, table_stride)
    id, kv_head, first = my_tile(batch, index.cu_q, q_size, section, S.group, True, S)
    seq = sequence(batch, id)
    if first >= seq.q_len * S.group:
        return
    rows = query_rows(batch, seq, kv_head, first + tl.arange(0, S.block_m), S)
    q = load_rows(at(queries.q, id, rows.token, rows.head), rows.attends, S)
    d_out = load_rows(at(grads.d_out, id, rows.token, rows.head), rows.attends, S)
    out = load_rows(at(queries.out, id, rows.token, rows.head), rows.attends, S)
    lse = load_values(at(queries.lse, id, rows.token, rows.head), rows.attends)
    delta = tl.sum(out.to(tl.float32) * d_out.to(tl.float32), 1)
    d_lse = tl.zeros_like(lse)
    if grads.d_lse is not None:
        d_lse = load_values(at(grads.d_lse, id, rows.token, rows.head), rows.attends)
    blind = lse == -float("inf")
    row = RowValues(lse, tl.where(blind, 0.0, delta - d_lse), tl.zeros_like(lse))
    large = any_row(~blind & (tl.abs(lse) > LARGE_LSE))

    slope = head_values(scoring.slopes, id, rows.head, rows.attends)[:, None]
    span = all_edge(key_span(seq, first, first + S.block_m, scoring, S), large)
    dq, exact_delta = tl.full([S.block_m, S.block_d], 0.0, tl.float32), -d_lse
    for edge in tl.static_range(2):
        if edge:
            if large:
                row = recount(q, d_out, keys, batch, scoring, seq, rows, span, slope, S)
                row = RowValues(row.lse, tl.where(blind, 0.0, row.delta - d_lse), row.top)
                tl.atomic_max(grads.large + id * S.kv_heads + kv_head, 1, sem="relaxed")
            saved = at(grads.saved, id, rows.token, rows.head)
            for i in tl.static_range(len(row)):
                tl.store(saved + i * grads.field_stride, row[i], rows.exists)
        for step in range(tile_count(span, edge)):
            start = tile_start(span, step, edge, S)
            tile = load_keys(keys, (k_tma, v_tma), batch, seq, kv_head, span, start, edge, S)
            qk = tl.dot(q, tile.k[0].T, input_precision="ieee")  # (queries, keys)
            dp = tl.dot(d_out, tile.v[0].T, input_precision="ieee")
            query, key = rows.position[:, None], start + tl.arange(0, S.block_n)[None, :]
            x, derivative = scored(qk, query, key, start, slope, scoring, edge, S)
            seen = visible(query, key, seq.k_len, scoring, S) if edge else None
            columns = RowValues(row.lse[:, None], row.delta[:, None], row.top[:, None])
            p, ds = weights_and_gradient(x, derivative, dp, columns, seen, scoring, S)
            dq = tl.dot(ds.to(q.dtype), tile.k[0], dq, input_precision="ieee")
            if grads.d_sinks is not None:  # it sums over every row, so the rounding of `out` would show
                exact_delta += tl.sum(p * dp, 1)
    store_rows(at(grads.dq, id, rows.token, rows.head), dq * scoring.scale, rows.exists, S)
    if grads.d_sinks is not None:  # a sink is a key whose value is 0
        weight = tl.exp(sink_above(row.top, scoring, rows, S) - row.lse)
        d_sink = tl.where(rows.attends & (row.lse != -float("inf")), -weight * exact_delta, 0.0)
        tl.store(at(grads.d_sinks, id, rows.token, rows.head), d_sink, rows.exists)


@triton.jit(do_not_specialize=[*SIZES, "section"], repr=tiled_name("dkdv_kernel"))
def dkdv_kernel(
    queries: Queries,
    keys: Keys,
    q_tma: tl.tensor,
    d_out_tma: tl.tensor,
    grads: Gradients,
    scoring: Scoring,
    index: Index,
    size: int,
    q_size: int,
    k_size: int,
    table_stride: int,
    section: int,
    S: tl.constexpr,
) -> None:
    batch = Batch(index, size, q_size, k_size, table_stride)
    id, kv_head, first = my_tile(batch, index.cu_k, k_size, section, 1, False, S)
    seq = sequence(batch, id)
    tokens = extent(index.cu_k, id, size, k_size)[1]  # padding too, whose gradients are zeros
    if first >= tokens:
        return
    key = first + tl.arange(0, S.block_m)
    token, exists = seq.k_start + key, key < tokens
    k = load_rows(at(keys.k, id, token, kv_head), exists, S)
    v = load_rows(at(keys.v, id, token, kv_head), exists, S)

    large = tl.load(grads.large + id * S.kv_heads + kv_head) != 0
    span = all_edge(query_span(seq, first, first + S.block_m, scoring, S), large)
    dk, dv = tl.full([S.block_m, S.block_d], 0.0, tl.float32), tl.full([S.block_m, S.block_d], 0.0, tl.float32)
    for edge in tl.static_range(2):
        # Beside two accumulators, hoisted values spill. Other products need k and v hoisted into shared memory.
        for step in tl.range(tl.where(id < size, tile_count(span, edge) * S.group, 0), disable_licm=S.wgmma):
            start, head = tile_start(span, step // S.group, edge, S), kv_head * S.group + step % S.group
            query = start + tl.arange(0, S.block_n)
            mask = within(span, query) if edge else None
            q = load_tile(queries.q, q_tma, id, seq.q_start + start, head, mask, S)
            d_out = load_tile(grads.d_out, d_out_tma, id, seq.q_start + start, head, mask, S)
            saved = at(grads.saved, id, seq.q_start + query, head)
            lse, delta = load_values(saved, mask)[None, :], load_values(saved + grads.field_stride, mask)[None, :]
            top = load_values(saved + 2 * grads.field_stride, mask)[None, :] if edge else None
            qk = tl.dot(k, q.T, input_precision="ieee")  # (keys, queries)
            dp = tl.dot(v, d_out.T, input_precision="ieee")
            position, slope = query[None, :] + (seq.k_len - seq.q_len), head_values(scoring.slopes, id, head, True)
            x, derivative = scored(qk, position, key[:, None], first, slope, scoring, edge, S)
            seen = visible(position, key[:, None], seq.k_len, scoring, S) if edge else None
            if edge:
                lse = tl.where(within(span, query)[None, :], lse, float("inf"))
            p, ds = weights_and_gradient(x, derivative, dp, RowValues(lse, delta, top), seen, scoring, S)
            dv = tl.dot(p.to(v.dtype), d_out, dv, input_precision="ieee")
            dk = tl.dot(ds.to(k.dtype), q, dk, input_precision="ieee")
    store_rows(at(grads.dk, id, token, kv_head), dk * scoring.scale, exists, S)
    store_rows(at(grads.dv, id, token, kv_head), dv, exists, S)
