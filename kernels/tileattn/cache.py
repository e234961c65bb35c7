"""The paged KV cache, and writing to it."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import torch
from torch import Tensor

from tileattn import ops
from tileattn.checks import (
    COMPUTE,
    EIGHT_BIT,
    INDEX,
    LONGEST,
    Dtypes,
    check_flag,
    check_head_dim,
    check_int,
    check_kind,
    check_tensor,
    check_writable,
)
from tileattn.launch.call import KV
from tileattn.options import autocast

MOST_ELEMENTS = 2**40  # of K or V: past any one device


@dataclass(frozen=True, eq=False, repr=False)
class PagedKV:
    """Wraps K and V, each (pages, page_size, kv_heads, dim) with any strides on the first three axes. Copies nothing.

    In an 8-bit cache, value = stored * scale. A scale is fp32: one element or (kv_heads,), which stay as given, or
    (pages, page_size, kv_heads), which `append_kv` computes. `rotate` and `k_offset` change how values are stored, to
    make 8 bits go further, and show in no result.
    """

    k: Tensor
    v: Tensor
    _: KW_ONLY
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    rotate: bool = False
    k_offset: Tensor | None = None

    _early_queries: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_tensor("k", self.k, COMPUTE + EIGHT_BIT, None, pages=None, page_size=None, kv_heads=None, dim=None)
        pages, page_size, kv_heads, dim = self.k.shape
        slots = {"pages": pages, "page_size": page_size, "kv_heads": kv_heads}
        check_tensor("v", self.v, (self.dtype,), self.device, **slots, dim=dim)
        check_head_dim("k", dim)
        for axis, size in slots.items():
            check_int(f"k's {axis}", size, 1, LONGEST)
        check_writable("k", self.k)
        check_writable("v", self.v)
        self._check_scale("k_scale", self.k_scale)
        self._check_scale("v_scale", self.v_scale)
        check_flag("rotate", self.rotate)
        if self.k_offset is not None:
            check_tensor("k_offset", self.k_offset, (torch.float32,), self.device, kv_heads=kv_heads, dim=dim)

    def _check_scale(self, name: str, scale: Tensor | None) -> None:
        if scale is None:
            if self.dtype in EIGHT_BIT:
                raise ValueError(f"a cache of {self.dtype} needs {name}, got None; PagedKV.allocate makes one")
            return
        if self.dtype not in EIGHT_BIT:
            raise ValueError(f"{name} must be None unless the cache has an 8-bit type, and this one is {self.dtype}")
        check_kind(name, scale, (torch.float32,), self.device)
        if scale.shape == self.k.shape[:3]:
            check_writable(name, scale, rows=False)
        elif scale.numel() != 1 and scale.shape != (self.kv_heads,):
            raise ValueError(
                f"{name} must have one element, shape (kv_heads,) or shape (pages, page_size, kv_heads) = "
                f"{tuple(self.k.shape[:3])}, got {tuple(scale.shape)}"
            )

    @classmethod
    def allocate(
        cls,
        num_pages: int,
        page_size: int,
        kv_heads: int,
        head_dim: int,
        *,
        dtype: torch.dtype,
        device: torch.device | str,
        rotate: bool = False,
        k_offset: Tensor | None = None,
    ) -> "PagedKV":
        """A cache of zeros, with a scale for each token and head if `dtype` has 8 bits."""
        sizes = {"num_pages": num_pages, "page_size": page_size, "kv_heads": kv_heads, "head_dim": head_dim}
        for name, size in sizes.items():
            check_int(name, size, 1, LONGEST)
        check_head_dim("the cache", head_dim)
        if dtype not in COMPUTE + EIGHT_BIT:
            raise TypeError(f"dtype must be one of {', '.join(map(str, COMPUTE + EIGHT_BIT))}, got {dtype!r}")
        if num_pages * page_size * kv_heads * head_dim > MOST_ELEMENTS:
            raise ValueError(f"K and V may each have at most 2**40 elements, got {sizes}")

        def zeros(dtype: torch.dtype, *row: int) -> Tensor:
            """A head's tokens lie together in a page, so a program reads whole runs of memory."""
            return torch.zeros(num_pages, kv_heads, page_size, *row, dtype=dtype, device=device).transpose(1, 2)

        k_scale, v_scale = (zeros(torch.float32) if dtype in EIGHT_BIT else None for _ in "kv")
        k, v = zeros(dtype, head_dim), zeros(dtype, head_dim)
        return cls(k, v, k_scale=k_scale, v_scale=v_scale, rotate=rotate, k_offset=k_offset)

    @property
    def num_pages(self) -> int:
        return self.k.shape[0]

    @property
    def page_size(self) -> int:
        return self.k.shape[1]

    @property
    def kv_heads(self) -> int:
        return self.k.shape[2]

    @property
    def head_dim(self) -> int:
        return self.k.shape[3]

    @property
    def dtype(self) -> torch.dtype:
        return self.k.dtype

    @property
    def device(self) -> torch.device:
        return self.k.device

    def __repr__(self) -> str:
        return f"PagedKV(shape={tuple(self.k.shape)}, dtype={self.dtype}, device={self.device}, rotate={self.rotate})"


def open_cache(cache: PagedKV, *inputs: Tensor) -> tuple[KV, Dtypes, tuple[Tensor, ...]]:
    """Its tensors, the types that q, k and v may have with it, and `inputs` as autocast leaves them."""
    if not isinstance(cache, PagedKV):
        raise TypeError(f"cache must be a PagedKV, got {type(cache).__name__}")
    kv = KV(cache.k, cache.v, cache.k_scale, cache.v_scale, cache.k_offset, cache.rotate, cache._early_queries)
    if cache.k_scale is None:
        return kv, (cache.dtype,), autocast(*inputs, dtype=cache.dtype)
    return kv, COMPUTE, autocast(*inputs)


def append_kv(cache: PagedKV, k: Tensor, v: Tensor, slots: Tensor) -> None:
    """Store k and v, each (tokens, kv_heads, dim), at slot = page * page_size + offset. A negative slot is padding."""
    kv, dtypes, (k, v) = open_cache(cache, k, v)
    heads = {"kv_heads": cache.kv_heads, "dim": cache.head_dim}
    check_tensor("k", k, dtypes, cache.device, tokens=None, **heads)
    check_tensor("v", v, (k.dtype,), cache.device, tokens=k.shape[0], **heads)
    check_tensor("slots", slots, INDEX, cache.device, tokens=k.shape[0])
    ops.append_kv(*kv, k, v, slots)
