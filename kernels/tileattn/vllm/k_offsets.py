"""A file of K offsets, with a (kv_heads, dim) tensor under each layer's number.

Cached keys outlive the request that wrote them, so an offset cannot come from a prompt. It is measured beforehand.
"""

import os
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import DynamicCache

SETTING = "tileattn_k_offsets"  # the key of vLLM's `additional_config` that names the file


def save_k_offsets(model: Any, input_ids: Tensor, path: str | os.PathLike[str]) -> None:
    """Measure each layer's mean key on a sample of text, and write the file that `tileattn_k_offsets` names.

    Args:
        model: The model that vLLM will serve, as a causal language model of transformers.
        input_ids: (batch, tokens), with no padding. A few hundred tokens are enough.
        path: The safetensors file to write.

    Example:
        save_k_offsets(model, tokenizer(text, return_tensors="pt").input_ids, "k_offsets.safetensors")
    """
    cache = DynamicCache(config=model.config)
    with torch.no_grad():
        model(input_ids.to(model.device), past_key_values=cache, use_cache=True)
    keys = {number: getattr(layer, "keys", None) for number, layer in enumerate(cache.layers)}  # None in Mamba layers
    save_file({str(number): k.float().mean((0, 2)).cpu() for number, k in keys.items() if k is not None}, path)


def named_by(vllm_config: Any) -> str | None:
    extra = vllm_config.additional_config
    return extra.get(SETTING) if isinstance(extra, dict) else None


class KOffsets:
    """The part of a file that belongs to one of `ranks` tensor-parallel workers."""

    def __init__(self, path: str, rank: int, ranks: int) -> None:
        self.path, self.rank, self.ranks = path, rank, ranks
        try:
            self._layers = load_file(path)
        except (OSError, TypeError, SafetensorError) as error:
            raise ValueError(f"{SETTING} must name a file from save_k_offsets, got {path!r}: {error}") from error

    def of_layer(self, number: int, kv_heads: int, dim: int) -> Tensor:
        """`kv_heads` are this worker's. Where the model has fewer than there are workers, several share each one."""
        offsets = self._layers.get(str(number))
        if offsets is None:
            raise ValueError(f"{self.path} has no K offset for layer {number}; is it for another model?")
        replicated = kv_heads == 1 and offsets.ndim and len(offsets) and self.ranks % len(offsets) == 0
        expected = len(offsets) if replicated else kv_heads * self.ranks, dim
        if offsets.shape != expected or not offsets.isfinite().all():
            got = "values that are not finite" if offsets.shape == expected else tuple(offsets.shape)
            raise ValueError(f"layer {number}'s K offset in {self.path} must be finite and {expected}, got {got}")
        first = self.rank * len(offsets) // self.ranks
        return offsets[first : first + kv_heads].float()
