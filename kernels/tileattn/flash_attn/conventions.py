"""Where FlashAttention's conventions differ from ours."""

from math import inf
from typing import Any

from torch import Tensor

from tileattn.cache import PagedKV


class Cache(PagedKV):
    """FlashAttention takes no query for padding, even where there are more queries than keys."""

    _early_queries = True


def options(
    softmax_scale: float | None, causal: bool, window_size: tuple[int, int], softcap: float, alibi_slopes: Tensor | None
) -> dict[str, Any]:
    """Any negative bound or softcap means none."""
    return {
        "scale": softmax_scale,
        "causal": bool(causal),
        "window": tuple(max(side, -1) for side in window_size),
        "softcap": max(softcap, 0.0),
        "alibi_slopes": alibi_slopes,
    }


def softmax_lse(lse: Tensor) -> Tensor:
    """Heads before tokens, and +inf for a row that sees no key."""
    return lse.masked_fill(lse == -inf, inf).transpose(-1, -2).contiguous()
