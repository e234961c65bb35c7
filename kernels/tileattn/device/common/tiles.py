"""Which tiles to visit, and which of those need a mask."""

from typing import NamedTuple

import triton
import triton.language as tl

from tileattn.device.common.scores import Scoring
from tileattn.device.common.sequences import Sequence
from tileattn.device.common.spec import ConstSpec


class TileRange(NamedTuple):
    """The tiles that stream past a program's rows. Loop over them with `tile_count` and `tile_start`.

    Some row sees each token in [lo, hi), and those tokens lie in tiles [first, end). Every row sees every token of the
    inner tiles, [inner, inner_end). The others are edge tiles, and need the mask.
    """

    lo: int
    hi: int
    first: int
    inner: int
    inner_end: int
    end: int


@triton.jit
def window_tiles(
    low: tl.tensor,
    high: tl.tensor,
    length: tl.tensor,
    before: int,
    after: int,
    has_before: tl.constexpr,
    has_after: tl.constexpr,
    block: tl.constexpr,
) -> TileRange:
    """Return the tiles for rows at positions `low` to `high`, which see [position - before, position + after]."""
    lo, all_lo, hi, all_hi = length * 0, length * 0, length, length
    if has_before:
        lo, all_lo = tl.maximum(low - before, 0), tl.maximum(high - before, 0)
    if has_after:
        hi, all_hi = tl.minimum(high + after + 1, length), tl.minimum(low + after + 1, length)
    first = lo // block
    end = tl.where(lo < hi, tl.cdiv(hi, block), first)
    return clip(TileRange(lo, hi, first, tl.cdiv(all_lo, block), all_hi // block, end), first, end)


@triton.jit
def clip(tiles: TileRange, first: tl.tensor, end: tl.tensor) -> TileRange:
    """Return the part of a range that lies in tiles [first, end)."""
    inner = tl.minimum(tl.maximum(tiles.inner, first), end)
    return TileRange(tiles.lo, tiles.hi, first, inner, tl.minimum(tl.maximum(tiles.inner_end, inner), end), end)


@triton.jit
def all_edge(tiles: TileRange, wanted: tl.tensor) -> TileRange:
    """If `wanted`, the inner tiles count as edge tiles too, whose loop is exact for scores of any size."""
    return TileRange(
        tiles.lo, tiles.hi, tiles.first, tiles.inner, tl.where(wanted, tiles.inner, tiles.inner_end), tiles.end
    )


@triton.jit
def uniform(x: tl.tensor) -> tl.tensor:
    """Return a scalar as int32. The maximum over one warp shows ptxas that the lanes agree, which a loop needs."""
    return tl.max(x.to(tl.int32) - tl.arange(0, 32))


@triton.jit
def any_row(flags: tl.tensor) -> tl.tensor:
    return uniform(tl.max(flags.to(tl.int32))) > 0


@triton.jit
def key_tiles(seq: Sequence, first: tl.tensor, end: tl.tensor, scoring: Scoring, spec: ConstSpec) -> TileRange:
    """Return the key tiles that a sequence's packed query rows [first, end) see."""
    shift = seq.k_len - seq.q_len
    low, high = first // spec.group + shift, tl.minimum((end - 1) // spec.group, seq.q_len - 1) + shift
    if spec.has_tree:  # a row may lie at any depth
        low, high = shift, seq.k_len - 1
    tiles = window_tiles(
        low, high, seq.k_len, scoring.left, scoring.right, spec.has_left_window, spec.has_right_window, spec.block_n
    )
    if spec.has_tree:  # a tile with a draft token is an edge tile
        inner_end = tl.maximum(tl.minimum(tiles.inner_end, shift // spec.block_n), tiles.inner)
        tiles = TileRange(tiles.lo, tiles.hi, tiles.first, tiles.inner, inner_end, tiles.end)
    return all_edge(tiles, True) if spec.has_mask_mod or spec.in_key_order or spec.sparse else tiles


@triton.jit
def query_tiles(seq: Sequence, first: tl.tensor, end: tl.tensor, scoring: Scoring, spec: ConstSpec) -> TileRange:
    """Return the query tiles that see keys [first, end): the same rule with the window mirrored."""
    shift = seq.k_len - seq.q_len
    low, high = first - shift, tl.minimum(end, seq.k_len) - 1 - shift
    tiles = window_tiles(
        low, high, seq.q_len, scoring.right, scoring.left, spec.has_right_window, spec.has_left_window, spec.block_n
    )
    return all_edge(tiles, True) if spec.has_mask_mod else tiles


@triton.jit
def tile_count(tiles: TileRange, edge: tl.constexpr) -> tl.tensor:
    """Kernels loop twice: over the inner tiles with no mask, then over the edge tiles on both sides of them."""
    count = tiles.inner_end - tiles.inner
    if edge:
        count = tiles.end - tiles.first - count
    return count


@triton.jit
def tile_number(tiles: TileRange, step: tl.tensor, edge: tl.constexpr) -> tl.tensor:
    if edge:
        tile = tiles.first + step
        tile = tl.where(tile < tiles.inner, tile, tile + (tiles.inner_end - tiles.inner))
    else:
        tile = tiles.inner + step
    return tile


@triton.jit
def tile_start(tiles: TileRange, step: tl.tensor, edge: tl.constexpr, spec: ConstSpec) -> tl.tensor:
    return tile_number(tiles, step, edge) * spec.block_n


@triton.jit
def next_inner_start(tiles: TileRange, step: tl.tensor, spec: ConstSpec) -> tl.tensor:
    """The last inner tile stands in for its own successor, which may hold keys that must not be read."""
    return tile_start(tiles, tl.minimum(step + 1, tile_count(tiles, False) - 1), False, spec)


@triton.jit
def in_range(tiles: TileRange, token: tl.tensor) -> tl.tensor:
    """Memory outside the range may hold anything, and a zero weight would not silence a NaN."""
    return (token >= tiles.lo) & (token < tiles.hi)
