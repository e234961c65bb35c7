"""Tiles that are held as a tuple of tensors, each with some of the channels: their loads, stores and products.

q and k come in the pieces of `spec.k_pieces`. A quantised cache is unpacked into parts, and q is then split likewise.
"""

import triton
import triton.language as tl

from tileattn.device.common.spec import ConstSpec
from tileattn.device.common.views import View, load_rows, load_tile, store_rows


@triton.jit
def load_pieces(rows: tl.tensor, mask: tl.tensor, spec: ConstSpec) -> tuple:
    """Return rows of q, or of a k that is not quantised."""
    pieces = ()
    for i in tl.static_range(len(spec.k_pieces)):
        pieces += (load_rows(rows, mask, spec.k_pieces[i]),)  # type: ignore[assignment]
    return pieces


@triton.jit
def load_tile_pieces(
    view: View, tma: tl.tensor, batch: tl.tensor, start: tl.tensor, head: tl.tensor, mask: tl.tensor, spec: ConstSpec
) -> tuple:
    """Return `load_tile` of each piece. A descriptor has one shape of box, so with two pieces `tma` is None."""
    pieces = ()
    for i in tl.static_range(len(spec.k_pieces)):
        pieces += (load_tile(view, tma, batch, start, head, mask, spec.k_pieces[i], spec),)  # type: ignore[assignment]
    return pieces


@triton.jit
def zero_pieces(spec: ConstSpec) -> tuple:
    """Return an accumulator for block_m rows of dq or dk."""
    pieces = ()
    for i in tl.static_range(len(spec.k_pieces)):
        pieces += (tl.full([spec.block_m, spec.k_pieces[i].block_d], 0.0, tl.float32),)  # type: ignore[assignment]
    return pieces


@triton.jit
def store_pieces(rows: tl.tensor, pieces: tl.tuple, factor: tl.tensor, mask: tl.tensor, spec: ConstSpec) -> None:
    for i in tl.static_range(len(pieces)):
        store_rows(rows, pieces[i] * factor, mask, spec.k_pieces[i])


@triton.jit
def row_products(a: tl.tuple, b: tl.tuple, spec: ConstSpec) -> tl.tensor:
    """Return a·bᵀ, summed over the channels of all the tensors."""
    x = tl.zeros([a[0].shape[0], b[0].shape[0]], tl.float32)
    for i in tl.static_range(len(a)):
        left = a[i]
        if spec.fp32 and spec.wide:  # A copy is in shared memory only for this product. Four tiles would not all fit.
            left = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [left], tl.float32, is_pure=False, pack=1)
        x = tl.dot(left, b[i].to(left.dtype).T, x, input_precision="ieee")
    return x


@triton.jit
def accumulate(acc: tl.tuple, weights: tl.tensor, values: tl.tuple, rescale: tl.tensor = 1.0) -> tuple:
    """Return acc * rescale + weights·values."""
    sums = ()
    for i in tl.static_range(len(acc)):
        total = tl.dot(weights, values[i].to(weights.dtype), acc[i] * rescale, input_precision="ieee")
        sums += (total,)  # type: ignore[assignment]
    return sums
