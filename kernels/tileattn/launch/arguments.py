"""Tensors in the form that device code takes."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tileattn.device.spec import Spec
from tileattn.device.views import View
from tileattn.gpu import KIB

SM_REGISTERS = 65536
WIDEST_LOAD = 16  # bytes
TMA_STRIDE_LIMIT = 2**40  # bytes
# On Blackwell, some drivers encode a descriptor that faults for a strided tensor of fewer bytes (triton-lang/triton
# issue 10442). Triton mends it only after 3.6, and not for every such driver.
BLACKWELL_LEAST_TMA = 128 * KIB

spec = functools.cache(Spec)


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


def rows(x: Tensor) -> Tensor:
    """The kernels take any strides but on the last axis."""
    return x if x.stride(-1) == 1 else x.contiguous()


def view(x: Tensor | None, packed: bool = False) -> Any:
    """Of a tensor that starts (batch, token, head), or if packed (token, head)."""
    if x is None:
        return None
    strides = x.stride()
    return View(x, 0, strides[0], strides[1]) if packed else View(x, strides[0], strides[1], strides[2])


def head_view(x: Tensor | None) -> Any:
    """Of one value for each head, or for each sequence and head."""
    return None if x is None else View(x, x.stride(0) if x.ndim == 2 else 0, 0, x.stride(-1))


def alignment(*views: View) -> int:
    """Of the address of every row, in bytes. Triton itself only notices strides that are multiples of 16 elements."""
    align = WIDEST_LOAD
    for x, *strides in views:
        align = math.gcd(align, x.data_ptr(), math.gcd(*strides) * x.itemsize)
    return align


def descriptors(tensors: tuple[Tensor, Tensor], S: Spec, arch: int) -> tuple[Any, Any]:
    """For TMA to load (block_n, block_d) tiles of both, or two Nones if it cannot describe them."""
    first, second = (_descriptor(x if x.ndim == 4 else x[None], S, arch) for x in tensors)
    return (first, second) if first and second else (None, None)


def _descriptor(x: Tensor, S: Spec, arch: int) -> Any:
    x = x.transpose(1, 2)
    # An axis of one element may have any stride, so it gets one that TMA accepts.
    strides = [stride if size > 1 else S.block_d for size, stride in zip(x.shape[:3], x.stride()[:3], strict=True)]
    if S.align < WIDEST_LOAD or x.dtype == torch.float32 or not x.numel():
        return None
    if not all(0 < stride * x.itemsize < TMA_STRIDE_LIMIT for stride in strides):
        return None
    if arch >= 100 and _last_offset(x) < BLACKWELL_LEAST_TMA:
        return None
    return TensorDescriptor(x, list(x.shape), [*strides, 1], [1, 1, S.block_n, S.block_d])


def _last_offset(x: Tensor) -> int:
    """In bytes. The driver sees only the view, so a large storage behind it does not count."""
    return x.itemsize * sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
