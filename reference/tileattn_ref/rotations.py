"""The Hadamard rotation and the rotary embedding. The kernels match their order of operations, to store equal bytes."""

import torch
from torch import Tensor

from tileattn_ref.precision import at_least_fp32


def hadamard(x: Tensor) -> Tensor:
    """Multiply x by the orthonormal, block-diagonal Hadamard matrix R, which is its own inverse.

    Args:
        x: (..., dim). R's block size is the largest power of two that divides dim.

    Returns:
        x R, (..., dim), computed in x's dtype.
    """
    block = x.shape[-1] & -x.shape[-1]
    distance = 1
    while distance < block:
        a, b = x.unflatten(-1, (-1, 2, distance)).unbind(-2)
        x = torch.stack([a + b, a - b], -2).flatten(-3)
        distance *= 2
    return x * block**-0.5


def apply_rope(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool = False, offset: int = 0
) -> Tensor:
    """Apply a rotary embedding to rotary_dim channels of x. The other channels are unchanged.

    Args:
        x: (..., heads, dim).
        cos: (max_positions, rotary_dim / 2).
        sin: (max_positions, rotary_dim / 2).
        positions: (...). The row of `cos` and `sin` for each token.
        interleaved: Whether pair i is channels (2i, 2i + 1), as in GPT-J, instead of (i, i + rotary_dim / 2), as in
            GPT-NeoX and Llama.
        offset: The first channel that rotates, from which the pairs are counted.

    Returns:
        (..., heads, dim) in x's dtype. The arithmetic is in fp32 or wider.
    """
    pairs = cos.shape[-1]
    channels = offset + torch.arange(2 * pairs, device=x.device)
    first, second = (channels[::2], channels[1::2]) if interleaved else (channels[:pairs], channels[pairs:])
    wide = at_least_fp32(x.dtype)
    a, b = x[..., first].to(wide), x[..., second].to(wide)
    cos, sin = cos[positions].to(wide).unsqueeze(-2), sin[positions].to(wide).unsqueeze(-2)
    out = x.clone()
    out[..., first] = (a * cos - b * sin).to(x.dtype)
    out[..., second] = (b * cos + a * sin).to(x.dtype)
    return out
