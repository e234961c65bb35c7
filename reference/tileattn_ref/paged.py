"""Paged attention the naive way: gather each sequence out of the cache, then attend."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tileattn_ref.cache import append_kv, dim_of, read, slots_of, typed
from tileattn_ref.dense import Sequence, attend_each, slopes_of
from tileattn_ref.rotations import apply_rope
from tileattn_ref.trees import tree_options

CACHE_KEYWORDS = ("k_scale", "v_scale", "rotate", "k_offset", "k_format", "v_format")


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
    k_format: str | None = None,
    v_format: str | None = None,
    window: tuple[int, int] = (-1, -1),
    tree_mask: Tensor | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """Attend to the tokens in a paged cache. Each sequence's queries are at its last positions.

    Args:
        q: (batch, q_len, heads, dim), or (q_tokens, heads, dim) with `cu_seqlens_q`.
        k_cache: (pages, page_size, kv_heads, dim).
        v_cache: (pages, page_size, kv_heads, v_dim).
        block_table: (batch, max_pages). Row i lists the pages of sequence i in order.
        seq_lens: (batch,). The number of cached tokens of each sequence, the query tokens included.
        causal: Whether to mask the keys after a query's position.
        cu_seqlens_q: (batch + 1,). Sequence i has the rows of a packed q from entry i up to entry i + 1.
        k_scale: The fp32 scales of a quantised `k_cache`: one element, (kv_heads,) or (pages, page_size, kv_heads).
        v_scale: The same for `v_cache`.
        rotate: Whether the cache holds Hadamard-rotated keys and values.
        k_offset: (kv_heads, dim). The offset that was subtracted from the cached keys.
        k_format: What a uint8 `k_cache` holds, as in `append_kv`, which also shows how to pass a latent cache.
        v_format: The same for `v_cache`.
        window: (left, right), as in `attention`.
        tree_mask: bool (batch, q_len, q_len), or (q_tokens, max_seqlen_q) with `cu_seqlens_q`: which of its sequence's
            last tokens each query sees, in place of `causal`. A window and ALiBi put a token at its depth in the tree.
        return_lse: Whether to also return each query's log-sum-exp.
        **options: `scale`, `softcap`, `alibi_slopes`, `sinks` and the mods, as in `attention`. A mod's `query` is a
            position in the cache.

    Returns:
        The output, shaped like q but with v's head dim. With `return_lse`, also the LSE, which lacks that last axis.
        Queries that fall before position 0 or belong to no sequence have output 0 and LSE -inf.
    """
    k_cache, v_cache = typed(k_cache, k_format), typed(v_cache, v_format)
    starts = [i * q.shape[1] for i in range(len(q) + 1)] if cu_seqlens_q is None else cu_seqlens_q.tolist()

    def sequences() -> Iterator[Sequence]:
        for i, (length, (start, end)) in enumerate(zip(seq_lens.tolist(), pairwise(starts), strict=True)):
            q_len = min(end - start, length)  # Queries before position 0 are padding.
            if q_len > 0:
                # Keys left of every query's window may hold anything, so they are dropped. Masks are aligned bottom
                # right, so that changes no relative position.
                first = 0 if window[0] < 0 else max(0, length - q_len - window[0])
                slots = slots_of(block_table[i], torch.arange(first, length, device=q.device), k_cache.shape[1])
                k = read(k_cache, slots, q.dtype, k_scale, rotate, k_offset)
                v = read(v_cache, slots, q.dtype, v_scale, rotate, None)
                own = {}
                if tree_mask is not None:
                    tree = tree_mask.flatten(0, -2)[start:end, : end - start]
                    own = tree_options(tree, q_len, len(k), window[0], slopes_of(options.get("alibi_slopes"), i))
                yield Sequence(i, slice(end - q_len, end), k, v, own, length - q_len, first)

    options |= {"causal": causal, "window": window, "return_lse": return_lse}
    result = attend_each(q.flatten(0, -3), sequences(), dim_of(v_cache), **options)
    shape = *q.shape[:-1], dim_of(v_cache)
    if return_lse:
        return result[0].reshape(shape), result[1].reshape(q.shape[:-1])
    return result.reshape(shape)


def decode_step(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    rope: Any = None,
    **options: Any,
) -> Any:
    """Write k and v at each sequence's last q_len positions of the cache, then run `paged_attention`.

    For an oracle, pass only q in float64. k's dtype decides how its rotary embedding is rounded, and so which bytes the
    cache gets.

    Args:
        q: (batch, q_len, heads, dim).
        k: The new keys, (batch, q_len, kv_heads, dim).
        v: The new values, (batch, q_len, kv_heads, v_dim), or None for a latent cache.
        k_cache: (pages, page_size, kv_heads, dim). It is updated in place.
        v_cache: (pages, page_size, kv_heads, v_dim). It is updated in place.
        block_table: (batch, max_pages). Row i lists the pages of sequence i in order.
        seq_lens: (batch,). The length of each sequence, the new tokens included.
        rope: A rotary embedding for q and k, such as a `tileattn.Rope`. Its attributes `cos`, `sin`, `interleaved`
            and any `offset` are as in `apply_rope`. Its `positions` is (batch, q_len), or None for the positions in
            the sequence.
        **options: The keywords of `paged_attention`, except `cu_seqlens_q`.

    Returns:
        The output, (batch, q_len, heads, v_dim), or with `return_lse` the output and the LSE, (batch, q_len, heads).
    """
    positions = seq_lens[:, None] + torch.arange(-q.shape[1], 0, device=q.device)  # (batch, q_len)
    valid = positions >= 0
    if rope is not None:
        rope_positions = torch.where(valid, positions if rope.positions is None else rope.positions, 0)
        offset = getattr(rope, "offset", 0)
        q, k = (apply_rope(x, rope.cos, rope.sin, rope_positions, rope.interleaved, offset) for x in (q, k))
    cache_options = {name: options[name] for name in CACHE_KEYWORDS if name in options}
    for i, rows in enumerate(valid):
        slots = slots_of(block_table[i], positions[i, rows], k_cache.shape[1])
        append_kv(k_cache, v_cache, k[i, rows], None if v is None else v[i, rows], slots, **cache_options)
    return paged_attention(q, k_cache, v_cache, block_table, seq_lens, **options)
