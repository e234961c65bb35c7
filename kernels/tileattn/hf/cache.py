"""A transformers cache whose K and V lie in pages that the kernels read."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache

from tileattn.api.pool import Usage
from tileattn.hf.fixed import FixedStore
from tileattn.hf.latent import discard
from tileattn.hf.layers import FixedLayer, PagedLayer
from tileattn.hf.layout import latent_dims, layer_windows
from tileattn.hf.settings import checked_settings
from tileattn.hf.store import PageStore
from tileattn.problem import MAX_TOKENS


class PagedCache(Cache):
    """A transformers cache that keeps K and V in pages, which the kernels read directly.

    Pass it as `past_key_values` to `generate` or `forward` of a model loaded with `attn_implementation="tileattn"`.

    Args:
        config: The model's config.
        dtype: The type of the stored K and V, as `PagedKV.allocate` takes it: "int4", "int8", "fp8", "e5m2", "bf16",
            "fp16", "fp32", or a torch dtype. The default is the model's.
        v_dtype: The type of V, if it is not `dtype`.
        page_size: Tokens per page.
        max_cache_len: The most positions that a sequence may have, padding included. With it the cache is allocated
            once, and a decode step can be compiled and captured. By default the cache grows as needed.
        scale: One fixed scale for all that is stored in 8 bits. By default each token and head has its own.
        rotate: Whether to store K and V Hadamard-rotated. The default is True if either is quantised.
        k_offset: Whether to subtract each layer's mean key before storing K. The mean is over the first prompt, padding
            excluded, and stays fixed until `reset`. The default is True for a quantised K, except in an
            encoder-decoder model, whose prompt is too short to have a mean.

    A model with latent attention stores its latent alone, in 8 bits or more, with no rotation and no K offset.
    """

    def __init__(
        self,
        config: Any,
        dtype: torch.dtype | str | None = None,
        *,
        v_dtype: torch.dtype | str | None = None,
        page_size: int = 16,
        max_cache_len: int | None = None,
        scale: float | None = None,
        rotate: bool | None = None,
        k_offset: bool | None = None,
    ) -> None:
        if max_cache_len is not None and not (type(max_cache_len) is int and 1 <= max_cache_len <= MAX_TOKENS):
            raise ValueError(f"max_cache_len must be None or an integer from 1 to 2**30, got {max_cache_len!r}")
        windows, has_encoder = layer_windows(config), config.is_encoder_decoder
        settings = checked_settings(
            dtype, v_dtype, page_size, scale, rotate, k_offset, latent_dims(config), has_encoder
        )
        if max_cache_len is None:
            stores = {window: PageStore(settings, len(windows), window) for window in set(windows)}
            layers = [PagedLayer(stores[window], index) for index, window in enumerate(windows)]
        else:
            layers = [FixedLayer(FixedStore(settings, max_cache_len, w), index) for index, w in enumerate(windows)]
        super().__init__(layers=layers)
        if has_encoder and type(self) is PagedCache:
            self.__class__ = PagedEncoderDecoderCache  # Such a model goes by the class of its cache.
            self.reset()

    def usage(self, layer: int | None = None) -> Usage:
        """Return a layer's counts of pages, tokens and wasted slots, by default those of the layer that holds most."""
        stores = self._stores() if layer is None else [self.layers[layer].store]
        return max(store.usage() for store in stores)

    def reset(self) -> None:
        """Drop the tokens and the K offset, and the pages too unless the capacity is fixed."""
        discard()  # a latent that a failed pass has left
        for store in self._stores():
            store.reset()

    def crop(self, tokens_to_remove: int) -> None:
        """Drop the last positions. As in transformers, `tokens_to_remove` is minus their number."""
        if tokens_to_remove > 0:
            raise ValueError(f"crop takes minus the number of tokens to remove, got {tokens_to_remove}")
        count, stores = -int(tokens_to_remove), self._stores()
        for store in stores:
            store.check_crop(count)
        for store in stores:
            store.crop(count)

    def batch_select_indices(self, indices: Tensor) -> None:
        """Keep the sequences at `indices`, (new_batch,), in that order."""
        if batch := self.layers[0].store.batch:
            rows = torch.arange(batch)[torch.as_tensor(indices).cpu()].tolist()
            if not rows:
                raise ValueError("indices must keep at least one sequence, got none")
            for store in self._stores():
                store.select(rows)

    def reorder_cache(self, indices: Tensor) -> None:
        """In a cache that grows, beams share their pages until they differ."""
        self.batch_select_indices(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        """Repeat each sequence `repeats` times."""
        self.batch_select_indices(torch.arange(self.layers[0].store.batch).repeat_interleave(repeats))

    def _stores(self) -> list[Any]:
        return list(dict.fromkeys(layer.store for layer in self.layers))


class CrossAttentionLayer(DynamicLayer):
    """The K and V of the encoder's output. They are stored once, and the model reads them from here as tensors."""

    def update(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        stored = super().update(*args, **kwargs)
        if not torch.compiler.is_compiling():
            for tensor in stored:
                torch._dynamo.mark_static_address(tensor, guard=False)
        return stored


class PagedEncoderDecoderCache(PagedCache, EncoderDecoderCache):
    """The PagedCache of an encoder-decoder model. Only the decoder's self-attention is paged."""

    def reset(self) -> None:
        super().reset()
        cross_attention = DynamicCache()
        cross_attention.layers = [CrossAttentionLayer() for _ in self.layers]
        EncoderDecoderCache.__init__(self, Cache(self.layers), cross_attention)

    def batch_select_indices(self, indices: Tensor) -> None:
        super().batch_select_indices(indices)
        self.cross_attention_cache.batch_select_indices(torch.as_tensor(indices).cpu())
