"""Which tiles to visit, and which of those need a mask."""

from typing import NamedTuple

import triton
import triton.language as tl

from tileattn.device.scores import Scoring
from tileattn.device.sequences import Sequence


class Span(NamedTuple):
    """Some row sees each token of [lo, hi), in tiles [first, end). Every row sees all of [inner, inner_end)."""

    lo: int
    hi: int
    first: int
    inner: int
    inner_end: int
    end: int


@triton.jit
def span_of(
    low: tl.tensor,
    high: tl.tensor,
    length: tl.tensor,
    before: int,
    after: int,
    has_before: tl.constexpr,
    has_after: tl.constexpr,
    block: tl.constexpr,
) -> Span:
    """For rows at positions `low` to `high`, each of which sees [position - before, position + after]."""
    lo, all_lo, hi, all_hi = length * 0, length * 0, length, length
    if has_before:
        lo, all_lo = tl.maximum(low - before, 0), tl.maximum(high - before, 0)
    if has_after:
        hi, all_hi = tl.minimum(high + after + 1, length), tl.minimum(low + after + 1, length)
    first = lo // block
    end = tl.where(lo < hi, tl.cdiv(hi, block), first)
    return clip(Span(lo, hi, first, tl.cdiv(all_lo, block), all_hi // block, end), first, end)


@triton.jit
def clip(span: Span, first: tl.tensor, end: tl.tensor) -> Span:
    """The part of a span that lies in tiles [first, end)."""
    inner = tl.minimum(tl.maximum(span.inner, first), end)
    return Span(span.lo, span.hi, first, inner, tl.minimum(tl.maximum(span.inner_end, inner), end), end)


@triton.jit
def all_edge(span: Span, wanted: tl.tensor) -> Span:
    """If `wanted`, the inner tiles count as edge tiles too, whose loop is exact for scores of any size."""
    return Span(span.lo, span.hi, span.first, span.inner, tl.where(wanted, span.inner, span.inner_end), span.end)


@triton.jit
def any_row(flags: tl.tensor) -> tl.tensor:
    """The second maximum spans one warp, which shows ptxas that the lanes agree. A loop bound then stays uniform."""
    return tl.max(tl.max(flags.to(tl.int32)) - tl.arange(0, 32)) > 0


@triton.jit
def key_span(seq: Sequence, first: tl.tensor, end: tl.tensor, scoring: Scoring, S: tl.constexpr) -> Span:
    """The keys of a sequence's packed rows [first, end)."""
    shift = seq.k_len - seq.q_len
    low, high = first // S.group + shift, tl.minimum((end - 1) // S.group, seq.q_len - 1) + shift
    return span_of(low, high, seq.k_len, scoring.left, scoring.right, S.left, S.right, S.block_n)


@triton.jit
def query_span(seq: Sequence, first: tl.tensor, end: tl.tensor, scoring: Scoring, S: tl.constexpr) -> Span:
    """The queries of keys [first, end): the same rule with the window mirrored."""
    shift = seq.k_len - seq.q_len
    low, high = first - shift, tl.minimum(end, seq.k_len) - 1 - shift
    return span_of(low, high, seq.q_len, scoring.right, scoring.left, S.right, S.left, S.block_n)


@triton.jit
def tile_count(span: Span, edge: tl.constexpr) -> tl.tensor:
    """Kernels loop twice: over the inner tiles with no mask, then over the edge tiles on both sides of them."""
    count = span.inner_end - span.inner
    if edge:
        count = span.end - span.first - count
    return count


@triton.jit
def tile_start(span: Span, step: tl.tensor, edge: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    if edge:
        tile = span.first + step
        tile = tl.where(tile < span.inner, tile, tile + (span.inner_end - span.inner))
    else:
        tile = span.inner + step
    return tile * S.block_n


@triton.jit
def within(span: Span, token: tl.tensor) -> tl.tensor:
    """Memory outside the span may hold anything, and a zero weight would not silence a NaN."""
    return (token >= span.lo) & (token < span.hi)
