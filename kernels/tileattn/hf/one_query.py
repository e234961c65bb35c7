"""A decode step whose mask is a tensor. Nothing here reads it on the host, so the step can be one graph."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tileattn import PagedKV, paged_attention
from tileattn.hf.mask import Mask

SWAMPS_ANY_SCORE = -1e30  # added to every score of a row, it leaves them equal, as eager attention's mask does


@triton.jit
def key_bias(score, batch, head, query, key, args):  # type: ignore[no-untyped-def]
    """`args` is the bias and its stride for a sequence. All heads share one load for each key."""
    return score + tl.load(args[0] + batch.to(tl.int64) * args[1] + key)


@triton.jit
def head_and_key_bias(score, batch, head, query, key, args):  # type: ignore[no-untyped-def]
    return score + tl.load(args[0] + batch.to(tl.int64) * args[1] + head * args[2] + key)


def one_query_mods(mask: Mask, bias: Tensor | None, device: torch.device) -> dict[str, Any]:
    """Return the arguments of `paged_attention` that add the mask and the bias to one query's scores."""
    if mask.is_band and bias is None:
        return {}
    added = torch.zeros((), device=device) if bias is None else bias.detach().to(device, torch.float32)
    if not mask.is_band:
        added = torch.where(mask.matrix.to(device), added, -torch.inf)
    if mask.averaged is not None:
        added = torch.where(mask.averaged.to(device), SWAMPS_ANY_SCORE, added)
    heads = added.shape[-3] if added.ndim > 2 else 1
    added = added.expand(mask.batch, heads, 1, mask.k_len).contiguous()
    if heads == 1:
        return {"score_mod": key_bias, "mod_args": (added, mask.k_len)}
    return {"score_mod": head_and_key_bias, "mod_args": (added, heads * mask.k_len, mask.k_len)}


def is_decode_step(q: Tensor, k: Tensor, v: Tensor, *others: Tensor | None) -> bool:
    """Whether there is one query, nothing needs a gradient, and k and v can be taken as pages."""
    needs_gradient = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, *others))
    can_be_pages = all(x.numel() > 0 and x.stride(3) == 1 and all(step > 0 for step in x.stride()) for x in (k, v))
    return q.shape[1] == 1 and not needs_gradient and can_be_pages


def attend_one_query(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, bias: Tensor | None, options: dict[str, Any]
) -> Tensor:
    """Take each sequence's keys as one page, and read it only up to the last key that the mask shows.

    So a step on a static cache costs what the cache holds, and not what it can hold.
    """
    batch, k_len = k.shape[:2]
    mods = one_query_mods(mask, bias, q.device)
    is_seen = (mods["mod_args"][0] != -torch.inf).any(1)[:, 0]
    seq_lens = (is_seen * torch.arange(1, k_len + 1, device=q.device)).amax(1)
    return paged_attention(q, PagedKV(k, v), torch.arange(batch, device=q.device)[:, None], seq_lens, **options, **mods)
