"""The cache formats that are compared."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from tileattn.formats import CacheFormat, format_named
from tileattn_bench import costs


class ComparedFormat(NamedTuple):
    """One row of the comparison. All fields but `whole_model` are arguments of `tileattn.hf.PagedCache`."""

    dtype: torch.dtype | str
    scale: float | None = None  # None means one scale per token and head.
    rotate: bool = False
    k_offset: bool = False
    whole_model: bool = False  # If set, nothing is quantised: the weights, arithmetic and cache all use `dtype`.
    v_dtype: torch.dtype | str | None = None  # None means `dtype`.

    @property
    def stored(self) -> tuple[CacheFormat, CacheFormat]:
        """The formats of K and of V."""
        return format_named("dtype", self.dtype), format_named("v_dtype", self.v_dtype or self.dtype)

    @property
    def suits_latent(self) -> bool:
        return not (self.rotate or self.k_offset or self.v_dtype) and self.stored[0].bits >= 8

    def bytes_per_token(self, layers: Iterable[tuple[int, tuple[int, ...]]]) -> int:
        """Return the cache bytes of one token. A layer is its KV heads, and the dims of K and V or of its latent."""
        return sum(
            heads * costs.row_bytes(dim, stored.bits, stored.quantised and self.scale is None)
            for heads, dims in layers
            for dim, stored in zip(dims, self.stored, strict=False)
        )


FORMATS = {
    "bf16-model": ComparedFormat(torch.bfloat16, whole_model=True),
    "fp16": ComparedFormat(torch.float16),  # the kernels' own error, with nothing quantised
    "e5m2": ComparedFormat(torch.float8_e5m2),
    "fp8-scale-1": ComparedFormat(torch.float8_e4m3fn, scale=1.0),
    "fp8": ComparedFormat(torch.float8_e4m3fn),
    "fp8-rotate-offset": ComparedFormat(torch.float8_e4m3fn, rotate=True, k_offset=True),
    "int8": ComparedFormat(torch.int8),
    "int8-rotate": ComparedFormat(torch.int8, rotate=True),
    "int8-rotate-offset": ComparedFormat(torch.int8, rotate=True, k_offset=True),
    "int8-int4-rotate-offset": ComparedFormat(torch.int8, rotate=True, k_offset=True, v_dtype="int4"),
    "int4-rotate-offset": ComparedFormat("int4", rotate=True, k_offset=True),
}
