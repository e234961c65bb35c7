"""Checks of the tensors that make up a PagedKV."""

import torch
from torch import Tensor

from tileattn.api.checks import check_head_dim, check_kind, check_tensor, check_writable
from tileattn.api.numbers import as_size
from tileattn.formats import FORMATS, INT4, dim_of, format_named
from tileattn.problem import MAX_TOKENS

MAX_LATENT_DIM = 576


def typed(name: str, x: Tensor, format_name: str | None, device: torch.device | None) -> Tensor:
    """Return K or V with the dtype of its format."""
    check_kind(name, x, tuple(FORMATS), device)
    if format_name is None:
        if x.dtype == torch.uint8:
            raise TypeError(f'{name} is uint8, so {name}_format must say what it holds: "int4", "fp8" or "e5m2"')
        return x
    stored = format_named(f"{name}_format", format_name)
    if x.dtype not in (stored.dtype, stored.kernel_dtype):
        raise TypeError(f"{name} must have dtype {stored.kernel_dtype} to hold {format_name}, got {x.dtype}")
    return x if x.dtype == stored.dtype else x.view(stored.dtype)


def check_pages(k: Tensor, v: Tensor, latent: bool, any_head_dim: bool) -> None:
    """k and v are from `typed`."""
    k_name = "kv" if latent else "k"
    check_tensor(k_name, k, (k.dtype,), k.device, pages=None, page_size=None, kv_heads=1 if latent else None, dim=None)
    slots = dict(zip(("pages", "page_size", "kv_heads"), k.shape[:3], strict=True))
    either_is_quantised = FORMATS[k.dtype].quantised or FORMATS[v.dtype].quantised
    check_tensor("v", v, (v.dtype if either_is_quantised else k.dtype,), k.device, **slots, v_dim=None)
    for axis, size in slots.items():
        as_size(f"{k_name}'s {axis}", size, 1, MAX_TOKENS)
    if latent:
        check_latent_dims(dim_of(k), dim_of(v))
    else:
        check_head_dim("k", dim_of(k), any_head_dim)
        check_head_dim("v", dim_of(v), any_head_dim)
    check_writable(k_name, k)
    check_writable("v", v)


def check_latent_dims(dim: int, v_dim: int) -> None:
    check_head_dim("a latent cache", dim, most=MAX_LATENT_DIM)
    check_head_dim("its values", v_dim)
    if v_dim > dim:
        raise ValueError(f"v_dim must be at most the latent cache's {dim} channels, got {v_dim}")


def check_scale(name: str, scale: Tensor | None, x: Tensor) -> None:
    """x is the K or V that it belongs to."""
    stored, per_token = FORMATS[x.dtype], tuple(x.shape[:3])
    if scale is None:
        if stored.quantised:
            kind = stored.name if stored is INT4 else x.dtype
            raise ValueError(f"a cache of {kind} needs {name}, got None; PagedKV.allocate makes one")
        return
    if not stored.quantised:
        raise ValueError(f"{name} must be None unless the cache has an 8-bit type or int4, and this one is {x.dtype}")
    check_kind(name, scale, (torch.float32,), x.device)
    if scale.shape == per_token:
        check_writable(name, scale, rows=False)
    elif stored is INT4 or (scale.numel() != 1 and scale.shape != per_token[2:]):
        fixed = "" if stored is INT4 else "one element, shape (kv_heads,) or "
        raise ValueError(
            f"{name} must have {fixed}shape (pages, page_size, kv_heads) = {per_token}, got {tuple(scale.shape)}"
        )
