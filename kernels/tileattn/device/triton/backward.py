"""The backward kernels. Both rebuild the weights from the LSE. One owns dq and one dk and dv, so no sum is atomic."""

import triton
import triton.language as tl

from tileattn.device.common.coordinates import Coordinates
from tileattn.device.common.dropout import amplify, drop, keeps, load_seed
from tileattn.device.common.gradients import (
    GradientViews,
    RowStats,
    rebuild_weights,
    score_gradient,
    scores_and_derivative,
)
from tileattn.device.common.masks import visible
from tileattn.device.common.scores import Scoring, load_per_head
from tileattn.device.common.sequences import SIZES, Batch, IndexTensors, extent, query_rows, sequence
from tileattn.device.common.spec import ConstSpec, tiled_name
from tileattn.device.common.tile_lists import listed, look_up, tile_list
from tileattn.device.common.tiles import (
    all_edge,
    in_range,
    key_tiles,
    query_tiles,
    tile_count,
    tile_start,
)
from tileattn.device.common.views import (
    KVViews,
    QueryViews,
    at,
    load_rows,
    load_tile,
    load_values,
    store_rows,
)
from tileattn.device.triton.keys import load_kv
from tileattn.device.triton.pieces import (
    accumulate,
    load_pieces,
    load_tile_pieces,
    row_products,
    store_pieces,
    zero_pieces,
)
from tileattn.device.triton.row_stats import (
    forward_stats,
    recompute_stats,
    score_coordinates,
    store_sink_gradient,
    store_stats,
)
from tileattn.device.triton.scheduler import assign_tile


@triton.jit(do_not_specialize=[*SIZES, "section"], repr=tiled_name("dq_kernel"))
def dq_kernel(
    queries: QueryViews,
    kv: KVViews,
    k_tma: tl.tensor,
    v_tma: tl.tensor,
    grads: GradientViews,
    scoring: Scoring,
    index: IndexTensors,
    size: int,
    q_size: int,
    k_size: int,
    table_stride: int,
    section: int,
    spec: ConstSpec,
) -> None:
    batch = Batch(index, size, q_size, k_size, table_stride)
    seq_id, kv_head, first = assign_tile(batch, index.cu_q, q_size, section, spec.group, True, spec)
    seq = sequence(batch, seq_id)
    if first >= seq.q_len * spec.group:
        return
    rows = query_rows(batch, seq, kv_head, first + tl.arange(0, spec.block_m), spec)
    q = load_pieces(at(queries.q, seq_id, rows.token, rows.head), rows.attends, spec)
    d_out = load_rows(at(grads.d_out, seq_id, rows.token, rows.head), rows.attends, spec.v)
    row, d_lse, large = forward_stats(d_out, queries, grads, seq, rows, spec)

    slope = load_per_head(scoring.slopes, seq_id, rows.head, rows.attends)[:, None]
    seed = load_seed(scoring.dropout)
    order = tile_list(scoring, seq_id, kv_head, first, spec)
    tiles = all_edge(listed(key_tiles(seq, first, first + spec.block_m, scoring, spec), order), large)
    dq, exact_delta = zero_pieces(spec), -d_lse
    for edge in tl.static_range(2):
        if edge:
            if large:
                row = recompute_stats(q, d_out, d_lse, kv, batch, scoring, seq, rows, tiles, slope, spec, order)
                tl.atomic_max(grads.large + seq_id * spec.kv_heads + kv_head, 1, sem="relaxed")
            store_stats(row, grads, seq_id, rows.token, rows.head, rows.exists)
        listed_tile = look_up(order, tiles, 0, edge)
        for step in range(tile_count(tiles, edge)):
            start = tile_start(tiles, step, edge, spec) if order is None else listed_tile * spec.block_n
            listed_tile = look_up(order, tiles, step + 1, edge)
            tile = load_kv(kv, (k_tma, v_tma), batch, seq, kv_head, tiles, start, edge, spec)
            qk = row_products(q, tile.k, spec)  # (queries, keys)
            dp = row_products((d_out,), tile.v, spec)
            place = score_coordinates(seq, rows, start, spec)
            x, derivative = scores_and_derivative(qk, place, start, slope, scoring, edge, spec)
            seen = visible(place, scoring, spec) if edge else None
            p = rebuild_weights(x, row.lse[:, None], row.row_max[:, None], seen, scoring, spec)
            dp = amplify(drop(dp, keeps(place, start, seed, scoring.dropout)), scoring.dropout)
            ds = score_gradient(p, dp, row.delta[:, None], derivative, edge, scoring, spec)
            dq = accumulate(dq, ds.to(d_out.dtype), tile.k)
            if grads.d_sinks is not None:
                exact_delta += tl.sum(p * dp, 1)
    store_pieces(at(grads.dq, seq_id, rows.token, rows.head), dq, scoring.scale, rows.exists, spec)
    if grads.d_sinks is not None:
        store_sink_gradient(RowStats(row.lse, exact_delta, row.row_max), grads, scoring, seq, rows, spec)


@triton.jit(do_not_specialize=[*SIZES, "section"], repr=tiled_name("dkdv_kernel"))
def dkdv_kernel(
    queries: QueryViews,
    kv: KVViews,
    q_tma: tl.tensor,
    d_out_tma: tl.tensor,
    grads: GradientViews,
    scoring: Scoring,
    index: IndexTensors,
    size: int,
    q_size: int,
    k_size: int,
    table_stride: int,
    section: int,
    wgmma: tl.constexpr,  # whether the products read their operands straight from shared memory
    spec: ConstSpec,
) -> None:
    batch = Batch(index, size, q_size, k_size, table_stride)
    seq_id, kv_head, first = assign_tile(batch, index.cu_k, k_size, section, 1, False, spec)
    seq = sequence(batch, seq_id)
    tokens = extent(index.cu_k, seq_id, size, k_size)[1]  # padding too, whose gradients are zeros
    if first >= tokens:
        return
    key = first + tl.arange(0, spec.block_m)
    token, exists = seq.k_start + key, key < tokens
    seed = load_seed(scoring.dropout)
    order = tile_list(scoring, seq_id, kv_head, first, spec)
    tiles = listed(query_tiles(seq, first, first + spec.block_m, scoring, spec), order)
    needed = exists if order is None else exists & (tiles.end > 0)
    k = load_pieces(at(kv.k, seq_id, token, kv_head), needed, spec)
    v = load_rows(at(kv.v, seq_id, token, kv_head), needed, spec.v)

    tiles = all_edge(tiles, tl.load(grads.large + seq_id * spec.kv_heads + kv_head) != 0)
    dk = zero_pieces(spec)
    dv = tl.full([spec.block_m, spec.v.block_d], 0.0, tl.float32)
    for edge in tl.static_range(2):
        listed_tile = look_up(order, tiles, 0, edge)
        # Beside two accumulators, hoisted values spill. Other products need k and v hoisted into shared memory.
        for step in tl.range(tl.where(seq_id < size, tile_count(tiles, edge) * spec.group, 0), disable_licm=wgmma):
            start = tile_start(tiles, step // spec.group, edge, spec) if order is None else listed_tile * spec.block_n
            listed_tile = look_up(order, tiles, (step + 1) // spec.group, edge)
            head = kv_head * spec.group + step % spec.group
            query = start + tl.arange(0, spec.block_n)
            mask = in_range(tiles, query) if edge else None
            q = load_tile_pieces(queries.q, q_tma, seq_id, seq.q_start + start, head, mask, spec)
            d_out = load_tile(grads.d_out, d_out_tma, seq_id, seq.q_start + start, head, mask, spec.v, spec)
            saved = at(grads.saved, seq_id, seq.q_start + query, head)
            lse, delta = load_values(saved, mask)[None, :], load_values(saved + grads.field_stride, mask)[None, :]
            row_max = load_values(saved + 2 * grads.field_stride, mask)[None, :] if edge else None
            qk = row_products(k, q, spec)  # (keys, queries)
            dp = row_products((v,), (d_out,), spec)
            place = Coordinates(seq, head, query[None, :] + (seq.k_len - seq.q_len), key[:, None])
            slope = load_per_head(scoring.slopes, seq_id, head, True)
            x, derivative = scores_and_derivative(qk, place, first, slope, scoring, edge, spec)
            seen = visible(place, scoring, spec) if edge else None
            if edge:
                lse = tl.where(in_range(tiles, query)[None, :], lse, float("inf"))
            p = rebuild_weights(x, lse, row_max, seen, scoring, spec)
            kept = keeps(place, start, seed, scoring.dropout)
            ds = score_gradient(p, amplify(drop(dp, kept), scoring.dropout), delta, derivative, edge, scoring, spec)
            dv = tl.dot(drop(p, kept).to(v.dtype), d_out, dv, input_precision="ieee")
            dk = accumulate(dk, ds.to(v.dtype), q)
    store_pieces(at(grads.dk, seq_id, token, kv_head), dk, scoring.scale, exists, spec)
    store_rows(at(grads.dv, seq_id, token, kv_head), amplify(dv, scoring.dropout), exists, spec.v)
