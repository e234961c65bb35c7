"""Which tensors TMA can load, and their descriptors."""

import math
from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia import hopper
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from tileattn.device.common.spec import Spec
from tileattn.device.hopper.ring import tile_layout
from tileattn.planning.kernel import Choice
from tileattn.problem import fits_tma
from tileattn.runtime.gpu import KIB, WIDEST_LOAD

PANEL_BYTES = 128  # the widest swizzle
# On Blackwell, some drivers encode a descriptor that faults for a strided tensor of fewer bytes (triton-lang/triton
# issue 10442). Triton mends it only after 3.6, and not for every such driver.
BLACKWELL_MIN_BYTES = 128 * KIB


def tile_descriptors(choice: Choice[Any], spec: Spec, like_k: Tensor, like_v: Tensor) -> tuple[Any, Any]:
    """Return descriptors for the (block_n, block_d) tiles of two dense tensors, or two Nones to load by pointer."""
    problem, arch = choice.problem, choice.gpu.arch
    if not choice.config.tma or arch < 90 or problem.paged or spec.k_split or problem.align < WIDEST_LOAD:
        return None, None
    first = _descriptor(like_k, spec.block_n, spec.k.block_d, arch)
    second = _descriptor(like_v, spec.block_n, spec.v.block_d, arch)
    return (first, second) if first and second else (None, None)


def swizzled_descriptor(x: Tensor, block_n: int, block_d: int) -> Any:
    """Return the descriptor with which a Gluon kernel loads the same tiles, laid out for wgmma."""
    return hopper.TensorDescriptor(*_tiles_of(x, block_n, block_d), tile_layout(8 * x.itemsize, block_d))


def page_descriptor(cache: Tensor, block_n: int, block_d: int) -> Any:
    """Return the descriptor with which it gathers them from pages. A box lies in one page and one swizzled panel."""
    return swizzled_descriptor(cache, math.gcd(cache.shape[1], block_n), min(block_d, PANEL_BYTES // cache.itemsize))


def ragged_descriptor(x: Tensor, block_n: int, block_d: int) -> Any:
    """Return a packed tensor's swizzled descriptor, with two more axes by which TMA stops at a sequence's end."""
    base, shape, strides, box = _tiles_of(x, block_n, block_d)
    ragged = create_ragged_descriptor(base.as_strided(shape[1:], strides[1:]), box[1:], ragged_dim=1)
    layout = NVMMASharedLayout(128, 8 * x.itemsize, rank=5)
    return hopper.TensorDescriptor(x, ragged.shape, ragged.strides, ragged.block_shape, layout)


def _descriptor(x: Tensor, block_n: int, block_d: int, arch: int) -> Any:
    if x.dtype == torch.float32 or not fits_tma(x) or (arch >= 100 and _last_offset(x) < BLACKWELL_MIN_BYTES):
        return None
    return TensorDescriptor(*_tiles_of(x, block_n, block_d))


def _tiles_of(x: Tensor, block_n: int, block_d: int) -> tuple[Tensor, list[int], list[int], list[int]]:
    """Return a descriptor's base, shape, strides and box, on the axes (batch, head, token, channel)."""
    x = (x if x.ndim == 4 else x[None]).transpose(1, 2)
    # An axis of one element may have any stride, so it gets one that TMA accepts.
    strides = [stride if size > 1 else block_d for size, stride in zip(x.shape[:3], x.stride()[:3], strict=True)]
    return x, list(x.shape), [*strides, 1], [1, 1, block_n, block_d]


def _last_offset(x: Tensor) -> int:
    """In bytes. The driver sees only the view, so a large storage behind it does not count."""
    return x.itemsize * sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
