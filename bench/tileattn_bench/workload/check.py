"""Checks a result against the float64 reference, in chunks so that any size fits."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tileattn_ref
from tileattn_bench.workload.inputs import Workload
from tileattn_bench.workload.top_k import chosen_mask
from tileattn_ref import tolerance
from tileattn_ref.cache import read, write

MAX_SCORES = 2**26  # the number of scores that the reference holds at a time


class CheckResult(NamedTuple):
    error: float  # the largest absolute error; infinite if any element of the result is not finite
    limit: float

    @property
    def ok(self) -> bool:
        return self.error <= self.limit


class Check:
    """Use as `Check(workload)(result)`.

    It checks the first, middle and last sequence, in the first and last KV head.
    """

    def __init__(self, workload: Workload) -> None:
        self.workload, case = workload, workload.case
        self._sequences = sorted({0, case.batch // 2, case.batch - 1})
        self._heads = slice(0, None, max(case.kv_heads - 1, 1))
        self._exact, naive = self._reference(torch.float64), self._reference(workload.q.dtype)
        factor = tolerance.WIDE_FACTOR if case.kernel == "backward" or case.softcap else tolerance.FACTOR
        self.limits = [tolerance.allowed_error(*pair, factor) for pair in zip(naive, self._exact, strict=True)]

    def __call__(self, result: Any) -> CheckResult:
        """Return the error and its limit. For backward, they are those of the worst of the three gradients."""
        checks = []
        results = [result] if isinstance(result, Tensor) else result
        for actual, exact, limit in zip(results, self._exact, self.limits, strict=True):
            sample = torch.stack([self._sample(actual, i) for i in self._sequences])
            error = tolerance.largest_error(sample, exact) if actual.isfinite().all() else math.inf
            checks.append(CheckResult(error, limit))
        return max(checks, key=lambda check: check.error / check.limit)

    def _sample(self, x: Tensor, i: int) -> Tensor:
        """Return the checked heads of sequence `i`. `x` may have query heads or KV heads."""
        return x[i].unflatten(1, (self.workload.case.kv_heads, -1))[:, self._heads].flatten(1, 2)

    def _reference(self, dtype: torch.dtype) -> list[Tensor]:
        return [torch.stack(each) for each in zip(*(self._attend(i, dtype) for i in self._sequences), strict=True)]

    def _attend(self, i: int, dtype: torch.dtype) -> list[Tensor]:
        """Run the reference on sequence `i`, a few query rows at a time.

        Gradients accumulate in float64, so that the chunking does not widen the tolerance.
        """
        work, case = self.workload, self.workload.case
        backward = case.kernel == "backward"
        k = self._keys(i, "k", dtype)
        v = k[..., : case.v_dim] if case.latent else self._keys(i, "v", dtype)
        q, k, v = (x.double().requires_grad_(backward) for x in (self._sample(work.q, i), k, v))
        chosen = chosen_mask(len(k), len(q), case.top_k, work.device) if case.top_k else None
        heads = torch.arange(case.heads, device=work.device).view(case.kv_heads, -1)[self._heads].flatten()
        outs, step = [], max(1, MAX_SCORES // (len(k) * q.shape[1]))
        for first in range(0, len(q), step):
            rows = slice(first, min(first + step, len(q)))
            keys = slice(len(k) - len(q) + rows.stop if case.causal else len(k))
            inputs = (x[None].to(dtype) for x in (q[rows], k[keys], v[keys]))
            options = work.dense_options(heads, rows, keys.stop)
            options |= {} if chosen is None else {"mask": chosen[rows, keys]}
            out = tileattn_ref.attention(*inputs, **options)[0]
            if backward:
                out.backward(self._sample(work.grad, i)[rows].to(dtype))
            outs.append(out.detach())
        return [x.grad.to(dtype) for x in (q, k, v) if x.grad is not None] or [torch.cat(outs)]

    def _keys(self, i: int, name: str, dtype: torch.dtype) -> Tensor:
        """Return the checked heads of all of sequence `i`'s keys or values. `name` is "k" or "v"."""
        work, case = self.workload, self.workload.case
        given = self._sample(getattr(work, name), i)
        if not case.paged:
            return given
        length, scale = case.seq_lens[i], getattr(work.cache, f"{name}_scale")
        pages = work.block_table[i, : math.ceil(length / case.page_size)].long()
        stored = getattr(work.cache, name)[:, :, self._heads][pages]  # A copy: the append must not change the cache.
        if scale is not None:
            each = scale.expand(work.cache.k.shape[:3])[:, :, self._heads]
            scale = each[pages] if scale.ndim == 3 else each[0, 0]
        slots = torch.arange(length, device=work.device)
        if case.step:
            write(stored, slots[-case.queries :], given, scale, case.rotate, None)
        return read(stored, slots, dtype, scale, case.rotate, None)
