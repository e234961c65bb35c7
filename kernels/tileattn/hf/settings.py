"""How a PagedCache stores its K and V."""

import dataclasses
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileattn import PagedKV
from tileattn.formats import INT4, format_named

StoredType = torch.dtype | str | None  # A string is "int4", which has no dtype. None is the model's type.


class CacheSettings(NamedTuple):
    dtype: StoredType
    page_size: int
    scale: float | None
    rotate: bool
    k_offset: bool
    v_dtype: StoredType = None  # None is `dtype`
    latent_dims: tuple[int, int] | None = None  # a latent model's own channels and its rotary ones

    def compute_dtype(self, model_dtype: torch.dtype) -> torch.dtype:
        """Return the type in which the kernels take q, k and v. It is that of whichever is stored unquantised."""
        for stored in self.dtype, self.v_dtype:
            if isinstance(stored, torch.dtype) and stored.itemsize > 1:
                return stored
        return model_dtype

    def one_page(self, k: Tensor, v: Tensor | None) -> PagedKV:
        """Return a one-page cache in this format, for a layer whose first tokens are these, (tokens, kv_heads, dim)."""
        (_, kv_heads, dim), dtype = k.shape, self.dtype or k.dtype
        if v is None:
            assert self.latent_dims is not None
            cache = PagedKV.allocate_latent(1, self.page_size, dim, self.latent_dims[0], dtype=dtype, device=k.device)
        else:
            cache = PagedKV.allocate(
                1, self.page_size, kv_heads, dim, v_dim=v.shape[2], dtype=dtype, v_dtype=self.v_dtype,
                device=k.device, rotate=self.rotate, k_offset=mean_key(k) if self.k_offset else None,
            )  # fmt: skip
        if self.scale is None:
            return cache
        scale = torch.full((1,), self.scale, dtype=torch.float32, device=k.device)
        types = {"k_scale": self.dtype, "v_scale": self.v_dtype or self.dtype}
        fixed: dict[str, Any] = {name: scale for name, stored in types.items() if bits_of(stored) == 8}
        return dataclasses.replace(cache, **fixed)


def checked_settings(
    dtype: StoredType,
    v_dtype: StoredType,
    page_size: int,
    scale: float | None,
    rotate: bool | None,
    k_offset: bool | None,
    latent_dims: tuple[int, int] | None,
    has_encoder: bool,
) -> CacheSettings:
    """Check the arguments of PagedCache, and fill in their defaults."""
    dtype, v_dtype = _stored_type("dtype", dtype), _stored_type("v_dtype", v_dtype)
    k_bits, v_bits = bits = bits_of(dtype), bits_of(v_dtype or dtype)
    if min(bits) > 8 and v_dtype not in (None, dtype):
        raise ValueError(f"v_dtype must be dtype unless one of them is quantised, got {v_dtype} with {dtype}")
    if not isinstance(page_size, int) or not 1 <= page_size <= 2**16:
        raise ValueError(f"page_size must be an integer from 1 to 65536, got {page_size!r}")
    if scale is not None and not (8 in bits and 0 < scale < math.inf):
        raise ValueError(f"scale must be a positive number, with an 8-bit dtype, got {scale!r} with {dtype}")
    for name, switch in {"rotate": rotate, "k_offset": k_offset}.items():
        if not isinstance(switch, bool | None):
            raise TypeError(f"{name} must be True, False or None, got {type(switch).__name__}")
    if latent_dims is not None:
        if rotate or k_offset or k_bits == 4 or v_dtype not in (None, dtype):
            raise ValueError("the cache of a model with latent attention takes no rotate, k_offset, v_dtype or int4")
        return CacheSettings(dtype, page_size, scale, False, False, None, latent_dims)
    rotate = min(k_bits, v_bits) <= 8 if rotate is None else rotate
    k_offset = k_bits <= 8 and not has_encoder if k_offset is None else k_offset
    return CacheSettings(dtype, page_size, scale, rotate, k_offset, v_dtype)


def bits_of(stored: StoredType) -> int:
    """The model's own type counts as 16."""
    return 16 if stored is None else format_named("dtype", stored).bits


def mean_key(k: Tensor) -> Tensor:
    return k.sum(0, dtype=torch.float32) / max(len(k), 1)


def _stored_type(argument: str, given: StoredType) -> StoredType:
    if given is None:
        return None
    stored = format_named(argument, given)
    return stored.name if stored is INT4 else stored.dtype
