import copy
import inspect
import itertools
import sys
from functools import partial

import pytest
import torch

from tileattn import OutOfPages, PagedKV, PagePool, append_kv, paged_attention
from tileattn.api.pool import Usage


def make_pool(device, pages=6, dtype=torch.float16, **limits):
    caches = [PagedKV.allocate(pages, 4, 2, 16, dtype=dtype, device=device) for _ in range(2)]
    return PagePool(caches, **{"max_seqs": 3, "max_seq_len": 20, **limits})


def state(pool):
    return pool.lengths, pool.seq_lens.tolist(), pool.block_table.tolist(), pool.usage()


def test_slots_follow_the_block_table_in_the_order_asked(device):
    pool = make_pool(device)
    assert pool.grow({2: 5, 0: 2, 1: 0}).tolist() == [0, 1, 2, 3, 4, 8, 9]
    assert pool.grow({0: 3}).tolist() == [10, 11, 12]
    assert pool.block_table[:, :2].tolist() == [[2, 3], [0, 0], [0, 1]]
    assert pool.seq_lens.tolist() == [5, 0, 5]
    assert pool.usage() == Usage(used_pages=4, free_pages=2, shared_pages=0, tokens=10, wasted_slots=6)


def test_tables_change_in_place(device):
    pool = make_pool(device)
    table, lengths = pool.block_table, pool.seq_lens
    pool.grow({0: 9})
    pool.fork(0, 1)
    pool.truncate(1, 6)
    pool.reorder([1, 0, 0])
    pool.free(2)
    assert lengths.tolist() == [6, 9, 0] and table[1, :3].tolist() == [0, 1, 2]


CACHES = {
    **{name: partial(PagedKV.allocate, 6, 4, 1, 32, dtype=name) for name in ("fp16", "int8", "fp8", "int4")},
    "narrow int4 V": partial(PagedKV.allocate, 6, 4, 1, 32, dtype="fp16", v_dtype="int4", v_dim=16),
    "latent": partial(PagedKV.allocate_latent, 6, 4, 32, 16, dtype="int8"),
}


@pytest.mark.parametrize("allocate", CACHES.values(), ids=CACHES)
def test_a_fork_shares_pages_until_one_side_writes(device, allocate):
    pool = PagePool([allocate(device=device) for _ in range(2)], max_seqs=3, max_seq_len=20)
    q, k, v = torch.randn(3, 7, 1, 32, dtype=torch.float16, device=device)

    def append(cache, tokens, slots):
        append_kv(cache, k[tokens], None if cache.is_latent else v[tokens, :, : cache.v_dim], slots)

    slots = pool.grow({0: 6})
    for cache in pool.caches:
        append(cache, slice(6), slots)
    pool.fork(0, 1)
    assert pool.usage() == Usage(used_pages=2, free_pages=4, shared_pages=2, tokens=12, wasted_slots=2)

    slots = pool.grow({0: 1, 1: 1})
    assert pool.usage() == Usage(used_pages=3, free_pages=3, shared_pages=1, tokens=14, wasted_slots=2)
    for cache in pool.caches:
        append(cache, [6, 6], slots)
        out = paged_attention(q[[6, 6, 6], None], cache, pool.block_table, pool.seq_lens, scale=0.2)
        assert out[0].any() and torch.equal(out[0], out[1]) and not out[2].any()


@pytest.mark.parametrize("v_shape", [(), (1,), (1, 1, 1), (1, 1, 1, 1), (2,), (6, 4, 2)], ids=str)
def test_copy_on_write_copies_per_token_scales_and_leaves_fixed_ones(device, v_shape):
    k, v = torch.randint(-127, 127, (2, 6, 4, 2, 16), dtype=torch.int8, device=device)
    k_scale, v_scale = torch.rand(1, 1, 1, device=device), torch.rand(v_shape, device=device)
    expected = [tensor.clone() for tensor in (k, v, k_scale, v_scale)]
    pool = PagePool([PagedKV(k, v, k_scale=k_scale, v_scale=v_scale)], max_seqs=2, max_seq_len=8)
    pool.grow({0: 6})
    pool.fork(0, 1)
    assert pool.grow({1: 1}).tolist() == [10]
    for tensor, wanted in zip((k, v, k_scale, v_scale), expected, strict=True):
        if wanted.shape[:1] == (6,):
            wanted[2] = wanted[1]
        assert torch.equal(tensor, wanted)


OPERATIONS = {
    "grow": lambda pool: pool.grow({1: 4, 2: 1}),
    "truncate": lambda pool: pool.truncate(0, 2),
    "free": lambda pool: pool.free(1),
    "fork": lambda pool: pool.fork(1, 2),
    "reorder": lambda pool: pool.reorder([2, 0, 0]),
}


def forked_pool(device):
    pool = make_pool(device, dtype=torch.int8)
    pool.grow({0: 6})
    pool.fork(0, 1)
    for cache in pool.caches:
        cache.k[1], cache.v_scale[1] = 7, 0.5
    return pool


def contents(pool):
    return state(pool), [(cache.k.tolist(), cache.v_scale.tolist()) for cache in pool.caches]


@pytest.mark.parametrize("made_in_inference_mode", [False, True])
@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_every_operation_works_in_the_other_mode(device, operation, made_in_inference_mode):
    operation(expected := forked_pool(device))
    with torch.inference_mode(made_in_inference_mode):
        pool = forked_pool(device)
    with torch.inference_mode(not made_in_inference_mode):
        slots = operation(pool)
    assert contents(pool) == contents(expected)
    assert slots is None or slots.is_inference() != made_in_inference_mode


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_running_out_of_device_memory_at_any_step_changes_nothing(device, monkeypatch, operation):
    module = sys.modules[PagePool.__module__]
    start = forked_pool(device)
    operation(expected := copy.deepcopy(start))
    for failing_step in itertools.count():
        pool, steps = copy.deepcopy(start), itertools.count()

        def or_fail(function, steps=steps, failing_step=failing_step):
            def step(*arguments):
                if next(steps) == failing_step:
                    raise torch.OutOfMemoryError
                return function(*arguments)

            return step

        with monkeypatch.context() as patch:
            for name in "upload", "paged_tensors":
                patch.setattr(module, name, or_fail(getattr(module, name)))
            try:
                operation(pool)
                break
            except torch.OutOfMemoryError:
                assert state(pool) == state(start)
        operation(pool)
        assert contents(pool) == contents(expected)
    assert failing_step > 0 or operation in (OPERATIONS["truncate"], OPERATIONS["free"])  # which allocate nothing


def test_every_argument_is_documented():
    methods = [member for name, member in inspect.getmembers(PagePool, inspect.isfunction) if name[0] != "_"]
    for documented in PagePool, *methods:
        for argument in inspect.signature(documented).parameters.keys() - {"self"}:
            assert f"\n    {argument}: " in inspect.getdoc(documented), documented


def test_running_out_changes_nothing(device):
    pool = make_pool(device)
    pool.grow({0: 14})
    pool.fork(0, 1)
    before = state(pool)
    with pytest.raises(OutOfPages, match="needs 3 more pages, but 2 of 6 are free"):
        pool.grow({1: 1, 2: 8})
    assert state(pool) == before
    pool.grow({0: 1, 1: 1, 2: 4})  # of two writers to a shared page only one needs a copy
    assert pool.usage().free_pages == 0


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda pool: pool.grow({1: 1, 3: 1}), ValueError, "a sequence must be 0 to 2, got 3"),
        (lambda pool: pool.grow({1: 1, 0: -1}), ValueError, "a count must be at least 0, got -1"),
        (lambda pool: pool.grow({1: 1.0}), TypeError, "a count must be an integer"),
        (lambda pool: pool.grow({torch.tensor(1): 1, 1: 2}), ValueError, "each sequence once"),
        (lambda pool: pool.grow([1, 1]), TypeError, "counts must map sequences"),
        (lambda pool: pool.grow({1: 1, 0: 10**15}), ValueError, "max_seq_len is 20"),
        (lambda pool: pool.truncate(0, 6), ValueError, "length must be 0 to 5, got 6"),
        (lambda pool: pool.free(-1), ValueError, "a sequence must be 0 to 2, got -1"),
        (lambda pool: pool.fork(1, 0), ValueError, "child must be an empty sequence"),
        (lambda pool: pool.reorder([0, 0]), ValueError, "one entry for each of 3 sequences, got 2"),
        (lambda pool: pool.reorder([1, 0, 7]), ValueError, "got 7"),
    ],
)
def test_bad_calls_are_named_and_change_nothing(device, call, error, message):
    pool = make_pool(device)
    pool.grow({0: 5})
    before = state(pool)
    with pytest.raises(error, match=message):
        call(pool)
    assert state(pool) == before


def test_bad_pools_are_refused(device):
    caches = make_pool(device).caches
    for unfit in [], caches + make_pool(device, pages=7).caches:
        with pytest.raises(ValueError, match="one or more PagedKV of one"):
            PagePool(unfit, max_seqs=1, max_seq_len=1)
    with pytest.raises(ValueError, match="max_seqs must be 1 to"):
        make_pool(device, max_seqs=10**12)
    with pytest.raises(ValueError, match="the table's size"):
        make_pool(device, pages=64, max_seqs=2**24, max_seq_len=10**6)
