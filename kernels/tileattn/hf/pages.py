"""A page pool that grows on demand, because `generate` tells a cache neither the batch size nor the final length."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileattn import PagedKV
from tileattn.api.pool import PagePool, _RowUpdate, paged_tensors, upload

HEADROOM = 1.25  # the growth factor; doubling would waste the memory that an 8-bit cache saves
SPARSE = 4  # A pool shrinks once it has this many times the pages that are in use.


class Swapped(NamedTuple):
    """Copies of some of a sequence's pages on the host."""

    pages: int
    layers: list[list[Tensor]]  # as `paged_tensors` lists them


class GrowingPool(PagePool):
    """Growing replaces its caches and tables, so unlike a PagePool it does not work in CUDA graphs."""

    swapped: Mapping[int, tuple[Swapped, ...]] = {}  # by sequence, in order; a default for pickles that lack it

    def __init__(self, sequences: int, page_size: int, device: torch.device) -> None:
        self.caches = []
        self._make_pages(1, page_size, device)
        self._make_rows(sequences, page_size)

    def add_layer(self, like: PagedKV) -> int:
        """Add an empty cache in the format of `like`, and return its index in `caches`."""
        self.caches.append(resized(like, self.num_pages))
        return len(self.caches) - 1

    def grow(self, counts: Mapping[int, int]) -> Tensor:
        missing = self._pages_needed(counts) - len(self._free)
        if missing > 0:
            self._add_pages(max(missing, int(self.num_pages * (HEADROOM - 1))))
        longest = max(self._lengths[seq] + count for seq, count in counts.items())
        if longest > self.max_seq_len or missing > 0:
            self.max_seq_len = max(self.max_seq_len, int(longest * HEADROOM))
            self._remake_rows(range(self.max_seqs))
        return super().grow(counts)

    def select(self, parents: Sequence[int]) -> None:
        """Make sequence i a copy of sequence parents[i], as `reorder` does. The number of sequences may change."""
        if len(parents) == self.max_seqs:
            self.reorder(parents)
        else:
            self._remake_rows(parents)
        self.swapped = {seq: self.swapped[parent] for seq, parent in enumerate(parents) if parent in self.swapped}

    def keep_last(self, tokens: int) -> None:
        """Free the pages before each sequence's last `tokens` tokens. The sequence then starts at its next page.

        Their contents are swapped out to the host, since a caller may crop the cache back to any length.
        """
        counts = {seq: (length - tokens) // self.page_size for seq, length in enumerate(self._lengths)}
        if not (counts := {seq: count for seq, count in counts.items() if count > 0}):
            return
        old = upload([page for seq, count in counts.items() for page in self._pages[seq][:count]], self._device)
        sizes = list(counts.values())
        copies = [[x[old.to(x.device)].cpu().split(sizes) for x in paged_tensors(cache)] for cache in self.caches]
        swapped, updates = dict(self.swapped), {}
        for i, (seq, count) in enumerate(counts.items()):
            swapped[seq] = *swapped.get(seq, ()), Swapped(count, [[x[i] for x in layer] for layer in copies])
            updates[seq] = _RowUpdate(0, self._pages[seq][count:], self._lengths[seq] - count * self.page_size)
        self._apply(updates)
        self.swapped = swapped
        if self.num_pages > SPARSE * (len(self._ledger.holders) + self.max_seqs):
            self._shrink()

    def swap_in(self) -> None:
        """Undo every `keep_last`. The sequences then share no pages."""
        rows, total = [], 0
        for seq, length in enumerate(self._lengths):
            length += self.page_size * sum(each.pages for each in self.swapped.get(seq, ()))
            rows.append(_RowUpdate(0, list(range(total, total := total + self._pages_for(length))), length))
        caches = [resized(cache, total + self.max_seqs) for cache in self.caches]
        for layer, (new, old) in enumerate(zip(caches, self.caches, strict=True)):
            for i, (target, source) in enumerate(zip(paged_tensors(new), paged_tensors(old), strict=True)):
                runs = []
                for seq, pages in enumerate(self._pages):
                    runs += [each.layers[layer][i].to(source.device) for each in self.swapped.get(seq, ())]
                    runs.append(source[upload(pages, source.device)])
                target[:total] = torch.cat(runs)
        self._start_anew(caches, rows, total)
        self.swapped = {}

    def free(self, seq: int) -> None:
        super().free(seq)
        self.swapped = {other: pages for other, pages in self.swapped.items() if other != seq}

    def _remake_rows(self, parents: Sequence[int]) -> None:
        kept = [self._fork_of(self._row(seq)) for seq in parents]
        before = zip(self._pages, self._lengths, strict=True)
        self._make_rows(len(kept), self.max_seq_len)
        self._apply(dict(enumerate(kept)))
        for pages, length in before:
            self._free += self._ledger.release(pages, length)

    def _add_pages(self, count: int) -> None:
        total = self.num_pages + count
        for layer, cache in enumerate(self.caches):  # Only one layer at a time is in memory twice.
            self.caches[layer] = starting_with(slice(self.num_pages), cache, total)
        self._free[:0] = reversed(range(self.num_pages, total))
        self.num_pages = total

    def _shrink(self) -> None:
        """Move the used pages to the front of smaller caches, which gives the memory of a long prompt back."""
        number = {page: index for index, page in enumerate(self._ledger.holders)}
        rows = [
            _RowUpdate(0, [number[page] for page in pages], length)
            for pages, length in zip(self._pages, self._lengths, strict=True)
        ]
        total = len(number) + self.max_seqs
        caches = [starting_with(upload(list(number), cache.device), cache, total) for cache in self.caches]
        self._start_anew(caches, rows, len(number))

    def _start_anew(self, caches: list[PagedKV], rows: list[_RowUpdate], used: int) -> None:
        """Take other caches, of which the rows hold the first `used` pages."""
        self.caches = caches
        self._make_pages(caches[0].num_pages, self.page_size, self._device)
        self._make_rows(self.max_seqs, max(row.length for row in rows) + self.page_size)
        self._apply(dict(enumerate(rows)), allocated=used)


def starting_with(pages: slice | Tensor, cache: PagedKV, num_pages: int) -> PagedKV:
    """Return a cache of `num_pages` pages, of which the first are copies of these pages of `cache`."""
    new = resized(cache, num_pages)
    for target, source in zip(paged_tensors(new), paged_tensors(cache), strict=True):
        kept = source[pages]
        target[: len(kept)] = kept
    return new


def resized(cache: PagedKV, num_pages: int) -> PagedKV:
    """Return an empty cache of the same format with `num_pages` pages."""

    def zeros_like(x: Tensor) -> Tensor:
        """As in `PagedKV.allocate`, a head's tokens lie together in a page."""
        return x.new_zeros(num_pages, cache.kv_heads, cache.page_size, *x.shape[3:]).transpose(1, 2)

    names = ("k", "k_scale") if cache.is_latent else ("k", "v", "k_scale", "v_scale")
    paged: dict[str, Any] = {name: getattr(cache, name) for name in names}
    paged = {name: zeros_like(x) for name, x in paged.items() if x is not None and x.shape[:3] == cache.k.shape[:3]}
    if cache.is_latent:
        return PagedKV.latent(paged["k"], cache.v_dim, kv_scale=paged.get("k_scale", cache.k_scale))
    return dataclasses.replace(cache, **paged)
