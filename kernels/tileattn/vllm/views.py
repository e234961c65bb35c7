"""Keeps a layer's PagedKV from step to step."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tileattn import PagedKV


class KeptView:
    # vLLM resets an attribute of this name when it frees a cache, so that the view does not keep the memory.
    _kv_view_cache: tuple[Any, PagedKV] | None = None

    def kept_view(self, kv_cache: Tensor, make: Callable[[], PagedKV]) -> PagedKV:
        """After warm-up vLLM settles the cache's size, and hands over a shorter tensor at the same address.

        The first view stays, as it does in the CUDA graphs. Triton specialises on the number of pages, so a new one
        could compile in the first request.
        """
        place = kv_cache.data_ptr(), kv_cache.stride()
        if self._kv_view_cache is None or self._kv_view_cache[0] != place:
            self._kv_view_cache = place, make()
        return self._kv_view_cache[1]
