"""What each `kv_cache_dtype` stores, and a PagedKV over vLLM's own tensor.

vLLM gives a layer (pages, kv_heads, page_size, row). A row is one token's K and then its V. With per-token scales it
ends with K's and V's scale in fp32, after any padding that keeps rows aligned for the widest loads and for TMA.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileattn import PagedKV
from tileattn.formats import format_named
from tileattn.planning.sizes import cdiv
from tileattn.runtime.gpu import WIDEST_LOAD
from tileattn_vllm_plugin import K8V4

SCALE_BYTES = 8
UNQUANTISED = ("auto", "float16", "bfloat16")


class Format(NamedTuple):
    k: str  # the library's name for each one's format
    v: str
    token_scales: bool = False  # Such a cache is also rotated. Otherwise the scales are the checkpoint's.

    def widths(self, dim: int, v_dim: int) -> list[int]:
        """Return the bytes of a row's K and of its V."""
        return [format_named("k", self.k).row_bytes(dim), format_named("v", self.v).row_bytes(v_dim)]

    def bytes_with_scales(self, dim: int, v_dim: int) -> int:
        return cdiv(sum(self.widths(dim, v_dim)) + SCALE_BYTES, WIDEST_LOAD) * WIDEST_LOAD


QUANTISED = {
    "fp8": Format("fp8", "fp8"),
    "fp8_e4m3": Format("fp8", "fp8"),
    "fp8_e5m2": Format("e5m2", "e5m2"),
    "fp8_per_token_head": Format("fp8", "fp8", token_scales=True),
    "int8_per_token_head": Format("int8", "int8", token_scales=True),
    "int4_per_token_head": Format("int4", "int4", token_scales=True),
    K8V4: Format("int8", "int4", token_scales=True),
}


def has_token_scales(kv_cache_dtype: str) -> bool:
    return kv_cache_dtype in QUANTISED and QUANTISED[kv_cache_dtype].token_scales


class CrossKV(PagedKV):
    """An encoder's keys and values. A decoder's prompt may be longer than they are, and all of it attends."""

    _early_queries = True


def view_cache(kv_cache: Tensor, layer: Any, k_offset: Tensor | None, kind: type[PagedKV]) -> PagedKV:
    """`layer` is the vLLM layer that writes the cache."""
    rows, dim, v_dim = kv_cache.transpose(1, 2), layer.head_size, layer.head_size_v
    if layer.kv_cache_dtype in UNQUANTISED:
        return kind(*rows.split([dim, v_dim], -1))
    stored = QUANTISED[layer.kv_cache_dtype]
    rows, widths = rows.view(torch.uint8), stored.widths(dim, v_dim)
    k, v = rows[..., : sum(widths)].split(widths, -1)
    if stored.token_scales:
        k_scale, v_scale = rows[..., -SCALE_BYTES:].view(torch.float32).unbind(-1)
    else:
        k_scale, v_scale = layer._k_scale, layer._v_scale
    form: dict[str, Any] = {"k_format": stored.k, "v_format": stored.v, "rotate": stored.token_scales}
    return kind(k, v, k_scale=k_scale, v_scale=v_scale, k_offset=k_offset, **form)
