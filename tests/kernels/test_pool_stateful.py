"""Drives the page pool against a plain model of it: a list of tokens for each sequence."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from tileattn import OutOfPages, PagedKV, PagePool
from tileattn_ref.cache import slots_of

SEQS, MAX_LEN = 4, 14
rows = st.integers(0, SEQS - 1)


class PoolMachine(RuleBasedStateMachine):
    """Every token is a different number, written to the caches and read back through the block table."""

    def __init__(self, device):
        super().__init__()
        self.device, self.counter = device, 0
        self.tokens = [[] for _ in range(SEQS)]
        self.pages = [[] for _ in range(SEQS)]  # names, which unlike page numbers are never used again

    @initialize(pages=st.integers(1, 12), size=st.integers(1, 5))
    def make(self, pages, size):
        self.num_pages, self.size = pages, size
        caches = [
            PagedKV.allocate(pages, size, 1, 16, dtype=dtype, device=self.device)
            for dtype in (torch.float32, torch.int8)
        ]
        self.pool = PagePool(caches, max_seqs=SEQS, max_seq_len=MAX_LEN)
        self.tables = self.pool.block_table, self.pool.seq_lens  # as a CUDA graph would hold them
        wide, narrow = caches
        self.planes = [wide.k[..., 0, 0], wide.v[..., 0, 15], narrow.k_scale[..., 0], narrow.v_scale[..., 0]]

    @rule(counts=st.dictionaries(rows, st.integers(0, 6)))
    def grow(self, counts):
        pages = [names.copy() for names in self.pages]
        for seq, count in counts.items():
            for position in range(len(self.tokens[seq]), len(self.tokens[seq]) + count):
                if position % self.size == 0:
                    pages[seq].append(object())
                elif sum(pages[seq][-1] in names for names in pages) > 1:
                    pages[seq][-1] = object()
        too_long = any(len(self.tokens[seq]) + count > MAX_LEN for seq, count in counts.items())
        if too_long or len(set().union(*pages)) > self.num_pages:
            with pytest.raises(ValueError if too_long else OutOfPages):
                self.pool.grow(counts)
            return
        slots, self.pages, first = self.pool.grow(counts), pages, self.counter
        for seq, count in counts.items():
            self.tokens[seq] += range(self.counter, self.counter + count)
            self.counter += count
        for plane in self.planes:
            plane[slots // self.size, slots % self.size] = torch.arange(first, self.counter).to(plane)

    @rule(seq=rows, length=st.integers(0, MAX_LEN))
    def truncate(self, seq, length):
        length = min(length, len(self.tokens[seq]))
        self.pool.truncate(seq, length)
        del self.tokens[seq][length:], self.pages[seq][-(-length // self.size) :]

    @rule(seq=rows)
    def free(self, seq):
        self.pool.free(seq)
        self.tokens[seq], self.pages[seq] = [], []

    @rule(parent=rows, child=rows)
    def fork(self, parent, child):
        if self.tokens[child]:
            with pytest.raises(ValueError):
                self.pool.fork(parent, child)
            return
        self.pool.fork(parent, child)
        self.tokens[child], self.pages[child] = self.tokens[parent].copy(), self.pages[parent].copy()

    @rule(parents=st.lists(rows, min_size=SEQS, max_size=SEQS))
    def reorder(self, parents):
        self.pool.reorder(parents)
        self.tokens, self.pages = ([held[seq].copy() for seq in parents] for held in (self.tokens, self.pages))

    @invariant()
    def every_sequence_reads_back(self):
        table, lengths = self.tables
        assert lengths.tolist() == list(self.pool.lengths) == list(map(len, self.tokens))
        for pages, tokens in zip(table, self.tokens, strict=True):
            slots = slots_of(pages, torch.arange(len(tokens), device=self.device), self.size)
            assert all(plane.flatten()[slots].tolist() == tokens for plane in self.planes)

    @invariant()
    def usage_is_exact(self):
        names = [name for held in self.pages for name in held]
        used, shared = set(names), {name for name in names if names.count(name) > 1}
        filled = {
            (held[position // self.size], position % self.size)
            for held, tokens in zip(self.pages, self.tokens, strict=True)
            for position in range(len(tokens))
        }
        tokens, wasted = sum(map(len, self.tokens)), len(used) * self.size - len(filled)
        assert self.pool.usage() == (len(used), self.num_pages - len(used), len(shared), tokens, wasted)


def test_pool_against_a_plain_model(device):
    examples = int(os.environ.get("TILEATTN_EXAMPLES", 60))
    plan = settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    run_state_machine_as_test(lambda: PoolMachine(device), settings=plan)
