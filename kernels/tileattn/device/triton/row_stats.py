"""The statistics of each query row that a backward pass needs, and the gradient of the sinks."""

import triton
import triton.language as tl

from tileattn.device.common.coordinates import Coordinates
from tileattn.device.common.dropout import amplify, drop, keeps, load_seed
from tileattn.device.common.gradients import GradientViews, RowStats, scores_and_derivative
from tileattn.device.common.masks import visible
from tileattn.device.common.scores import Scoring, load_per_head, score_units
from tileattn.device.common.sequences import Batch, Rows, Sequence
from tileattn.device.common.softmax import LOWEST, softmax_finish, softmax_start, softmax_step
from tileattn.device.common.spec import ConstSpec
from tileattn.device.common.tiles import TileRange, any_row
from tileattn.device.common.views import KVViews, QueryViews, at, load_rows, load_values
from tileattn.device.triton.keys import load_kv
from tileattn.device.triton.pieces import row_products

# Up to here the rounding of an LSE moves the weights by less than fp16's own rounding does.
LARGE_LSE = tl.constexpr(512.0)


@triton.jit
def forward_stats(
    d_out: tl.tensor, queries: QueryViews, grads: GradientViews, seq: Sequence, rows: Rows, spec: ConstSpec
) -> tuple:
    """Return the RowStats that the forward's results give, the LSE's gradient, and whether some LSE is large."""
    out = load_rows(at(queries.out, seq.id, rows.token, rows.head), rows.attends, spec.v)
    lse = load_values(at(queries.lse, seq.id, rows.token, rows.head), rows.attends)
    delta = tl.sum(out.to(tl.float32) * d_out.to(tl.float32), 1)
    empty = lse == -float("inf")
    d_lse = tl.zeros_like(lse)
    if grads.d_lse is not None:
        d_lse = load_values(at(grads.d_lse, seq.id, rows.token, rows.head), rows.attends & ~empty)
    stats = RowStats(dividing_lse(lse, spec), tl.where(empty, 0.0, delta - d_lse), tl.zeros_like(lse))
    limit: tl.constexpr = float("inf") if spec.more_keys else LARGE_LSE  # a part of the keys cannot give the LSE again
    return stats, d_lse, any_row(~empty & (tl.abs(lse) > limit))


@triton.jit
def dividing_lse(lse: tl.tensor, spec: ConstSpec) -> tl.tensor:
    """A bias or a score_mod can hide all of a row in the inner tiles, where -inf less an LSE of -inf would be NaN."""
    if spec.natural_units:
        lse = tl.where(lse == -float("inf"), float("inf"), lse)
    return lse


@triton.jit
def score_coordinates(seq: Sequence, rows: Rows, start: tl.tensor, spec: ConstSpec) -> Coordinates:
    return Coordinates(seq, rows.head[:, None], rows.position[:, None], start + tl.arange(0, spec.block_n)[None, :])


@triton.jit
def recompute_stats(
    q: tl.tuple,
    d_out: tl.tensor,
    d_lse: tl.tensor,
    kv: KVViews,
    batch: Batch,
    scoring: Scoring,
    seq: Sequence,
    rows: Rows,
    tiles: TileRange,
    slope: tl.tensor,
    spec: ConstSpec,
    order: tl.tensor = None,  # a mask's list of tiles
) -> RowStats:
    """Make a separate pass over the keys, whose results are free of the rounding of the LSE and of the output."""
    unit = tl.full([spec.block_m], score_units(scoring, spec)[0], tl.float32)
    state, mean = softmax_start(tl.full([spec.block_m], LOWEST, tl.float32)), tl.zeros_like(unit)
    seed = load_seed(scoring.dropout)
    # This loop seldom runs, so it must take no registers or buffers from those that do.
    for step in tl.range(tiles.first, tiles.end, num_stages=1, disable_licm=True):
        start = (step if order is None else tl.load(order + step)) * spec.block_n
        tile = load_kv(kv, (None, None), batch, seq, rows.kv_head, tiles, start, True, spec)
        qk = row_products(q, tile.k, spec)
        dp = row_products((d_out,), tile.v, spec)
        place = score_coordinates(seq, rows, start, spec)
        x = scores_and_derivative(qk, place, start, slope, scoring, True, spec)[0]
        x = tl.where(visible(place, scoring, spec), x, -float("inf"))
        state, p, rescale = softmax_step(state, x, unit, None)
        dp = amplify(drop(dp, keeps(place, start, seed, scoring.dropout)), scoring.dropout)
        mean = mean * rescale.ravel() + tl.sum(p * dp, 1)
    row_max = tl.where(state.row_sum == 0, 0.0, state.row_max)
    norm, lse = softmax_finish(state, tl.zeros_like(row_max), sink_above(row_max, scoring, rows, spec))
    total = lse.row_max + lse.log_sum
    return RowStats(dividing_lse(total, spec), tl.where(total == -float("inf"), 0.0, mean * norm - d_lse), row_max)


@triton.jit
def sink_above(row_max: tl.tensor, scoring: Scoring, rows: Rows, spec: ConstSpec) -> tl.tensor:
    """Return the rows' sinks, counted from their maxima, or None."""
    sink = None
    if scoring.sinks is not None:
        sink = load_per_head(scoring.sinks, 0, rows.head, rows.attends) - tl.fma(
            row_max, score_units(scoring, spec)[1], 0.0
        )
    return sink


@triton.jit
def store_stats(
    stats: RowStats, grads: GradientViews, seq_id: tl.tensor, token: tl.tensor, head: tl.tensor, mask: tl.tensor
) -> None:
    saved = at(grads.saved, seq_id, token, head)
    for i in tl.static_range(len(stats)):
        tl.store(saved + i * grads.field_stride, stats[i], mask)


@triton.jit
def store_sink_gradient(
    stats: RowStats, grads: GradientViews, scoring: Scoring, seq: Sequence, rows: Rows, spec: ConstSpec
) -> None:
    """A sink is a key whose value is 0. Its gradient sums over every row, so delta must be free of out's rounding."""
    weight = tl.exp(sink_above(stats.row_max, scoring, rows, spec) - stats.lse)
    d_sink = tl.where(rows.attends & (stats.lse != -float("inf")), -weight * stats.delta, 0.0)
    tl.store(at(grads.d_sinks, seq.id, rows.token, rows.head), d_sink, rows.exists)
