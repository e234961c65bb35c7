"""The two rotations of the head dimension. Their order of operations is part of what makes cached bytes exact."""

import torch
from torch import Tensor

from tileattn_ref.precision import at_least_fp32


def hadamard(x: Tensor) -> Tensor:
    """x R, in x's dtype. R is its own inverse: Hadamard blocks of the largest power of two that divides the dim."""
    block = x.shape[-1] & -x.shape[-1]
    distance = 1
    while distance < block:
        a, b = x.unflatten(-1, (-1, 2, distance)).unbind(-2)
        x = torch.stack([a + b, a - b], -2).flatten(-3)
        distance *= 2
    return x * block**-0.5


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool = False) -> Tensor:
    """x is (..., heads, dim) and positions (...); cos and sin are (positions, pairs). Later channels pass through."""
    pairs = cos.shape[-1]
    first = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    wide = at_least_fp32(x.dtype)
    a, b = x[..., first].to(wide), x[..., second].to(wide)
    cos, sin = cos[positions].to(wide).unsqueeze(-2), sin[positions].to(wide).unsqueeze(-2)
    out = x.clone()
    out[..., first] = a * cos - b * sin
    out[..., second] = b * cos + a * sin
    return out
