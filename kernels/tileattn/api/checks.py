"""Checks of tensor arguments that need no look at their data."""

from typing import Any

import torch
from torch import Tensor

from tileattn.runtime import executor_for

COMPUTE = (torch.float16, torch.bfloat16, torch.float32)
INDEX = (torch.int32, torch.int64)
MAX_DIM = 512

Dtypes = tuple[torch.dtype, ...]


def check_kind(name: str, x: object, dtypes: Dtypes, device: torch.device | None) -> None:
    """A device of None stands for any on which the kernels run."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(str(dtype) for dtype in dtypes)}, got {x.dtype}")
    if device is None:
        executor_for(x.device, name)
    elif x.device != device:
        raise ValueError(f"{name} must be on {device} like the other tensors, got {x.device}")


def check_tensor(name: str, x: Any, dtypes: Dtypes, device: torch.device | None, **axes: int | None) -> None:
    """`axes` names each axis in order, with the size that it must have, or None for any."""
    if not (isinstance(x, Tensor) and x.dtype in dtypes and x.device == device):  # spares a decode step five calls
        check_kind(name, x, dtypes, device)
    if len(shape := x.shape) == len(axes):
        for axis, wanted in enumerate(axes.values()):  # zip(strict=True) would double the time of this loop
            if wanted is not None and wanted != shape[axis]:
                break
        else:
            return
    expected = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in axes.items())
    raise ValueError(f"{name} must have shape ({expected}), got {tuple(shape)}")


def check_writable(name: str, x: Tensor, rows: bool = True) -> None:
    strides = x.stride()
    if rows and strides[-1] != 1:
        raise ValueError(f"{name} must have stride 1 on its last axis, got strides {strides}")
    if x.numel() and any(stride == 0 and size > 1 for stride, size in zip(strides, x.shape, strict=True)):
        raise ValueError(f"{name} is written to, so it must not be a broadcast view, got strides {strides}")


def check_offsets(name: str, cu_seqlens: Tensor, device: torch.device) -> int:
    """Return the number of sequences."""
    check_tensor(name, cu_seqlens, INDEX, device, batch_plus_one=None)
    if not cu_seqlens.shape[0]:
        raise ValueError(f"the length of {name} must be at least 1, got 0")
    return cu_seqlens.shape[0] - 1


def check_head_dim(name: str, dim: int, any_size: bool = False, most: int = MAX_DIM) -> None:
    if not (1 <= dim <= most if any_size else 16 <= dim <= most and dim % 8 == 0):
        rule = "from 1" if any_size else "a multiple of 8 from 16"
        raise ValueError(f"the head dim of {name} must be {rule} to {most}, got {dim}")


def check_groups(heads: int, kv_heads: int) -> None:
    if not heads or not kv_heads or heads % kv_heads:
        raise ValueError(f"q's heads must be a positive multiple of the KV heads, got {heads} and {kv_heads}")
