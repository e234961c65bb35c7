"""Counts the holders of each page of a pool, and keeps the pool's totals up to date as they change."""

from collections.abc import Sequence


class PageLedger:
    """A run of pages comes with the number of tokens in it, so that its last page may be partly filled."""

    def __init__(self, page_size: int) -> None:
        self.page_size = page_size
        self.holders: dict[int, int] = {}  # of each used page
        self.shared_pages = self.tokens = self.wasted_slots = 0
        self._part_fills: dict[int, dict[int, int]] = {}  # by page: how many holders end in it with so many tokens

    def hold(self, pages: Sequence[int], tokens: int) -> None:
        self._count(pages, tokens, 1)

    def release(self, pages: Sequence[int], tokens: int) -> list[int]:
        """Return the pages that now have no holder."""
        self._count(pages, tokens, -1)
        return [page for page in pages if page not in self.holders]

    def _count(self, pages: Sequence[int], tokens: int, change: int) -> None:
        self.tokens += change * tokens
        for page in pages:
            self.wasted_slots -= self._wasted_in(page)
            before = self.holders.get(page, 0)
            self.shared_pages += (before + change > 1) - (before > 1)
            _add(self.holders, page, change)
            if tokens < self.page_size:
                _add(self._part_fills.setdefault(page, {}), tokens, change)
                if not self._part_fills[page]:
                    del self._part_fills[page]
            self.wasted_slots += self._wasted_in(page)
            tokens -= self.page_size

    def _wasted_in(self, page: int) -> int:
        fills = self._part_fills.get(page)
        return self.page_size - max(fills) if fills and sum(fills.values()) == self.holders[page] else 0


def _add(counts: dict[int, int], key: int, change: int) -> None:
    counts[key] = counts.get(key, 0) + change
    if not counts[key]:
        del counts[key]
