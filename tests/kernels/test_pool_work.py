"""A pool's operations do as much work in a large pool as in a small one, if they change as many pages."""

import sys
import tracemalloc

import pytest
import torch

from tileattn import PagedKV, PagePool

PAGE_SIZE, BEAMS = 4, 4


def beams_on_a_prompt(prompt_pages, rows):
    """The first rows share a prompt, and each has a page of its own after it."""
    cache = PagedKV.allocate(prompt_pages + 16, PAGE_SIZE, 1, 16, dtype=torch.float16, device="cpu")
    pool = PagePool([cache], max_seqs=rows, max_seq_len=(prompt_pages + 4) * PAGE_SIZE)
    pool.grow({0: prompt_pages * PAGE_SIZE})
    for beam in range(1, BEAMS):
        pool.fork(0, beam)
    pool.grow(dict.fromkeys(range(BEAMS), 3))
    return pool


def work_of(operation, pool):
    """Return the lines of Python that it runs, and the most bytes that it holds, in which a copied list would show."""
    lines, previous = 0, sys.gettrace()

    def count(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return count

    tracemalloc.start()
    sys.settrace(count)
    try:
        operation(pool)
        return lines, tracemalloc.get_traced_memory()[1]
    finally:
        sys.settrace(previous)
        tracemalloc.stop()


def beam_step(pool):
    pool.reorder([1, 0, 0, 2])
    pool.grow(dict.fromkeys(range(BEAMS), 2))


@pytest.mark.parametrize(
    ("operation", "rows"),
    [
        (lambda pool: pool.truncate(1, pool._lengths[1] - 5), 1000),
        (lambda pool: pool.grow({2: 6}), 1000),
        (PagePool.usage, 1000),
        (beam_step, BEAMS),
    ],
    ids=["truncate", "grow", "usage", "beam step"],
)
def test_work_does_not_follow_the_size_of_the_pool(operation, rows):
    operation(beams_on_a_prompt(4, BEAMS))  # A first call also fills Python's caches.
    small_lines, small_bytes = work_of(operation, beams_on_a_prompt(4, BEAMS))
    large_lines, large_bytes = work_of(operation, beams_on_a_prompt(2048, rows))
    assert large_lines <= small_lines + 40  # the steps of four binary searches
    assert large_bytes < small_bytes + 4096  # a list of the prompt's pages has 16 KiB
