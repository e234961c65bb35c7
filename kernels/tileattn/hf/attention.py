"""The function that a model's attention layers call."""

from typing import Any

import torch
from torch import Tensor

from tileattn import attention, varlen_attention
from tileattn.hf.cache import NewTokens
from tileattn.hf.mask import Mask
from tileattn.hf.refusal import refuse

REFUSED_ARGUMENTS = {
    "output_attentions": "returning attention weights",
    "dropout": "attention dropout",
    "head_mask": "masking heads",
    "position_bias": "an additive position bias",
    "indices": "sparse attention",
    "block_indices": "block-sparse attention",
    "sinks": "attention sinks other than s_aux",
}


def attend(
    module: Any,
    query: Tensor,
    key: Tensor | NewTokens,
    value: Tensor | NewTokens,
    attention_mask: Mask | Tensor | None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **given: Any,
) -> tuple[Tensor, None]:
    """Tensors come as (batch, heads, tokens, dim), and the output goes back as (batch, tokens, heads, dim)."""
    for name, feature in REFUSED_ARGUMENTS.items():
        if isinstance(given.get(name), Tensor) or given.get(name):
            refuse(f"{feature} ({name})")
    mask = unmasked(module, given) if attention_mask is None else attention_mask
    if not isinstance(mask, Mask):
        refuse(f"an attention_mask that is a ready-made {type(mask).__name__}; pass the 2-d padding mask")
    q = query.transpose(1, 2)
    sinks = None if s_aux is None else s_aux.float()
    options: dict[str, Any] = {"causal": mask.causal, "window": mask.window, "scale": scaling, "sinks": sinks}
    options["softcap"] = softcap or 0.0
    packed = given.get("cu_seq_lens_q") is not None

    if isinstance(key, NewTokens) or isinstance(value, NewTokens):
        if not isinstance(key, NewTokens) or key is not value:
            refuse(NewTokens.misuse)
        if packed:
            refuse("packed sequences (cu_seq_lens_q) on a PagedCache")
        return key.store_and_attend(q, mask, options), None
    if value.shape[-1] != key.shape[-1]:
        refuse(f"values of another head dim than the keys (v_head_dim {value.shape[-1]}, against {key.shape[-1]})")

    # Rotary embedding or a norm can leave q and k wider than v.
    q, k, v = q.to(value.dtype), key.transpose(1, 2).to(value.dtype), value.transpose(1, 2)
    if packed:
        if mask.keys is not None and mask.lengths is None:
            refuse("packed sequences (cu_seq_lens_q) together with padding")
        starts = given["cu_seq_lens_q"], given["cu_seq_lens_k"]
        longest = int(given.get("max_length_q") or q.shape[1]), int(given.get("max_length_k") or k.shape[1])
        flat = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        return varlen_attention(*flat, *starts, *longest, **options).reshape(q.shape), None
    if mask.keys is None:
        return attention(q, k, v, **options), None
    rows, keys = mask.packings
    starts = rows.cu_seqlens.to(q.device), keys.cu_seqlens.to(q.device)
    out = varlen_attention(rows.pack(q), keys.pack(k), keys.pack(v), *starts, rows.longest, keys.longest, **options)
    return rows.unpack(out, like=q), None


def unmasked(module: torch.nn.Module, given: dict[str, Any]) -> Mask:
    """A model that builds no mask, as vision encoders do, says what it wants in its arguments."""
    causal = getattr(module, "is_causal", True) if given.get("is_causal") is None else given["is_causal"]
    reach = (given.get("sliding_window") or 0) - 1
    return Mask(bool(causal), (reach, reach))
