"""Flash attention for one tile of query rows. Prefill and decode differ only in how they share out the tiles."""

from typing import NamedTuple

import triton
import triton.language as tl

from tileattn.device.keys import Keys, load_keys, load_offset
from tileattn.device.quantize import exponent, power_of_two
from tileattn.device.rotations import hadamard
from tileattn.device.scores import LOG2E, Scoring, head_values, score_factor, scores, visible
from tileattn.device.sequences import Batch, Rows, Sequence
from tileattn.device.softmax import Softmax, softmax_finish, softmax_start, softmax_step
from tileattn.device.tiles import Span, tile_count, tile_start
from tileattn.device.unpack import halves
from tileattn.device.views import View, at, load_rows, store_rows

# 8-bit tiles are multiplied in fp16, whose range is narrow: the other operand is brought to just under 2**15.
FP16_EXPONENT = tl.constexpr(14)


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
    position = rows.position[:, None]

    state = softmax_start(S.block_m)
    acc = (tl.zeros(query.parts[0].shape, tl.float32),) * len(query.parts)
    for edge in tl.static_range(2):
        for step in range(tile_count(span, edge)):
            start = tile_start(span, step, edge, S)
            tile = load_keys(keys, tma, batch, seq, rows.kv_head, span, start, edge, S)
            key = start + tl.arange(0, S.block_n)[None, :]

            x = product(query.parts, tile.k)  # (block_m, block_n)
            if not S.plain:
                x = x * tile.k_scale[None, :] * gain
                if S.softcap and keys.k_offset is not None:
                    x += shift[:, None]
                x = scores(x, position, key, slope, scoring, S)[0]
            if edge:
                x = tl.where(visible(position, key, seq.k_len, scoring, S), x, -float("inf"))

            if S.plain:
                state, p, decay = softmax_step(state, x * factor, tl.max(x, 1) * factor)
            else:
                state, p, decay = softmax_step(state, x, peak(x, tile.v_scale, S))
            acc = accumulate(acc, decay, (p * tile.v_scale[None, :]).to(query.parts[0].dtype), tile.v)

    if not S.softcap:  # the same for every key, so it could wait until now
        state = Softmax(state.top + shift, state.total)
    out = restore(acc, keys, rows, S)
    if scoring.sinks is None:
        out, lse = softmax_finish(state, out, rows.attends)
    else:
        sink = head_values(scoring.sinks, 0, rows.head, rows.attends)
        sink, blind = tl.where(rows.attends & takes_sinks, sink, -float("inf")), state.total == 0
        state, _, shrink = softmax_step(state, sink[:, None] * LOG2E, sink * LOG2E)
        out, lse = softmax_finish(state, out * shrink, rows.attends)
        lse = tl.where(blind, sink, lse)  # with no rounding through log2
    return out, lse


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
            size = tl.maximum(exponent(tl.max(tl.abs(q.to(tl.float32)), 1)), -100) - FP16_EXPONENT
            q, gain = (q * power_of_two(-size)[:, None]).to(tl.float16), power_of_two(size)
        if not S.k_token_scales:
            gain *= tl.load(at(keys.k_scale, 0, 0, rows.kv_head))
        parts = halves(q)
    else:
        parts = (q.to(view.ptr.dtype.element_ty),)
    return Query(parts, gain, shift)


@triton.jit
def product(q: tl.tuple, k: tl.tuple) -> tl.tensor:
    x = tl.zeros([q[0].shape[0], k[0].shape[0]], tl.float32)
    for i in tl.static_range(len(q)):
        x = tl.dot(q[i], k[i].to(q[i].dtype).T, x, input_precision="ieee")
    return x


@triton.jit
def peak(x: tl.tensor, v_scale: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """What to subtract from each row. V's scales ride on the weights, so it is their product that must fit fp16."""
    if S.v_token_scales and not S.fp32:
        size = tl.maximum(exponent(v_scale), -80) - FP16_EXPONENT  # the floor keeps the weights alone within fp32
        x += size.to(tl.float32)[None, :]
    return tl.max(x, 1)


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
def store_result(queries: Queries, seq: Sequence, rows: Rows, out: tl.tensor, lse: tl.tensor, S: tl.constexpr) -> None:
    store_rows(at(queries.out, seq.id, rows.token, rows.head), out, rows.exists, S)
    if queries.lse is not None:
        tl.store(at(queries.lse, seq.id, rows.token, rows.head), lse, rows.exists)
