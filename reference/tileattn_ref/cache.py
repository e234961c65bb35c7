"""Writes tokens to a paged KV cache and reads them back."""

import torch
from torch import Tensor

from tileattn_ref.precision import at_least_fp32
from tileattn_ref.quantizer import INT4, NAMED, dequantize, quantize
from tileattn_ref.rotations import hadamard


def append_kv(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor | None,
    slots: Tensor,
    *,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    rotate: bool = False,
    k_offset: Tensor | None = None,
    k_format: str | None = None,
    v_format: str | None = None,
) -> None:
    """Write new tokens to a paged cache in place, quantising them if the cache has 8 or 4 bits.

    For a latent cache `kv`, pass `kv` and `kv[..., :v_dim]` as the two caches, its scale as both scales, and no v.

    Args:
        k_cache: (pages, page_size, kv_heads, dim).
        v_cache: (pages, page_size, kv_heads, v_dim).
        k: The new keys, (tokens, kv_heads, dim).
        v: The new values, (tokens, kv_heads, v_dim), or None for a latent cache.
        slots: (tokens,). Each token's slot, page * page_size + offset. A negative slot is padding and is not written.
        k_scale: The fp32 scales of a quantised `k_cache`. One element or (kv_heads,) is a fixed scale. With shape
            (pages, page_size, kv_heads), each new token's scales are computed and written here.
        v_scale: The same for `v_cache`.
        rotate: Whether to store `hadamard(k)` and `hadamard(v)`.
        k_offset: (kv_heads, dim). It is subtracted from k before the rotation.
        k_format: What a uint8 `k_cache` holds: "int4", with dim / 2 bytes in a row, or "fp8" or "e5m2".
        v_format: The same for `v_cache`.

    Raises:
        ValueError: `rotate` or `k_offset` makes a finite value overflow an unquantised cache's dtype.
    """
    valid = slots >= 0
    write(typed(k_cache, k_format), slots[valid], k[valid], k_scale, rotate, k_offset)
    if v is not None:
        write(typed(v_cache, v_format), slots[valid], v[valid], v_scale, rotate, None)


def typed(cache: Tensor, format_name: str | None) -> Tensor:
    """Return the cache in the dtype of its format."""
    return cache.view(NAMED[format_name]) if cache.dtype == torch.uint8 and format_name else cache


def dim_of(cache: Tensor) -> int:
    """Return the channels in a row of a `typed` cache."""
    return cache.shape[-1] * (2 if cache.dtype == INT4 else 1)


def write(cache: Tensor, slots: Tensor, x: Tensor, scale: Tensor | None, rotate: bool, offset: Tensor | None) -> None:
    """Store x, (tokens, kv_heads, dim), at `slots` of the K or the V cache."""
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
    """Return the tokens at `slots`, (tokens, kv_heads, dim), with the quantisation, rotation and offset undone."""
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
    """Return the slots of a sequence's tokens at `positions`. `pages` is its row of the block table."""
    return pages[positions // page_size].long() * page_size + positions % page_size
