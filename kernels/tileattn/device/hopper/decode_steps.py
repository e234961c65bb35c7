"""What the latent decode kernel's leader and follower do with each tile.

The leader computes a tile's scores and weights, hands the weights to the follower, and multiplies them by its half of
the values. The follower holds its product back until the leader has issued the next tile's scores, so that it keeps the
tensor cores busy during the leader's softmax:

    tensor cores   | scores 1 | right 0 | left 1 | scores 2 | right 1 | left 2 |
    leader                    | softmax |                   | softmax |
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from tileattn.device.common.quantize import FP16_EXPONENT, exponent, power_of_two
from tileattn.device.common.scores import Scoring
from tileattn.device.common.spec import ConstSpec
from tileattn.device.common.tiles import TileRange, tile_count, tile_start
from tileattn.device.hopper.decode_buffers import LEFT, REST, RIGHT, Buffers
from tileattn.device.hopper.ring import Ring
from tileattn.device.hopper.scheduler import LANES
from tileattn.device.hopper.visits import visit_start
from tileattn.device.hopper.warpgroup import (
    ROWS,
    as_operand,
    as_pairs,
    await_turn,
    give_turn,
    mma_layout,
    per_row,
    thread_sums,
)
from tileattn.device.hopper.weights import Query, tile_coordinates, weigh

# Two named barriers. At the first, the leader has stored what it hands over. Both warpgroups wait at the second, where
# the follower has read that, and the leader has issued its next scores.
HANDED_OVER, TAKEN_OVER = gl.constexpr(0), gl.constexpr(1)


class Scores(NamedTuple):
    """A tile, once its first product is done."""

    x: gl.tensor  # q·k, with k as it is stored
    scales: gl.tensor  # of the keys, or 1
    exponent: gl.tensor  # of the largest of those


class Progress(NamedTuple):
    row_max: gl.tensor
    row_sums: gl.tensor  # from thread_sums
    acc: gl.tensor  # (ROWS, v.dim / 2)
    v_exponent: gl.tensor  # of the largest token scale so far


@gluon.jit
def attend(
    progress: Progress,
    query: Query,
    buffers: Buffers,
    count: gl.tensor,
    tiles: TileRange,
    scoring: Scoring,
    spec: ConstSpec,
) -> tuple:
    """Take the job through its tiles, edge tiles first. Return its progress, and the count of the next job's first."""
    last = tiles.end - tiles.first - 1
    edges = gl.minimum(tile_count(tiles, True), last)
    tile = scores(query, buffers, count, spec)
    for visit in range(edges):
        progress = add_tile(progress, tile, query, buffers, count, visit_start(tiles, visit, spec), scoring, True, spec)
        tile, count = next_scores(query, buffers, count, spec), count + 1
    if not spec.sparse:
        for visit in range(last - edges):
            start = tile_start(tiles, visit, False, spec)
            progress = add_tile(progress, tile, query, buffers, count, start, scoring, False, spec)
            tile, count = next_scores(query, buffers, count, spec), count + 1
    progress = add_tile(progress, tile, query, buffers, count, visit_start(tiles, last, spec), scoring, True, spec)
    buffers.left.release(count)
    return progress, count + 1


@gluon.jit
def scores(query: Query, buffers: Buffers, count: gl.tensor, spec: ConstSpec) -> Scores:
    x = gl.full([ROWS, spec.block_n], 0.0, gl.float32, mma_layout(spec.block_n))
    left, rest = await_half(buffers.left, count, spec), buffers.rest.index(buffers.left.stage(count))
    x = warpgroup_mma(query.q[LEFT], left.permute((1, 0)), x, use_acc=False, is_async=True)
    x = warpgroup_mma(query.q[REST], rest.permute((1, 0)), x, is_async=True)
    x = warpgroup_mma(query.q[RIGHT], await_half(buffers.right, count, spec).permute((1, 0)), x, is_async=True)
    await_turn(TAKEN_OVER)
    scales, largest = gl.to_tensor(1.0), gl.to_tensor(0)
    if spec.k.token_scales:  # they are read while the product runs
        stored = buffers.scales.index(buffers.right.stage(count))
        largest = gl.max(exponent(stored.load(gl.BlockedLayout([spec.block_n // LANES], [LANES], [4], [0]))), 0)
        scales = stored.load(gl.SliceLayout(0, mma_layout(spec.block_n)))[None, :]
    return Scores(warpgroup_mma_wait(0, deps=[x]), scales, largest)


@gluon.jit
def next_scores(query: Query, buffers: Buffers, count: gl.tensor, spec: ConstSpec) -> Scores:
    """Release a tile, and return the scores of the next.

    Their operands take all the bandwidth of shared memory. So a loader that unpacks gets the buffer only after them.
    """
    if not spec.k.quantised:
        buffers.left.release(count)
    tile = scores(query, buffers, count + 1, spec)
    if spec.k.quantised:
        buffers.left.release(count)
    return tile


@gluon.jit
def add_tile(
    progress: Progress,
    tile: Scores,
    query: Query,
    buffers: Buffers,
    count: gl.tensor,
    start: gl.tensor,
    scoring: Scoring,
    edge: gl.constexpr,
    spec: ConstSpec,
) -> Progress:
    """Turn a tile's q·k into weights, hand those over, and add the left half of the values."""
    columns: gl.constexpr = gl.SliceLayout(0, tile.x.type.layout)
    stage, v_exponent, seen = buffers.left.stage(count), progress.v_exponent, None
    if spec.sparse:
        seen = buffers.present.index(stage).load(columns)[None, :] != 0
    x = tile.x * tile.scales if spec.k.token_scales else tile.x
    place = tile_coordinates(query, start, spec)
    row_max, weights, rescale = weigh(progress.row_max, x, None, query, place, start, scoring, edge, spec, seen)
    row_sums = progress.row_sums * per_row(rescale, progress.row_sums) + thread_sums(weights)
    if spec.k.token_scales:  # in a unit that puts the largest so far just under 2**15, where the weights fit fp16
        v_exponent = gl.maximum(v_exponent, tile.exponent)
        inverse = power_of_two(FP16_EXPONENT - v_exponent)
        weights *= tile.scales * inverse
        rescale *= power_of_two(progress.v_exponent - FP16_EXPONENT) * inverse

    acc = progress.acc * per_row(rescale, progress.acc)
    weights = weights.to(buffers.weights.dtype)
    p = gl.convert_layout(weights, gl.DotOperandLayout(0, acc.type.layout, 2), assert_trivial=True)
    buffers.weights.store(weights)
    buffers.factors.store(rescale)
    acc = warpgroup_mma(p, buffers.left.buffers.index(stage), acc, is_async=True)
    give_turn(HANDED_OVER)  # only now, or the follower's rescaling would take the issue slots that this product needs
    acc, p = warpgroup_mma_wait(0, deps=[acc, p])
    return Progress(row_max, row_sums, acc, v_exponent)


@gluon.jit
def add_right(acc: gl.tensor, weights: gl.tensor, buffers: Buffers, count: gl.tensor, spec: ConstSpec) -> gl.tensor:
    p = as_operand(weights, buffers.weights.dtype, acc)
    acc = warpgroup_mma(p, await_half(buffers.right, count, spec), acc, is_async=True)
    acc, p = warpgroup_mma_wait(0, deps=[acc, p])
    buffers.right.release(count)
    return acc


@gluon.jit
def take_over(acc: gl.tensor, buffers: Buffers, spec: ConstSpec) -> tuple:
    """Receive what the leader hands over. Return the accumulator times the factors, the weights, and the factors."""
    await_turn(HANDED_OVER)
    factor = buffers.factors.load(gl.SliceLayout(1, acc.type.layout))
    weights = as_pairs(buffers.weights.load(mma_layout(spec.block_n)))
    acc *= factor[:, None]
    await_turn(TAKEN_OVER)
    return acc, weights, factor


@gluon.jit
def await_half(ring: Ring, count: gl.tensor, spec: ConstSpec) -> gl.shared_memory_descriptor:
    """The loader does not wait for its copies, so the fence between them and wgmma has to be here."""
    buffer = ring.wait(count)
    if not spec.k.quantised:
        fence_async_shared()
    return buffer
