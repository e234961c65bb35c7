"""A paged cache whose kernels run in another type than the model, so that an fp32 model can judge 16-bit kernels."""

from typing import Any

import torch
from torch import Tensor

from tileattn.hf.cache import NewTokens, PagedCache
from tileattn.hf.mask import Mask
from tileattn_bench.accuracy.formats import Format


class NarrowedTokens(NewTokens):
    def store_and_attend(self, q: Tensor, mask: Mask, options: dict[str, Any]) -> Tensor:
        """The store rounds q to the type of k and v, and the output is widened again for the model."""
        return super().store_and_attend(q, mask, options).to(q.dtype)


class NarrowedCache(PagedCache):
    def __init__(self, config: Any, form: Format, kernel_dtype: torch.dtype) -> None:
        super().__init__(config, dtype=form.dtype, scale=form.scale, rotate=form.rotate, k_offset=form.k_offset)
        self.kernel_dtype = kernel_dtype

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        new, _ = super().update(keys.to(self.kernel_dtype), values.to(self.kernel_dtype), *args, **kwargs)
        narrowed = NarrowedTokens(**vars(new))
        return narrowed, narrowed
