"""The six functions that have gradients. `deterministic` changes nothing, because they always are."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tileattn import attention, paged_attention, varlen_attention
from tileattn.checks import COMPUTE, INDEX, check_kind
from tileattn.flash_attn.conventions import Cache, options, softmax_lse


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    given = options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _run(attention, (q, k, v), (), given, dropout_p, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    given = options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _run(attention, (q, *_unpacked("kv", kv)), (), given, dropout_p, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    given = options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _run(attention, _unpacked("qkv", qkv), (), given, dropout_p, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """With a `block_table`, k and v are pages, and there is no backward pass."""
    given = options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    lengths = cu_seqlens_q, cu_seqlens_k, int(max_seqlen_q), int(max_seqlen_k)
    if block_table is None:
        return _run(varlen_attention, (q, k, v), lengths, given, dropout_p, return_attn_probs)
    check_kind("cu_seqlens_k", cu_seqlens_k, INDEX, None)
    given |= {"cu_seqlens_q": cu_seqlens_q, "max_seqlen_q": lengths[2], "max_seqlen_k": lengths[3]}
    paging = Cache(k, v), block_table, cu_seqlens_k.diff()
    return _run(paged_attention, (q,), paging, given, dropout_p, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    given = options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    lengths = cu_seqlens_q, cu_seqlens_k, int(max_seqlen_q), int(max_seqlen_k)
    return _run(varlen_attention, (q, *_unpacked("kv", kv)), lengths, given, dropout_p, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    given = options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    lengths = cu_seqlens, cu_seqlens, int(max_seqlen), int(max_seqlen)
    return _run(varlen_attention, _unpacked("qkv", qkv), lengths, given, dropout_p, return_attn_probs)


def _unpacked(name: str, packed: Tensor) -> tuple[Tensor, ...]:
    check_kind(name, packed, COMPUTE, None)
    if packed.ndim < 4 or packed.shape[-3] != len(name):
        raise ValueError(f"{name} must have shape (..., {len(name)}, heads, dim), got {tuple(packed.shape)}")
    return packed.unbind(-3)


def _run(
    function: Callable[..., Any],
    tensors: tuple[Tensor, ...],
    more: tuple[Any, ...],
    given: dict[str, Any],
    dropout_p: float,
    return_attn_probs: bool,
) -> Any:
    if dropout_p:
        raise ValueError(f"tileattn does not support dropout, so dropout_p must be 0, got {dropout_p}")
    check_kind("q", tensors[0], COMPUTE, None)
    dim = tensors[0].shape[-1]
    if dim and (padding := max(16 - dim, -dim % 8)):  # zeros bring any head dim to one that the kernels take
        tensors = tuple(torch.nn.functional.pad(x, (0, padding)) for x in tensors)
        given = given | {"scale": dim**-0.5 if given["scale"] is None else given["scale"]}
    out, lse = function(*tensors, *more, **given, return_lse=True)
    out = out if out.shape[-1] == dim else out[..., :dim]
    # The third result is the dropout mask, which is empty when nothing is dropped.
    return (out, softmax_lse(lse), out.new_empty(0)) if return_attn_probs else out
