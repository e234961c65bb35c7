"""Simulates a cache format without the kernels: the reference quantises K and V and then dequantises them."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from tileattn.formats import CacheFormat
from tileattn.hf.layout import latent_dims
from tileattn_bench.accuracy.formats import ComparedFormat
from tileattn_ref import dequantize, hadamard, quantize


def row_dims(keys: Tensor, values: Tensor, latent: tuple[int, int] | None) -> tuple[int, ...]:
    """Return the dims of a head's stored rows. A latent model passes its one row in two parts."""
    dims = keys.shape[3], values.shape[3]
    return (sum(dims),) if keys.shape[1] == 1 and dims == latent else dims


class SimulatedCache(DynamicCache):
    def __init__(self, config: Any, cache_format: ComparedFormat) -> None:
        super().__init__(config=config)
        self.cache_format, self.latent = cache_format, latent_dims(config)
        self.offsets: dict[int, Tensor] = {}

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """keys and values are (batch, kv_heads, tokens, dim)."""
        k_format, v_format = self.cache_format.stored
        if len(row_dims(keys, values, self.latent)) == 1:
            is_prompt = not self.get_seq_length(layer_idx)
            parts = self._round_trip(torch.cat([keys, values], 3), k_format, 0.0).split(self.latent, 3)
            held = super().update(*parts, layer_idx, *args, **kwargs)
            return (keys, values) if is_prompt else held  # as in PagedCache, whose prompt does not read the pages
        if self.cache_format.k_offset and layer_idx not in self.offsets:
            self.offsets[layer_idx] = keys.float().mean((0, 2), keepdim=True)
        keys = self._round_trip(keys, k_format, self.offsets.get(layer_idx, 0.0))
        return super().update(keys, self._round_trip(values, v_format, 0.0), layer_idx, *args, **kwargs)

    def _round_trip(self, x: Tensor, stored_as: CacheFormat, offset: Tensor | float) -> Tensor:
        if not stored_as.quantised:
            return x.to(stored_as.dtype).to(x.dtype)
        rotate = hadamard if self.cache_format.rotate else torch.clone
        scale = None if self.cache_format.scale is None else torch.tensor(self.cache_format.scale, device=x.device)
        stored = quantize(rotate(x.float() - offset), stored_as.name, scale)
        return (rotate(dequantize(*stored)) + offset).to(x.dtype)
