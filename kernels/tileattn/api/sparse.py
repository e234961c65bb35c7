"""Attention over chosen slots of a cache."""

from typing import Any, Literal, TypedDict, Unpack, overload

from torch import Tensor

from tileattn.api.cache import PagedKV, open_cache, take_gradient_sources
from tileattn.api.cache_call import checked_tuning, required_scale, results_for
from tileattn.api.checks import INDEX, check_groups, check_tensor
from tileattn.api.numbers import NO_WINDOW
from tileattn.api.options import checked_options
from tileattn.config import Config
from tileattn.formats import dim_of
from tileattn.ops import operators
from tileattn.ops.refusals import refuse_tangents, without_gradient


class SparseKeywords(TypedDict, total=False):
    scale: float | None
    sinks: Tensor | None
    config: Config | None
    out: Tensor | None


# fmt: off
@overload
def sparse_attention(q: Tensor, cache: PagedKV, slots: Tensor, *,
                     return_lse: Literal[False] = ..., **keywords: Unpack[SparseKeywords]) -> Tensor: ...
@overload
def sparse_attention(q: Tensor, cache: PagedKV, slots: Tensor, *,
                     return_lse: Literal[True], **keywords: Unpack[SparseKeywords]) -> tuple[Tensor, Tensor]: ...
@overload
def sparse_attention(q: Tensor, cache: PagedKV, slots: Tensor, *,
                     return_lse: bool, **keywords: Unpack[SparseKeywords]) -> Any: ...
# fmt: on
def sparse_attention(
    q: Tensor,
    cache: PagedKV,
    slots: Tensor,
    *,
    scale: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    config: Config | None = None,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Let each token attend to its own slots of a cache, and read no others. It has no backward.

    It serves decode and prefill alike. There is no causal mask: a token sees exactly the slots that it lists.

    Args:
        q: (tokens, heads, dim). It has the cache's type, or fp16, bf16 or fp32 if the cache is quantised.
        cache: The keys and values, latent or ordinary.
        slots: (tokens, top_k), int32 or int64, in any order. A slot is page * page_size + offset. A negative slot is
            padding, and a slot that is listed twice counts twice.
        scale: The factor of q·k. None means dim ** -0.5. With a latent cache it must be given.
        sinks: (heads,), as in `attention`.
        return_lse: Also return the log-sum-exp (LSE) of each row's scores.
        config: As in `paged_attention`.
        out: Write the output to this tensor, of the output's shape and q's type.

    Returns:
        The output, (tokens, heads, v_dim), which is 0 for a token whose slots are all padding. With `return_lse`, the
        output and the LSE, (tokens, heads) in fp32.

    Example:
        out = tileattn.sparse_attention(q, cache, slots, scale=192**-0.5)
    """
    kv, dtypes, (q,) = open_cache(cache, q)
    check_tensor("q", q, dtypes, kv.k_cache.device, tokens=None, heads=None, dim=dim_of(kv.k_cache))
    check_groups(q.shape[1], kv.k_cache.shape[2])
    check_tensor("slots", slots, INDEX, q.device, tokens=q.shape[0], top_k=None)
    options = checked_options(q, q.shape[0], False, required_scale(scale, kv), NO_WINDOW, 0.0, None, sinks)
    out, lse = results_for(q, kv.v_dim, out, return_lse)
    refuse_tangents("sparse_attention", q, kv.k_cache, kv.v_cache, sinks)
    operators.sparse_attention(q, out, lse, *kv, slots, *options, *checked_tuning(config, None, False))
    return without_gradient(out, lse, q, sinks, *kv[:7], *take_gradient_sources(cache))
