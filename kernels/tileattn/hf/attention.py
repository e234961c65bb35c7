"""The function that a model's attention layers call."""

from typing import Any, cast

import torch
from torch import Tensor

from tileattn import attention, varlen_attention
from tileattn.api.numbers import NO_WINDOW
from tileattn.hf.documents import traced_documents, with_documents
from tileattn.hf.latent import attend_to_latents, take
from tileattn.hf.lazy_mask import LazyMask
from tileattn.hf.mask import Mask
from tileattn.hf.one_query import attend_one_query, is_decode_step
from tileattn.hf.pending import PendingTokens
from tileattn.hf.ready_made import mask_from_tensor
from tileattn.hf.refusal import refuse

REFUSED_ARGUMENTS = {
    "output_attentions": "returning attention weights",
    "head_mask": "masking heads",
    "block_indices": "block-sparse attention",
}


def attend(
    module: Any,
    query: Tensor,
    key: Tensor | PendingTokens,
    value: Tensor | PendingTokens,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    dropout: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    indices: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Run one attention layer, as transformers' AttentionInterface asks.

    Args:
        module: The model's attention layer.
        query: (batch, heads, q_len, dim).
        key: (batch, kv_heads, k_len, dim), or the stand-in that a `PagedCache` returned.
        value: Like `key`, with its own head dim.
        attention_mask: The result of `describe_mask`, a bool or additive tensor that broadcasts to
            (batch, heads, q_len, k_len), or None if the model builds no mask.
        scaling: Multiplies q·k.
        softcap: The cap on the scores.
        dropout: The share of the weights to drop, in training.
        position_bias: Broadcasts to (batch, heads, q_len, k_len), and is added to the scores.
        s_aux: (heads,). The attention sinks.
        sinks: (batch, heads, q_len, 1). A sink for each query.
        indices: (batch, q_len, top_k). The only keys that each query may see. A negative one is padding.
        **kwargs: The model's other arguments. Those in REFUSED_ARGUMENTS raise an error if they are set.

    Returns:
        The output, (batch, q_len, heads, v_dim), and None in place of the attention weights.
    """
    latents = take(module, key)
    for name, feature in REFUSED_ARGUMENTS.items():
        if isinstance(kwargs.get(name), Tensor) or kwargs.get(name):
            refuse(f"{feature} ({name})")
    if key is not value and (isinstance(key, PendingTokens) or isinstance(value, PendingTokens)):
        refuse(PendingTokens.misuse)
    q = query.transpose(1, 2)
    k_len = key.shape[2] if latents is None else latents.shape[2]
    mask, bias = layer_mask(module, attention_mask, (len(q), q.shape[2], q.shape[1], k_len), q.device, kwargs)
    if position_bias is not None:
        position_bias = position_bias[..., : mask.k_len] if mask.k_len < k_len else position_bias
        bias = position_bias if bias is None else bias + position_bias
    if indices is not None:
        mask = mask.narrowed(selection(indices, mask.k_len))
    options: dict[str, Any] = {"causal": mask.causal, "window": mask.window, "scale": scaling}
    options |= {"softcap": softcap or 0.0, "sinks": None if s_aux is None else s_aux.float()}
    if dropout and getattr(module, "training", True):
        options["dropout"] = dropout

    if latents is not None and mask.k_len == mask.q_len:  # A first prompt costs less with the model's own K and V.
        latents.store(mask)
    elif latents is not None or isinstance(key, PendingTokens):
        if "dropout" in options or sinks is not None:
            refuse("a PagedCache with dropout, or with a sink for each query")
        mask, options = with_documents(mask, kwargs), options | {"bias": bias}
        if latents is not None:
            return attend_to_latents(module, q, latents, mask, options), None
        return cast(PendingTokens, key).store_and_attend(q, mask, options), None

    # A rotary embedding or a norm can leave q and k in a wider dtype than v.
    assert isinstance(key, Tensor) and isinstance(value, Tensor)
    q, k, v = q.to(value.dtype), key.transpose(1, 2).to(value.dtype), value.transpose(1, 2)
    if mask.k_len < k_len:
        k, v = k[:, : mask.k_len], v[:, : mask.k_len]
    if mask.pattern is not None and mask.window == NO_WINDOW and sinks is None and "dropout" not in options:
        if is_decode_step(q, k, v, bias, s_aux):
            return attend_one_query(q, k, v, mask, bias, options), None
    can_pack = mask.pattern is None and bias is None and sinks is None
    if can_pack and mask.is_band and mask.whole is None and kwargs.get("cu_seq_lens_q") is not None:
        return attend_by_offsets(q, k, v, kwargs, options), None
    if torch.compiler.is_compiling() and mask.is_band and mask.q_len == mask.k_len and "cu_seq_lens_q" not in kwargs:
        tiles = traced_documents(mask, kwargs)
    else:
        mask, tiles = with_documents(mask, kwargs), None
    if can_pack and not mask.is_band:
        return attend_unpadded(q, k, v, mask, options), None
    out, lse = attention(q, k, v, mask=tiles or mask.tiles(q.device), bias=bias, return_lse=True, **options)
    if sinks is not None:  # The keys keep this share of the softmax.
        out = (out * torch.sigmoid(lse[..., None] - sinks.transpose(1, 2))).to(out.dtype)
    elif mask.averaged is not None and s_aux is None:
        mean = v.mean(1, keepdim=True).repeat_interleave(q.shape[2] // v.shape[2], 2)
        out = torch.where(mask.averaged.to(q.device).transpose(1, 2), mean.to(out.dtype), out)
    return out, None


def layer_mask(
    module: Any, given: Tensor | None, scores: tuple[int, int, int, int], device: torch.device, kwargs: dict[str, Any]
) -> tuple[Mask, Tensor | None]:
    """Return the mask of a layer whose scores have this shape, and the bias that an additive mask is too."""
    batch, _, q_len, k_len = scores
    if given is None:  # as in a vision encoder
        causal = bool(getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"])
        reach = (kwargs.get("sliding_window") or 0) - 1
        return Mask(batch, q_len, k_len, device, causal, (reach, reach), takes_positions=causal), None
    if isinstance(given, LazyMask):
        mask = given.description
        if not given.is_made and given.shape == (batch, 1, q_len, k_len):
            return mask, None
        if not given.is_made and mask.is_band and not mask.is_aligned:  # It hides nothing, whatever its shape.
            return Mask(batch, q_len, k_len, device, takes_positions=False), None
        given = given.make()
    return mask_from_tensor(given, module, scores), given if given.is_floating_point() else None


def selection(indices: Tensor, k_len: int) -> Tensor:
    """Return (batch, 1 or heads, q_len, k_len), true at `indices`."""
    indices = indices[:, None] if indices.ndim == 3 else indices
    columns = indices.long().masked_fill((indices < 0) | (indices >= k_len), k_len)
    return indices.new_zeros(*indices.shape[:-1], k_len + 1, dtype=torch.bool).scatter_(-1, columns, True)[..., :k_len]


def attend_by_offsets(q: Tensor, k: Tensor, v: Tensor, kwargs: dict[str, Any], options: dict[str, Any]) -> Tensor:
    starts = kwargs["cu_seq_lens_q"], kwargs["cu_seq_lens_k"]
    longest = int(kwargs.get("max_length_q") or q.shape[1]), int(kwargs.get("max_length_k") or k.shape[1])
    flat = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    return varlen_attention(*flat, *starts, *longest, **options).unflatten(0, q.shape[:2])


@torch.compiler.disable
def attend_unpadded(q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: dict[str, Any]) -> Tensor:
    queries, keys = mask.unpaddings
    starts = queries.cu_seqlens.to(q.device), keys.cu_seqlens.to(q.device)
    out = varlen_attention(
        queries.pack(q), keys.pack(k), keys.pack(v), *starts, queries.max_seqlen, keys.max_seqlen, **options
    )
    return queries.unpack(out, like=q)
