"""What the functions that attend to a cache share: their scale, their tuning and their results."""

import torch
from torch import Tensor

from tileattn.api.checks import check_tensor, check_writable
from tileattn.api.numbers import as_flag, as_int
from tileattn.api.options import packed_config
from tileattn.config import Config
from tileattn.operands import KV, Tuning


def required_scale(scale: float | None, kv: KV) -> float | None:
    if scale is None and kv.v_cache is None:
        raise ValueError(
            "scale must be given with a latent cache: a model scales by the dim of its keys before they were "
            "compressed, such as 192 ** -0.5, and not by the cache's"
        )
    return scale


def checked_tuning(config: Config | None, num_splits: int | None, batch_invariant: bool) -> Tuning:
    splits = 0 if num_splits is None else as_int("num_splits", num_splits)
    packed = packed_config("config", config, "decode", "prefill")
    return Tuning(packed, None, splits, as_flag("batch_invariant", batch_invariant))


def results_for(q: Tensor, v_dim: int, out: Tensor | None, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    *rows, dim = q.shape
    if out is None:
        # Of the two ways to allocate, empty_like takes half the host time.
        out = torch.empty_like(q, memory_format=torch.contiguous_format) if dim == v_dim else q.new_empty(*rows, v_dim)
    else:
        axes = dict(zip(("batch", "tokens", "heads")[-len(rows) :], rows, strict=True))
        check_tensor("out", out, (q.dtype,), q.device, **axes, dim=v_dim)
        check_writable("out", out)
    return out, q.new_empty(rows, dtype=torch.float32) if return_lse else None
