"""The forward kernel's consumers: warpgroups that each take 64 query rows through an item's key tiles.

A step issues two products, the scores of one tile and the values of the tile before, and computes the softmax while the
second runs. The consumers take turns at issuing, so that the tensor cores also work through the rest of the softmax.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from tileattn.device.common.dropout import amplify, drop, keeps, load_seed
from tileattn.device.common.scores import Scoring, load_bias
from tileattn.device.common.sequences import Batch
from tileattn.device.common.spec import ConstSpec
from tileattn.device.common.tiles import tile_count, tile_start
from tileattn.device.common.views import KVViews, QueryViews
from tileattn.device.hopper.producer import Rings
from tileattn.device.hopper.ring import Ring
from tileattn.device.hopper.rows import consumer_rows, fetch_query, store_lse, store_output
from tileattn.device.hopper.scales import K_SCALES, V_RESCALE, V_SCALES, per_key, per_tile
from tileattn.device.hopper.scheduler import Work, receive_work
from tileattn.device.hopper.storage import restore_output
from tileattn.device.hopper.visits import first_key, visit_count, visit_start, work_tiles
from tileattn.device.hopper.warpgroup import (
    ROWS,
    as_operand,
    await_turn,
    give_turn,
    mma_layout,
    pack_pairs,
    per_row,
    thread_sums,
)
from tileattn.device.hopper.weights import Query, finish_softmax, lowest_max, prepare_query, tile_coordinates, weigh


class Progress(NamedTuple):
    row_max: gl.tensor
    row_sums: gl.tensor  # from thread_sums. Adding them up takes shuffles, so that waits until the item ends.
    weights: gl.tensor  # of the last tile, from pack_pairs. Its values are not yet in `acc`,
    rescale: gl.tensor  # and nor is its factor for each row.
    acc: gl.tensor  # (ROWS, v.block_d)
    count: gl.tensor  # the last tile's, in the rings


@gluon.jit
def consumer(
    rings: Rings,
    q_buffers: gl.tuple,  # (consumers, ROWS, block_d) for each piece
    queries: QueryViews,
    kv: KVViews,
    batch: Batch,
    scoring: Scoring,
    index: gl.constexpr,
    spec: ConstSpec,
) -> None:
    q = ()
    for i in gl.static_range(len(q_buffers)):
        q += (q_buffers[i].index(index),)  # type: ignore[assignment]
    seed = load_seed(scoring.dropout)
    item, count = gl.to_tensor(0), gl.to_tensor(0)
    work = receive_work(rings.work, item)
    fetch_pieces(q, queries, batch, work, index, spec)
    if index == spec.block_m // ROWS - 1:
        give_turn(0)

    while work.exists:
        rows = consumer_rows(batch, work, index, mma_layout(spec.block_n), spec)
        tiles = work_tiles(work, scoring, spec)
        query = prepare_query(q, rings.k.buffers.dtype, kv, work.seq, rows, scoring, spec)

        start = first_key(visit_start(tiles, 0, spec), work, tiles, scoring, spec)
        progress = first_step(query, rings, count, start, seed, scoring, spec)
        edges = tile_count(tiles, True)
        for visit in range(1, edges):
            start = first_key(tile_start(tiles, visit, True, spec), work, tiles, scoring, spec)
            progress = step(progress, query, rings, start, seed, scoring, True, index, spec)
        for visit in range(gl.maximum(edges, 1), visit_count(tiles)):
            start = first_key(tile_start(tiles, visit - edges, False, spec), work, tiles, scoring, spec)
            progress = step(progress, query, rings, start, seed, scoring, False, index, spec)

        # The next item's q travels while this one is finished.
        acc, p = start_values(progress, rings.v, spec)
        next_work = receive_work(rings.work, item + 1)
        fetch_pieces(q, queries, batch, next_work, index, spec)
        norm, lse = finish_softmax(progress.row_max, progress.row_sums, query, scoring, True, spec)
        store_lse(queries.lse, lse, work, rows)
        norm = amplify(norm, scoring.dropout)
        acc, p = warpgroup_mma_wait(0, deps=[acc, p])
        rings.v.release(progress.count)
        out = gl.where(per_row(norm, acc) == 0, 0.0, acc * per_row(norm, acc))
        out = restore_output(out, kv, work.kv_head, rings, progress.count, spec)
        store_output(queries.out, out, batch, work, index, spec.v, spec)
        item, count, work = item + 1, progress.count + 1, next_work

    if index == 0:
        await_turn(0)  # so that no arrival is outstanding when the program ends


@gluon.jit
def fetch_pieces(
    q: gl.tuple, queries: QueryViews, batch: Batch, work: Work, index: gl.constexpr, spec: ConstSpec
) -> None:
    for i in gl.static_range(len(q)):
        fetch_query(q[i], queries.q, batch, work, index, spec.k_pieces[i], spec)


@gluon.jit
def first_step(
    query: Query, rings: Rings, count: gl.tensor, start: gl.tensor, seed: gl.tensor, scoring: Scoring, spec: ConstSpec
) -> Progress:
    bias = load_bias(tile_coordinates(query, start, spec), scoring, spec)
    x = warpgroup_mma_wait(0, deps=[start_scores(query, rings.k.wait(count), rings, count, spec)])
    rings.k.release(count)
    zeros, lowest = gl.zeros_like(query.unit), lowest_max(query, spec)
    x *= per_key(rings, count, K_SCALES, spec.k)
    place = tile_coordinates(query, start, spec)
    if not (spec.has_mask_mod or spec.has_score_mod) or query.seq.k_len > 0:
        row_max, weights, _ = weigh(lowest, x, bias, query, place, start, scoring, True, spec)
    else:  # With no keys, as in a packed batch's padding, no index would be in range for a mod.
        row_max, weights = lowest, gl.zeros_like(x)
    row_sums = thread_sums(weights)
    weights = drop(weights * per_key(rings, count, V_SCALES, spec.v), keeps(place, start, seed, scoring.dropout))
    acc = gl.full([ROWS, spec.v.block_d], 0.0, gl.float32, mma_layout(spec.v.block_d))
    return Progress(row_max, row_sums, pack_pairs(weights, rings.v.buffers.dtype), zeros, acc, count)


@gluon.jit
def step(
    progress: Progress,
    query: Query,
    rings: Rings,
    start: gl.tensor,
    seed: gl.tensor,
    scoring: Scoring,
    edge: gl.constexpr,
    index: gl.constexpr,
    spec: ConstSpec,
) -> Progress:
    count = progress.count + 1
    bias = load_bias(tile_coordinates(query, start, spec), scoring, spec)  # It arrives while the scores are computed.
    k = rings.k.wait(count)
    await_turn(index)
    x = start_scores(query, k, rings, count, spec)
    acc, p = start_values(progress, rings.v, spec)
    give_turn((index + 1) % (spec.block_m // ROWS))

    # K's scales are read before the wait and used after it. Otherwise ptxas would stall on each of the loads in turn.
    k_scales = per_key(rings, count, K_SCALES, spec.k)
    x = warpgroup_mma_wait(1, deps=[x])
    rings.k.release(count)
    # Coordinates that are computed before the products hold registers, and the loop over an 8-bit cache then spills.
    place = tile_coordinates(query, start, spec)
    row_max, weights, rescale = weigh(progress.row_max, x * k_scales, bias, query, place, start, scoring, edge, spec)
    row_sums = progress.row_sums * per_row(rescale, progress.row_sums) + thread_sums(weights)
    weights = drop(weights * per_key(rings, count, V_SCALES, spec.v), keeps(place, start, seed, scoring.dropout))
    rescale *= per_tile(rings, count, V_RESCALE, spec)

    # This wait is already over, but it ends a basic block. Without it ptxas lifts the next above every exponential.
    rings.v.wait(progress.count)
    acc, p = warpgroup_mma_wait(0, deps=[acc, p])
    rings.v.release(progress.count)
    return Progress(row_max, row_sums, pack_pairs(weights, rings.v.buffers.dtype), rescale, acc, count)


@gluon.jit
def start_scores(
    query: Query, k: gl.shared_memory_descriptor, rings: Rings, count: gl.tensor, spec: ConstSpec
) -> gl.tensor:
    unused = gl.full([ROWS, spec.block_n], 0.0, gl.float32, mma_layout(spec.block_n))
    x = warpgroup_mma(query.q[0], transposed(k), unused, use_acc=False, is_async=True)
    if spec.k_split:
        x = warpgroup_mma(query.q[1], transposed(rings.k_rest.index(rings.k.stage(count))), x, is_async=True)
    return x


@gluon.jit
def transposed(tile: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    return tile.reshape([tile.shape[2], tile.shape[3]]).permute((1, 0))


@gluon.jit
def start_values(progress: Progress, v_ring: Ring, spec: ConstSpec) -> tuple:
    """Return the product and its register operand, which must both stay untouched until the wait."""
    p = as_operand(progress.weights, v_ring.buffers.dtype, progress.acc)
    acc = progress.acc * per_row(progress.rescale, progress.acc)  # while the next tile's scores are computed
    v = v_ring.wait(progress.count).reshape([spec.block_n, spec.v.block_d])
    return warpgroup_mma(p, v, acc, is_async=True), p
