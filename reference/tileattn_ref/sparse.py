"""Sparse attention the naive way: gather each token's slots out of the cache, then attend."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from tileattn_ref.cache import dim_of, read, typed
from tileattn_ref.dense import Sequence, attend_each


def sparse_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    rotate: bool = False,
    k_offset: Tensor | None = None,
    k_format: str | None = None,
    v_format: str | None = None,
    **options: Any,
) -> Any:
    """Let each token attend to its own slots of a paged cache.

    Args:
        q: (tokens, heads, dim).
        k_cache: (pages, page_size, kv_heads, dim).
        v_cache: (pages, page_size, kv_heads, v_dim).
        slots: (tokens, top_k). A slot is page * page_size + offset, and a negative one is padding.
        k_scale, v_scale, rotate, k_offset, k_format, v_format: How the cache is stored, as in `append_kv`.
        **options: `scale`, `sinks` and `return_lse`, as in `attention`.

    Returns:
        The output, (tokens, heads, v_dim), or with `return_lse` the output and the LSE, (tokens, heads).
    """
    k_cache, v_cache = typed(k_cache, k_format), typed(v_cache, v_format)

    def tokens() -> Iterator[Sequence]:
        for i, listed in enumerate(slots.long()):
            k = read(k_cache, listed[listed >= 0], q.dtype, k_scale, rotate, k_offset)
            v = read(v_cache, listed[listed >= 0], q.dtype, v_scale, rotate, None)
            yield Sequence(i, slice(i, i + 1), k, v, {})

    return attend_each(q, tokens(), dim_of(v_cache), **options)
