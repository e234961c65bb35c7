"""Joins attention over separate sets of keys into attention over all of them."""

from collections.abc import Sequence
from math import inf

import torch
from torch import Tensor

from tileattn_ref.precision import logsumexp


def merge_states(outs: Tensor | Sequence[Tensor], lses: Tensor | Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    out, lse = torch.stack(list(outs)), torch.stack(list(lses))
    empty = lse.isneginf().all(0)
    lse = lse.masked_fill(empty, 0)  # a softmax of nothing but -inf is NaN, and so is its gradient
    out = (lse.softmax(0).to(out.dtype)[..., None] * out).sum(0)
    return out.masked_fill(empty[..., None], 0), logsumexp(lse, 0).masked_fill(empty, -inf)
