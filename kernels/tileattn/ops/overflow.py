"""Refuses new tokens that an fp16 cache would store as infinities. Like the index checks, it waits for the device."""

import torch
from torch import Tensor

from tileattn.operands import KV


def check_range(kv: KV, k: Tensor, v: Tensor | None, real: Tensor, has_rope: bool) -> None:
    """`real` marks the tokens that are not padding. With `has_rope`, k is still to be rotated."""
    transformed = kv.rotate or kv.k_offset is not None
    if v is None or not transformed or torch.float16 not in (kv.k_cache.dtype, kv.values.dtype):
        return
    k, v = k.detach()[real].float(), v.detach()[real].float()
    offset = k.new_zeros(1) if kv.k_offset is None else kv.k_offset.detach()
    # No rotation makes a channel larger than the norm of its row.
    k_size = k.norm(dim=-1) + offset.norm(dim=-1) if has_rope else _largest_stored(k - offset, kv.rotate)
    for name, x, size, cache in ("k", k, k_size, kv.k_cache), ("v", v, _largest_stored(v, kv.rotate), kv.values):
        if cache.dtype == torch.float16 and (lost := x.isfinite().all(-1) & size.half().isinf()).any():
            raise ValueError(
                f"{name} must stay within fp16's 65,504 after the cache's rotate and k_offset, "
                f"and may reach {size[lost].max():,.0f}; use a bf16 or 8-bit cache"
            )


def _largest_stored(x: Tensor, rotate: bool) -> Tensor:
    dim, block = x.shape[-1], 1
    while rotate and dim % (2 * block) == 0:
        a, b = x.unflatten(-1, (-1, 2, block)).unbind(-2)
        x, block = torch.cat([a + b, a - b], -1).flatten(-2), 2 * block
    return x.abs().amax(-1) * block**-0.5
