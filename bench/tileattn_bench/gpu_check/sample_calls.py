"""The sample calls, which together cover every kernel and cache format with their default configs."""

import copy
import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tileattn
from tileattn.config import Config
from tileattn.planning.kernel import PLAIN
from tileattn_bench.workload import Call, Case, Check, CheckResult, Override, Workload

SMALL_BATCH, SMALL_SEQ = 2, 300  # This gives full tiles and a partial last tile.


class PackedWorkload(Workload):
    """The same batch with cu_seqlens: through varlen_attention, or as the mixed batch of a paged call."""

    def ours(self, config: Config | None = None) -> Call:
        case = self.case
        starts = torch.arange(case.batch + 1, dtype=torch.int32, device=self.device) * case.queries

        def varlen(*qkv: Tensor) -> Tensor:
            q, k, v = (x.flatten(0, 1) for x in qkv)
            out = tileattn.varlen_attention(q, k, v, starts, starts, case.seq, case.seq, **case.options)
            return out.view(self.q.shape)

        def mixed(q: Tensor) -> Tensor:
            paging = self.cache, self.block_table, self.seq_lens
            return tileattn.paged_attention(q.flatten(0, 1), *paging, cu_seqlens_q=starts, **case.options).view(q.shape)

        return self.bind(mixed, self.q) if case.paged else self.bind(varlen, self.q, self.k, self.v)


class MergedWorkload(Workload):
    """Attention to each half of the keys, joined by merge_states."""

    def ours(self, config: Config | None = None) -> Call:
        def call() -> Tensor:
            halves = zip(self.k.chunk(2, dim=1), self.v.chunk(2, dim=1), strict=True)
            outs, lses = zip(*(tileattn.attention(self.q, k, v, return_lse=True) for k, v in halves), strict=True)
            return tileattn.merge_states(outs, lses)[0]

        return call


class PlainWorkload(Workload):
    """The call on the plain kernel, which is not the default on every GPU."""

    def ours(self, config: Config | None = None) -> Call:
        return super().ours(self.config(Override(PLAIN)))


class TallWorkload(Workload):
    """The call with the third consumer that the Hopper kernel otherwise has only for large batches."""

    def ours(self, config: Config | None = None) -> Call:
        on_hopper = self.choice().kernel.variant == "hopper"
        return super().ours(tileattn.HopperPrefillConfig(block_m=192) if on_hopper else None)


class LearnedBiasWorkload(Workload):
    """The backward pass also computes the bias's gradient."""

    def options(self) -> dict[str, Any]:
        options = super().options()
        return options | {"bias": options["bias"].detach().requires_grad_()}


class WindowedTreeWorkload(Workload):
    """A window that hides nothing still needs the depths of the tree's tokens."""

    def options(self) -> dict[str, Any]:
        return super().options() | {"window": (self.case.seq, 0)}


class Sample(NamedTuple):
    case: Case
    kind: type[Workload] = Workload

    def small(self) -> "Sample":
        return self._replace(case=dataclasses.replace(self.case, batch=SMALL_BATCH, seq=SMALL_SEQ))

    def on(self, device: torch.device | str) -> Workload:
        return self.kind(self.case, device)

    def __str__(self) -> str:
        return f"{self.kind.__name__} of {self.case}"


_FORWARD = Case(kernel="prefill", batch=2, seq=2000, heads=8, kv_heads=2)
_BACKWARD = dataclasses.replace(_FORWARD, kernel="backward")
_PAGED = dataclasses.replace(_FORWARD, kv_dtype="bf16", lengths="ragged", q_len=150)
_DECODE = dataclasses.replace(_FORWARD, kernel="decode", batch=16, seq=8000, lengths="ragged")
_LATENT = dataclasses.replace(_DECODE, latent=True, heads=16, kv_heads=1, dim=576, page_size=64, batch=4)
_with = dataclasses.replace

FAMILIES = {
    "decode": {
        "decode": Sample(_DECODE),
        "decode, e5m2, dim 64": Sample(_with(_DECODE, kv_dtype="e5m2", dim=64, scales="head", page_size=256)),
        "decode_step, fp8": Sample(_with(_DECODE, kv_dtype="fp8", step=True, lengths="skewed")),
        "decode_step, int8, rotated": Sample(_with(_DECODE, kv_dtype="int8", step=True, rotate=True, q_len=4)),
    },
    "forward": {
        "forward": Sample(_FORWARD),
        "forward, plain kernel": Sample(_FORWARD, PlainWorkload),
        "forward, dim 64, window": Sample(_with(_FORWARD, dim=64, q_len=250, window=30), TallWorkload),
        "forward, dim 256, softcap": Sample(_with(_FORWARD, dim=256, softcap=30.0)),
        "forward, dim 192, v dim 128": Sample(_with(_FORWARD, dim=192, v_dim=128)),
        "merge_states": Sample(_with(_FORWARD, causal=False, dim=64, dtype="fp16"), MergedWorkload),
    },
    "backward": {
        "backward": Sample(_BACKWARD),
        "varlen backward, dim 64": Sample(_with(_BACKWARD, dim=64, dtype="fp16"), PackedWorkload),
        "backward, dim 256": Sample(_with(_BACKWARD, dim=256)),  # The plain kernels take this on sm_90 too.
    },
    "paged prefill": {
        "paged prefill": Sample(_with(_PAGED, step=True)),  # With so many queries, the append has its own launch.
        "paged prefill, int8, window": Sample(_with(_PAGED, kv_dtype="int8", window=200)),
        "paged prefill, fp8, plain kernel": Sample(_with(_PAGED, kv_dtype="fp8"), PlainWorkload),
        "mixed batch, fp8": Sample(_with(_PAGED, kv_dtype="fp8"), PackedWorkload),
    },
    "4 bits": {
        "decode_step, int8 K, int4 V": Sample(_with(_DECODE, kv_dtype="int8", v_dtype="int4", step=True, rotate=True)),
        "paged prefill, int4": Sample(_with(_PAGED, kv_dtype="int4", rotate=True)),
    },
    "latent and sparse": {
        "latent decode_step, fp8": Sample(_with(_LATENT, kv_dtype="fp8", step=True)),
        "latent decode, 128 heads": Sample(_with(_LATENT, heads=128)),
        "sparse decode, latent": Sample(_with(_LATENT, top_k=200)),
        "sparse prefill": Sample(_with(_PAGED, q_len=8, top_k=100)),
    },
    "masks": {
        "backward, documents": Sample(_with(_BACKWARD, pattern="documents")),
        "backward, a learned bias": Sample(_with(_BACKWARD, pattern="t5", dim=64), LearnedBiasWorkload),
        "decode, a tree": Sample(_with(_DECODE, pattern="tree", lengths="even"), WindowedTreeWorkload),
    },
}
SAMPLES = {name: sample for family in FAMILIES.values() for name, sample in family.items()}


def results(work: Workload) -> list[Tensor]:
    """Make the call and return its results. It is bound anew, so that a backward pass shares its forward's stream."""
    result = work.ours()()
    return [result] if isinstance(result, Tensor) else list(result)


def checked(work: Workload, found: list[Tensor]) -> CheckResult:
    """Check the results against the reference, and raise ArithmeticError if they are too far from it."""
    check = Check(work)([x.to(work.device) for x in found])
    if not check.ok:
        raise ArithmeticError(f"off by {check.error:.3g}, and {check.limit:.3g} is allowed")
    return check


def copied_to(work: Workload, device: torch.device) -> Workload:
    """Return a copy of the inputs on `device`. Drawing them again there with the same seed would give other values."""
    twin = copy.copy(work)
    vars(twin).update({name: x.to(device, copy=True) for name, x in vars(work).items() if isinstance(x, Tensor)})
    twin.device = device
    if work.case.paged:
        stored: dict[str, Any] = {name: x.to(device, copy=True) for name, x in cache_tensors(work).items()}
        twin.cache = dataclasses.replace(work.cache, **stored)
    return twin


def cache_tensors(work: Workload) -> dict[str, Tensor]:
    names = ("k", "v", "k_scale", "v_scale") if work.case.paged else ()
    return {name: x for name in names if (x := getattr(work.cache, name)) is not None}
