"""Random inputs for a case, and the calls of our kernel and of the reference on them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import tileattn
import tileattn_ref
from tileattn.config import Config
from tileattn.formats import INT4, CacheFormat
from tileattn.planning.kernel import Choice
from tileattn.planning.registry import kernel_for
from tileattn.planning.select import choices
from tileattn.runtime import Launch, record
from tileattn.runtime.gpu import assume, gpu_of
from tileattn_bench.workload.case import DTYPES, Case
from tileattn_bench.workload.configs import Override
from tileattn_bench.workload.patterns import Pattern
from tileattn_bench.workload.top_k import chosen_positions
from tileattn_ref.cache import slots_of

Call = Callable[[], Any]  # It returns the output, or for backward (dq, dk, dv)

FILL_ELEMENTS = 2**26  # quantised at a time, since the quantiser's fp32 temporaries are many times the cache
FIXED_SCALES = {"fp8": 2.0**-6, "e5m2": 2.0**-13, "int8": 2.0**-5}  # Standard normals then fill the dtype's range.
L2_MULTIPLE, MAX_COPIES = 4, 512


class Workload:
    """Holds q, and k and v (for `step`, the new tokens).

    Paged cases add `cache`, `block_table` and `seq_lens`, and sparse ones `slots`.
    """

    def __init__(self, case: Case, device: torch.device | str, seed: int = 0) -> None:
        self.case, self.device = case, torch.device(device)
        self._generator = None if self.device.type == "meta" else torch.Generator(self.device).manual_seed(seed)
        self.q = self._random(case.batch, case.queries, case.heads, case.dim)
        tokens = case.queries if case.paged else case.seq
        self.k, self.v = (self._random(case.batch, tokens, case.kv_heads, dim) for dim in case.dims)
        if case.kernel == "backward":
            self.grad = self._random(*self.out_shape)
        if case.paged:
            self._make_cache()
        self.slots = self._choose_slots(case.top_k) if case.top_k else None

    @property
    def out_shape(self) -> tuple[int, ...]:
        return *self.q.shape[:-1], self.case.dims[1]

    @property
    def pattern(self) -> Pattern | None:
        return self.case.pattern_on(self.device)

    def options(self) -> dict[str, Any]:
        """Return the case's keywords for the library, with those of its pattern."""
        return self.case.options | (self.pattern.keywords() if self.pattern else {})

    def dense_options(self, *part: Any) -> dict[str, Any]:
        """Return the keywords for the reference's `attention`. `part` goes to `Pattern.written_out`."""
        return self.case.options | (self.pattern.written_out(*part) if self.pattern else {})

    def ours(self, config: Config | None = None) -> Call:
        """Return the call to measure.

        For backward, the forward pass runs now and the call is only the backward pass.
        """
        case = self.case
        options: dict[str, Any] = self.options() | {
            "backward_config" if case.kernel == "backward" else "config": config
        }
        if not case.paged:
            return self.bind(functools.partial(tileattn.attention, **options), self.q, self.k, self.v)
        if case.top_k:
            return self.bind_sparse(functools.partial(tileattn.sparse_attention, **options), self.cache)
        operation: Callable[..., Any] = tileattn.decode_step if case.step else tileattn.paged_attention
        paging = self.cache, self.block_table, self.seq_lens
        return functools.partial(operation, self.q, *self._new_tokens(), *paging, max_seqlen_k=case.seq, **options)

    def reference(self) -> Call:
        """Return the same call on the naive reference, in the inputs' dtype."""
        case = self.case
        if not case.paged:
            return self.bind(functools.partial(tileattn_ref.attention, **self.dense_options()), self.q, self.k, self.v)
        cache = self.cache
        options = self.options()
        options |= {"k_scale": cache.k_scale, "v_scale": cache.v_scale, "rotate": case.rotate}
        if case.top_k:
            return self.bind_sparse(functools.partial(tileattn_ref.sparse_attention, **options), cache.k, cache.v)
        operation: Callable[..., Tensor] = tileattn_ref.decode_step if case.step else tileattn_ref.paged_attention
        paging = cache.k, cache.v, self.block_table, self.seq_lens
        return functools.partial(operation, self.q, *self._new_tokens(), *paging, **options)

    def bind_sparse(self, attend: Callable[..., Tensor], *cache: Any) -> Call:
        """Return a call of `attend(q, *cache, slots)`, with the batch's tokens end to end."""
        q, shape = self.q.flatten(0, 1), self.out_shape
        return lambda: attend(q, *cache, self.slots).view(shape)

    def bind(self, attend: Callable[..., Tensor], *qkv: Tensor) -> Call:
        """Return a call of `attend` on `qkv`, or for backward a call that computes its gradients."""
        if self.case.kernel != "backward":
            return functools.partial(attend, *qkv)
        leaves = [x.detach().requires_grad_() for x in qkv]
        return functools.partial(torch.autograd.grad, attend(*leaves), leaves, self.grad, retain_graph=True)

    def launches(self, config: Config | None = None) -> list[Launch]:
        """Return the launches that `ours` would make on this device, with meta tensors as arguments. Nothing runs."""
        with assume(gpu_of(self.device)), record() as launches:
            call = Workload(self.case, "meta").ours(config)
            launches.clear()  # This drops the forward pass of a backward case.
            call()
        return launches

    def choice(
        self, config: Config | None = None, variant: str | None = None, *, interpreted: bool = False
    ) -> Choice[Any]:
        """Return the library's choice on this device, or with `variant` its choice of config for that kernel.

        `interpreted` leaves out the kernels that the interpreter cannot run, which meta tensors alone do not.
        """
        choice = next(launch.choice for launch in reversed(self.launches(config)) if launch.choice)
        if interpreted:
            choice = next(choices(dataclasses.replace(choice.problem, interpreted=True), choice.gpu))
        if variant in (None, choice.kernel.variant):
            return choice
        return next(choices(choice.problem, choice.gpu, among=[kernel_for(choice.kernel.work, variant)]))

    def config(self, override: Override) -> Config | None:
        """Return the config that the library would choose, changed by `override`, or None if that is empty."""
        if override.variant is None:
            return None
        return dataclasses.replace(self.choice(variant=override.variant).config, **override.settings)

    def _new_tokens(self) -> tuple[Tensor | None, ...]:
        return (self.k, None if self.case.latent else self.v) if self.case.step else ()

    def _choose_slots(self, top_k: int) -> Tensor:
        case = self.case
        slots = torch.empty(case.batch, case.queries, top_k, dtype=torch.int32, device=self.device)
        for i, length in enumerate(case.seq_lens if self._generator else ()):
            positions = chosen_positions(length, case.queries, top_k, self.device)
            slots[i] = slots_of(self.block_table[i], positions, case.page_size).masked_fill(positions < 0, -1)
        return slots.flatten(0, 1)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device, dtype=DTYPES[self.case.dtype])

    def _make_cache(self) -> None:
        case, lengths = self.case, torch.tensor(self.case.seq_lens, dtype=torch.int32)
        page_counts = -(-lengths // case.page_size)
        pages, shape = int(page_counts.sum()), (case.batch, int(page_counts.max()))
        table = torch.zeros(shape, dtype=torch.int32, device="meta" if self._generator is None else "cpu")
        if self._generator:
            shuffled = torch.randperm(pages, generator=torch.Generator().manual_seed(0), dtype=torch.int32)
            table[torch.arange(shape[1]) < page_counts[:, None]] = shuffled
        self.block_table, self.seq_lens = table.to(self.device), lengths.to(self.device)

        widths = [stored.row_bytes(dim) for dim, stored in case.stored]
        if case.layout == "vllm":
            rows = self._pages(pages, torch.uint8, sum(widths)).split(widths, dim=-1)
        else:
            rows = tuple(self._pages(pages, torch.uint8, width) for width in widths)
        (k, k_scale), *values = (self._fill(x, *stored) for x, stored in zip(rows, case.stored, strict=True))
        if case.latent:
            self.cache = tileattn.PagedKV.latent(k, case.dims[1], kv_scale=k_scale)
            return
        [(v, v_scale)], (k_format, v_format) = values, (each.name if each is INT4 else None for each in case.formats)
        self.cache = tileattn.PagedKV(
            k, v, k_scale=k_scale, v_scale=v_scale, rotate=case.rotate, k_format=k_format, v_format=v_format
        )

    def _pages(self, pages: int, dtype: torch.dtype, *row: int) -> Tensor:
        """Return an empty (pages, page_size, kv_heads, *row) tensor with the case's memory layout."""
        case, empty = self.case, functools.partial(torch.empty, dtype=dtype, device=self.device)
        if case.layout == "nhd":
            return empty(pages, case.page_size, case.kv_heads, *row)
        return empty(pages, case.kv_heads, case.page_size, *row).transpose(1, 2)

    def _fill(self, rows: Tensor, dim: int, stored_as: CacheFormat) -> tuple[Tensor, Tensor | None]:
        """Fill the bytes of K or V with standard normal values. Return it in its dtype, with any scales."""
        case, stored = self.case, rows.view(stored_as.dtype)
        if not stored_as.quantised:
            return stored.normal_(generator=self._generator), None
        if token_scales := case.has_token_scales(stored_as):
            scale = self._pages(len(stored), torch.float32)
        else:
            count = case.kv_heads if case.scales == "head" else 1
            scale = torch.full((count,), FIXED_SCALES[stored_as.name], device=self.device)
        step = max(1, FILL_ELEMENTS // stored[0].numel())
        for first in range(0, len(stored) if self._generator else 0, step):
            part = slice(first, first + step)
            values = self._random(*stored[part].shape[:-1], dim)
            if token_scales:
                stored[part], scale[part] = tileattn_ref.quantize(values, stored.dtype)
            else:
                stored[part] = tileattn_ref.quantize(values, stored.dtype, scale)[0]
        return stored, scale


def cold_l2_copies(case: Case, device: torch.device | str) -> Sequence[Workload]:
    """Return copies of the inputs that total several times L2, so that calls which cycle through them miss it."""
    q_bytes = case.batch * case.queries * case.heads * case.dim * DTYPES[case.dtype].itemsize
    device = torch.device(device)
    l2_bytes = gpu_of(device).l2_bytes if device.type == "cuda" else 0
    copies = max(1, math.ceil(L2_MULTIPLE * l2_bytes / (case.kv_bytes + q_bytes)))
    return [Workload(case, device, seed) for seed in range(min(copies, MAX_COPIES))]
