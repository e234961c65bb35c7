"""Flash attention on whole tensors, with gradients."""

from typing import Any

from torch import Tensor

from tileattn import ops
from tileattn.checks import COMPUTE, INDEX, LONGEST, check_groups, check_head_dim, check_int, check_tensor
from tileattn.config import BackwardConfig, PrefillConfig, pack
from tileattn.launch.call import Packing
from tileattn.options import autocast, checked_options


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
    config: PrefillConfig | None = None,
    backward_config: BackwardConfig | None = None,
) -> Any:
    """softmax(scale * q kᵀ) v, for q (batch, q_len, heads, dim) and k, v (batch, k_len, kv_heads, dim).

    Masks align bottom right: the last query sits at the last key. Gives the output, shaped like q, or with
    `return_lse` the output and the fp32 log-sum-exp of each row's scores.
    """
    q, k, v = autocast(q, k, v)
    check_tensor("q", q, COMPUTE, None, batch=None, q_len=None, heads=None, dim=None)
    _check_keys(q, k, v, batch=q.shape[0], k_len=None)
    options = checked_options(q, q.shape[0], causal, scale, window, softcap, alibi_slopes, sinks)
    packing = Packing(None, None, q.shape[1], k.shape[1])
    out, lse = ops.attention(q, k, v, *packing, *options, *_packed(config, backward_config))
    return (out, lse) if return_lse else out


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    config: PrefillConfig | None = None,
    backward_config: BackwardConfig | None = None,
) -> Any:
    """`attention` on sequences packed end to end: q is (tokens, heads, dim), and k and v alike.

    Sequence i has tokens cu_seqlens[i] to cu_seqlens[i + 1]. The two maxima only choose the tiles.
    """
    q, k, v = autocast(q, k, v)
    check_tensor("q", q, COMPUTE, None, tokens=None, heads=None, dim=None)
    _check_keys(q, k, v, tokens=None)
    check_tensor("cu_seqlens_q", cu_seqlens_q, INDEX, q.device, batch_plus_one=None)
    check_int("the length of cu_seqlens_q", cu_seqlens_q.shape[0], 1)
    check_tensor("cu_seqlens_k", cu_seqlens_k, INDEX, q.device, batch_plus_one=cu_seqlens_q.shape[0])
    check_int("max_seqlen_q", max_seqlen_q, 0)
    check_int("max_seqlen_k", max_seqlen_k, 0)
    options = checked_options(q, cu_seqlens_q.shape[0] - 1, causal, scale, window, softcap, alibi_slopes, sinks)
    packing = Packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    out, lse = ops.attention(q, k, v, *packing, *options, *_packed(config, backward_config))
    return (out, lse) if return_lse else out


def _check_keys(q: Tensor, k: Tensor, v: Tensor, **leading: int | None) -> None:
    check_head_dim("q", q.shape[-1])
    axes = {**leading, "kv_heads": None, "dim": q.shape[-1]}
    check_tensor("k", k, (q.dtype,), q.device, **axes)
    check_tensor("v", v, (q.dtype,), q.device, **dict(zip(axes, k.shape, strict=True)))
    check_groups(q.shape[-2], k.shape[-2])
    check_int("the number of keys", k.shape[-3], 0, LONGEST)


def _packed(config: PrefillConfig | None, backward_config: BackwardConfig | None) -> tuple[list[int] | None, ...]:
    return pack("config", config, PrefillConfig), pack("backward_config", backward_config, BackwardConfig)
