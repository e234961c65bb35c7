"""The paged KV cache, and writing to it."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from tileattn.api.cache_checks import check_latent_dims, check_pages, check_scale, typed
from tileattn.api.checks import COMPUTE, INDEX, Dtypes, check_head_dim, check_kind, check_tensor
from tileattn.api.numbers import as_flag, as_int, as_size
from tileattn.api.options import autocast
from tileattn.api.shared_storage import BufferView, buffer_views
from tileattn.formats import FORMATS, INT4, CacheFormat, dim_of, format_named
from tileattn.operands import KV, WRITTEN
from tileattn.ops import operators
from tileattn.ops.refusals import refuse_tangents
from tileattn.problem import MAX_TOKENS

MAX_ELEMENTS = 2**40  # of K or V: more than any one device holds


class _Derived:
    """What a PagedKV keeps beside its fields. Slots stay out of `vars`, and so out of copies and pickles."""

    __slots__ = ("_buffer_views", "_gradient_sources", "_kv")
    _kv: KV
    _buffer_views: dict[str, BufferView]
    _gradient_sources: tuple[Tensor, ...]  # appended tensors that need a gradient


@dataclass(frozen=True, eq=False, repr=False)
class PagedKV(_Derived):
    """A paged KV cache. It wraps the caller's tensors and copies nothing.

    In an 8-bit cache, value = stored * scale, and with int4, value = (code - 7.5) * scale. `rotate` and `k_offset`
    change how values are stored, to make few bits more accurate. The kernels undo both, so they show in no result.

    Attributes:
        k: (pages, page_size, kv_heads, dim), with any strides on the first three axes. Its type is fp16, bf16, fp32,
            float8_e4m3fn, float8_e5m2, int8, or uint8 with `k_format`. With int4 its last axis has dim / 2 bytes.
        v: (pages, page_size, kv_heads, v_dim), likewise. If neither k nor v is quantised, it has k's type.
        k_scale: fp32, for a quantised k only. One element or (kv_heads,) is a fixed scale. With shape
            (pages, page_size, kv_heads), which int4 needs, each append computes a scale for each token and head.
        v_scale: The same for v.
        rotate: Store K and V after a Hadamard rotation, which spreads a large channel over all of them.
        k_offset: (kv_heads, dim) in fp32, subtracted from each key before it is stored.
        k_format: What a uint8 k holds: "int4", "fp8" or "e5m2".
        v_format: The same for v.
        is_latent: Whether `latent` made it. v is then a view of k, and `v_scale` is `k_scale`.

    Example:
        cache = tileattn.PagedKV(kv[0], kv[1])  # kv is (2, pages, page_size, kv_heads, dim)
    """

    k: Tensor
    v: Tensor
    _: KW_ONLY
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    rotate: bool = False
    k_offset: Tensor | None = None
    k_format: str | None = None
    v_format: str | None = None
    is_latent: bool = False

    _early_queries: ClassVar[bool] = False
    _any_head_dim: ClassVar[bool] = False
    _left_padding: ClassVar[Tensor | None] = None  # an instance may have its own, (batch,)
    _outlives_the_call: ClassVar[bool] = True  # so torch.compile may meet it later

    def __post_init__(self) -> None:
        k = typed("k", self.k, self.k_format, None)
        v = typed("v", self.v, self.v_format, k.device)
        check_pages(k, v, self.is_latent, self._any_head_dim)
        check_scale("kv_scale" if self.is_latent else "k_scale", self.k_scale, k)
        check_scale("v_scale", self.v_scale, v)
        if type(self.rotate) is not bool:
            object.__setattr__(self, "rotate", as_flag("rotate", self.rotate))
        if self.k_offset is not None:
            check_tensor("k_offset", self.k_offset, (torch.float32,), k.device, kv_heads=k.shape[2], dim=dim_of(k))
        if self.is_latent and (self.rotate or self.k_offset is not None or k.dtype == INT4.dtype):
            raise ValueError("a latent cache takes no rotate, k_offset or int4")
        self._derive()

    def _derive(self) -> None:
        formats = (self.k, self.k_format), (self.v, self.v_format)
        k, v = (x if name is None else typed("", x, name, x.device) for x, name in formats)
        scales = self.k_scale, self.v_scale
        per_token = [x if x is not None and x.shape == k.shape[:3] else None for x in scales]
        fixed = [x if tokens is None else None for x, tokens in zip(scales, per_token, strict=True)]
        kv = KV._make([k, v, *per_token, *fixed, self.k_offset, self.rotate, self._early_queries, 0])
        if self.is_latent:  # an operator gets one tensor, since torch.compile copies two that share written memory
            kv = kv._replace(v_cache=None, v_token_scales=None, v_fixed_scale=None, latent_v_dim=v.shape[-1])
            object.__setattr__(self, "v", self.k[..., : v.shape[-1]])  # after a copy or a pickle too
            object.__setattr__(self, "v_scale", self.k_scale)
        wanted = self._outlives_the_call and not torch.compiler.is_compiling()
        written = {name: getattr(kv, name) for name in WRITTEN}
        object.__setattr__(self, "_kv", kv)
        object.__setattr__(self, "_buffer_views", buffer_views(written) if wanted else {})
        object.__setattr__(self, "_gradient_sources", ())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._derive()

    @classmethod
    def latent(cls, kv: Tensor, v_dim: int, *, kv_scale: Tensor | None = None) -> "PagedKV":
        """Wrap a latent cache, whose values are the first `v_dim` channels of its keys. Calls on it must give `scale`.

        Args:
            kv: (pages, page_size, 1, dim), in a type of 8 bits or more. dim is a multiple of 8 from 16 to 576.
            v_dim: Channels of a value: a multiple of 8 from 16 to 512.
            kv_scale: As `k_scale`, for an 8-bit cache.

        Example:
            cache = tileattn.PagedKV.latent(kv, 512)  # DeepSeek's: 512 latent channels, then 64 rotary ones
        """
        check_kind("kv", kv, tuple(dtype for dtype in FORMATS if dtype != INT4.dtype), None)
        check_tensor("kv", kv, (kv.dtype,), kv.device, pages=None, page_size=None, kv_heads=1, dim=None)
        check_latent_dims(kv.shape[-1], v_dim := as_int("v_dim", v_dim))
        return cls(kv, kv[..., :v_dim], k_scale=kv_scale, v_scale=kv_scale, is_latent=True)

    @classmethod
    def allocate(
        cls,
        num_pages: int,
        page_size: int,
        kv_heads: int,
        head_dim: int,
        *,
        dtype: torch.dtype | str,
        device: torch.device | str,
        rotate: bool = False,
        k_offset: Tensor | None = None,
        v_dim: int | None = None,
        v_dtype: torch.dtype | str | None = None,
    ) -> "PagedKV":
        """Return a cache of zeros. A quantised K or V gets a scale for each token and head.

        Args:
            num_pages: Pages in the cache, for all sequences together.
            page_size: Tokens per page.
            kv_heads: Key and value heads.
            head_dim: Channels of a key: a multiple of 8 from 16 to 512.
            dtype: "fp16", "bf16", "fp32", "fp8" (e4m3), "e5m2", "int8" or the torch dtype of one of those; or "int4".
            device: Where to allocate.
            rotate: Store K and V after a Hadamard rotation.
            k_offset: (kv_heads, head_dim) in fp32, subtracted from each key before it is stored.
            v_dim: Channels of a value. None means `head_dim`.
            v_dtype: V's format. None means `dtype`.
        """
        sizes = {"num_pages": num_pages, "page_size": page_size, "kv_heads": kv_heads, "head_dim": head_dim}
        *slots, head_dim, v_dim = _checked_sizes(**sizes, v_dim=head_dim if v_dim is None else v_dim)
        check_head_dim("the cache", head_dim)
        check_head_dim("v", v_dim)
        k_stored = format_named("dtype", dtype)
        v_stored = k_stored if v_dtype is None else format_named("v_dtype", v_dtype)
        (k, k_scale), (v, v_scale) = _zeros(slots, head_dim, k_stored, device), _zeros(slots, v_dim, v_stored, device)
        k_format, v_format = (each.name if each is INT4 else None for each in (k_stored, v_stored))
        form = {"rotate": rotate, "k_offset": k_offset, "k_format": k_format, "v_format": v_format}
        return cls(k, v, k_scale=k_scale, v_scale=v_scale, **form)  # type: ignore[arg-type]

    @classmethod
    def allocate_latent(
        cls,
        num_pages: int,
        page_size: int,
        dim: int,
        v_dim: int,
        *,
        dtype: torch.dtype | str,
        device: torch.device | str,
    ) -> "PagedKV":
        """Return a latent cache of zeros. An 8-bit one gets a scale for each token.

        Args:
            num_pages: Pages in the cache, for all sequences together.
            page_size: Tokens per page.
            dim: Channels of a key: a multiple of 8 from 16 to 576.
            v_dim: How many of those, from the first, are the value: a multiple of 8 from 16 to 512.
            dtype: As in `allocate`, but not "int4".
            device: Where to allocate.
        """
        *slots, dim, v_dim = _checked_sizes(num_pages=num_pages, page_size=page_size, kv_heads=1, dim=dim, v_dim=v_dim)
        check_latent_dims(dim, v_dim)
        if (stored := format_named("dtype", dtype)) is INT4:
            raise ValueError("dtype must have at least 8 bits in a latent cache, got 'int4'")
        kv, kv_scale = _zeros(slots, dim, stored, device)
        return cls.latent(kv, v_dim, kv_scale=kv_scale)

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
        return dim_of(self._kv.k_cache)

    @property
    def v_dim(self) -> int:
        return self._kv.v_dim

    @property
    def dtype(self) -> torch.dtype:
        return self.k.dtype

    @property
    def device(self) -> torch.device:
        return self.k.device

    def __repr__(self) -> str:
        return f"PagedKV(shape={tuple(self.k.shape)}, dtype={self.dtype}, device={self.device}, rotate={self.rotate})"


def _checked_sizes(**sizes: int) -> list[int]:
    """They are the three axes that count slots, and then the two dims."""
    checked = pages, page_size, kv_heads, *dims = [as_size(*item, 1, MAX_TOKENS) for item in sizes.items()]
    if pages * page_size * kv_heads * max(dims) > MAX_ELEMENTS:
        raise ValueError(f"K and V may each have at most 2**40 elements, got {sizes}")
    return checked


def _zeros(slots: list[int], dim: int, stored: CacheFormat, device: torch.device | str) -> tuple[Tensor, Tensor | None]:
    """Return K or V with its scales. A head's tokens lie together in a page, so a program reads runs of memory."""
    pages, page_size, kv_heads = slots

    def zeros(dtype: torch.dtype, *row: int) -> Tensor:
        return torch.zeros(pages, kv_heads, page_size, *row, dtype=dtype, device=device).transpose(1, 2)

    x = zeros(stored.dtype, stored.row_bytes(dim) // stored.dtype.itemsize)
    return x, zeros(torch.float32) if stored.quantised else None


def open_cache(cache: PagedKV, *inputs: Any) -> tuple[KV, Dtypes, tuple[Any, ...]]:
    """Return the cache's tensors, the types that q, k and v may have with it, and `inputs` as autocast leaves them."""
    if not isinstance(cache, PagedKV):
        raise TypeError(f"cache must be a PagedKV, got {type(cache).__name__}")
    kv = cache._kv
    if cache._buffer_views and torch.compiler.is_compiling():
        views: dict[str, Any] = {name: view.tensor() for name, view in cache._buffer_views.items()}
        kv = kv._replace(**views)
    if cache.k_scale is None or cache.v_scale is None:
        dtype = (cache.k if cache.k_scale is None else cache.v).dtype
        return kv, (dtype,), autocast(*inputs, dtype=dtype)
    return kv, COMPUTE, autocast(*inputs)


def check_new_values(v: Tensor | None, kv: KV, k: Tensor, **axes: int) -> None:
    """`axes` are those of k, without its channels."""
    if kv.v_cache is not None:
        check_tensor("v", v, (k.dtype,), k.device, **axes, v_dim=kv.v_dim)
    elif v is not None:
        raise ValueError("v must be None with a latent cache, whose values are the first channels of k")


def note_gradients(cache: PagedKV, k: Tensor, v: Tensor) -> None:
    """Remember that appended tokens need a gradient, so that a backward pass through the next read fails."""
    if (k.requires_grad or v.requires_grad) and torch.is_grad_enabled():
        object.__setattr__(cache, "_gradient_sources", (k, v))


def take_gradient_sources(cache: PagedKV) -> tuple[Tensor, ...]:
    """Return them for a read. The cache then keeps only leaves, since any other holds a whole forward pass alive."""
    if sources := cache._gradient_sources:
        object.__setattr__(cache, "_gradient_sources", tuple([x for x in sources if x.is_leaf and x.requires_grad]))
    return sources


def append_kv(cache: PagedKV, k: Tensor, v: Tensor | None, slots: Tensor) -> None:
    """Store new tokens in a cache, quantising them if it has 8 or 4 bits.

    No gradient flows through a cache. If k or v needs one, a backward pass through the next read of `cache` raises.

    Args:
        cache: The cache to write to.
        k: (tokens, kv_heads, dim). It has the cache's type, or fp16, bf16 or fp32 if the cache is quantised.
        v: (tokens, kv_heads, v_dim), of k's type. None for a latent cache.
        slots: (tokens,), int32 or int64. A token goes to slot page * page_size + offset. A negative slot is padding,
            and writes nothing.

    Example:
        tileattn.append_kv(cache, k, v, slots=torch.arange(len(k), device="cuda"))
    """
    kv, dtypes, (k, v) = open_cache(cache, k, v)
    device, kv_heads, dim = kv.k_cache.device, kv.k_cache.shape[2], dim_of(kv.k_cache)
    check_tensor("k", k, dtypes, device, tokens=None, kv_heads=kv_heads, dim=dim)
    check_new_values(v, kv, k, tokens=k.shape[0], kv_heads=kv_heads)
    check_tensor("slots", slots, INDEX, device, tokens=k.shape[0])
    refuse_tangents("append_kv", k, v)
    operators.append_kv(*kv, k, v, slots)
    note_gradients(cache, k, k if v is None else v)
