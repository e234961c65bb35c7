"""How a PagedCache stores its K and V."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from tileattn import PagedKV


class CacheSettings(NamedTuple):
    dtype: torch.dtype | None
    page_size: int
    scale: float | None
    rotate: bool
    k_offset: bool

    def compute_dtype(self, model_dtype: torch.dtype) -> torch.dtype:
        """Return the type in which the kernels take q, k and v."""
        return model_dtype if self.dtype is None or self.dtype.itemsize == 1 else self.dtype

    def one_page(self, k: Tensor, v: Tensor) -> PagedKV:
        """Return a one-page cache in this format, for a layer whose first tokens are these, (tokens, kv_heads, dim)."""
        offset = mean_key(k) if self.k_offset else None
        cache = PagedKV.allocate(
            1, self.page_size, k.shape[1], k.shape[2], v_dim=v.shape[2],
            dtype=self.dtype or k.dtype, device=k.device, rotate=self.rotate, k_offset=offset,
        )  # fmt: skip
        if self.scale is None:
            return cache
        scale = torch.full((1,), self.scale, dtype=torch.float32, device=k.device)
        return dataclasses.replace(cache, k_scale=scale, v_scale=scale)


def mean_key(k: Tensor) -> Tensor:
    return k.sum(0, dtype=torch.float32) / max(len(k), 1)
