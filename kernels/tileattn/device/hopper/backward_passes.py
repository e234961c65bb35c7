"""The two passes over the query rows, in plain Triton, that run before and after the Hopper backward kernel."""

import triton
import triton.language as tl

from tileattn.device.common.gradients import GradientViews, RowStats
from tileattn.device.common.scores import Scoring, load_per_head
from tileattn.device.common.sequences import SIZES, Batch, IndexTensors, Sequence, query_rows, sequence
from tileattn.device.common.spec import ConstSpec
from tileattn.device.common.tile_lists import listed, tile_list
from tileattn.device.common.tiles import key_tiles
from tileattn.device.common.views import KVViews, QueryViews, View, at, load_rows, store_rows
from tileattn.device.triton.row_stats import forward_stats, recompute_stats, store_sink_gradient, store_stats
from tileattn.device.triton.scheduler import assign_tile


@triton.jit
def stats_start(seq: Sequence, tile: tl.constexpr, spec: ConstSpec) -> tl.tensor:
    """Return where a sequence's RowStats start on the token axis. They fill whole tiles, so that TMA can load them."""
    start = seq.q_start
    if spec.packed:
        start = (start // tile + seq.id) * tile
    return start


@triton.jit
def pad_stats(grads: GradientViews, seq: Sequence, kv_head: tl.tensor, tile: tl.constexpr, spec: ConstSpec) -> None:
    """Fill the last tile with rows whose LSE is infinite, so that their weights are 0 with no mask."""
    query = seq.q_len + tl.arange(0, tile)
    token, spare = stats_start(seq, tile, spec) + query, query < tl.cdiv(seq.q_len, tile) * tile
    for head in range(kv_head * spec.group, (kv_head + 1) * spec.group):
        store_stats(RowStats(float("inf"), 0.0, 0.0), grads, seq.id, token, head, spare)


@triton.jit(do_not_specialize=SIZES)
def prepare_backward_kernel(
    queries: QueryViews,
    kv: KVViews,
    grads: GradientViews,
    dq_sum: View,
    scoring: Scoring,
    index: IndexTensors,
    size: int,
    q_size: int,
    k_size: int,
    table_stride: int,
    tile: tl.constexpr,  # queries in a step of the main kernel
    spec: ConstSpec,
) -> None:
    """Save each row's statistics and its share of the sink's gradient, and zero its fp32 sum of dq."""
    batch = Batch(index, size, q_size, k_size, table_stride)
    seq_id, kv_head, first = assign_tile(batch, index.cu_q, q_size, 1, spec.group, True, spec)
    seq = sequence(batch, seq_id)
    if first >= seq.q_len * spec.group:
        return
    rows = query_rows(batch, seq, kv_head, first + tl.arange(0, spec.block_m), spec)
    d_out = load_rows(at(grads.d_out, seq_id, rows.token, rows.head), rows.attends, spec.v)
    stats, d_lse, large = forward_stats(d_out, queries, grads, seq, rows, spec)
    zeros = tl.full([spec.block_m, spec.k.block_d], 0.0, tl.float32)
    store_rows(at(dq_sum, seq_id, rows.token, rows.head), zeros, rows.exists, spec.k)

    if large | (grads.d_sinks is not None):
        q = load_rows(at(queries.q, seq_id, rows.token, rows.head), rows.attends, spec.k)
        slope = load_per_head(scoring.slopes, seq_id, rows.head, rows.attends)[:, None]
        order = tile_list(scoring, seq_id, kv_head, first, spec)
        tiles = listed(key_tiles(seq, first, first + spec.block_m, scoring, spec), order)
        exact = recompute_stats((q,), d_out, d_lse, kv, batch, scoring, seq, rows, tiles, slope, spec, order)
        if grads.d_sinks is not None:
            store_sink_gradient(exact, grads, scoring, seq, rows, spec)
        if large:
            stats = RowStats(exact.lse, exact.delta, exact.row_max)
            tl.atomic_max(grads.large + seq_id * spec.kv_heads + kv_head, 1, sem="relaxed")
    token = rows.token - seq.q_start + stats_start(seq, tile, spec)
    store_stats(stats, grads, seq_id, token, rows.head, rows.exists)
    if first == 0:
        pad_stats(grads, seq, kv_head, tile, spec)


@triton.jit(do_not_specialize=["count"])
def round_dq_kernel(dq_sum: tl.tensor, dq: tl.tensor, scale: float, count: tl.int64, block: tl.constexpr) -> None:
    """Scale the sum and round it to dq's type. Both are contiguous, with `count` groups of 8 channels."""
    group = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)[:, None]
    element = group * 8 + tl.arange(0, 8)[None, :]
    tl.store(dq + element, tl.load(dq_sum + element, group < count) * scale, group < count)
