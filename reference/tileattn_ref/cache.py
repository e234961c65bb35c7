"""Writes tokens to a paged cache, (pages, page_size, kv_heads, dim), and reads them back."""

import torch
from torch import Tensor

from tileattn_ref.precision import at_least_fp32
from tileattn_ref.quantizer import dequantize, quantize
from tileattn_ref.rotations import hadamard


def append_kv(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    *,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    rotate: bool = False,
    k_offset: Tensor | None = None,
) -> None:
    """k and v are (tokens, kv_heads, dim). A negative slot is padding."""
    real = slots >= 0
    write(k_cache, slots[real], k[real], k_scale, rotate, k_offset)
    write(v_cache, slots[real], v[real], v_scale, rotate, None)


def write(cache: Tensor, slots: Tensor, x: Tensor, scale: Tensor | None, rotate: bool, offset: Tensor | None) -> None:
    where = slots // cache.shape[1], slots % cache.shape[1]
    x = x.to(at_least_fp32(x.dtype))
    if offset is not None:
        x = x - offset
    if rotate:
        x = hadamard(x)
    if scale is None:
        if (rotate or offset is not None) and (x.isfinite() & x.to(cache.dtype).isinf()).any():
            raise ValueError(f"a value does not fit {cache.dtype} after the cache's rotate and k_offset")
        cache[where] = x.to(cache.dtype)
    elif scale.shape == cache.shape[:3]:
        cache[where], scale[where] = quantize(x, cache.dtype)
    else:
        cache[where], _ = quantize(x, cache.dtype, scale.flatten())


def read(
    cache: Tensor, slots: Tensor, dtype: torch.dtype, scale: Tensor | None, rotate: bool, offset: Tensor | None
) -> Tensor:
    where = slots // cache.shape[1], slots % cache.shape[1]
    if scale is not None:
        scale = scale[where] if scale.shape == cache.shape[:3] else scale.flatten()
    x = dequantize(cache[where], scale, at_least_fp32(dtype))
    if rotate:
        x = hadamard(x)
    if offset is not None:
        x = x + offset
    return x.to(dtype)


def slots_of(pages: Tensor, positions: Tensor, page_size: int) -> Tensor:
    """Where a sequence keeps the tokens at `positions`, given its row of the block table."""
    return pages[positions // page_size].long() * page_size + positions % page_size
