"""Addressing: every tensor has the axes (batch, token, head), and may have contiguous channels after them."""

from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl

from tileattn.device.common.spec import ConstChannels, ConstSpec


class View(NamedTuple):
    """A pointer with its strides. A paged cache's batch axis is its pages. An axis that a tensor lacks has stride 0."""

    ptr: tl.tensor
    batch_stride: int
    token_stride: int
    head_stride: int


# The last field of a tuple that mixes views with anything else. Triton 3.6 forgets a nested constant, such as a stride
# of 1, unless a constant of the outer tuple follows it.
EndMarker: TypeAlias = None


class QueryViews(NamedTuple):
    """The tensors that have one row per query and head."""

    q: View
    out: View
    lse: View  # or None


class KVViews(NamedTuple):
    """A paged cache, or the k and v of a dense call."""

    k: View
    v: View
    k_scale: View  # these three may be None
    v_scale: View
    k_offset: View
    pages: int
    page_size: int
    end: EndMarker = None


@triton.jit
def at(view: View, batch: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Return pointers to rows. The batch term is added last because it alone changes from page to page."""
    offset = tl.cast(head, tl.int64) * view.head_stride + tl.cast(token, tl.int64) * view.token_stride
    return view.ptr + (offset + tl.cast(batch, tl.int64) * view.batch_stride)


@triton.jit
def load_values(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load zero where `mask` is false. A mask of None costs nothing."""
    if mask is None:
        values = tl.load(pointers)
    else:
        values = tl.load(pointers, mask, 0)
    return values


@triton.jit
def row_elements(
    rows: tl.tensor, mask: tl.tensor, align: tl.constexpr, dim: tl.constexpr, block: tl.constexpr
) -> tuple:
    """From pointers to rows, return the (rows, block) pointers to their channels and the mask of those that exist."""
    channel = tl.arange(0, block)[None, :]
    exists = channel < dim  # folded away where dim fills the block
    if mask is not None:
        exists = exists & mask[:, None]
    return tl.multiple_of(rows[:, None] + channel, [1, align]), exists  # on an argument, the hint would be lost


@triton.jit
def load_rows(rows: tl.tensor, mask: tl.tensor, channels: ConstChannels) -> tl.tensor:
    """Return (rows, block_d), padded with zeros. `channels` is `spec.k`, one of its pieces, or `spec.v`."""
    pointers, exists = row_elements(rows + channels.start, mask, channels.align, channels.dim, channels.block_d)
    return tl.load(pointers, exists, 0)


@triton.jit
def store_rows(rows: tl.tensor, values: tl.tensor, mask: tl.tensor, channels: ConstChannels) -> None:
    pointers, exists = row_elements(rows + channels.start, mask, channels.align, channels.dim, channels.block_d)
    tl.store(pointers, values.to(rows.dtype.element_ty), exists)


@triton.jit
def load_tile(
    view: View,
    tma: tl.tensor,
    batch: tl.tensor,
    start: tl.tensor,
    head: tl.tensor,
    mask: tl.tensor,
    channels: ConstChannels,
    spec: ConstSpec,
) -> tl.tensor:
    """Return (block_n, block_d): consecutive tokens of one head. `tma` is the view's descriptor, or None."""
    # TMA takes no mask. It gives zeros past the tensor's end, but reads another sequence, or keys left of a window.
    if tma is not None and (mask is None or not (spec.packed or spec.has_left_window)):
        tile = tma.load([0 if spec.packed else batch, head, start, 0]).reshape(spec.block_n, channels.block_d)
    else:
        tile = load_rows(at(view, batch, start + tl.arange(0, spec.block_n), head), mask, channels)
    return tile
