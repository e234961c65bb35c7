"""PyTorch's scaled_dot_product_attention, whose tensors have their heads before their tokens."""

import math
from typing import Any

import torch
from torch import Tensor

from tileattn.api.broadcasting import broadcasts
from tileattn.api.checks import COMPUTE, check_kind
from tileattn.api.dense import attention
from tileattn.api.numbers import NO_WINDOW, as_flag
from tileattn.api.padding import padded


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, with its layout and conventions.

    Args:
        query: (..., heads, q_len, dim), in fp16, bf16 or fp32. The axes before the last two broadcast among the three
            tensors. A head dim is at most 512.
        key: (..., kv_heads, k_len, dim).
        value: (..., kv_heads, k_len, v_dim).
        attn_mask: A tensor that broadcasts to (..., heads, q_len, k_len). A bool one is True where the query sees the
            key. A float one is added to the scores, and gets a gradient. It may also be a
            `torch.nn.attention.bias.CausalBias`.
        dropout_p: The share of the weights to drop.
        is_causal: Query i sees the keys up to i. Unlike `causal` in `attention`, this is aligned top left.
        scale: Multiplies q·k. The default is dim ** -0.5.
        enable_gqa: Lets each group of consecutive query heads share a KV head.

    Returns:
        The output, (..., heads, q_len, v_dim).

    Example:
        out = tileattn.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    """
    for name, x in ("query", query), ("key", key), ("value", value):
        check_kind(name, x, COMPUTE, None)
        if x.is_nested:
            raise TypeError(f"{name} must not be a nested tensor; varlen_attention takes sequences of unequal length")
        if x.ndim < 2:
            raise ValueError(f"{name} must have shape (..., tokens, dim), got {tuple(x.shape)}")
    (q_len, dim), (k_len, v_dim) = query.shape[-2:], value.shape[-2:]
    if key.shape[-2:] != (k_len, dim):
        raise ValueError(f"key must have value's {k_len} tokens and query's head dim of {dim}, got {tuple(key.shape)}")
    top_left, bottom_right = as_flag("is_causal", is_causal), False
    if type(attn_mask).__name__ == "CausalBias":  # importing that class would import all of Dynamo
        bias: Any = attn_mask
        attn_mask, bottom_right = None, bias.variant.name == "LOWER_RIGHT"
        top_left = top_left or not bottom_right
        if top_left and bottom_right:
            raise ValueError("is_causal must be False if attn_mask is a causal_lower_right")

    leading = _leading_axes(query, key, value, as_flag("enable_gqa", enable_gqa))
    if attn_mask is not None:
        _check_mask(attn_mask, (*leading, q_len, k_len), query.device)
    window = NO_WINDOW
    if top_left and q_len >= k_len:
        window = -1, q_len - k_len
    elif top_left:  # no query sees the other keys
        key, value, window = key[..., :q_len, :], value[..., :q_len, :], (-1, 0)
        attn_mask = attn_mask[..., :q_len] if attn_mask is not None and attn_mask.ndim else attn_mask

    # The kernels are compiled for each number of heads, so a lone leading axis is the batch if it can be.
    has_heads = len(leading) > 1 or any(_heads(x) not in (1, _heads(query)) for x in (key, value))
    batch, heads = (leading[:-1], leading[-1]) if has_heads else (leading, 1)
    q, k, v = (_with_batch(x, batch, has_heads) for x in (query, key, value))
    kv_heads = k.shape[1] if k.shape[1] == v.shape[1] else math.lcm(k.shape[1], v.shape[1])
    q, k, v = (_with_heads(padded(x), n).transpose(1, 2) for x, n in ((q, heads), (k, kv_heads), (v, kv_heads)))
    mask = None if attn_mask is None else _with_batch(attn_mask, batch, has_heads, may_broadcast=True)
    is_bool = mask is not None and mask.dtype == torch.bool
    out = attention(
        q, k, v, mask=mask if is_bool else None, bias=None if is_bool else mask, dropout=dropout_p,
        causal=bottom_right, window=window, scale=max(dim, 1) ** -0.5 if scale is None else scale,
    )  # fmt: skip
    if out.shape[-1] != v_dim:
        out = out[..., :v_dim].contiguous()
    out = out.transpose(1, 2).reshape(*leading, q_len, v_dim)
    return out.contiguous() if query.is_contiguous() else out  # programs call `view` on it, as PyTorch's lets them


def _heads(x: Tensor) -> int:
    return x.shape[-3] if x.ndim > 2 else 1


def _leading_axes(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> list[int]:
    """Return the output's sizes before its last two."""
    shapes = [list(x.shape[:-2]) for x in (query, key, value)]
    for shape in shapes[1:]:
        if enable_gqa and shape and shape[-1] and _heads(query) % shape[-1] == 0:
            shape[-1] = _heads(query)
    leading = [1] * max([len(shape) for shape in shapes])
    for shape in shapes:
        for axis in range(-len(shape), 0):
            if leading[axis] == 1:
                leading[axis] = shape[axis]
            elif shape[axis] != 1 and shape[axis] != leading[axis]:
                raise ValueError(
                    "the leading axes of query, key and value must broadcast, or with enable_gqa the KV heads must "
                    f"divide the query's, got {tuple(query.shape)}, {tuple(key.shape)} and {tuple(value.shape)}"
                )
    return leading


def _check_mask(mask: Tensor, scores: tuple[int, ...], device: torch.device) -> None:
    check_kind("attn_mask", mask, (torch.bool, *COMPUTE), device)
    if not broadcasts(mask.shape, scores):
        raise ValueError(f"attn_mask must broadcast to {scores}, got shape {tuple(mask.shape)}")


def _with_batch(x: Tensor, batch: list[int], has_heads: bool, may_broadcast: bool = False) -> Tensor:
    """Return x with four axes, of which the first stands for all of `batch`."""
    x = x[(None,) * (len(batch) + has_heads + 2 - x.ndim)]
    x = x if has_heads else x.unsqueeze(-3)
    if may_broadcast and all(size == 1 for size in x.shape[:-3]):
        return x.reshape(1, *x.shape[-3:])
    return x.expand(*batch, *x.shape[-3:]).reshape(math.prod(batch), *x.shape[-3:])


def _with_heads(x: Tensor, heads: int) -> Tensor:
    if x.shape[1] == heads:
        return x
    return x.expand(-1, heads, -1, -1) if x.shape[1] == 1 else x.repeat_interleave(heads // x.shape[1], 1)
