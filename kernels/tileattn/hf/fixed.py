"""A layer of a PagedCache with a fixed capacity. Its state is on the device, so a decode step can be one graph.

As in transformers' StaticCache, a token's place is its position, and padding is stored and then hidden by the mask.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileattn import PagedKV, append_kv, paged_attention
from tileattn.api.pool import Usage, paged_tensors, upload
from tileattn.hf.mask import Mask
from tileattn.hf.one_query import one_query_mods
from tileattn.hf.paged_mods import mods_for
from tileattn.hf.pages import resized
from tileattn.hf.settings import CacheSettings, mean_key

CROP_ROOM = 64  # tokens that a ring holds beyond its window, so that rejected drafts can be cropped


class StepKeys(NamedTuple):
    """A layer's keys and values in a pass of one token. The host does not know how many there are."""

    cache: PagedKV
    block_table: Tensor
    seq_lens: Tensor
    window: int | None

    def attend(self, q: Tensor, mask: Mask, bias: Tensor | None, options: dict[str, Any]) -> Tensor:
        options = options | one_query_mods(mask, bias, q.device)
        if self.window is not None and not 0 <= mask.window[0] < self.window:
            options["window"] = self.window - 1, -1
        return paged_attention(q, self.cache, self.block_table, self.seq_lens, **options)


class PromptKeys(NamedTuple):
    """A layer's keys and values in a pass of several tokens: those of the positions from `first` up to `end`."""

    cache: PagedKV
    block_table: Tensor
    first: int
    end: int

    @torch.compiler.disable
    def attend(self, q: Tensor, mask: Mask, bias: Tensor | None, options: dict[str, Any]) -> Tensor:
        batch, q_len, heads, _ = q.shape
        if bias is not None or not mask.is_band:
            positions = torch.arange(self.first, self.end, device=q.device).repeat(batch, 1)
            options = options | mods_for(mask, bias, positions, self.end - q_len, heads, holds_padding=True)
        seq_lens = torch.full((batch,), self.end - self.first, device=q.device)
        return paged_attention(q, self.cache, self.block_table, seq_lens, max_seqlen_k=self.end - self.first, **options)


class FixedStore:
    """Each sequence owns its pages. With a window they are a ring, which the block table goes round and round."""

    cache: PagedKV
    block_table: Tensor
    seq_lens: Tensor  # all equal
    record_past = False  # It changes nothing, since a ring always has CROP_ROOM.

    def __init__(self, settings: CacheSettings, capacity: int, window: int | None) -> None:
        self.settings, self.capacity = settings, capacity
        self.window = window if window is not None and window < capacity else None
        held = capacity if self.window is None else min(capacity, self.window + CROP_ROOM)
        self.pages_per_row = self._pages_for(held)
        self.room = self.pages_per_row * settings.page_size
        self.batch = 0  # 0 until the first tokens come
        self.overwritten = 0  # the positions that the ring had lost when it was last cropped
        self._layout: tuple[Any, ...] | None = None

    def reset(self) -> None:
        """Keep the tensors, which a captured graph may hold."""
        self.batch = self.overwritten = 0

    def length(self) -> Tensor | int:
        return self.seq_lens[0].clone() if self.batch else 0

    def append(self, k: Tensor, v: Tensor | None, mask: Mask) -> StepKeys | PromptKeys:
        """Store k and v, (batch, q_len, kv_heads, dim). v is None for a latent."""
        if self.batch and len(k) != self.batch:
            raise ValueError(f"this PagedCache holds {self.batch} sequences, got a batch of {len(k)}")
        if not self.batch or k.shape[1] > 1:
            return self._append_prompt(k, v, mask)
        position = self.seq_lens[:1]
        fits = position < self.capacity
        torch._assert_async(fits, f"this PagedCache is full: its max_cache_len is {self.capacity}")
        slots = self._slots(self.block_table, position.clamp(max=self.capacity - 1))
        append_kv(self.cache, k[:, 0], None if v is None else v[:, 0], torch.where(fits, slots, -1))
        self.seq_lens += 1
        return StepKeys(self.cache, self.block_table, self.seq_lens, self.window)

    def usage(self) -> Usage:
        tokens = min(int(self.length()), self.room)
        used = self._pages_for(tokens)
        per_row = used, self.pages_per_row - used, 0, tokens, used * self.settings.page_size - tokens
        return Usage(*(self.batch * count for count in per_row))

    @torch.inference_mode(False)
    def select(self, rows: Sequence[int]) -> None:
        if not self.batch:
            return
        before, length = self.cache, self.length()
        pages = self.block_table[upload(rows, before.device), : self.pages_per_row].flatten()
        if len(rows) != self.batch:
            self._allocate(before, len(rows))
            self.seq_lens += length
        for target, source in zip(paged_tensors(self.cache), paged_tensors(before), strict=True):
            target.copy_(source[pages])

    def check_crop(self, count: int) -> None:
        if count and self.window is not None and count < (length := int(self.length())):
            lost = max(self.overwritten, length - self.room)
            if lost > max(0, length - count - (self.window - 1)):
                raise ValueError(
                    f"cropping {count} positions needs keys that have left the sliding window and are gone; "
                    f"with max_cache_len, at most the last {CROP_ROOM} can be dropped"
                )

    def crop(self, count: int) -> None:
        if count and self.batch:
            if self.window is not None:
                length = int(self.length())
                self.overwritten = max(self.overwritten, length - self.room) if count < length else 0
            self.seq_lens.sub_(count).clamp_(min=0)

    @torch.compiler.disable
    def _append_prompt(self, k: Tensor, v: Tensor | None, mask: Mask) -> PromptKeys:
        start = int(self.length())
        end = start + k.shape[1]
        if end > self.capacity:
            raise ValueError(f"this PagedCache would hold {end} positions, but its max_cache_len is {self.capacity}")
        if not self.batch:
            self._start(k, v, mask.is_token[:, :end])
        keys = PromptKeys(self.cache, self.block_table, 0, end)
        if self.window is not None and end > self.window:
            keys = self._unrolled(max(0, start - self.window + 1), start, end)
            self._write(keys.cache, keys.block_table, k, v, end - keys.first, most=end)
        self._write(self.cache, self.block_table, k, v, end, most=self.room)
        self.seq_lens.fill_(end)
        return keys

    def _unrolled(self, first: int, start: int, end: int) -> PromptKeys:
        """Return pages for a pass that may not fit the ring, with the ring's tokens from `first` up to `start`."""
        size, device = self.settings.page_size, self.cache.device
        table = torch.arange(self.batch * self._pages_for(end - first), device=device).view(self.batch, -1)
        cache, kept = resized(self.cache, table.numel()), torch.arange(start - first, device=device)
        to, of = self._slots(table, kept), self._slots(self.block_table, first + kept)
        for target, source in zip(paged_tensors(cache), paged_tensors(self.cache), strict=True):
            target[to // size, to % size] = source[of // size, of % size]
        return PromptKeys(cache, table, first, end)

    def _write(self, cache: PagedKV, table: Tensor, k: Tensor, v: Tensor | None, end: int, most: int) -> None:
        """Store the last `most` tokens, so that they end at position `end`."""
        slots = self._slots(table, torch.arange(end - min(most, k.shape[1]), end, device=k.device))
        append_kv(cache, k[:, -most:].flatten(0, 1), None if v is None else v[:, -most:].flatten(0, 1), slots)

    def _slots(self, table: Tensor, positions: Tensor) -> Tensor:
        """Return (batch * positions,)."""
        size = self.settings.page_size
        return (table[:, positions // size] * size + positions % size).flatten()

    @torch.inference_mode(False)  # A tensor that is made in inference mode may be written nowhere else.
    def _start(self, k: Tensor, v: Tensor | None, is_token: Tensor) -> None:
        real = k[is_token.to(k.device)] if self.settings.k_offset else k[0]
        layout = k.shape[2:], k.dtype, k.device
        if layout != self._layout or len(k) != len(self.seq_lens):
            self._allocate(self.settings.one_page(real, None if v is None else v[0]), len(k))
        elif self.cache.k_offset is not None:
            self.cache.k_offset.copy_(mean_key(real))
        self._layout, self.batch = layout, len(k)
        self.seq_lens.zero_()

    def _allocate(self, like: PagedKV, batch: int) -> None:
        self.cache, self.batch = resized(like, batch * self.pages_per_row), batch
        rows = torch.arange(batch, dtype=torch.int32, device=like.device)
        columns = torch.arange(self._pages_for(self.capacity), dtype=torch.int32, device=like.device)
        self.block_table = rows[:, None] * self.pages_per_row + columns % self.pages_per_row
        self.seq_lens = torch.zeros(batch, dtype=torch.int64, device=like.device)
        for tensor in self.block_table, self.seq_lens, *self.cache._kv:
            if isinstance(tensor, Tensor):  # Otherwise torch.compile's CUDA graphs would copy it at every step.
                torch._dynamo.mark_static_address(tensor, guard=False)

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.settings.page_size)
