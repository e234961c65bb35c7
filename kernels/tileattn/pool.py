"""Hands out the pages of every layer's cache to sequences, and keeps their block table on the device."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

if TYPE_CHECKING:
    from tileattn import PagedKV

MAX_TABLE_ENTRIES = 2**28  # 1 GiB


class OutOfPages(RuntimeError):
    """The pool has too few free pages. No sequence has changed."""


class Usage(NamedTuple):
    used_pages: int
    free_pages: int
    shared_pages: int  # held by more than one sequence
    tokens: int  # over all sequences, so a shared token counts once for each
    wasted_slots: int  # in used pages, but holding no sequence's token


class PagePool:
    """Sequences are the rows 0 to max_seqs - 1 of `block_table` and `seq_lens`; an empty one is a padding row.

    Both tensors are updated in place and never waited for, so a CUDA graph can hold them.
    """

    def __init__(self, caches: Iterable[PagedKV], *, max_seqs: int, max_seq_len: int) -> None:
        self.caches = list(caches)
        sizes = {(cache.num_pages, cache.page_size) for cache in self.caches}
        if len(sizes) != 1:
            raise ValueError(f"caches must be one or more PagedKV of one (num_pages, page_size), got {sorted(sizes)}")
        self._make_pages(*sizes.pop(), self.caches[0].device)
        self._make_rows(max_seqs, max_seq_len)

    @property
    def lengths(self) -> tuple[int, ...]:
        """The host's copy of `seq_lens`."""
        return tuple(self._lengths)

    def grow(self, counts: Mapping[int, int]) -> torch.Tensor:
        """Lengthen each sequence by its count, all or none, and return the new tokens' slots in that order."""
        if not isinstance(counts, Mapping):
            raise TypeError(f"counts must map sequences to their numbers of new tokens, got {type(counts).__name__}")
        counts = {self._row(seq): _within("a count", count, 0, None) for seq, count in counts.items()}
        counts = {seq: count for seq, count in counts.items() if count}
        for seq, count in counts.items():
            if (length := self._lengths[seq] + count) > self.max_seq_len:
                raise ValueError(f"sequence {seq} would hold {length} tokens, but max_seq_len is {self.max_seq_len}")
        if (needed := self._pages_needed(counts)) > len(self._free):
            raise OutOfPages(f"growing needs {needed} more pages, but {len(self._free)} of {self.num_pages} are free")

        size, slots, copies, changed = self.page_size, [], [], {}
        for seq, count in counts.items():
            pages, start = self._pages[seq], self._lengths[seq]
            if start % size and self._holders[pages[-1]] > 1:
                shared = pages.pop()
                self._release([shared])
                pages.append(self._take())
                copies.append((shared, pages[-1]))
            self._lengths[seq] = end = start + count
            pages += [self._take() for _ in range(self._pages_for(end) - len(pages))]
            slots += [pages[position // size] * size + position % size for position in range(start, end)]
            changed[seq] = start // size
        self._copy_pages(copies)
        self._publish(changed)
        return upload(slots, self._device)

    def truncate(self, seq: int, length: int) -> None:
        """Keep the first `length` tokens, as after rejecting a draft."""
        seq = self._row(seq)
        self._lengths[seq] = _within("length", length, 0, self._lengths[seq])
        kept = self._pages_for(self._lengths[seq])
        self._release(self._pages[seq][kept:])
        del self._pages[seq][kept:]
        self._publish({})

    def free(self, seq: int) -> None:
        self.truncate(seq, 0)

    def fork(self, parent: int, child: int) -> None:
        """Give the empty sequence `child` the tokens of `parent`. Pages are shared until one of them writes."""
        parents = list(range(self.max_seqs))
        parents[self._row(child)] = self._row(parent)
        if self._lengths[child]:
            raise ValueError(f"child must be an empty sequence, but {child} holds {self._lengths[child]} tokens")
        self.reorder(parents)

    def reorder(self, parents: Sequence[int]) -> None:
        """Make every sequence i a fork of sequence parents[i] at once, as beam search does."""
        if len(parents) != self.max_seqs:
            raise ValueError(f"parents must have one entry for each of {self.max_seqs} sequences, got {len(parents)}")
        rows = map(self._row, parents)
        moved = {seq: (self._pages[row].copy(), self._lengths[row]) for seq, row in enumerate(rows) if row != seq}
        for pages, _ in moved.values():
            self._holders.update(pages)
        for seq, (pages, length) in moved.items():
            self._release(self._pages[seq])
            self._pages[seq], self._lengths[seq] = pages, length
        self._publish(dict.fromkeys(moved, 0))

    def usage(self) -> Usage:
        filled: Counter[int] = Counter()
        for pages, length in zip(self._pages, self._lengths, strict=True):
            for column, page in enumerate(pages):
                filled[page] = max(filled[page], min(length - column * self.page_size, self.page_size))
        shared = sum(holders > 1 for holders in self._holders.values())
        wasted = len(filled) * self.page_size - filled.total()
        return Usage(len(filled), len(self._free), shared, sum(self._lengths), wasted)

    def _make_pages(self, num_pages: int, page_size: int, device: torch.device) -> None:
        self.num_pages, self.page_size, self._device = num_pages, page_size, device
        self._holders: Counter[int] = Counter()  # of each used page
        self._free = list(reversed(range(num_pages)))

    def _make_rows(self, max_seqs: int, max_seq_len: int) -> None:
        self.max_seqs = _within("max_seqs", max_seqs, 1, 2**24)
        self.max_seq_len = _within("max_seq_len", max_seq_len, 1, 2**31 - 1)
        width = min(self._pages_for(self.max_seq_len), self.num_pages)
        _within("the table's size, max_seqs times pages a sequence,", self.max_seqs * width, 0, MAX_TABLE_ENTRIES)
        self.block_table = torch.zeros(self.max_seqs, width, dtype=torch.int32, device=self._device)
        self.seq_lens = self.block_table.new_zeros(self.max_seqs)
        self._pages: list[list[int]] = [[] for _ in range(self.max_seqs)]
        self._lengths = [0] * self.max_seqs

    def _row(self, seq: int) -> int:
        return _within("a sequence", seq, 0, self.max_seqs - 1)

    def _pages_for(self, length: int) -> int:
        return -(-length // self.page_size)

    def _pages_needed(self, counts: Mapping[int, int]) -> int:
        fresh = sum(self._pages_for(self._lengths[seq] + n) - len(self._pages[seq]) for seq, n in counts.items())
        writers = Counter(
            self._pages[seq][-1] for seq, n in counts.items() if n and self._lengths[seq] % self.page_size
        )
        # A page's last holder keeps it, so it needs no copy.
        return fresh + sum(min(count, self._holders[page] - 1) for page, count in writers.items())

    def _take(self) -> int:
        page = self._free.pop()
        self._holders[page] = 1
        return page

    def _release(self, pages: list[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                self._free.append(page)

    def _copy_pages(self, copies: list[tuple[int, int]]) -> None:
        if copies:
            pairs = upload(copies, self._device)
            for cache in self.caches:
                source, target = pairs.to(cache.device).unbind(1)
                for tensor in paged_tensors(cache):
                    tensor[target] = tensor[source]

    def _publish(self, changed: Mapping[int, int]) -> None:
        """Send the lengths, and each changed sequence's pages from the given column on."""
        entries = [
            (seq, column, page)
            for seq, first in changed.items()
            for column, page in enumerate(self._pages[seq][first:], first)
        ]
        if entries:
            rows, columns, pages = upload(entries, self._device).unbind(1)
            self.block_table[rows, columns] = pages.int()
        self.seq_lens.copy_(upload(self._lengths, self._device))


def upload(values: Sequence[object] | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Integers to the device. From pinned memory, the copy does not wait for the stream's earlier work."""
    host = torch.as_tensor(values, dtype=torch.int64, device="cpu")
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)


def paged_tensors(cache: PagedKV) -> list[torch.Tensor]:
    """All that a cache holds by page. K and V come as bytes, since torch cannot index every 8-bit type."""
    scales = [scale for scale in (cache.k_scale, cache.v_scale) if scale is not None and scale.ndim == 3]
    return [tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor for tensor in (cache.k, cache.v)] + scales


def _within(name: str, value: int, low: int, high: int | None) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    value = operator.index(value)
    if value < low or (high is not None and value > high):
        raise ValueError(f"{name} must be {f'at least {low}' if high is None else f'{low} to {high}'}, got {value}")
    return value
