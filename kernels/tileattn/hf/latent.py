"""Latent attention (DeepSeek V3) on a PagedCache, which stores the latent alone.

The model gives its cache the latent and the rotary key, expands what the cache returns into K and V for every head, and
calls attention with those. So `update` returns only the new tokens, and leaves them here for that call. The call folds
the expansion into q and the output, and attends to the latents themselves.
"""

import threading
from typing import Any

import torch
from torch import Tensor

from tileattn.hf.mask import Mask
from tileattn.hf.pending import PendingTokens
from tileattn.hf.refusal import refuse

MISUSE = 'a PagedCache without attn_implementation="tileattn", or whose latents the model uses in code of its own'

_handed_over = threading.local()


def hand_over(tokens: PendingTokens) -> None:
    """Leave a layer's pending tokens for the attention call that comes next on this thread."""
    left = discard()
    if left is not None and (left.layer is tokens.layer or left.layer.index < tokens.layer.index):
        refuse(MISUSE)  # That layer's attention was not ours, and saw none of the cached tokens.
    _handed_over.tokens = tokens


def take(module: Any, key: Tensor | PendingTokens) -> PendingTokens | None:
    """Return the tokens that this layer has expanded into `key`, if it has. Any others were left by a failed pass."""
    tokens = discard() if hasattr(module, "kv_b_proj") else None
    is_ours = tokens is not None and (tokens.layer.index, tokens.key.shape[2]) == (module.layer_idx, key.shape[2])
    return tokens if is_ours else None


def discard() -> PendingTokens | None:
    tokens, _handed_over.tokens = getattr(_handed_over, "tokens", None), None
    return tokens


def expansion(module: Any, rank: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Return the matrices that make each head's K and V of a latent, as (heads, dim, rank). `like` is q."""
    projection = module.kv_b_proj
    if type(projection) is torch.nn.Linear and type(projection.weight) is torch.nn.Parameter:
        weight = projection.weight
    else:  # A quantised or adapted layer shows its matrix only by what it does.
        weight = projection(torch.eye(rank, dtype=like.dtype, device=like.device)[None])[0].T
    weight = weight.to(like.dtype).unflatten(0, (like.shape[2], -1))
    return weight[:, : module.qk_nope_head_dim], weight[:, module.qk_nope_head_dim :]


def attend_to_latents(module: Any, q: Tensor, tokens: PendingTokens, mask: Mask, options: dict[str, Any]) -> Tensor:
    """q is (batch, q_len, heads, dim), and its last channels are the rotary ones."""
    to_key, to_value = expansion(module, tokens.value.shape[3], q)
    own, rotary = q[..., : to_key.shape[1]], q[..., to_key.shape[1] :]
    absorbed = torch.cat([torch.einsum("bqhd,hdr->bqhr", own, to_key), rotary], 3)
    scale = q.shape[3] ** -0.5 if options["scale"] is None else options["scale"]
    out = tokens.store_and_attend(absorbed, mask, options | {"scale": scale})
    return torch.einsum("bqhr,hdr->bqhd", out.to(q.dtype), to_value)
