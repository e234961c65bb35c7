"""Gradients, with the weights rebuilt from the LSE. One kernel owns dq and one dk and dv, so nothing is atomic."""

from typing import NamedTuple

import triton
import triton.language as tl

from tileattn.device.attend import Queries
from tileattn.device.keys import Keys, load_keys
from tileattn.device.order import my_tile
from tileattn.device.scores import LOG2E, Scoring, head_values, score_factor, scores, visible
from tileattn.device.sequences import SIZES, Batch, Index, extent, query_rows, sequence
from tileattn.device.spec import tiled_name
from tileattn.device.tiles import key_span, query_span, tile_count, tile_start, within
from tileattn.device.views import Seal, View, at, load_rows, load_tile, load_values, store_rows


class Gradients(NamedTuple):
    d_out: View
    d_lse: View  # or None
    dq: View
    dk: View
    dv: View
    d_sinks: View  # each row's share, or None
    # What the first kernel leaves for the second, with consecutive tokens side by side:
    lse: View
    to_delta: int  # from a row's LSE to the weighted mean of its dp; a second view would take registers
    seal: Seal = None


@triton.jit
def weights_and_gradient(
    qk: tl.tensor,
    dp: tl.tensor,
    lse: tl.tensor,
    delta: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    k_len: tl.tensor,
    slope: tl.tensor,
    scoring: Scoring,
    edge: tl.constexpr,
    S: tl.constexpr,
) -> tuple:
    """The softmax's weights, and the gradient of the scaled q·k. Either axis may be the queries'."""
    x, derivative = scores(qk * score_factor(scoring, S), query, key, slope, scoring, S)
    # In fp32, rounding the LSE on its way to log2 units would be the largest error of all.
    p = tl.exp2(tl.fma(lse, -LOG2E, x) if S.fp32 else x - lse * LOG2E)
    if edge:
        p = tl.where(visible(query, key, k_len, scoring, S), p, 0.0)
    return p, p * (dp - delta) * derivative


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
    delta = tl.where(lse == -float("inf"), 0.0, delta - d_lse)
    saved = at(grads.lse, id, rows.token, rows.head)
    tl.store(saved, lse, rows.exists)
    tl.store(saved + grads.to_delta, delta, rows.exists)

    slope = head_values(scoring.slopes, id, rows.head, rows.attends)[:, None]
    span = key_span(seq, first, first + S.block_m, scoring, S)
    dq, exact_delta = tl.full([S.block_m, S.block_d], 0.0, tl.float32), -d_lse
    for edge in tl.static_range(2):
        for step in range(tile_count(span, edge)):
            start = tile_start(span, step, edge, S)
            tile = load_keys(keys, (k_tma, v_tma), batch, seq, kv_head, span, start, edge, S)
            qk = tl.dot(q, tile.k[0].T, input_precision="ieee")  # (queries, keys)
            dp = tl.dot(d_out, tile.v[0].T, input_precision="ieee")
            query, key = rows.position[:, None], start + tl.arange(0, S.block_n)[None, :]
            p, ds = weights_and_gradient(
                qk, dp, lse[:, None], delta[:, None], query, key, seq.k_len, slope, scoring, edge, S
            )
            dq = tl.dot(ds.to(q.dtype), tile.k[0], dq, input_precision="ieee")
            if grads.d_sinks is not None:  # it sums over every row, so the rounding of `out` would show
                exact_delta += tl.sum(p * dp, 1)
    store_rows(at(grads.dq, id, rows.token, rows.head), dq * scoring.scale, rows.exists, S)
    if grads.d_sinks is not None:  # a sink is a key whose value is 0
        weight = tl.exp(head_values(scoring.sinks, 0, rows.head, rows.attends) - lse)
        d_sink = tl.where(rows.attends & (lse != -float("inf")), -weight * exact_delta, 0.0)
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

    span = query_span(seq, first, first + S.block_m, scoring, S)
    dk, dv = tl.full([S.block_m, S.block_d], 0.0, tl.float32), tl.full([S.block_m, S.block_d], 0.0, tl.float32)
    for edge in tl.static_range(2):
        # Beside two accumulators, hoisted values spill. Other products need k and v hoisted into shared memory.
        for step in tl.range(tl.where(id < size, tile_count(span, edge) * S.group, 0), disable_licm=S.wgmma):
            start, head = tile_start(span, step // S.group, edge, S), kv_head * S.group + step % S.group
            query = start + tl.arange(0, S.block_n)
            mask = within(span, query) if edge else None
            q = load_tile(queries.q, q_tma, id, seq.q_start + start, head, mask, S)
            d_out = load_tile(grads.d_out, d_out_tma, id, seq.q_start + start, head, mask, S)
            saved = at(grads.lse, id, seq.q_start + query, head)
            lse, delta = load_values(saved, mask)[None, :], load_values(saved + grads.to_delta, mask)[None, :]
            if edge:
                lse = tl.where(within(span, query)[None, :], lse, float("inf"))
            qk = tl.dot(k, q.T, input_precision="ieee")  # (keys, queries)
            dp = tl.dot(v, d_out.T, input_precision="ieee")
            position, slope = query[None, :] + (seq.k_len - seq.q_len), head_values(scoring.slopes, id, head, True)
            p, ds = weights_and_gradient(qk, dp, lse, delta, position, key[:, None], seq.k_len, slope, scoring, edge, S)
            dv = tl.dot(p.to(v.dtype), d_out, dv, input_precision="ieee")
            dk = tl.dot(ds.to(k.dtype), q, dk, input_precision="ieee")
    store_rows(at(grads.dk, id, token, kv_head), dk * scoring.scale, exists, S)
    store_rows(at(grads.dv, id, token, kv_head), dv, exists, S)
