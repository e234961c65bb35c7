"""Keeps packed documents apart. transformers puts them in the mask only if there is no cache and no padding mask."""

from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tileattn import TileMask
from tileattn.hf.mask import Mask
from tileattn.hf.refusal import refuse


@triton.jit
def same_document(batch, head, query, key, args):  # type: ignore[no-untyped-def]
    """`args` is the documents' numbers, (batch, length), and that length."""
    row = args[0] + batch * args[1]
    return tl.load(row + query) == tl.load(row + key)


def restarts(positions: Tensor, is_token: Tensor) -> Tensor:
    """Return (batch, length): whether a token, not being its row's first, is back at the row's least position."""
    least = positions.masked_fill(~is_token, torch.iinfo(positions.dtype).max).amin(1, keepdim=True)
    return (positions == least) & is_token & (is_token.cumsum(1) > 1)


def positions_in(kwargs: dict[str, Any], mask: Mask) -> Tensor | None:
    """Return a layer's position_ids, if they may tell of documents."""
    positions = kwargs.get("position_ids")
    if not mask.takes_positions or mask.q_len == 1 or not isinstance(positions, Tensor) or positions.ndim != 2:
        return None
    fits = len(positions) in (1, mask.batch) and positions.shape[1] == mask.q_len
    return positions if fits and (mask.is_aligned or mask.q_len == mask.k_len) else None


def traced_documents(mask: Mask, kwargs: dict[str, Any]) -> TileMask | None:
    """Return the documents' mask without reading the positions on the host, which would break a compiled graph."""
    positions = positions_in(kwargs, mask)
    if positions is None or (kwargs.get("use_cache") is False and not mask.came_with_padding):
        return None
    batch, length = positions.shape
    arguments = restarts(positions.long(), torch.ones_like(positions, dtype=torch.bool)).cumsum(1).contiguous(), length
    return TileMask.from_mod(same_document, batch, None, length, length, mod_args=arguments, device=positions.device)


def with_documents(mask: Mask, kwargs: dict[str, Any]) -> Mask:
    """Add the documents of a layer's cu_seq_lens_q, or else of its position_ids."""
    if mask.whole is not None:
        whole = with_documents(mask.whole, kwargs)
        return mask if whole is mask.whole else replace(whole, q_len=mask.q_len)
    boundaries = kwargs.get("cu_seq_lens_q")
    if boundaries is None:
        boundaries = positions_in(kwargs, mask)
    elif mask.keys is not None:
        refuse("packed sequences (cu_seq_lens_q) together with padding")
    if boundaries is None:
        return mask
    if mask.packing is None or mask.packing[0] is not boundaries:
        mask.packing = boundaries, divided(mask, boundaries)
    return mask.packing[1] or mask


@torch.compiler.disable
def divided(mask: Mask, boundaries: Tensor) -> Mask | None:
    """`boundaries` is (batch or 1, q_len) positions, or offsets. Return None if each row is one document."""
    boundaries = boundaries.cpu().long()
    if boundaries.ndim == 1:
        starts = torch.isin(torch.arange(mask.batch * mask.q_len), boundaries).view(mask.batch, -1)
        starts[:, 0] = False
    else:
        starts = restarts(boundaries.expand(mask.batch, -1), mask.is_token[:, -mask.q_len :])
        if mask.k_len != mask.q_len:  # Here the least position need not be a document's first.
            starts[:, 1:] &= boundaries.diff() < 0
    if not starts.any():
        return None
    if mask.k_len != mask.q_len:
        refuse("packed documents that follow tokens in a cache")
    if mask.chunk:  # Each document counts its chunks from its own first token.
        count = mask.is_token.cumsum(1) - 1
        starts |= mask.is_token & ((count - (count * starts).cummax(1).values) % mask.chunk == 0)
    elif mask.starts is not None:
        starts |= mask.starts
    return replace(mask, starts=starts, chunk=0)
