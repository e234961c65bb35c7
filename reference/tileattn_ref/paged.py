"""Paged attention the naive way: gather each sequence out of the cache, then attend."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tileattn_ref.cache import append_kv, read, slots_of
from tileattn_ref.dense import attend_each
from tileattn_ref.rotations import apply_rope

FORM = ("k_scale", "v_scale", "rotate", "k_offset")


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    causal: bool = True,
    cu_seqlens_q: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    rotate: bool = False,
    k_offset: Tensor | None = None,
    window: tuple[int, int] = (-1, -1),
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """q is (batch, q_len, heads, dim), or (tokens, heads, dim) with `cu_seqlens_q`."""
    starts = [i * q.shape[1] for i in range(len(q) + 1)] if cu_seqlens_q is None else cu_seqlens_q.tolist()

    def sequences() -> Iterator[tuple[int, slice, Tensor, Tensor]]:
        for i, (length, (start, end)) in enumerate(zip(seq_lens.tolist(), pairwise(starts), strict=True)):
            q_len = min(end - start, length)  # queries before position 0 are padding
            if q_len > 0:
                # Keys left of every window may be junk. Dropping them moves nothing: the alignment is bottom right.
                first = 0 if window[0] < 0 else max(0, length - q_len - window[0])
                slots = slots_of(block_table[i], torch.arange(first, length, device=q.device), k_cache.shape[1])
                k = read(k_cache, slots, q.dtype, k_scale, rotate, k_offset)
                v = read(v_cache, slots, q.dtype, v_scale, rotate, None)
                yield i, slice(end - q_len, end), k, v

    result = attend_each(q.flatten(0, -3), sequences(), causal=causal, window=window, return_lse=return_lse, **options)
    if return_lse:
        return result[0].reshape(q.shape), result[1].reshape(q.shape[:-1])
    return result.reshape(q.shape)


def decode_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    rope: Any = None,
    **options: Any,
) -> Any:
    """Store k and v at each sequence's last positions, then attend.

    `rope` has the attributes cos, sin, interleaved and positions. For the oracle widen q alone: k's dtype decides how
    its rotation is rounded, and so the bytes in the cache.
    """
    positions = seq_lens[:, None] + torch.arange(-q.shape[1], 0, device=q.device)  # (batch, q_len)
    real = positions >= 0
    if rope is not None:
        turns = torch.where(real, positions if rope.positions is None else rope.positions, 0)
        q, k = (apply_rope(x, rope.cos, rope.sin, turns, rope.interleaved) for x in (q, k))
    form = {name: options[name] for name in FORM if name in options}
    for i, rows in enumerate(real):
        slots = slots_of(block_table[i], positions[i, rows], k_cache.shape[1])
        append_kv(k_cache, v_cache, k[i, rows], v[i, rows], slots, **form)
    return paged_attention(q, k_cache, v_cache, block_table, seq_lens, **options)
