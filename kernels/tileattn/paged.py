"""Attention through a block table."""

from typing import Any

import torch
from torch import Tensor

from tileattn import ops
from tileattn.cache import PagedKV, open_cache
from tileattn.checks import INDEX, check_flag, check_groups, check_int, check_tensor, check_writable
from tileattn.config import DecodeConfig, PrefillConfig, check_setting, pack
from tileattn.gradients import without_gradient
from tileattn.launch.call import Packing, Plan
from tileattn.options import checked_options
from tileattn.rope import Rope, check_rope


def paged_attention(
    q: Tensor,
    cache: PagedKV,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    causal: bool = True,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    scale: float | None = None,
    window: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    config: DecodeConfig | PrefillConfig | None = None,
    max_seqlen_k: int | None = None,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Attend to cached tokens. q is (batch, q_len, heads, dim), or (tokens, heads, dim) with `cu_seqlens_q`.

    Row i of `block_table` lists sequence i's pages. `seq_lens` counts its tokens, the queries' own included, and 0
    marks a padding row. The two maxima only choose the kernel and its tiles.
    """
    kv, dtypes, (q,) = open_cache(cache, q)
    device, dim = cache.device, cache.head_dim
    if cu_seqlens_q is None:
        check_tensor("q", q, dtypes, device, batch=None, q_len=None, heads=None, dim=dim)
        batch = q.shape[0]
    else:
        check_tensor("q", q, dtypes, device, tokens=None, heads=None, dim=dim)
        check_tensor("cu_seqlens_q", cu_seqlens_q, INDEX, device, batch_plus_one=None)
        check_int("the length of cu_seqlens_q", cu_seqlens_q.shape[0], 1)
        batch = cu_seqlens_q.shape[0] - 1
    packing = _packing(q, cache, block_table, seq_lens, batch, cu_seqlens_q, max_seqlen_q, max_seqlen_k)
    options = checked_options(q, batch, causal, scale, window, softcap, alibi_slopes, sinks)
    plan = _plan(config, num_splits, batch_invariant)
    out, lse = _results(q, out, return_lse)
    ops.paged_attention(q, out, lse, *kv, block_table, seq_lens, *packing, *options, *plan)
    return without_gradient(out, lse, q, kv.k_cache, kv.v_cache, sinks)


def decode_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: PagedKV,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    causal: bool = True,
    rope: Rope | None = None,
    scale: float | None = None,
    window: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    config: DecodeConfig | PrefillConfig | None = None,
    max_seqlen_k: int | None = None,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Store k and v at each sequence's last q_len positions, then attend, in at most three launches.

    q is (batch, q_len, heads, dim), and k and v alike. `seq_lens` already counts the new tokens.
    """
    kv, dtypes, (q, k, v) = open_cache(cache, q, k, v)
    device, (_, _, kv_heads, dim) = cache.device, cache.k.shape
    check_tensor("q", q, dtypes, device, batch=None, q_len=None, heads=None, dim=dim)
    batch, q_len = q.shape[:2]
    check_tensor("k", k, (q.dtype,), device, batch=batch, q_len=q_len, kv_heads=kv_heads, dim=dim)
    check_tensor("v", v, (q.dtype,), device, batch=batch, q_len=q_len, kv_heads=kv_heads, dim=dim)
    if rope is not None:
        check_rope(rope, q)
    packing = _packing(q, cache, block_table, seq_lens, batch, None, None, max_seqlen_k)
    options = checked_options(q, batch, causal, scale, window, softcap, alibi_slopes, sinks)
    plan = _plan(config, num_splits, batch_invariant)
    out, lse = _results(q, out, return_lse)
    turn = (None, None, False, None) if rope is None else rope
    ops.decode_step(q, k, v, *turn, out, lse, *kv, block_table, seq_lens, *packing, *options, *plan)
    return without_gradient(out, lse, q, k, v, sinks)


def _packing(
    q: Tensor,
    cache: PagedKV,
    block_table: Tensor,
    seq_lens: Tensor,
    batch: int,
    cu_seqlens_q: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
) -> Packing:
    device = q.device
    check_groups(q.shape[-2], cache.kv_heads)
    check_tensor("block_table", block_table, INDEX, device, batch=batch, pages=None)
    check_tensor("seq_lens", seq_lens, INDEX, device, batch=batch)
    if max_seqlen_q is not None:
        check_int("max_seqlen_q", max_seqlen_q, 0)
    if max_seqlen_k is None:
        max_seqlen_k = block_table.shape[1] * cache.page_size
    else:
        check_int("max_seqlen_k", max_seqlen_k, 0)
    if cu_seqlens_q is None or max_seqlen_q is None:
        max_seqlen_q = q.shape[-3]
    return Packing(cu_seqlens_q, None, max_seqlen_q, max_seqlen_k)


def _plan(config: DecodeConfig | PrefillConfig | None, num_splits: int | None, batch_invariant: bool) -> Plan:
    check_flag("batch_invariant", batch_invariant)
    if num_splits is not None:
        check_setting("num_splits", num_splits)
    return Plan(pack("config", config, DecodeConfig, PrefillConfig), num_splits or 0, batch_invariant)


def _results(q: Tensor, out: Tensor | None, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    if out is None:
        out = torch.empty_like(q, memory_format=torch.contiguous_format)
    else:
        axes = ("batch", "tokens", "heads", "dim")[-q.ndim :]
        check_tensor("out", out, (q.dtype,), q.device, **dict(zip(axes, q.shape, strict=True)))
        check_writable("out", out)
    return out, q.new_empty(q.shape[:-1], dtype=torch.float32) if return_lse else None
