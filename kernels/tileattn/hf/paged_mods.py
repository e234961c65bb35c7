"""Masks and biases on a PagedCache, as mods. They are indexed by position with padding, and a cache may hold none."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tileattn.api.broadcasting import check_broadcasts
from tileattn.hf.documents import same_document
from tileattn.hf.mask import Mask


@triton.jit
def element(matrix, batch_stride, head_stride, row_stride, column_stride, batch, head, query, key, args):  # type: ignore[no-untyped-def]
    """`args` starts with each stored token's position, (batch, length), that length, and the first query's position."""
    positions = args[0] + batch * args[1]
    matrix += batch.to(tl.int64) * batch_stride + head.to(tl.int64) * head_stride
    row = tl.maximum(tl.load(positions + query) - args[2], 0)
    return tl.load(matrix + row * row_stride + tl.load(positions + key) * column_stride)


@triton.jit
def shown(batch, head, query, key, args):  # type: ignore[no-untyped-def]
    return element(args[3], args[4], args[5], args[6], args[7], batch, head, query, key, args) != 0


@triton.jit
def biased(score, batch, head, query, key, args):  # type: ignore[no-untyped-def]
    return score + element(args[8], args[9], args[10], args[11], args[12], batch, head, query, key, args).to(tl.float32)


def mods_for(
    mask: Mask, bias: Tensor | None, positions: Tensor, first_query: int, heads: int, holds_padding: bool = False
) -> dict[str, Any]:
    """Return the arguments of `paged_attention`. `positions` is (batch, length): each stored token's, in order."""
    length, hides_padding = positions.shape[1], holds_padding and mask.keys is not None
    if bias is None and mask.pattern is None:
        documents = torch.zeros_like(positions)
        if mask.starts is not None:
            documents = mask.documents.to(positions.device).gather(1, positions)
        if hides_padding:  # It is a document of its own.
            documents.masked_fill_(~mask.shown_keys.to(positions.device).gather(1, positions), -1)
        return {"mask_mod": same_document, "mod_args": (documents, length)}
    scores = mask.batch, heads, mask.q_len, mask.k_len

    def strided(name: str, matrix: Tensor) -> tuple[Any, ...]:
        check_broadcasts(name, matrix.shape, scores)
        matrix = matrix.detach().to(positions.device).expand(scores)
        return matrix, *matrix.stride()

    hides = mask.pattern is not None or mask.starts is not None or hides_padding
    unused = (0,) * 5
    return {
        "mask_mod": shown if hides else None,
        "score_mod": None if bias is None else biased,
        "mod_args": (
            positions, length, first_query,
            *(strided("attention_mask", mask.matrix) if hides else unused),
            *(unused if bias is None else strided("position_bias", bias)),
        ),
    }  # fmt: skip
