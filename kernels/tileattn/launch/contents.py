"""Checks of what index tensors hold. On a GPU they wait for the device, so there they run only on request."""

import os

import torch
from torch import Tensor

from tileattn.launch.call import KV, Paging


def wanted(x: Tensor) -> bool:
    if x.is_cuda:
        return os.environ.get("TILEATTN_CHECK") == "1" and not torch.cuda.is_current_stream_capturing()
    return not x.is_meta


def _refuse(name: str, values: Tensor, bad: Tensor, rule: str) -> None:
    if bad.any():
        where = bad.nonzero()[0].tolist()
        raise ValueError(f"{name}{where} must be {rule}, got {values[tuple(where)].item()}")


def check_offsets(name: str, offsets: Tensor | None, tokens: int) -> None:
    if offsets is not None:
        _refuse(name, offsets, offsets[:1] != 0, "0")
        _refuse(name, offsets, offsets < offsets.cummax(0).values, "at least the offset before it")
        _refuse(name, offsets, offsets > tokens, f"at most the {tokens} tokens given")


def check_slots(slots: Tensor, kv: KV) -> None:
    count = kv.k_cache.shape[0] * kv.k_cache.shape[1]
    _refuse("slots", slots, slots.long() >= count, f"below the cache's {count} slots, or negative for padding")
    _refuse_repeats("slots", slots[slots >= 0])


def _refuse_repeats(name: str, slots: Tensor) -> None:
    ordered = slots.sort().values
    if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
        raise ValueError(f"{name} must give each new token its own slot, got slot {repeated[0].item()} twice")


def check_reads(q: Tensor, kv: KV, paging: Paging, cu_seqlens_q: Tensor | None, left: int) -> None:
    """Only the table entries that some query sees must be pages."""
    check_offsets("cu_seqlens_q", cu_seqlens_q, len(q))
    table, lengths, (pages, page_size) = paging.block_table, paging.seq_lens.long(), kv.k_cache.shape[:2]
    room = table.shape[1] * page_size
    _refuse("seq_lens", lengths, (lengths < 0) | (lengths > room), f"from 0 to {room}, all that block_table holds")
    q_lens = torch.full_like(lengths, q.shape[1]) if cu_seqlens_q is None else cu_seqlens_q.diff()
    first = torch.zeros_like(lengths) if left < 0 else lengths - q_lens - left
    starts = page_size * torch.arange(table.shape[1], device=table.device)
    seen = (starts < lengths[:, None]) & (starts + page_size > first[:, None]) & (q_lens[:, None] > 0)
    _refuse("block_table", table, seen & ((table < 0) | (table >= pages)), f"a page from 0 to {pages - 1}")


def check_step(q_len: int, kv: KV, paging: Paging, cos: Tensor | None, turns: Tensor | None) -> None:
    page_size, lengths = kv.k_cache.shape[1], paging.seq_lens
    positions = lengths[:, None] + torch.arange(-q_len, 0, device=lengths.device)
    real = positions >= 0
    pages = paging.block_table[real.nonzero()[:, 0], positions[real] // page_size]
    _refuse_repeats("block_table", pages.long() * page_size + positions[real] % page_size)
    if cos is not None and turns is not None:
        rule = f"a row of rope.cos, from 0 to {len(cos) - 1}"
        _refuse("rope.positions", turns, real & ((turns < 0) | (turns >= len(cos))), rule)
    elif cos is not None:
        _refuse("seq_lens", lengths, lengths > len(cos), f"at most the {len(cos)} rows of rope.cos")
