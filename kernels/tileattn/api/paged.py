"""Attention through a block table."""

from typing import Any, Literal, Unpack, overload

import torch
from torch import Tensor

from tileattn.api.cache import PagedKV, check_new_values, open_cache, take_gradient_sources
from tileattn.api.cache_call import checked_tuning, required_scale, results_for
from tileattn.api.checks import INDEX, check_groups, check_offsets, check_tensor
from tileattn.api.mods import checked_mods
from tileattn.api.numbers import NO_WINDOW, as_hint
from tileattn.api.options import Keywords, checked_options
from tileattn.api.rope import Rope, checked_rope
from tileattn.config import Config
from tileattn.formats import dim_of
from tileattn.mods import pack
from tileattn.operands import Step
from tileattn.ops import operators
from tileattn.ops.refusals import refuse_tangents, without_gradient


class PagedKeywords(Keywords, total=False):
    tree_mask: Tensor | None
    max_seqlen_k: int | None
    num_splits: int | None
    batch_invariant: bool
    out: Tensor | None


class RaggedKeywords(PagedKeywords, total=False):
    cu_seqlens_q: Tensor | None
    max_seqlen_q: int | None


class StepKeywords(PagedKeywords, total=False):
    rope: Rope | None


# fmt: off
@overload
def paged_attention(q: Tensor, cache: PagedKV, block_table: Tensor, seq_lens: Tensor, *,
                    return_lse: Literal[False] = ..., **keywords: Unpack[RaggedKeywords]) -> Tensor: ...
@overload
def paged_attention(q: Tensor, cache: PagedKV, block_table: Tensor, seq_lens: Tensor, *,
                    return_lse: Literal[True], **keywords: Unpack[RaggedKeywords]) -> tuple[Tensor, Tensor]: ...
@overload
def paged_attention(q: Tensor, cache: PagedKV, block_table: Tensor, seq_lens: Tensor, *,
                    return_lse: bool, **keywords: Unpack[RaggedKeywords]) -> Any: ...
# fmt: on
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
    window: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    tree_mask: Tensor | None = None,
    mask_mod: Any = None,
    score_mod: Any = None,
    score_mod_grad: Any = None,
    mod_args: tuple[Any, ...] = (),
    return_lse: bool = False,
    config: Config | None = None,
    max_seqlen_k: int | None = None,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend to the tokens in a paged cache: decode, chunked prefill, or a batch that mixes them. It has no backward.

    Args:
        q: (batch, q_len, heads, dim), or (tokens, heads, dim) with `cu_seqlens_q`. It has the cache's type, or fp16,
            bf16 or fp32 if the cache is quantised.
        cache: The keys and values, which must already include those of the queries' own tokens.
        block_table: (batch, pages per sequence), int32 or int64. Row i lists sequence i's pages in order.
        seq_lens: (batch,), int32 or int64. Each sequence's tokens, with the queries' own. 0 marks a padding row.
        causal: Hide the keys after each query. A sequence's last query is at its last key.
        cu_seqlens_q: (batch + 1,), int32 or int64. Sequence i has the queries from cu_seqlens_q[i] up to
            cu_seqlens_q[i + 1].
        max_seqlen_q: With `cu_seqlens_q`, the most queries in a sequence. It is a hint for choosing the kernel.
        scale: The factor of q·k. None means dim ** -0.5. With a latent cache it must be given.
        window: (left, right), as in `attention`.
        softcap: If not 0, each score becomes softcap * tanh(score / softcap).
        alibi_slopes: (heads,) or (batch, heads), as in `attention`.
        sinks: (heads,), as in `attention`.
        tree_mask: bool (batch, q_len, q_len), or (tokens, max_seqlen_q) with `cu_seqlens_q`: which of its sequence's
            new tokens each query sees, in place of `causal`. All see the tokens before those. A window and ALiBi put a
            new token at its depth in the tree.
        mask_mod, score_mod, score_mod_grad, mod_args: As in `attention`, but `query` is the token's position in the
            cache. The derivative is not used.
        return_lse: Also return the log-sum-exp (LSE) of each row's scores.
        config: A DecodeConfig or a prefill kernel's config, whose type also picks the kernel. None takes a tuned config
            or the default.
        max_seqlen_k: The largest of `seq_lens`, also a hint. None means all that a row of `block_table` can hold.
        num_splits: Split each sequence's keys into this many parts when the decode kernel runs. None shares the
            batch's work evenly among the SMs.
        batch_invariant: Give a sequence the same bits alone and in any batch.
        out: Write the output to this tensor, of the output's shape and q's type.

    Returns:
        The output, shaped like q but with v's head dim. With `return_lse`, the output and the LSE, which is fp32 and
        shaped like q without its last axis.

    Example:
        out = tileattn.paged_attention(q, cache, block_table, seq_lens)
    """
    kv, dtypes, (q,) = open_cache(cache, q)
    device, (_, page_size, kv_heads, _), dim = kv.k_cache.device, kv.k_cache.shape, dim_of(kv.k_cache)
    if cu_seqlens_q is None:
        check_tensor("q", q, dtypes, device, batch=None, q_len=None, heads=None, dim=dim)
        batch = q.shape[0]
    else:
        check_tensor("q", q, dtypes, device, tokens=None, heads=None, dim=dim)
        batch = check_offsets("cu_seqlens_q", cu_seqlens_q, device)
    _check_paging(q, kv_heads, batch, block_table, seq_lens)
    q_hint = as_hint("max_seqlen_q", max_seqlen_q, q.shape[-3])
    k_hint = as_hint("max_seqlen_k", max_seqlen_k, block_table.shape[1] * page_size)
    lengths = cu_seqlens_q, cache._left_padding, q.shape[1] if cu_seqlens_q is None else q_hint, k_hint
    options = checked_options(q, batch, causal, required_scale(scale, kv), window, softcap, alibi_slopes, sinks)
    tuning = checked_tuning(config, num_splits, batch_invariant)
    out, lse = results_for(q, kv.v_dim, out, return_lse)
    refuse_tangents("paged_attention", q, kv.k_cache, kv.v_cache, alibi_slopes, sinks)
    mods = _checked_mods(q, tree_mask, mask_mod, score_mod, score_mod_grad, mod_args)
    operator = operators.paged_attention_with_mods if mods else operators.paged_attention
    operator(q, out, lse, *kv, block_table, seq_lens, *lengths, *options, *tuning, *mods)
    return without_gradient(out, lse, q, sinks, *kv[:7], *take_gradient_sources(cache))


# fmt: off
@overload
def decode_step(q: Tensor, k: Tensor, v: Tensor | None, cache: PagedKV, block_table: Tensor, seq_lens: Tensor, *,
                return_lse: Literal[False] = ..., **keywords: Unpack[StepKeywords]) -> Tensor: ...
@overload
def decode_step(q: Tensor, k: Tensor, v: Tensor | None, cache: PagedKV, block_table: Tensor, seq_lens: Tensor, *,
                return_lse: Literal[True], **keywords: Unpack[StepKeywords]) -> tuple[Tensor, Tensor]: ...
@overload
def decode_step(q: Tensor, k: Tensor, v: Tensor | None, cache: PagedKV, block_table: Tensor, seq_lens: Tensor, *,
                return_lse: bool, **keywords: Unpack[StepKeywords]) -> Any: ...
# fmt: on
def decode_step(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    cache: PagedKV,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    causal: bool = True,
    rope: Rope | None = None,
    scale: float | None = None,
    window: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    tree_mask: Tensor | None = None,
    mask_mod: Any = None,
    score_mod: Any = None,
    score_mod_grad: Any = None,
    mod_args: tuple[Any, ...] = (),
    return_lse: bool = False,
    config: Config | None = None,
    max_seqlen_k: int | None = None,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Store k and v at the last q_len positions of each sequence, then attend to the cache. It has no backward.

    Args:
        q: (batch, q_len, heads, dim). It has the cache's type, or fp16, bf16 or fp32 if the cache is quantised.
        k: (batch, q_len, kv_heads, dim), the new keys, of q's type.
        v: (batch, q_len, kv_heads, v_dim), the new values, of q's type. None for a latent cache.
        cache: The earlier keys and values. The new ones are written to it.
        block_table: (batch, pages per sequence), int32 or int64. Row i lists sequence i's pages in order, with those
            for the new tokens.
        seq_lens: (batch,), int32 or int64. Each sequence's tokens, with the new ones. 0 marks a padding row.
        causal: Hide the keys after each query.
        rope: A rotary embedding to apply to q and k first.
        scale: The factor of q·k. None means dim ** -0.5. With a latent cache it must be given.
        window: (left, right), as in `attention`.
        softcap: If not 0, each score becomes softcap * tanh(score / softcap).
        alibi_slopes: (heads,) or (batch, heads), as in `attention`.
        sinks: (heads,), as in `attention`.
        tree_mask: bool (batch, q_len, q_len), as in `paged_attention`. Give `rope` the positions that the tokens have
            in their branches.
        mask_mod, score_mod, score_mod_grad, mod_args: As in `paged_attention`.
        return_lse: Also return the log-sum-exp (LSE) of each row's scores.
        config: As in `paged_attention`.
        max_seqlen_k: The largest of `seq_lens`. It is a hint for choosing the kernel and its tiles.
        num_splits: As in `paged_attention`.
        batch_invariant: Give a sequence the same bits alone and in any batch.
        out: Write the output to this tensor, of the output's shape and q's type.

    Returns:
        The output, (batch, q_len, heads, v_dim). With `return_lse`, the output and the LSE, (batch, q_len, heads) in
        fp32.

    Example:
        out = tileattn.decode_step(q, k, v, cache, block_table, seq_lens, rope=tileattn.Rope(cos, sin))
    """
    kv, dtypes, (q, k, v) = open_cache(cache, q, k, v)
    device, (_, page_size, kv_heads, _), dim = kv.k_cache.device, kv.k_cache.shape, dim_of(kv.k_cache)
    check_tensor("q", q, dtypes, device, batch=None, q_len=None, heads=None, dim=dim)
    batch, q_len, _, _ = q.shape
    check_tensor("k", k, (q.dtype,), device, batch=batch, q_len=q_len, kv_heads=kv_heads, dim=dim)
    check_new_values(v, kv, k, batch=batch, q_len=q_len, kv_heads=kv_heads)
    step = Step(k, v) if rope is None else Step(k, v, *checked_rope(rope, q))
    _check_paging(q, kv_heads, batch, block_table, seq_lens)
    k_hint = as_hint("max_seqlen_k", max_seqlen_k, block_table.shape[1] * page_size)
    lengths = None, cache._left_padding, q_len, k_hint
    options = checked_options(q, batch, causal, required_scale(scale, kv), window, softcap, alibi_slopes, sinks)
    tuning = checked_tuning(config, num_splits, batch_invariant)
    out, lse = results_for(q, kv.v_dim, out, return_lse)
    refuse_tangents("decode_step", q, *step[:4], kv.k_cache, kv.v_cache, alibi_slopes, sinks)
    mods = _checked_mods(q, tree_mask, mask_mod, score_mod, score_mod_grad, mod_args)
    operator = operators.decode_step_with_mods if mods else operators.decode_step
    operator(q, out, lse, *kv, block_table, seq_lens, *lengths, *options, *tuning, *step, *mods)
    return without_gradient(out, lse, q, *step[:4], sinks, *kv[:7], *take_gradient_sources(cache))


def _check_paging(q: Tensor, kv_heads: int, batch: int, block_table: Tensor, seq_lens: Tensor) -> None:
    device = q.device
    check_groups(q.shape[-2], kv_heads)
    check_tensor("block_table", block_table, INDEX, device, batch=batch, pages=None)
    check_tensor("seq_lens", seq_lens, INDEX, device, batch=batch)


def _checked_mods(
    q: Tensor, tree_mask: Tensor | None, mask_mod: Any, score_mod: Any, score_mod_grad: Any, mod_args: tuple[Any, ...]
) -> tuple[Any, ...]:
    """Return the last arguments of an operator `with_mods`, or () if the call needs none."""
    mods = checked_mods(q.device, mask_mod, score_mod, score_mod_grad, mod_args)
    if tree_mask is None and not mods:
        return ()
    refuse_tangents("a paged call", *mod_args)
    if tree_mask is not None and q.ndim == 3:
        check_tensor("tree_mask", tree_mask, (torch.bool,), q.device, tokens=q.shape[0], max_seqlen_q=None)
    elif tree_mask is not None:
        batch, q_len, _, _ = q.shape
        check_tensor("tree_mask", tree_mask, (torch.bool,), q.device, batch=batch, q_len=q_len, new_tokens=q_len)
    return tree_mask, *pack(mods)
