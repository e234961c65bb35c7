"""Flash attention for one tile of query rows. Prefill and decode differ only in how they share out the tiles."""

from typing import NamedTuple

import triton
import triton.language as tl

from tileattn.device.keys import Keys, load_keys, load_offset
from tileattn.device.quantize import exponent, power_of_two
from tileattn.device.rotations import hadamard
from tileattn.device.scores import Scoring, head_values, score_factor, score_units, scores, visible
from tileattn.device.sequences import Batch, Rows, Sequence
from tileattn.device.softmax import LOWEST, Lse, Softmax, quick_step, softmax_finish, softmax_start, softmax_step
from tileattn.device.tiles import Span, all_edge, any_row, tile_count, tile_start
from tileattn.device.unpack import halves
from tileattn.device.views import View, at, load_rows, store_rows

# 8-bit tiles are multiplied in fp16, whose range is narrow: the other operand is brought to just under 2**15.
FP16_EXPONENT = tl.constexpr(14)

# How far from 0 a row's top may be for quick_step, in log2 units. With plain scores its rounding differs from tile to
# tile, and must stay below that of a bf16 weight. Otherwise it must only leave the weights within fp16.
QUICK_PLAIN = tl.constexpr(2.0**16)
QUICK_OTHER = tl.constexpr(2.0**22)


class Queries(NamedTuple):
    q: View
    out: View
    lse: View  # or None


class Query(NamedTuple):
    """Rows of q in the cache's terms: q·k is `gain` times their product with the stored key, plus `shift`."""

    parts: tl.tuple  # cut like a Tile's k
    gain: tl.tensor
    shift: tl.tensor


@triton.jit
def attend(
    q: View,
    keys: Keys,
    tma: tl.tuple,
    batch: Batch,
    scoring: Scoring,
    seq: Sequence,
    rows: Rows,
    span: Span,
    takes_sinks: tl.tensor,
    S: tl.constexpr,
) -> tuple:
    """The fp32 output (block_m, block_d) and LSE (block_m,) of `rows` over the tiles of `span`."""
    query = load_query(q, keys, seq, rows, S)
    factor = score_factor(scoring, S)
    gain, shift = (query.gain * factor)[:, None], query.shift * factor
    slope = head_values(scoring.slopes, seq.id, rows.head, rows.attends)[:, None]
    position, column = rows.position[:, None], tl.arange(0, S.block_n)[None, :]
    row_gain = query.gain if S.plain else tl.full([S.block_m], 1.0, tl.float32)
    unit, natural = score_units(scoring, S)
    unit, natural = unit * row_gain, natural * row_gain

    # Quick steps start from the lowest top that they allow, so the last top tells whether all were in range.
    reach = (QUICK_PLAIN if S.plain else QUICK_OTHER) / unit
    state = softmax_start(tl.full([S.block_m], LOWEST, tl.float32) if S.fp32 else -reach)
    acc = (tl.zeros(query.parts[0].shape, tl.float32),) * len(query.parts)
    for edge in tl.static_range(2):
        if edge and not S.fp32:
            state, acc, span = restart_if(any_row(tl.abs(state.top) >= reach), state, acc, span)
        for step in range(tile_count(span, edge)):
            start = tile_start(span, step, edge, S)
            tile = load_keys(keys, tma, batch, seq, rows.kv_head, span, start, edge, S)

            x = product(query.parts, tile.k)  # (block_m, block_n)
            if not S.plain:
                x = x * tile.k_scale[None, :] * gain
                if S.softcap and keys.k_offset is not None:
                    x += shift[:, None]
                x = scores(x, position - start, column, slope, scoring, edge or S.fp32, S)[0]
            if edge:
                x = tl.where(visible(position, start + column, seq.k_len, scoring, S), x, -float("inf"))

            sizes = value_sizes(tile.v_scale) if S.v_token_scales and not S.fp32 else None
            if edge or S.fp32:
                state, p, decay = softmax_step(state, x, unit, sizes)
            else:
                state, p, decay = quick_step(state, x, unit, sizes)
            acc = accumulate(acc, decay, (p * tile.v_scale[None, :]).to(query.parts[0].dtype), tile.v)

    # Without a softcap the shift is the same for every key, so it could wait until now.
    top = tl.fma(state.top, natural, 0.0 if S.softcap else query.shift * scoring.scale)
    sink = None
    if scoring.sinks is not None:
        sink = tl.where(
            rows.attends & takes_sinks, head_values(scoring.sinks, 0, rows.head, rows.attends), -float("inf")
        )
    state = Softmax(state.top, state.lift, tl.where(rows.attends, state.total, 0.0))
    norm, lse = softmax_finish(state, top, sink)
    return tl.where(state.total[:, None] == 0, 0.0, restore(acc, keys, rows, S) * norm[:, None]), lse


@triton.jit
def restart_if(failed: tl.tensor, state: Softmax, acc: tl.tuple, span: Span) -> tuple:
    """Forgets the inner tiles, and leaves them to the edge loop."""
    sums = ()
    for i in tl.static_range(len(acc)):
        sums += (tl.where(failed, 0.0, acc[i]),)  # type: ignore[assignment]
    state = Softmax(tl.where(failed, LOWEST, state.top), state.lift, tl.where(failed, 0.0, state.total))
    return state, sums, all_edge(span, failed)


@triton.jit
def load_query(view: View, keys: Keys, seq: Sequence, rows: Rows, S: tl.constexpr) -> Query:
    q = load_rows(at(view, seq.id, rows.token, rows.head), rows.attends, S)
    gain, shift = tl.full([S.block_m], 1.0, tl.float32), tl.full([S.block_m], 0.0, tl.float32)
    if keys.k_offset is not None:
        shift = tl.sum(q * load_offset(keys, rows.kv_head + tl.zeros([1], tl.int32), None, S), 1)
    if S.rotate:
        q = hadamard(q.to(tl.float32), S)
    if S.quantised:
        if not S.fp32:
            q, gain = into_fp16(q, -100)
        if not S.k_token_scales:
            gain *= tl.load(at(keys.k_scale, 0, 0, rows.kv_head))
        parts = halves(q)
    else:
        if S.rotate and view.ptr.dtype.element_ty == tl.float16:  # a channel may have grown by the root of the dim
            q, gain = into_fp16(q, FP16_EXPONENT)
        parts = (q.to(view.ptr.dtype.element_ty),)
    return Query(parts, gain, shift)


@triton.jit
def into_fp16(q: tl.tensor, least: tl.constexpr) -> tuple:
    """Rows scaled to fill fp16's range, and the powers of two that undo it. None counts as smaller than 2**least."""
    size = tl.maximum(exponent(tl.max(tl.abs(q.to(tl.float32)), 1)), least) - FP16_EXPONENT
    return (q * power_of_two(-size)[:, None]).to(tl.float16), power_of_two(size)


@triton.jit
def product(q: tl.tuple, k: tl.tuple) -> tl.tensor:
    x = tl.zeros([q[0].shape[0], k[0].shape[0]], tl.float32)
    for i in tl.static_range(len(q)):
        x = tl.dot(q[i], k[i].to(q[i].dtype).T, x, input_precision="ieee")
    return x


@triton.jit
def value_sizes(v_scale: tl.tensor) -> tl.tensor:
    """V's scales ride on the weights, so it is their product that must fit fp16."""
    size = tl.maximum(exponent(v_scale), -80) - FP16_EXPONENT  # the floor keeps the weights alone within fp32
    return size.to(tl.float32)


@triton.jit
def accumulate(acc: tl.tuple, decay: tl.tensor, p: tl.tensor, v: tl.tuple) -> tuple:
    sums = ()
    for i in tl.static_range(len(v)):
        sums += (tl.dot(p, v[i].to(p.dtype), acc[i] * decay, input_precision="ieee"),)  # type: ignore[assignment]
    return sums


@triton.jit
def restore(acc: tl.tuple, keys: Keys, rows: Rows, S: tl.constexpr) -> tl.tensor:
    """From the cache's terms back to the caller's."""
    if S.quantised:
        out = tl.join(acc[0], acc[1]).reshape(S.block_m, S.block_d)
        if not S.v_token_scales:
            out *= tl.load(at(keys.v_scale, 0, 0, rows.kv_head))
    else:
        out = acc[0]
    if S.rotate:
        out = hadamard(out, S)
    return out


@triton.jit
def store_result(queries: Queries, seq: Sequence, rows: Rows, out: tl.tensor, lse: Lse, S: tl.constexpr) -> None:
    store_rows(at(queries.out, seq.id, rows.token, rows.head), out, rows.exists, S)
    if queries.lse is not None:
        tl.store(at(queries.lse, seq.id, rows.token, rows.head), lse.top + lse.rest, rows.exists)
