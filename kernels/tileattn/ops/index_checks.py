"""Checks of what each operator's index tensors hold. They wait for the device, so on a GPU they run only on request."""

import numpy as np
import torch
from torch import Tensor

from tileattn.operands import KV, Lengths, Masking, Options, Paging, Step, Tuning
from tileattn.ops.overflow import check_range


def attention(q: Tensor, k: Tensor, v: Tensor, masking: Masking, lengths: Lengths, *_: object) -> None:
    _check_offsets("cu_seqlens_q", lengths.cu_seqlens_q, len(q))
    _check_offsets("cu_seqlens_k", lengths.cu_seqlens_k, len(k))


def paged_attention(
    q: Tensor, out: Tensor, lse: Tensor | None, kv: KV, paging: Paging, lengths: Lengths, options: Options, *_: object
) -> None:
    _check_reads(q, kv, paging, *lengths[:2], options.left)


def paged_attention_with_mods(
    q: Tensor,
    out: Tensor,
    lse: Tensor | None,
    kv: KV,
    paging: Paging,
    lengths: Lengths,
    options: Options,
    tuning: Tuning,
    tree_mask: Tensor | None,
    *_: object,
) -> None:
    _check_reads(q, kv, paging, *lengths[:2], options.left)
    if tree_mask is not None and lengths.cu_seqlens_q is not None:
        if (longest := np.diff(_read(lengths.cu_seqlens_q)).max(initial=0)) > tree_mask.shape[1]:
            raise ValueError(
                f"tree_mask must have a column for each of a sequence's {longest} queries, got {tree_mask.shape[1]}"
            )


def decode_step(
    q: Tensor,
    out: Tensor,
    lse: Tensor | None,
    kv: KV,
    paging: Paging,
    lengths: Lengths,
    options: Options,
    tuning: Tuning,
    step: Step,
    *_: object,
) -> None:
    _check_reads(q, kv, paging, *lengths[:2], options.left, appended=q.shape[1])
    _check_writes(q.shape[1], kv, paging, step.cos, step.positions)
    real = torch.arange(q.shape[1], 0, -1, device=q.device) <= paging.seq_lens[:, None]
    check_range(kv, step.k, step.v, real, has_rope=step.cos is not None)


def sparse_attention(q: Tensor, out: Tensor, lse: Tensor | None, kv: KV, slots: Tensor, *_: object) -> None:
    _check_slots(_read(slots), kv)


def append_kv(kv: KV, k: Tensor, v: Tensor | None, slots: Tensor) -> None:
    _check_slots(values := _read(slots), kv)
    _refuse_repeats("slots", values[values >= 0])
    check_range(kv, k, v, slots >= 0, has_rope=False)


def rotate(
    out: Tensor, x: Tensor | None, cos: Tensor, sin: Tensor, interleaved: bool, positions: Tensor | None
) -> None:
    if positions is not None:
        rows = _read(positions)
        _refuse("the rotary position", rows, rows >= len(cos), f"below the {len(cos)} rows of cos and sin")


def _read(x: Tensor) -> np.ndarray:
    return x.numpy(force=True).astype(np.int64)


def _refuse(name: str, values: np.ndarray, bad: np.ndarray, rule: str) -> None:
    if bad.any():
        where = np.argwhere(bad)[0].tolist()
        raise ValueError(f"{name}{where} must be {rule}, got {values[tuple(where)]}")


def _refuse_repeats(name: str, slots: np.ndarray) -> None:
    values, counts = np.unique(slots, return_counts=True)
    if (counts > 1).any():
        raise ValueError(f"{name} must give each new token its own slot, got slot {values[counts > 1][0]} twice")


def _check_slots(slots: np.ndarray, kv: KV) -> None:
    count = kv.k_cache.shape[0] * kv.k_cache.shape[1]
    _refuse("slots", slots, slots >= count, f"below the cache's {count} slots, or negative for padding")


def _check_offsets(name: str, cu_seqlens: Tensor | None, tokens: int) -> None:
    if cu_seqlens is not None:
        offsets = _read(cu_seqlens)
        _refuse(name, offsets, offsets[:1] != 0, "0")
        _refuse(name, offsets, offsets < np.maximum.accumulate(offsets), "at least the offset before it")
        _refuse(name, offsets, offsets > tokens, f"at most the {tokens} tokens given")


def _check_reads(
    q: Tensor,
    kv: KV,
    paging: Paging,
    cu_seqlens_q: Tensor | None,
    left_padding: Tensor | None,
    left: int,
    appended: int = 0,
) -> None:
    """Only the table entries that some query sees must be pages."""
    _check_offsets("cu_seqlens_q", cu_seqlens_q, len(q))
    (table, lengths), (pages, page_size) = map(_read, paging), kv.k_cache.shape[:2]
    room = table.shape[1] * page_size
    _refuse("seq_lens", lengths, (lengths < 0) | (lengths > room), f"from 0 to {room}, all that block_table holds")
    q_lens = np.full_like(lengths, q.shape[1]) if cu_seqlens_q is None else np.diff(_read(cu_seqlens_q))
    first = np.zeros_like(lengths) if left < 0 else lengths - q_lens - left
    if left_padding is not None:
        padding = _read(left_padding)
        bad = (padding < 0) | (padding > lengths - appended)
        _refuse("the left padding", padding, bad, "from 0 to the cached length")
        first = np.where(padding < lengths, np.maximum(first, padding), room)
    starts = page_size * np.arange(table.shape[1])
    seen = (starts < lengths[:, None]) & (starts + page_size > first[:, None]) & (q_lens[:, None] > 0)
    _refuse("block_table", table, seen & ((table < 0) | (table >= pages)), f"a page from 0 to {pages - 1}")


def _check_writes(q_len: int, kv: KV, paging: Paging, cos: Tensor | None, rope_positions: Tensor | None) -> None:
    (table, lengths), page_size = map(_read, paging), kv.k_cache.shape[1]
    positions = lengths[:, None] + np.arange(-q_len, 0)
    real = positions >= 0
    pages = table[real.nonzero()[0], positions[real] // page_size]
    _refuse_repeats("block_table", pages * page_size + positions[real] % page_size)
    if cos is not None and rope_positions is not None:
        rows, rule = _read(rope_positions), f"a row of rope.cos, from 0 to {len(cos) - 1}"
        _refuse("rope.positions", rows, real & ((rows < 0) | (rows >= len(cos))), rule)
    elif cos is not None:
        _refuse("seq_lens", lengths, lengths > len(cos), f"at most the {len(cos)} rows of rope.cos")
