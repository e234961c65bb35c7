"""Where each sequence of a dense, packed or paged batch lies, and which queries a tile's rows are."""

from typing import NamedTuple

import triton
import triton.language as tl

from tileattn.device.views import load_values


class Index(NamedTuple):
    """The index tensors of a call. Those that it lacks are None."""

    cu_q: tl.tensor
    cu_k: tl.tensor
    seq_lens: tl.tensor
    table: tl.tensor


class Batch(NamedTuple):
    tensors: Index
    size: int
    q_size: int  # of the token axis
    k_size: int  # the same, or the tokens that a row of the block table can hold
    table_stride: int


# Triton specialises on whatever is inside a tuple, so kernels take these one by one and build the Batch.
SIZES = ["size", "q_size", "k_size", "table_stride"]


class Sequence(NamedTuple):
    id: int
    q_start: int
    q_len: int
    k_start: int
    k_len: int


class Rows(NamedTuple):
    """A KV head's queries, packed token by token, so that its whole group shares each load of K and V."""

    kv_head: int
    head: tl.tensor
    token: tl.tensor  # along q's token axis
    position: tl.tensor  # among the keys: the last query sits at the last key
    exists: tl.tensor
    attends: tl.tensor  # exists, and is not padding


@triton.jit
def bounded(pointer: tl.tensor, mask: tl.tensor, other: int, limit: int) -> tl.tensor:
    """Lengths and offsets are clamped as they are read, so that wrong ones cannot lead outside a tensor."""
    return tl.minimum(tl.maximum(tl.load(pointer, mask, other), 0), limit).to(tl.int32)


@triton.jit
def extent(cu: tl.tensor, id: tl.tensor, size: int, tokens: int) -> tuple:
    """Start and length on the token axis. Packed tokens past the last offset are sequence `size`: padding."""
    if cu is None:
        start, length = id * 0, id * 0 + tokens
    else:
        start = bounded(cu + id, id <= size, tokens, tokens)
        length = tl.maximum(bounded(cu + id + 1, id < size, tokens, tokens) - start, 0)
    return start, length


@triton.jit
def sequence(batch: Batch, id: tl.tensor) -> Sequence:
    """`id` may be a vector."""
    q_start, q_len = extent(batch.tensors.cu_q, id, batch.size, batch.q_size)
    k_start, k_len = extent(batch.tensors.cu_k, id, batch.size, batch.k_size)
    if batch.tensors.cu_k is not None:
        k_len = tl.where(id < batch.size, k_len, 0)  # padding is not attended to
    if batch.tensors.seq_lens is not None:
        k_len = bounded(batch.tensors.seq_lens + id, id < batch.size, 0, batch.k_size)
    return Sequence(id, q_start, q_len, k_start, k_len)


@triton.jit
def query_rows(batch: Batch, seq: Sequence, kv_head: tl.tensor, row: tl.tensor, S: tl.constexpr) -> Rows:
    query = row // S.group
    position = query + (seq.k_len - seq.q_len)
    exists = query < seq.q_len
    attends = exists & (seq.id < batch.size)
    if not S.early_queries:
        attends = attends & (position >= 0)
    return Rows(kv_head, kv_head * S.group + row % S.group, seq.q_start + query, position, exists, attends)


@triton.jit
def page_and_slot(
    batch: Batch, id: tl.tensor, start: tl.tensor, step: tl.tensor, mask: tl.tensor, page_size: int, S: tl.constexpr
) -> tuple:
    """Of the positions start + step. The two are divided apart, which lifts the vector's share out of a loop."""
    table = batch.tensors.table + id.to(tl.int64) * batch.table_stride
    if S.page_size:  # a power of two, like the tile, so nothing carries
        entry = table + start // S.page_size + step // S.page_size
        slot = (start & (S.page_size - 1)) + step % S.page_size
    else:
        slot = start % page_size + step % page_size
        carry = (slot >= page_size).to(tl.int32)
        entry = table + start // page_size + (step // page_size + carry)
        slot -= carry * page_size
    return load_values(entry, mask), slot
