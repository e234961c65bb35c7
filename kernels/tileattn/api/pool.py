"""Hands out the pages of every layer's cache to sequences, and keeps their block table on the device."""

import bisect
import itertools
import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tileattn.api.cache import PagedKV
from tileattn.api.page_ledger import PageLedger

MAX_TABLE_ENTRIES = 2**28  # 1 GiB


class OutOfPages(RuntimeError):
    """The pool has too few free pages. No sequence has changed."""


class Usage(NamedTuple):
    """How full a pool is. A page counts once, however many layers the pool has."""

    used_pages: int
    free_pages: int
    shared_pages: int  # held by more than one sequence
    tokens: int  # over all sequences, so a shared token counts once for each
    wasted_slots: int  # in used pages, but holding no sequence's token


class _RowUpdate(NamedTuple):
    """A sequence's next state: it keeps its first `kept_pages` pages, and `new_pages` replace the rest."""

    kept_pages: int
    new_pages: list[int]
    length: int


class PagePool:
    """Allocates the pages of a paged KV cache to sequences, with prefix sharing and copy-on-write.

    A sequence is named by its row, 0 to max_seqs - 1. An empty sequence is a padding row. A call that raises an error
    leaves every sequence as it was. Calls work both inside and outside `torch.inference_mode`, and take time in
    proportion to the tokens and pages that they change.

    Args:
        caches: One `PagedKV` for each layer, all with the same num_pages and page_size. A sequence holds the same
            page numbers in all of them.
        max_seqs: The number of sequences, which is the number of rows of the block table.
        max_seq_len: The most tokens that one sequence may hold.

    Attributes:
        block_table: (max_seqs, max_pages_per_seq) int32, the pages of each sequence, on the first cache's device.
        seq_lens: (max_seqs,) int32, the tokens in each sequence. Both tensors are updated in place and the host never
            waits for them, so a CUDA graph can hold them.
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
        """The tokens in each of the max_seqs sequences. This is the host's copy of `seq_lens`, so it costs no sync."""
        return tuple(self._lengths)

    def grow(self, counts: Mapping[int, int]) -> torch.Tensor:
        """Make room for new tokens at the end of some sequences. A shared page that they will write is copied first.

        Args:
            counts: The number of new tokens for each sequence that grows, as {sequence: count}.

        Returns:
            (sum of counts,) int64, the slot of each new token in the order of `counts`, as `append_kv` takes them.

        Raises:
            OutOfPages: The free pages do not suffice for all of `counts`. No sequence has grown.
        """
        counts = self._checked_counts(counts)
        if (needed := self._pages_needed(counts)) > len(self._free):
            raise OutOfPages(f"growing needs {needed} more pages, but {len(self._free)} of {self.num_pages} are free")

        size, free_pages = self.page_size, reversed(self._free)
        updates, slots, copies = {}, [], []
        copies_made: Counter[int] = Counter()
        for seq, count in counts.items():
            start, end = self._lengths[seq], self._lengths[seq] + count
            full_pages = start // size
            tail = self._pages[seq][full_pages:]  # the partly filled page, if there is one
            if tail and self._ledger.holders[tail[0]] - copies_made[tail[0]] > 1:
                shared, tail[0] = tail[0], next(free_pages)
                copies.append((shared, tail[0]))
                copies_made[shared] += 1
            tail += itertools.islice(free_pages, self._pages_for(end) - full_pages - len(tail))
            slots += [tail[position // size - full_pages] * size + position % size for position in range(start, end)]
            updates[seq] = _RowUpdate(full_pages, tail, end)

        device_slots = upload(slots, self._device)
        self._copy_pages(copies)  # into pages that are still free, so no sequence sees it if a later step fails
        self._apply(updates, allocated=needed)
        return device_slots

    def truncate(self, seq: int, length: int) -> None:
        """Shorten a sequence, as after rejecting draft tokens. Pages that no sequence holds any more become free.

        Args:
            seq: The sequence.
            length: How many of its first tokens to keep, from 0 to its present length.
        """
        seq = self._row(seq)
        length = _checked_int("length", length, 0, self._lengths[seq])
        self._apply({seq: _RowUpdate(self._pages_for(length), [], length)})

    def free(self, seq: int) -> None:
        """Empty a sequence, so that its row can take a new one.

        Args:
            seq: The sequence.
        """
        self.truncate(seq, 0)

    def fork(self, parent: int, child: int) -> None:
        """Give one sequence the tokens of another. They share the pages until one of them grows.

        Args:
            parent: The sequence whose tokens are shared.
            child: An empty sequence.
        """
        parent, child = self._row(parent), self._row(child)
        if self._lengths[child]:
            raise ValueError(f"child must be an empty sequence, but {child} holds {self._lengths[child]} tokens")
        self._apply({child: self._fork_of(parent)})

    def reorder(self, parents: Sequence[int]) -> None:
        """Replace all sequences at once by forks of the present ones, as a step of beam search does.

        Args:
            parents: (max_seqs,) integers. Sequence i becomes a fork of the present sequence parents[i].
        """
        if len(parents) != self.max_seqs:
            raise ValueError(f"parents must have one entry for each of {self.max_seqs} sequences, got {len(parents)}")
        moved = [(seq, parent) for seq, parent in enumerate(map(self._row, parents)) if parent != seq]
        self._apply({seq: self._fork_of(parent, self._common_pages(seq, parent)) for seq, parent in moved})

    def usage(self) -> Usage:
        """Count the pages and tokens in the pool, on the host.

        Returns:
            A named tuple of five integers: used_pages, free_pages, shared_pages (held by more than one sequence),
            tokens (summed over the sequences) and wasted_slots (slots of used pages that hold no token).
        """
        ledger = self._ledger
        return Usage(len(ledger.holders), len(self._free), ledger.shared_pages, ledger.tokens, ledger.wasted_slots)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_ledger"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._ledger = PageLedger(self.page_size)
        for pages, length in zip(self._pages, self._lengths, strict=True):
            self._ledger.hold(pages, length)

    # Pickled pools hold the attributes that these two methods set, so their names must stay.
    def _make_pages(self, num_pages: int, page_size: int, device: torch.device) -> None:
        self.num_pages, self.page_size, self._device = num_pages, page_size, device
        self._ledger = PageLedger(page_size)
        self._free = list(reversed(range(num_pages)))  # a stack: pages are allocated from its end

    def _make_rows(self, max_seqs: int, max_seq_len: int) -> None:
        max_seqs = _checked_int("max_seqs", max_seqs, 1, 2**24)
        max_seq_len = _checked_int("max_seq_len", max_seq_len, 1, 2**31 - 1)
        width = min(self._pages_for(max_seq_len), self.num_pages)
        _checked_int("the table's size, max_seqs times pages per sequence,", max_seqs * width, 0, MAX_TABLE_ENTRIES)
        block_table = torch.zeros(max_seqs, width, dtype=torch.int32, device=self._device)
        self.block_table, self.seq_lens = block_table, block_table.new_zeros(max_seqs)
        self.max_seqs, self.max_seq_len = max_seqs, max_seq_len
        self._pages: list[list[int]] = [[] for _ in range(max_seqs)]
        self._lengths = [0] * max_seqs

    def _row(self, seq: int) -> int:
        return _checked_int("a sequence", seq, 0, self.max_seqs - 1)

    def _checked_counts(self, counts: Mapping[int, int]) -> dict[int, int]:
        """Return the counts that are not zero, as Python integers."""
        if not isinstance(counts, Mapping):
            raise TypeError(f"counts must map sequences to their numbers of new tokens, got {type(counts).__name__}")
        checked = {self._row(seq): _checked_int("a count", count, 0, None) for seq, count in counts.items()}
        if len(checked) != len(counts):  # equal tensors are different keys of a dict
            raise ValueError(f"counts must name each sequence once, got {[self._row(seq) for seq in counts]}")
        for seq, count in checked.items():
            if (length := self._lengths[seq] + count) > self.max_seq_len:
                raise ValueError(f"sequence {seq} would hold {length} tokens, but max_seq_len is {self.max_seq_len}")
        return {seq: count for seq, count in checked.items() if count}

    def _pages_for(self, length: int) -> int:
        return -(-length // self.page_size)

    def _pages_needed(self, counts: Mapping[int, int]) -> int:
        added = sum(self._pages_for(self._lengths[seq] + n) - len(self._pages[seq]) for seq, n in counts.items())
        writers = Counter(
            self._pages[seq][-1] for seq, n in counts.items() if n and self._lengths[seq] % self.page_size
        )
        # A page's last holder keeps it, so it needs no copy.
        return added + sum(min(count, self._ledger.holders[page] - 1) for page, count in writers.items())

    def _common_pages(self, seq: int, other: int) -> int:
        """Return how many pages two sequences share. Only forks share, so those pages come first in both."""
        ours, theirs = self._pages[seq], self._pages[other]
        return bisect.bisect(range(min(len(ours), len(theirs))), False, key=lambda i: ours[i] != theirs[i])

    def _fork_of(self, seq: int, common_pages: int = 0) -> _RowUpdate:
        return _RowUpdate(common_pages, self._pages[seq][common_pages:], self._lengths[seq])

    def _apply(self, updates: Mapping[int, _RowUpdate], allocated: int = 0) -> None:
        """Update the device's tables, which can fail, and only then the host's. `allocated` free pages become used."""
        self._write_tables(updates)
        del self._free[len(self._free) - allocated :]
        replaced = []
        for seq, update in updates.items():
            # The pages before this one are kept, and are full before and after.
            first = min(update.kept_pages, min(self._lengths[seq], update.length) // self.page_size)
            pages, unchanged_tokens = self._pages[seq], first * self.page_size
            replaced.append((pages[first:], self._lengths[seq] - unchanged_tokens))
            pages[update.kept_pages :], self._lengths[seq] = update.new_pages, update.length
            self._ledger.hold(pages[first:], update.length - unchanged_tokens)
        for pages, tokens in replaced:  # after all the holds, or a page that only changes hands would be freed
            self._free += self._ledger.release(pages, tokens)

    # Inference mode may write to any tensor, but a tensor that was made in it may be written nowhere else.
    @torch.inference_mode()
    def _copy_pages(self, copies: list[tuple[int, int]]) -> None:
        if copies:
            pairs = upload(copies, self._device)
            for cache in self.caches:
                source, target = pairs.to(cache.device).unbind(1)
                for tensor in paged_tensors(cache):
                    tensor[target] = tensor[source]

    @torch.inference_mode()
    def _write_tables(self, updates: Mapping[int, _RowUpdate]) -> None:
        entries = [
            (seq, column, page)
            for seq, update in updates.items()
            for column, page in enumerate(update.new_pages, update.kept_pages)
        ]
        lengths = [(seq, update.length) for seq, update in updates.items()]
        if not entries and len(lengths) == 1:  # as in `truncate`, which then uploads nothing
            self.seq_lens[lengths[0][0]].fill_(lengths[0][1])
            return
        # Everything is allocated before the first write, so running out of memory changes neither table.
        rows, columns, pages = upload(entries, self._device).view(-1, 3).unbind(1)
        seqs, new_lengths = upload(lengths, self._device).view(-1, 2).unbind(1)
        pages, new_lengths = pages.int(), new_lengths.int()
        self.block_table[rows, columns] = pages
        self.seq_lens[seqs] = new_lengths


def upload(values: Sequence[object] | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy integers to the device. From pinned memory, the copy does not wait for the stream's earlier work."""
    host = torch.as_tensor(values, dtype=torch.int64, device="cpu")
    can_pin = device.type == "cuda" and not torch.compiler.is_compiling()  # Dynamo cannot trace pin_memory.
    return (host.pin_memory() if can_pin else host).to(device, non_blocking=True)


def paged_tensors(cache: PagedKV) -> list[torch.Tensor]:
    """Return the cache's tensors whose first axis is the page. 8-bit K and V come as uint8, which torch can index.

    A latent cache's V and its scale are left out, since they are K's.
    """
    kv = cache._kv
    tensors = [x for x in (kv.k_cache, kv.v_cache, kv.k_token_scales, kv.v_token_scales) if x is not None]
    return [x.view(torch.uint8) if x.itemsize == 1 else x for x in tensors]


def _checked_int(name: str, value: int, low: int, high: int | None) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    value = operator.index(value)
    if value < low or (high is not None and value > high):
        raise ValueError(f"{name} must be {f'at least {low}' if high is None else f'{low} to {high}'}, got {value}")
    return value
