"""A paged cache that casts q, k and v to the kernels' dtype, so that an fp32 model can evaluate 16-bit kernels."""

from typing import Any

import torch
from torch import Tensor

from tileattn.hf.cache import PagedCache
from tileattn.hf.mask import Mask
from tileattn.hf.pending import PendingTokens
from tileattn_bench.accuracy.formats import ComparedFormat


class CastTokens(PendingTokens):
    def store_and_attend(self, q: Tensor, mask: Mask, options: dict[str, Any]) -> Tensor:
        """The store casts q to the dtype of k and v. Cast the output back to the model's dtype."""
        return super().store_and_attend(q, mask, options).to(q.dtype)


class CastingCache(PagedCache):
    def __init__(self, config: Any, cache_format: ComparedFormat, kernel_dtype: torch.dtype) -> None:
        super().__init__(
            config,
            dtype=cache_format.dtype,
            v_dtype=cache_format.v_dtype,
            scale=cache_format.scale,
            rotate=cache_format.rotate,
            k_offset=cache_format.k_offset,
        )
        self.kernel_dtype = kernel_dtype

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        new, _ = super().update(keys.to(self.kernel_dtype), values.to(self.kernel_dtype), *args, **kwargs)
        if not isinstance(new, PendingTokens):
            raise ValueError("the cache formats cannot be compared on a model with latent attention")
        cast = CastTokens(**vars(new))
        return cast, cast
