"""Flash attention for one tile of query rows. Prefill and decode differ only in how they share out the tiles."""

import triton
import triton.language as tl

from tileattn.device.common.coordinates import Coordinates
from tileattn.device.common.dropout import amplify, drop, keeps, load_seed
from tileattn.device.common.masks import visible
from tileattn.device.common.quantize import FP16_EXPONENT, bits
from tileattn.device.common.scores import (
    LN2,
    Scoring,
    load_bias,
    load_per_head,
    modify_scores,
    score_factor,
    score_units,
)
from tileattn.device.common.sequences import Batch, Rows, Sequence
from tileattn.device.common.softmax import (
    LOWEST,
    Lse,
    SoftmaxState,
    fast_softmax_step,
    softmax_finish,
    softmax_start,
    softmax_step,
)
from tileattn.device.common.spec import ConstSpec
from tileattn.device.common.tile_lists import look_up
from tileattn.device.common.tiles import TileRange, all_edge, any_row, next_inner_start, tile_count, tile_start
from tileattn.device.common.views import KVViews, QueryViews, View, at, store_rows
from tileattn.device.triton.keys import load_dense_k, load_kv, load_v
from tileattn.device.triton.pieces import accumulate, row_products
from tileattn.device.triton.storage import Query, load_query, restore_output

# How far from 0 a row maximum may be for fast_softmax_step, in log2 units. Where that step scales x, its rounding
# differs from tile to tile, and must stay below that of a bf16 weight. Otherwise it must only leave the weights within
# fp16.
FAST_RANGE_SCALED = tl.constexpr(2.0**16)
FAST_RANGE_LOG2 = tl.constexpr(2.0**22)

# In a tile of up to 32 rows the warps lie side by side along the keys, so a sum along a row takes barriers. The loop
# therefore keeps a sum for each of the columns that four warps cover, and adds those up once, at the end.
SHORT_TILE, WARP_COLUMNS = tl.constexpr(32), tl.constexpr(32)


@triton.jit
def attend(
    q: View,
    kv: KVViews,
    tma: tl.tuple,
    batch: Batch,
    scoring: Scoring,
    seq: Sequence,
    rows: Rows,
    tiles: TileRange,
    order: tl.tensor,  # a mask's list of tiles, or None
    takes_sinks: tl.tensor,
    spec: ConstSpec,
) -> tuple:
    """Return the fp32 output (block_m, v.block_d) and the LSE (block_m,) of `rows` over the key tiles in `tiles`."""
    query = load_query(q, kv, seq, rows, spec)
    factor = score_factor(scoring, spec)
    gain, shift = (query.gain * factor)[:, None], query.shift * factor
    slope = load_per_head(scoring.slopes, seq.id, rows.head, rows.attends)[:, None]
    seed = load_seed(scoring.dropout)
    head, position, column = rows.head[:, None], rows.position[:, None], tl.arange(0, spec.block_n)[None, :]
    row_gain = query.gain if spec.scale_only else tl.full([spec.block_m], 1.0, tl.float32)
    unit, natural = score_units(scoring, spec)
    unit, natural = unit * row_gain, natural * row_gain

    # The maximum starts at the bottom of the fast range, so its last value tells whether every step was in range.
    fast_range = (FAST_RANGE_SCALED if spec.scale_only or spec.natural_units else FAST_RANGE_LOG2) / unit
    state = softmax_start(tl.full([spec.block_m], LOWEST, tl.float32) if spec.fp32 else -fast_range)
    partial_sums: tl.constexpr = (
        spec.block_m <= SHORT_TILE and spec.block_n >= WARP_COLUMNS and not (spec.fp32 or spec.keys_first)
    )
    if partial_sums:
        state = SoftmaxState(state.row_max, state.offset, tl.full([spec.block_m, WARP_COLUMNS], 0.0, tl.float32))
    v_parts: tl.constexpr = spec.v.parts
    acc = (tl.full([spec.block_m, spec.v.block_d // v_parts], 0.0, tl.float32),) * v_parts
    v_dtype: tl.constexpr = tl.float16 if spec.v.quantised and not spec.fp32 else q.ptr.dtype.element_ty
    if spec.scores_ahead:
        x_ahead = first_inner_product(query, kv, tma, seq, rows.kv_head, tiles, order, spec)
    for edge in tl.static_range(1 if spec.sparse else 0, 2):  # any slot may be padding, so those are all edge tiles
        if edge and not spec.fp32:
            state, acc, tiles = restart_if(any_row(tl.abs(state.row_max) >= fast_range), state, acc, tiles)
        listed_tile, next_listed = look_up(order, tiles, 0, edge), look_up(order, tiles, 1, edge)
        for step in range(tile_count(tiles, edge)):
            start = tile_start(tiles, step, edge, spec) if order is None else listed_tile * spec.block_n
            k_start = None
            if spec.scores_ahead and not edge:
                k_start = next_inner_start(tiles, step, spec) if order is None else next_listed * spec.block_n
            listed_tile, next_listed = look_up(order, tiles, step + 1, edge), look_up(order, tiles, step + 2, edge)
            tile = load_kv(kv, tma, batch, seq, rows.kv_head, tiles, start, edge, spec, k_start)
            place = Coordinates(seq, head, position, start + column)
            # If these loads came after the product, Triton would also do the softmax in their layout.
            bias = load_bias(place, scoring, spec)
            seen = (tile.present[None, :] if spec.sparse else visible(place, scoring, spec)) if edge else None

            if spec.keys_first:
                x = row_products(tile.k, query.parts, spec).T
            else:
                x = row_products(query.parts, tile.k, spec)  # (block_m, block_n)
            if spec.scores_ahead and not edge:  # that was the next tile's, so this tile's softmax can run under it
                x, x_ahead = x_ahead, x
            if not spec.scale_only:
                x = x * tile.k_scale[None, :] * gain
                if spec.nonlinear and kv.k_offset is not None:
                    x += shift[:, None]
                x = modify_scores(x, place, start, slope, scoring, edge or spec.fp32, spec, bias)
            if edge:
                x = tl.where(seen, x, -float("inf"))

            v_exponents = scale_exponents(tile.v_scale) if spec.v.token_scales and not spec.fp32 else None
            if edge or spec.fp32:
                state, p, rescale = softmax_step(state, x, unit, v_exponents)
            else:
                if spec.v.token_scales and spec.natural_units:
                    v_exponents *= LN2
                state, p, rescale = fast_softmax_step(state, x, unit, v_exponents)
            p = drop(p * tile.v_scale[None, :], keeps(place, start, seed, scoring.dropout)).to(v_dtype)
            acc = accumulate(acc, p, load_v(tile, edge, spec), rescale)

    # The shift is the same for every key, so under linear hooks it could wait until now.
    row_max = tl.fma(state.row_max, natural, 0.0 if spec.nonlinear else query.shift * scoring.scale)
    sink = None
    if scoring.sinks is not None:
        sink = load_per_head(scoring.sinks, 0, rows.head, rows.attends)
        sink = tl.where(rows.attends & takes_sinks, sink, -float("inf"))
    row_sum = tl.sum(state.row_sum, 1) if partial_sums else state.row_sum
    state = SoftmaxState(state.row_max, state.offset, tl.where(rows.attends, row_sum, 0.0))
    norm, lse = softmax_finish(state, row_max, sink)
    norm = amplify(norm, scoring.dropout)
    return tl.where(state.row_sum[:, None] == 0, 0.0, restore_output(acc, kv, rows, spec) * norm[:, None]), lse


@triton.jit
def restart_if(failed: tl.tensor, state: SoftmaxState, acc: tl.tuple, tiles: TileRange) -> tuple:
    """Discard the work of the inner loop, and give its tiles to the edge loop."""
    sums = ()
    for i in tl.static_range(len(acc)):
        sums += (tl.where(failed, 0.0, acc[i]),)  # type: ignore[assignment]
    state = SoftmaxState(tl.where(failed, LOWEST, state.row_max), state.offset, tl.where(failed, 0.0, state.row_sum))
    return state, sums, all_edge(tiles, failed)


@triton.jit
def first_inner_product(
    query: Query,
    kv: KVViews,
    tma: tl.tuple,
    seq: Sequence,
    head: tl.tensor,
    tiles: TileRange,
    order: tl.tensor,
    spec: ConstSpec,
) -> tl.tensor:
    x = tl.full([spec.block_m, spec.block_n], 0.0, tl.float32)
    if tile_count(tiles, False) > 0:
        start = tile_start(tiles, 0, False, spec) if order is None else look_up(order, tiles, 0, False) * spec.block_n
        x = row_products(query.parts, load_dense_k(kv, tma, seq, head, start, None, spec), spec)
    return x


@triton.jit
def scale_exponents(v_scale: tl.tensor) -> tl.tensor:
    """V's per-token scales multiply the weights, so it is their product that must fit fp16.

    A float's bits, read as an integer, give its log2 to within 0.09, in fewer instructions than its exponent takes.
    """
    size = tl.maximum(tl.abs(v_scale), 2.0**-80)  # the floor keeps the weights alone within fp32
    return tl.fma(bits(size).to(tl.float32), 2.0**-23, -127.0 - FP16_EXPONENT)


@triton.jit
def store_result(queries: QueryViews, seq: Sequence, rows: Rows, out: tl.tensor, lse: Lse, spec: ConstSpec) -> None:
    store_rows(at(queries.out, seq.id, rows.token, rows.head), out, rows.exists, spec.v)
    if queries.lse is not None:
        tl.store(at(queries.lse, seq.id, rows.token, rows.head), lse.row_max + lse.log_sum, rows.exists)
