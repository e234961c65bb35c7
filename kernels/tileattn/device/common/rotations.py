"""Hadamard and rotary rotations of the head dimension, in the reference's order of operations."""

from typing import NamedTuple

import triton
import triton.language as tl

from tileattn.device.common.views import EndMarker, View, at


class RopeTables(NamedTuple):
    cos: View  # (positions, pairs), with the pairs on the head axis
    sin: View
    positions: View  # (batch, q_len), or None
    length: int  # of cos and sin
    end: EndMarker = None


@triton.jit
def butterfly(x: tl.tensor, distance: tl.constexpr) -> tl.tensor:
    """It gathers, because a tl.join on the way to a product makes Triton choose a slower inner-loop layout."""
    channel = tl.arange(0, x.shape[1])[None, :]
    other = tl.gather(x, tl.broadcast_to(channel ^ distance, x.shape), 1)
    return tl.where((channel & distance) == 0, x + other, other - x)


@triton.jit
def hadamard(x: tl.tensor, dim: tl.constexpr) -> tl.tensor:
    """The transform is its own inverse. It works on blocks of the largest power of two that divides the dim."""
    block: tl.constexpr = dim & -dim
    for stage in tl.static_range(9):
        if 2**stage < block:
            x = butterfly(x, 2**stage)
    return x * block**-0.5


@triton.jit
def rounded_product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """No compiler may fuse this product into an FMA, which would round differently from the reference."""
    return tl.inline_asm_elementwise("mul.rn.f32 $0, $1, $2;", "=r,r,r", [a, b], tl.float32, is_pure=True, pack=1)


@triton.jit
def rotary_embedding(
    x: tl.tensor,
    rope: RopeTables,
    position: tl.tensor,
    pairs: tl.constexpr,
    interleaved: tl.constexpr,
    offset: tl.constexpr = 0,
) -> tl.tensor:
    """x is (heads, block_d), for one token. The pairs start at channel `offset`, and the rest go through unchanged."""
    channel = tl.arange(0, x.shape[1]) - offset
    rotates = (channel >= 0) & (channel < 2 * pairs)
    if interleaved:
        pair, second, partner = channel // 2, channel % 2 == 1, channel ^ 1
    else:
        pair, second, partner = channel % pairs, channel >= pairs, (channel + pairs) % (2 * pairs)
    partner = tl.where(rotates, partner + offset, 0)
    position = tl.minimum(tl.maximum(position, 0), rope.length - 1)
    cos = tl.load(at(rope.cos, 0, position, pair), rotates).to(tl.float32)
    sin = tl.load(at(rope.sin, 0, position, pair), rotates).to(tl.float32)
    wide = x.to(tl.float32)
    own = rounded_product(wide, cos[None, :])
    other = rounded_product(tl.gather(wide, tl.broadcast_to(partner[None, :], x.shape), 1), sin[None, :])
    rotated = tl.where(second[None, :], own + other, own - other)
    return tl.where(rotates[None, :], rotated.to(x.dtype), x)
