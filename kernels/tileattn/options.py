"""The keywords that the attention functions share, checked and made plain enough for an operator."""

from typing import Any

import torch
from torch import Tensor

from tileattn.checks import COMPUTE, LONGEST, check_flag, check_int, check_kind, check_tensor
from tileattn.launch.call import Options

LARGEST_FLOAT = torch.finfo(torch.float32).max
LARGEST_SCALE = 2.0**127  # the kernels multiply it by log2(e)
WIDEST = LONGEST - 1  # a window that hides nothing, and whose end fits 32 bits


def checked_options(
    q: Tensor,
    batch: int,
    causal: bool,
    scale: float | None,
    window: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
) -> Options:
    check_flag("causal", causal)
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window must be (left, right), with -1 for no bound, got {window!r}")
    left, right = window
    check_int("window's left", left, -1)
    check_int("window's right", right, -1)
    if scale is not None:
        _check_number("scale", scale, -LARGEST_FLOAT)
        if abs(scale) > LARGEST_SCALE:
            raise ValueError(f"scale must be at most 2**127 in size, got {scale}")
    _check_number("softcap", softcap, 0)
    if alibi_slopes is not None:
        check_kind("alibi_slopes", alibi_slopes, COMPUTE, q.device)
        leading = {"batch": batch} if alibi_slopes.ndim > 1 else {}
        check_tensor("alibi_slopes", alibi_slopes, COMPUTE, q.device, **leading, heads=q.shape[-2])
        if alibi_slopes.requires_grad and torch.is_grad_enabled():
            raise ValueError("alibi_slopes gets no gradient, so it must not require one; pass alibi_slopes.detach()")
    if sinks is not None:
        check_tensor("sinks", sinks, COMPUTE, q.device, heads=q.shape[-2])
    return Options(alibi_slopes, sinks, scale, min(left, WIDEST), 0 if causal else min(right, WIDEST), softcap)


def _check_number(name: str, value: Any, least: float) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not least <= value <= LARGEST_FLOAT:
        raise ValueError(f"{name} must be finite{' and not negative' if least == 0 else ''}, got {value}")


def autocast(*tensors: Any, dtype: torch.dtype | None = None) -> tuple[Any, ...]:
    """Under torch.autocast, as with SDPA, floating-point inputs take its type, or `dtype` if a cache dictates one."""
    first = tensors[0]
    if not isinstance(first, Tensor) or first.is_meta:
        return tensors
    device_type = "cuda" if first.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device_type):
        return tensors
    dtype = dtype or torch.get_autocast_dtype(device_type)
    return tuple(x.to(dtype) if isinstance(x, Tensor) and x.dtype in COMPUTE else x for x in tensors)
