"""The pages behind a PagedCache. transformers counts positions, padding included; only real tokens are stored."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileattn import PagedKV, append_kv, paged_attention
from tileattn.hf.mask import Mask, Packing
from tileattn.hf.pages import GrowingPool


class Form(NamedTuple):
    dtype: torch.dtype | None
    page_size: int
    scale: float | None
    rotate: bool
    k_offset: bool

    def one_page(self, k: Tensor) -> PagedKV:
        """A cache for the layer whose first real keys are `k`, (tokens, kv_heads, dim)."""
        page = torch.zeros(1, self.page_size, *k.shape[1:], dtype=self.dtype or k.dtype, device=k.device)
        scale = None
        if page.itemsize == 1:
            scale = torch.full(page.shape[:3] if self.scale is None else (1,), self.scale or 1.0, device=k.device)
        offset = k.sum(0, dtype=torch.float32) / max(len(k), 1) if self.k_offset else None
        return PagedKV(page, page, k_scale=scale, v_scale=scale, rotate=self.rotate, k_offset=offset)


class Step(NamedTuple):
    """One forward pass's share of the pool. Its first layer makes it, and the others follow."""

    start: int  # positions before it
    slots: Tensor
    packing: Packing | None  # None if no new token is padding


class Store:
    def __init__(self, form: Form, layers: int) -> None:
        self.form = form
        self.seen = [0] * layers  # positions that each layer has stored
        self.places: dict[int, int] = {}  # of each layer's cache in the pool
        self.pool: GrowingPool | None = None
        self.real = torch.ones(0, 0, dtype=torch.bool)  # (batch, positions) on the host, false for padding
        self.step: Step | None = None

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: dict[str, Any]) -> Tensor:
        """Store k and v, then attend. All are (batch, tokens, heads, dim)."""
        stored = self.form.dtype or v.dtype
        compute, result = v.dtype if stored.itemsize == 1 else stored, v.dtype
        q, k, v = q.to(compute), k.detach().to(compute), v.detach().to(compute)
        if self.seen[layer] == self.real.shape[1]:
            self._begin_step(k, mask)
        if self.step is None or self.seen[layer] != self.step.start:
            raise ValueError(f"layer {layer} of this PagedCache missed a forward pass, as after an error; reset() it")
        assert self.pool is not None
        packing, device = self.step.packing, q.device
        k, v = (packing.pack(x) if packing else x.flatten(0, 1) for x in (k, v))
        if layer not in self.places:
            self.places[layer] = self.pool.add_layer(like=self.form.one_page(k))
        cache = self.pool.caches[self.places[layer]]
        append_kv(cache, k, v, self.step.slots.to(device))
        self.seen[layer] = self.real.shape[1]

        tables = self.pool.block_table.to(device), self.pool.seq_lens.to(device)
        options = {**options, "max_seqlen_k": self.real.shape[1]}
        if packing is None:
            return paged_attention(q, cache, *tables, **options).to(result)
        options |= {"cu_seqlens_q": packing.cu_seqlens.to(device), "max_seqlen_q": packing.longest}
        return packing.unpack(paged_attention(packing.pack(q), cache, *tables, **options), like=q).to(result)

    def select(self, rows: Sequence[int]) -> None:
        if self.pool is not None:
            self.pool.select(rows)
            self.real = self.real[list(rows)]

    def crop(self, positions: int) -> None:
        """Keep this many."""
        if self.pool is not None and positions < self.real.shape[1]:
            self.real, self.step = self.real[:, :positions], None
            self.seen = [min(seen, positions) for seen in self.seen]
            for row, length in enumerate(self.real.sum(1).tolist()):
                self.pool.truncate(row, length)

    def _begin_step(self, k: Tensor, mask: Mask) -> None:
        batch, count, start = len(k), k.shape[1], self.real.shape[1]
        real = torch.ones(batch, start + count, dtype=torch.bool) if mask.keys is None else mask.keys
        if self.pool is None:
            self.pool = GrowingPool(batch, self.form.page_size, k.device)
        elif batch != len(self.real):
            raise ValueError(f"this PagedCache holds {len(self.real)} sequences, got a batch of {batch}")
        elif not torch.equal(real[:, :start], self.real):
            raise ValueError("attention_mask must repeat the padding of the tokens that this PagedCache holds")
        new = real[:, start:]
        packing = None if new.all() else Packing.of(new, k.device)
        self.step = Step(start, self.pool.grow(dict(enumerate(new.sum(1).tolist()))), packing)
        self.real = real
