"""A cache format without the kernels: K and V pass through the reference quantiser and are kept widened."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from tileattn_bench.accuracy.formats import Format
from tileattn_ref import dequantize, hadamard, quantize


class SimulatedCache(DynamicCache):
    def __init__(self, config: Any, form: Format) -> None:
        super().__init__(config=config)
        self.form = form
        self.offsets: dict[int, Tensor] = {}

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """keys and values are (batch, kv_heads, tokens, dim)."""
        if self.form.k_offset and layer_idx not in self.offsets:
            self.offsets[layer_idx] = keys.float().mean((0, 2), keepdim=True)
        keys, values = self._round_trip(keys, self.offsets.get(layer_idx, 0.0)), self._round_trip(values, 0.0)
        return super().update(keys, values, layer_idx, *args, **kwargs)

    def _round_trip(self, x: Tensor, offset: Tensor | float) -> Tensor:
        if self.form.dtype.itemsize > 1:
            return x.to(self.form.dtype).to(x.dtype)
        rotate = hadamard if self.form.rotate else torch.clone
        scale = None if self.form.scale is None else torch.tensor(self.form.scale, device=x.device)
        stored = quantize(rotate(x.float() - offset), self.form.dtype, scale)
        return (rotate(dequantize(*stored)) + offset).to(x.dtype)
