"""The third backward kernel. A program owns a tile of the bias's gradient, and sums over the axes that broadcast.

That costs two more products for each tile of scores, and needs no atomics and no memory but the gradient.
"""

import triton
import triton.language as tl

from tileattn.device.common.coordinates import Coordinates, ScoreView, query_index, score_pointers
from tileattn.device.common.dropout import amplify, drop, keeps, load_seed
from tileattn.device.common.gradients import GradientViews, rebuild_weights
from tileattn.device.common.masks import visible
from tileattn.device.common.scores import (
    Scoring,
    apply_options,
    apply_score_mod,
    load_per_head,
    mod_derivative,
    score_factor,
)
from tileattn.device.common.sequences import Sequence
from tileattn.device.common.spec import ConstSpec, tiled_name
from tileattn.device.common.tiles import any_row, key_tiles
from tileattn.device.common.views import KVViews, QueryViews, at, load_rows, load_values
from tileattn.device.triton.pieces import load_pieces, row_products


@triton.jit(do_not_specialize=["batch_terms", "q_len", "k_len"], repr=tiled_name("dbias_kernel"))
def dbias_kernel(
    queries: QueryViews,
    kv: KVViews,
    grads: GradientViews,
    d_bias: ScoreView,
    scoring: Scoring,
    batch_terms: int,  # the sequences that share an element of the bias: all of them, or 1
    q_len: int,
    k_len: int,
    spec: ConstSpec,
) -> None:
    # On each axis a program owns one index, or if the bias broadcasts there, sums terms from index 0 on.
    rest, key_tile, key_terms = own_or_sum(tl.program_id(0), tl.cdiv(k_len, spec.block_n), d_bias.key_stride)
    rest, query_tile, query_terms = own_or_sum(rest, tl.cdiv(q_len, spec.block_m), d_bias.query_stride)
    own_batch, own_head, head_terms = own_or_sum(rest, spec.kv_heads * spec.group, d_bias.head_stride)
    row, column = tl.arange(0, spec.block_m)[:, None], tl.arange(0, spec.block_n)[None, :]
    seed = load_seed(scoring.dropout)

    total = tl.full([spec.block_m, spec.block_n], 0.0, tl.float32)
    for term in range(query_terms * key_terms):
        first, tile = (query_tile + term // key_terms) * spec.block_m, key_tile + term % key_terms
        lengths = Sequence(own_batch, 0, q_len, 0, k_len)
        window = key_tiles(lengths, first * spec.group, (first + spec.block_m) * spec.group, scoring, spec)
        for step in range(tl.where((tile >= window.first) & (tile < window.end), batch_terms * head_terms, 0)):
            seq, start = Sequence(own_batch + step // head_terms, 0, q_len, 0, k_len), tile * spec.block_n
            place = Coordinates(seq, own_head + step % head_terms, first + row + (k_len - q_len), start + column)
            seen = visible(place, scoring, spec) & (first + row < q_len)
            if not (spec.has_mask_tensor or spec.has_tile_mod):
                total += bias_gradient(queries, kv, grads, place, first, start, seen, seed, scoring, spec)
            elif any_row(seen):
                total += bias_gradient(queries, kv, grads, place, first, start, seen, seed, scoring, spec)

    query, key, exists = query_tile * spec.block_m + row, key_tile * spec.block_n + column, True
    if d_bias.query_stride is None:
        total = tl.sum(total, 0, keep_dims=True)
    else:
        exists = exists & (query < q_len)
    if d_bias.key_stride is None:
        total = tl.sum(total, 1, keep_dims=True)
    else:
        exists = exists & (key < d_bias.keys)
    tl.store(tl.broadcast(score_pointers(d_bias, own_batch, own_head, query, key), total)[0], total, exists)


@triton.jit
def own_or_sum(program: tl.tensor, size: tl.tensor, stride: tl.tensor) -> tuple:
    """Take one axis off a program's number. Return the rest, the program's first index, and its number of terms."""
    if stride is None:
        result = program, program * 0, program * 0 + size
    else:
        result = program // size, program % size, program * 0 + 1
    return result


@triton.jit
def bias_gradient(
    queries: QueryViews,
    kv: KVViews,
    grads: GradientViews,
    place: Coordinates,
    first: tl.tensor,
    start: tl.tensor,
    seen: tl.tensor,
    seed: tl.tensor,
    scoring: Scoring,
    spec: ConstSpec,
) -> tl.tensor:
    """Return the gradient of one head's scores for the queries from `first` and the keys from `start`."""
    seq, head = place.seq, place.head
    query, key = first + tl.arange(0, spec.block_m), start + tl.arange(0, spec.block_n)
    q = load_pieces(at(queries.q, seq.id, query, head), query < seq.q_len, spec)
    d_out = load_rows(at(grads.d_out, seq.id, query, head), query < seq.q_len, spec.v)
    k = load_pieces(at(kv.k, seq.id, key, head // spec.group), key < seq.k_len, spec)
    v = load_rows(at(kv.v, seq.id, key, head // spec.group), key < seq.k_len, spec.v)
    saved, exists = at(grads.saved, seq.id, query_index(place), head), query_index(place) < seq.q_len
    lse, delta = load_values(saved, exists), load_values(saved + grads.field_stride, exists)
    row_max = load_values(saved + 2 * grads.field_stride, exists)

    x = row_products(q, k, spec) * score_factor(scoring, spec)
    x = apply_options(x, place, start, load_per_head(scoring.slopes, seq.id, head, True), scoring, spec)
    p = rebuild_weights(apply_score_mod(x, place, scoring, True, spec), lse, row_max, seen, scoring, spec)
    dp = row_products((d_out,), (v,), spec)
    dp = amplify(drop(dp, keeps(place, start, seed, scoring.dropout)), scoring.dropout)
    return tl.where(seen, p * (dp - delta) * mod_derivative(x, place, scoring, True, spec), 0.0)
