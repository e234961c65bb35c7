"""Judges a result against the float64 reference, at any size."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tileattn_ref
from tileattn_bench.workload.inputs import Workload
from tileattn_ref import tolerance
from tileattn_ref.cache import read, write

MOST_SCORES = 2**26  # that the reference holds at a time


class Verdict(NamedTuple):
    error: float  # the largest; infinite if any of the result is not finite
    limit: float

    @property
    def ok(self) -> bool:
        return self.error <= self.limit


class Check:
    """`Check(workload)(result)`. Covers the first, middle and last sequence, and the first and last KV head."""

    def __init__(self, workload: Workload) -> None:
        self.workload, case = workload, workload.case
        self._sequences = sorted({0, case.batch // 2, case.batch - 1})
        self._heads = slice(0, None, max(case.kv_heads - 1, 1))
        self._exact, naive = self._reference(torch.float64), self._reference(workload.q.dtype)
        factor = tolerance.WIDE_FACTOR if case.kernel == "backward" or case.softcap else tolerance.FACTOR
        self.limits = [tolerance.allowed_error(*pair, factor) for pair in zip(naive, self._exact, strict=True)]

    def __call__(self, result: Any) -> Verdict:
        """For backward, the verdict on the worst of the three gradients."""
        verdicts = []
        results = [result] if isinstance(result, Tensor) else result
        for actual, exact, limit in zip(results, self._exact, self.limits, strict=True):
            sample = torch.stack([self._sample(actual, i) for i in self._sequences])
            error = tolerance.largest_error(sample, exact) if actual.isfinite().all() else math.inf
            verdicts.append(Verdict(error, limit))
        return max(verdicts, key=lambda verdict: verdict.error / verdict.limit)

    def _sample(self, x: Tensor, i: int) -> Tensor:
        """The checked heads of sequence `i`, whether `x` has query heads or KV heads."""
        return x[i].unflatten(1, (self.workload.case.kv_heads, -1))[:, self._heads].flatten(1, 2)

    def _reference(self, dtype: torch.dtype) -> list[Tensor]:
        return [torch.stack(each) for each in zip(*(self._attend(i, dtype) for i in self._sequences), strict=True)]

    def _attend(self, i: int, dtype: torch.dtype) -> list[Tensor]:
        """A few query rows at a time. Gradients add up in float64, so that this cut does not widen the tolerance."""
        work, case = self.workload, self.workload.case
        backward = case.kernel == "backward"
        q, k, v = (
            x.double().requires_grad_(backward)
            for x in (self._sample(work.q, i), self._keys(i, "k", dtype), self._keys(i, "v", dtype))
        )
        outs, step = [], max(1, MOST_SCORES // (len(k) * q.shape[1]))
        for first in range(0, len(q), step):
            rows = slice(first, min(first + step, len(q)))
            keys = slice(len(k) - len(q) + rows.stop if case.causal else None)
            inputs = (x[None].to(dtype) for x in (q[rows], k[keys], v[keys]))
            out = tileattn_ref.attention(*inputs, **case.options)[0]
            if backward:
                out.backward(self._sample(work.grad, i)[rows].to(dtype))
            outs.append(out.detach())
        return [x.grad.to(dtype) for x in (q, k, v) if x.grad is not None] or [torch.cat(outs)]

    def _keys(self, i: int, name: str, dtype: torch.dtype) -> Tensor:
        """All of sequence `i`'s "k" or "v"."""
        work, case = self.workload, self.workload.case
        given = self._sample(getattr(work, name), i)
        if not case.paged:
            return given
        length, scale = case.seq_lens[i], getattr(work.cache, f"{name}_scale")
        pages = work.block_table[i, : math.ceil(length / case.page_size)].long()
        stored = getattr(work.cache, name)[:, :, self._heads][pages]  # a copy, so the append below leaves no trace
        if scale is not None:
            scale = scale.expand(work.cache.k.shape[:3])[:, :, self._heads]
            scale = scale[pages] if case.scales == "token" else scale[0, 0]
        slots = torch.arange(length, device=work.device)
        if case.step:
            write(stored, slots[-case.queries :], given, scale, case.rotate, None)
        return read(stored, slots, dtype, scale, case.rotate, None)
