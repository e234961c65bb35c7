"""A paged cache that casts q, k and v to the kernels' dtype, so that an fp32 model can evaluate 16-bit kernels."""

from typing import Any

import torch

from tileattn.hf.cache import PagedCache
from tileattn.hf.settings import CacheSettings
from tileattn_bench.accuracy.formats import ComparedFormat


def casting_cache(config: Any, cache_format: ComparedFormat, kernel_dtype: torch.dtype) -> PagedCache:
    class CastingSettings(CacheSettings):
        def compute_dtype(self, model_dtype: torch.dtype) -> torch.dtype:
            return super().compute_dtype(kernel_dtype)

    arguments = {name: value for name, value in cache_format._asdict().items() if name != "whole_model"}
    cache = PagedCache(config, **arguments)
    for layer in cache.layers:
        layer.store.settings = CastingSettings(*layer.store.settings)
    return cache
