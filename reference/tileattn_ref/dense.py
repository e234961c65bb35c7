"""Attention with the whole matrix of scores in memory."""

from collections.abc import Iterable
from itertools import pairwise
from math import inf
from typing import Any

import torch
from torch import Tensor

from tileattn_ref.merge import merge_states
from tileattn_ref.precision import at_least_fp32, logsumexp


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """q is (batch, q_len, heads, dim); k and v are (batch, k_len, kv_heads, dim)."""
    (_, q_len, heads, dim), (_, k_len, kv_heads, _) = q.shape, k.shape
    groups = (kv_heads, heads // kv_heads)
    key = torch.arange(k_len, device=q.device)
    query = torch.arange(q_len, device=q.device)[:, None] + k_len - q_len  # aligned bottom right

    left, right = min(window[0], k_len), 0 if causal else min(window[1], q_len)
    hidden = torch.zeros(q_len, k_len, dtype=torch.bool, device=q.device)
    if left >= 0:
        hidden |= key < query - left
    if right >= 0:
        hidden |= key > query + right
    blind = hidden.all(-1, keepdim=True)  # rows that see no key: left unmasked to stay finite, and zeroed afterwards
    hidden &= ~blind

    scores = torch.einsum("bqhgd,bkhd->bhgqk", q.unflatten(2, groups), k).flatten(1, 2)  # (batch, heads, q_len, k_len)
    scores = scores * (dim**-0.5 if scale is None else scale)
    if softcap:
        ratio = scores / softcap  # where it underflows, the cap changes nothing
        scores = torch.where(ratio.abs() < torch.finfo(q.dtype).smallest_normal, scores, softcap * torch.tanh(ratio))
    if alibi_slopes is not None:
        scores = scores - (alibi_slopes.to(at_least_fp32(q.dtype))[..., None, None] * (query - key).abs()).to(q.dtype)
    if left >= 0 or right >= 0:
        scores = scores.masked_fill(hidden, -inf)

    out = torch.einsum("bhgqk,bkhd->bhgqd", scores.softmax(-1).unflatten(1, groups), v)
    out = out.flatten(1, 2).transpose(1, 2).masked_fill(blind[..., None], 0)
    if sinks is None and not return_lse:
        return out
    lse = logsumexp(scores.to(at_least_fp32(q.dtype)), -1).transpose(1, 2).masked_fill(blind, -inf)
    if sinks is not None:  # a sink is one more key, whose value is 0
        out, lse = merge_states([out, torch.zeros_like(out)], [lse, sinks.to(lse.dtype).expand_as(lse)])
    return (out, lse) if return_lse else out


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    **options: Any,
) -> Any:
    """q is (tokens, heads, dim), and k and v alike. The two hints are accepted and not needed."""
    spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    sequences = ((i, slice(*rows), k[start:end], v[start:end]) for i, (rows, (start, end)) in enumerate(spans))
    return attend_each(q, sequences, **options)


def attend_each(
    q: Tensor,
    sequences: Iterable[tuple[int, slice, Tensor, Tensor]],
    *,
    alibi_slopes: Tensor | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """Attention for each (place in the batch, rows of packed q, k, v). All other rows are padding."""
    out = torch.zeros_like(q)
    lse = q.new_full(q.shape[:-1], -inf, dtype=at_least_fp32(q.dtype))
    for i, rows, k, v in sequences:
        slopes = alibi_slopes[i] if alibi_slopes is not None and alibi_slopes.ndim == 2 else alibi_slopes
        result = attention(q[None, rows], k[None], v[None], alibi_slopes=slopes, return_lse=return_lse, **options)
        if return_lse:
            out[None, rows], lse[None, rows] = result
        else:
            out[None, rows] = result
    return (out, lse) if return_lse else out
