"""The cache formats that are compared."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from tileattn_bench import costs


class Format(NamedTuple):
    """The first four are arguments of `tileattn.hf.PagedCache`."""

    dtype: torch.dtype
    scale: float | None = None  # None: one for each token and head
    rotate: bool = False
    k_offset: bool = False
    whole_model: bool = False  # no quantiser: the weights, the arithmetic and the cache all take `dtype`

    def bytes_per_token(self, layers: Iterable[tuple[int, int]]) -> int:
        """`layers` gives (kv_heads, dim) for each."""
        token_scales = self.dtype.itemsize == 1 and self.scale is None
        return sum(
            costs.kv_bytes(1, heads, dim, self.dtype.itemsize) + token_scales * costs.scale_bytes(1, heads)
            for heads, dim in layers
        )


FORMATS = {
    "bf16-model": Format(torch.bfloat16, whole_model=True),
    "fp16": Format(torch.float16),  # what the kernels cost with nothing quantised
    "e5m2": Format(torch.float8_e5m2),
    "fp8-scale-1": Format(torch.float8_e4m3fn, scale=1.0),
    "fp8": Format(torch.float8_e4m3fn),
    "fp8-rotate-offset": Format(torch.float8_e4m3fn, rotate=True, k_offset=True),
    "int8": Format(torch.int8),
    "int8-rotate": Format(torch.int8, rotate=True),
    "int8-rotate-offset": Format(torch.int8, rotate=True, k_offset=True),
}
