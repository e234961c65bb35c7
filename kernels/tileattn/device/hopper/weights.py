"""From a warpgroup's q·k to its weights, through the call's options and the online softmax."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tileattn.device.common.coordinates import Coordinates
from tileattn.device.common.masks import visible
from tileattn.device.common.scores import Scoring, load_per_head, modify_scores, score_factor
from tileattn.device.common.sequences import Rows, Sequence
from tileattn.device.common.softmax import LOWEST, SoftmaxState, fast_softmax_step, softmax_finish, softmax_step
from tileattn.device.common.spec import ConstSpec
from tileattn.device.common.views import KVViews
from tileattn.device.hopper.rows import await_query
from tileattn.device.hopper.storage import match_query, row_units
from tileattn.device.hopper.warpgroup import ROWS, as_rows_of, mma_layout


class Query(NamedTuple):
    """What stays the same from tile to tile."""

    q: gl.tuple  # a (ROWS, block_d) buffer for each piece of the channels
    seq: Sequence
    rows: Rows
    slope: gl.tensor
    unit: gl.tensor  # for softmax_step
    natural: gl.tensor  # the same unit, for the LSE
    gain: gl.tensor  # from match_query
    shift: gl.tensor


@gluon.jit
def prepare_query(
    q: gl.tuple,
    dtype: gl.constexpr,
    kv: KVViews,
    seq: Sequence,
    rows: Rows,
    scoring: Scoring,
    spec: ConstSpec,
) -> Query:
    slope = load_per_head(scoring.slopes, seq.id, rows.head, rows.attends)
    await_query()
    q, gain, shift = match_query(q, dtype, kv, rows, spec)
    unit, natural = row_units(gain, scoring, spec)
    return Query(q, seq, rows, slope, unit, natural, gain, shift)


@gluon.jit
def lowest_max(query: Query, spec: ConstSpec) -> gl.tensor:
    """Return the row maximum before any tile. The fast step multiplies it by the unit, and that must stay finite."""
    return LOWEST / gl.maximum(query.unit, 1.0) if spec.k.token_scales else gl.zeros_like(query.unit) + LOWEST


@gluon.jit
def tile_coordinates(query: Query, start: gl.tensor, spec: ConstSpec) -> Coordinates:
    # Bits 1 and 2 of a column come from the lane. Added apart, the other bits stay constants, and take no registers.
    column = gl.arange(0, spec.block_n, gl.SliceLayout(0, mma_layout(spec.block_n)))
    key = start + (column & 6) + (column & ~6)
    return Coordinates(query.seq, query.rows.head[:, None], query.rows.position[:, None], key[None, :])


@gluon.jit
def weigh(
    row_max: gl.tensor,
    x: gl.tensor,
    bias: gl.tensor,
    query: Query,
    place: Coordinates,
    start: gl.tensor,
    scoring: Scoring,
    edge: gl.constexpr,
    spec: ConstSpec,
    seen: gl.tensor = None,  # takes the place of the masks
) -> tuple:
    """Take a tile's q·k through the options and the softmax. Return the new row maximum, the weights and the rescale.

    The step is exact, so no item has to start again.
    """
    if not spec.scale_only:
        factor = score_factor(scoring, spec)
        x *= (query.gain * factor)[:, None]
        if spec.nonlinear:
            x += (query.shift * factor)[:, None]
        x = modify_scores(x, place, start, query.slope[:, None], scoring, True, spec, bias)
    if edge:
        x = gl.where(visible(place, scoring, spec) if seen is None else seen, x, -float("inf"))
    softmax = SoftmaxState(row_max, gl.zeros_like(row_max), gl.zeros_like(row_max))  # its row sum goes unused
    if spec.scale_only and spec.k.token_scales:  # the unit is a power of two, which makes the fast step exact too
        softmax, weights, rescale = fast_softmax_step(softmax, x, query.unit, None)
    else:
        softmax, weights, rescale = softmax_step(softmax, x, query.unit, None)
    return softmax.row_max, weights, as_rows_of(rescale.reshape([ROWS]), row_max)


@gluon.jit
def finish_softmax(
    row_max: gl.tensor, row_sums: gl.tensor, query: Query, scoring: Scoring, takes_sinks: gl.tensor, spec: ConstSpec
) -> tuple:
    """Return the factor that normalises the accumulator, and the LSE. `row_sums` are from thread_sums."""
    rows, sink = query.rows, None
    if scoring.sinks is not None:
        sink = load_per_head(scoring.sinks, 0, rows.head, rows.attends)
        sink = gl.where(rows.attends & takes_sinks, sink, -float("inf"))
    row_sum = gl.where(rows.attends, as_rows_of(gl.sum(row_sums, 1), row_max), 0.0)
    softmax = SoftmaxState(row_max, gl.zeros_like(row_sum), row_sum)
    # The shift is the same for every key, so under linear hooks it could wait until now.
    row_max = gl.fma(row_max, query.natural, 0.0 if spec.nonlinear else query.shift * scoring.scale)
    return softmax_finish(softmax, row_max, sink)
