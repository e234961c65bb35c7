"""Addressing: every tensor is (batch, token, head), with or without contiguous channels after that."""

from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl


class View(NamedTuple):
    """A cache's batch is its page. An axis that a tensor lacks has stride 0."""

    ptr: tl.tensor
    batch_stride: int
    token_stride: int
    head_stride: int


# The last field of a tuple that mixes views with anything else. Triton 3.6 forgets a nested constant, such as a stride
# of 1, unless a constant of the outer tuple follows it.
Seal: TypeAlias = None


@triton.jit
def at(view: View, batch: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """The batch comes last because only it changes from page to page."""
    offset = tl.cast(head, tl.int64) * view.head_stride + tl.cast(token, tl.int64) * view.token_stride
    return view.ptr + (offset + tl.cast(batch, tl.int64) * view.batch_stride)


@triton.jit
def load_values(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Zero where `mask` is false. A mask of None costs nothing."""
    if mask is None:
        values = tl.load(pointers)
    else:
        values = tl.load(pointers, mask, 0)
    return values


@triton.jit
def channels(rows: tl.tensor, mask: tl.tensor, align: tl.constexpr, dim: tl.constexpr, block: tl.constexpr) -> tuple:
    """From pointers to rows, the (rows, block) pointers to their channels and the mask of those that exist."""
    channel = tl.arange(0, block)[None, :]
    exists = channel < dim  # folded away where dim fills the block
    if mask is not None:
        exists = exists & mask[:, None]
    return tl.multiple_of(rows[:, None] + channel, [1, align]), exists  # on an argument, the hint would be lost


@triton.jit
def load_rows(rows: tl.tensor, mask: tl.tensor, S: tl.constexpr) -> tl.tensor:
    pointers, exists = channels(rows, mask, S.align, S.dim, S.block_d)
    return tl.load(pointers, exists, 0)


@triton.jit
def store_rows(rows: tl.tensor, values: tl.tensor, mask: tl.tensor, S: tl.constexpr) -> None:
    pointers, exists = channels(rows, mask, S.align, S.dim, S.block_d)
    tl.store(pointers, values.to(rows.dtype.element_ty), exists)


@triton.jit
def load_tile(
    view: View, tma: tl.tensor, batch: tl.tensor, start: tl.tensor, head: tl.tensor, mask: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """(block_n, block_d): consecutive tokens of one head. `tma` is the view's descriptor, or None."""
    # TMA takes no mask. It gives zeros past the tensor's end, but reads another sequence, or keys left of a window.
    if tma is not None and (mask is None or not (S.packed or S.left)):
        tile = tma.load([0 if S.packed else batch, head, start, 0]).reshape(S.block_n, S.block_d)
    else:
        tile = load_rows(at(view, batch, start + tl.arange(0, S.block_n), head), mask, S)
    return tile
