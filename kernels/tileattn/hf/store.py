"""The pages of a PagedCache that grows. transformers counts positions with padding included, but none is stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileattn import PagedKV, append_kv, paged_attention
from tileattn.api.pool import Usage, upload
from tileattn.hf.mask import Mask
from tileattn.hf.paged_mods import mods_for
from tileattn.hf.pages import GrowingPool
from tileattn.hf.refusal import refuse
from tileattn.hf.settings import CacheSettings
from tileattn.hf.unpadding import Unpadding


@dataclass
class ForwardPass:
    """Where the new tokens of one forward pass go. The first layer allocates the slots, and the others reuse them."""

    start: int  # the number of positions before this pass
    slots: Tensor
    unpadding: Unpadding | None  # None if no new token is padding
    is_token: Tensor
    is_held: Tensor  # like `is_token`, and false too for the tokens that have been freed
    within_window: bool = True  # whether every layer so far has looked no further back than the window

    def pack(self, x: Tensor) -> Tensor:
        return self.unpadding.pack(x) if self.unpadding else x.flatten(0, 1)

    @cached_property
    def positions(self) -> Tensor:
        """(batch, positions) on the device: the position of each token in the pages, in order, and then the others."""
        return upload((~self.is_held).argsort(dim=1, stable=True), self.slots.device)


class GrownKeys(NamedTuple):
    """A layer's keys and values, with those of this pass."""

    cache: PagedKV
    store: "PageStore"
    step: ForwardPass

    @torch.compiler.disable
    def attend(self, q: Tensor, mask: Mask, bias: Tensor | None, options: dict[str, Any]) -> Tensor:
        """q is (batch, q_len, heads, dim), for the pass's positions or only the last of them."""
        pool, step, device = self.store.pool, self.step, q.device
        assert pool is not None
        if self.store.shows_freed_keys(mask):  # The pass's first mask did not, or they would have been swapped in.
            refuse(f"masks that differ between layers with a sliding window of {self.store.window}")
        step.within_window &= self.store.within_window(mask)
        tables = pool.block_table.to(device), pool.seq_lens.to(device)
        length, unpadding = step.is_token.shape[1], step.unpadding
        options = {**options, "max_seqlen_k": max(pool.lengths)}
        if bias is not None or mask.pattern is not None or mask.starts is not None:
            options |= mods_for(mask, bias, step.positions.to(device), length - q.shape[1], heads=q.shape[2])
        if unpadding is None:
            return paged_attention(q, self.cache, *tables, **options)
        if q.shape[1] < length - step.start:
            unpadding = Unpadding.of(step.is_token[:, -q.shape[1] :], device)
        options |= {"cu_seqlens_q": unpadding.cu_seqlens.to(device), "max_seqlen_q": unpadding.max_seqlen}
        return unpadding.unpack(paged_attention(unpadding.pack(q), self.cache, *tables, **options), like=q)


class PageStore:
    """The pages of all the layers that have one window, or none. They share a block table."""

    # These are class attributes for the sake of pickles that lack them.
    window: int | None = None  # in tokens, with the query's own
    record_past = False  # whether pages that leave the window stay until the next `crop`, which may need them

    def __init__(self, settings: CacheSettings, layers: int, window: int | None) -> None:
        self.settings, self.window = settings, window
        self.positions_stored = [0] * layers  # by layer, padding included
        self.reset()

    def reset(self) -> None:
        self.positions_stored = [0] * len(self.positions_stored)
        self.cache_index: dict[int, int] = {}  # from a layer to its index in pool.caches
        self.pool: GrowingPool | None = None
        self.is_token = torch.ones(0, 0, dtype=torch.bool)  # (batch, positions) on the host, false for padding
        self.step: ForwardPass | None = None
        self.record_past = False

    @property
    def batch(self) -> int:
        return len(self.is_token)

    @torch.compiler.disable
    def append(self, layer: int, k: Tensor, v: Tensor | None, mask: Mask) -> GrownKeys:
        """Store k and v, (batch, q_len, kv_heads, dim). v is None for a latent."""
        if self.positions_stored[layer] == self.is_token.shape[1]:
            self._begin_step(k, mask)
        if self.step is None or self.positions_stored[layer] != self.step.start:
            raise ValueError(f"layer {layer} of this PagedCache missed a forward pass, as after an error; reset() it")
        assert self.pool is not None
        k, v = self.step.pack(k), None if v is None else self.step.pack(v)
        if layer not in self.cache_index:
            self.cache_index[layer] = self.pool.add_layer(like=self.settings.one_page(k, v))
        cache = self.pool.caches[self.cache_index[layer]]
        append_kv(cache, k, v, self.step.slots.to(k.device))
        self.positions_stored[layer] = self.is_token.shape[1]
        return GrownKeys(cache, self, self.step)

    def usage(self) -> Usage:
        return self.pool.usage() if self.pool else Usage(0, 0, 0, 0, 0)

    def select(self, rows: Sequence[int]) -> None:
        if self.pool is not None:
            self.pool.select(rows)
            self.is_token = self.is_token[list(rows)]

    def check_crop(self, count: int) -> None:
        """Any count will do, since freed pages can be swapped in again."""

    def crop(self, count: int) -> None:
        """Drop the last `count` positions of each sequence."""
        if self.pool is None:
            return
        if count:
            positions = max(0, self.is_token.shape[1] - count)
            kept, freed = self.is_token[:, :positions].sum(1), self._freed()
            if self.window and ((freed > 0) & (kept > 0) & (kept - freed < self.window - 1)).any():
                self.pool.swap_in()
            for row, length in enumerate((kept - self._freed()).tolist()):
                if kept[row]:
                    self.pool.truncate(row, length)
                else:
                    self.pool.free(row)
            self.is_token = self.is_token[:, :positions]
            self.positions_stored = [min(positions_stored, positions) for positions_stored in self.positions_stored]
        if self.record_past:
            self._free_old_pages()
        if count:
            self.step = None

    def within_window(self, mask: Mask) -> bool:
        return self.window is not None and 0 <= mask.window[0] < self.window

    def shows_freed_keys(self, mask: Mask) -> bool:
        if self.window is None or self.within_window(mask):
            return False
        freed = self.is_token & ~self._is_held()
        return bool(freed.any()) and (mask.pattern is None or shows_any(mask.pattern, freed))

    def _begin_step(self, k: Tensor, mask: Mask) -> None:
        batch, start = len(k), self.is_token.shape[1]
        is_token = mask.is_token
        if self.pool is None:
            self.pool = GrowingPool(batch, self.settings.page_size, k.device)
        elif batch != self.batch:
            raise ValueError(f"this PagedCache holds {self.batch} sequences, got a batch of {batch}")
        elif mask.keys is None and mask.pattern is not None and not shows_any(mask.pattern, ~self.is_token):
            is_token = torch.cat([self.is_token, is_token[:, start:]], 1)
        elif not torch.equal(is_token[:, :start], self.is_token):
            raise ValueError("attention_mask must repeat the padding of the tokens that this PagedCache holds")
        if start and self.shows_freed_keys(mask):
            self.pool.swap_in()
        elif start and self.within_window(mask) and not self.record_past:
            self._free_old_pages()
        new = is_token[:, start:]
        unpadding = None if new.all() else Unpadding.of(new, k.device)
        slots = self.pool.grow(dict(enumerate(new.sum(1).tolist())))
        self.is_token = is_token
        self.step = ForwardPass(start, slots, unpadding, is_token, self._is_held())

    def _free_old_pages(self) -> None:
        """Keep what the next query sees. It is done only between passes, so the last pass can always be cropped."""
        if self.pool and self.window and self.step and self.step.within_window:
            self.pool.keep_last(self.window - 1)

    def _is_held(self) -> Tensor:
        if self.window is None:
            return self.is_token
        return self.is_token & (self.is_token.cumsum(1) > self._freed()[:, None])

    def _freed(self) -> Tensor:
        """Return (batch,): how many of each sequence's first tokens have been freed."""
        assert self.pool is not None
        return self.is_token.sum(1) - torch.tensor(self.pool.lengths)


def shows_any(pattern: Tensor, keys: Tensor) -> bool:
    """Whether any query sees one of these keys, which are (batch, up to k_len) on the host."""
    return bool(keys.any() and (pattern.flatten(1, 2).any(1)[:, : keys.shape[1]].cpu() & keys).any())
