"""Public calls on meta tensors that between them reach every kernel, option, type and kind of cache.

Worker processes import this module: compiling needs a process that does not interpret.
"""

import os
import random
from unittest import mock

import pytest
import torch
import triton

import tileattn
from tileattn import runtime
from tileattn.planning import tables
from tileattn.planning.buckets import bucket_of
from tileattn.runtime import gpu
from tileattn.runtime.executors import Meta
from tileattn_bench.inspect.compiler import TargetOnlyDriver, examine

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def indices(*shape):
    return meta(*shape, dtype=torch.int32)


def cache(dtype, dim=128, page_size=16, kv_heads=8, **form):
    return tileattn.PagedKV.allocate(4096, page_size, kv_heads, dim, dtype=dtype, device="meta", **form)


def every_option(heads):
    per_head = {name: meta(heads, dtype=FP32) for name in ("alibi_slopes", "sinks")}
    return {"window": (255, 0), "softcap": 30.0, "return_lse": True, **per_head}


def train(attend, q, k, v, *args, **options):
    results = attend(*(x.requires_grad_() for x in (q, k, v)), *args, **options)
    sum(x.sum() for x in (results if isinstance(results, tuple) else [results])).backward()


def varlen_training(dim, **options):
    q, k, v = (meta(9000, heads, dim) for heads in (32, 8, 8))
    train(tileattn.varlen_attention, q, k, v, indices(5), indices(5), 4096, 4096, causal=True, **options)


def varlen_training_with_every_option():
    q, k, v = (meta(9000, heads, 96, dtype=FP16) for heads in (28, 4, 4))
    options = every_option(28) | {"sinks": meta(28, dtype=FP32).requires_grad_()}
    train(tileattn.varlen_attention, q, k, v, indices(5), indices(5), 4096, 4096, causal=True, **options)


def training_with_a_mask_a_learned_bias_and_dropout():
    options = {"mask": meta(2, 1, 4096, 4096, dtype=torch.bool), "bias": meta(8, 4096, 4096).requires_grad_()}
    train(tileattn.attention, *(meta(2, 4096, 8, 128) for _ in "qkv"), **options, dropout=0.1)


def fp32_training_at_the_largest_dim():
    train(tileattn.attention, *(meta(1, 2048, 4, 512, dtype=FP32) for _ in "qkv"))


def prefill_on_rows_that_tma_cannot_describe():
    tileattn.attention(*(meta(1, 4096, 8, 129)[..., 1:] for _ in "qkv"), causal=True)


def e5m2_step_with_rope_and_every_option():
    k, v = meta(4096, 4, 24, 160, dtype=torch.float8_e5m2).transpose(1, 2).chunk(2, -1)  # vLLM's layout
    scales = {"k_scale": meta(4, dtype=FP32), "v_scale": meta(1, dtype=FP32)}
    pages = tileattn.PagedKV(k, v, **scales, rotate=True, k_offset=meta(4, 80, dtype=FP32))
    rope = tileattn.Rope(meta(8192, 32, dtype=FP32), meta(8192, 32, dtype=FP32), True, indices(8, 2))
    q, k, v = (meta(8, 2, heads, 80, dtype=FP16) for heads in (28, 4, 4))
    table, lengths = indices(8, 342).long(), indices(8).long()
    tileattn.decode_step(q, k, v, pages, table, lengths, rope=rope, num_splits=4, **every_option(28))


def fp32_step_at_the_largest_dim():
    q, k, v = (meta(8, 1, heads, 512, dtype=FP32) for heads in (32, 8, 8))
    rope = tileattn.Rope(meta(8192, 128, dtype=FP32), meta(8192, 128, dtype=FP32))
    tileattn.decode_step(q, k, v, cache(FP32, 512, page_size=1), indices(8, 512), indices(8), rope=rope)


def ragged_batch_on_rotated_int8_with_every_option():
    pages = cache(torch.int8, 256, rotate=True, k_offset=meta(8, 256, dtype=FP32))
    ragged = {"cu_seqlens_q": indices(9), "max_seqlen_q": 2048}
    tileattn.paged_attention(meta(4000, 32, 256), pages, indices(8, 512), indices(8), **ragged, **every_option(32))


def chunked_prefill_through_an_int64_table():
    table, lengths = indices(2, 342).long(), indices(2).long()
    tileattn.paged_attention(meta(2, 2048, 32, 128), cache(BF16, page_size=24), table, lengths, **every_option(32))


def one_query_on_dense_keys():
    tileattn.attention(meta(1, 1, 32, 128), meta(1, 8192, 8, 128), meta(1, 8192, 8, 128))


def batch_invariant_speculative_decode_on_e4m3():
    pages = cache(torch.float8_e4m3fn, page_size=256)
    tileattn.paged_attention(meta(8, 4, 32, 128), pages, indices(8, 32), indices(8), batch_invariant=True)


def append_and_merge():
    for dtype in (BF16, torch.float8_e4m3fn, torch.int8):
        tileattn.append_kv(cache(dtype), meta(100, 8, 128), meta(100, 8, 128), indices(100))
    tileattn.merge_states(meta(4, 8, 1, 32, 128), meta(4, 8, 1, 32, dtype=FP32))


COVERAGE = [
    varlen_training_with_every_option,
    training_with_a_mask_a_learned_bias_and_dropout,
    fp32_training_at_the_largest_dim,
    prefill_on_rows_that_tma_cannot_describe,
    e5m2_step_with_rope_and_every_option,
    fp32_step_at_the_largest_dim,
    ragged_batch_on_rotated_int8_with_every_option,
    chunked_prefill_through_an_int64_table,
    one_query_on_dense_keys,
    batch_invariant_speculative_decode_on_e4m3,
    append_and_merge,
]


def decode_with_tables_1_to_100_wide():
    pages, (q, k, v) = cache(torch.int8), (meta(8, 1, heads, 128) for heads in (32, 8, 8))
    for width in range(1, 101):
        tileattn.decode_step(q, k, v, pages, indices(8, width), indices(8), max_seqlen_k=16 * width)


def decode_with_batches_of_1_to_100():
    pages = cache(BF16)
    for batch in range(1, 101):
        tileattn.paged_attention(meta(batch, 1, 32, 128), pages, indices(batch, 64), indices(batch))


def training_at_lengths_1_to_1000():
    for length in (*range(1, 70), *range(70, 1001, 31), 128, 256, 512):
        train(tileattn.attention, *(meta(2, length, heads, 128) for heads in (32, 8, 8)), causal=True)


def masked_training_at_lengths_1_to_1000():
    for length in (*range(1, 70), *range(70, 1001, 31), 128, 256, 512):
        options = {"mask": meta(2, 1, length, length, dtype=torch.bool), "bias": meta(8, length, length)}
        train(tileattn.attention, *(meta(2, length, 8, 128) for _ in "qkv"), **options)


def chunked_prefill_at_lengths_1_to_1000():
    pages = cache(BF16)
    for length in (*range(1, 70), *range(70, 1001, 31), 128, 256, 512):
        tileattn.paged_attention(meta(1, length, 32, 128), pages, indices(1, triton.cdiv(length, 16)), indices(1))


def serving_mixed_batches():
    """A server's steps: some sequences decode, some verify a draft, and now and then prompts arrive."""
    pages, draw = cache(torch.int8), random.Random(0)
    for _ in range(300):
        q_lens = [draw.choice([1, 1, 1, 1, 2, 5]) if draw.random() < 0.5 else 1 for _ in range(draw.randint(1, 100))]
        q_lens = q_lens if draw.random() < 0.7 else [1] * len(q_lens)
        q_lens += [draw.randint(2, 2 ** draw.randint(2, 11)) for _ in range(draw.choice([0, 0, 1, 3]))]
        batch, tokens, longest = len(q_lens), sum(q_lens), max(q_lens) + draw.randint(0, 2 ** draw.randint(4, 15))
        tileattn.append_kv(pages, meta(tokens, 8, 128), meta(tokens, 8, 128), indices(tokens))
        paging = indices(batch, triton.cdiv(longest, 16)), indices(batch)
        ragged = {"cu_seqlens_q": indices(batch + 1), "max_seqlen_q": max(q_lens), "max_seqlen_k": longest}
        tileattn.paged_attention(meta(tokens, 32, 128), pages, *paging, **ragged)


def plain_step(dtype):
    tileattn.paged_attention(meta(32, 1, 32, 128), cache(dtype), indices(32, 512), indices(32))


def masked_step(dtype, static_length=None):
    """A step of transformers, on a PagedCache or on a StaticCache of this length."""
    k_len, pages, table = 8192, cache(dtype), indices(32, 512)
    if static_length:
        k, v = (meta(32, 8, static_length, 128, dtype=dtype).transpose(1, 2) for _ in range(2))
        k_len, pages, table = static_length, tileattn.PagedKV(k, v), indices(32, 1)
    from tileattn.hf.one_query import key_bias  # Only this call needs transformers.

    mod = {"score_mod": key_bias, "mod_args": (meta(32, 1, 1, k_len, dtype=FP32), k_len)}
    tileattn.paged_attention(meta(32, 1, 32, 128), pages, table, indices(32), **mod)


def launches_of(call, arch):
    with gpu.assume(gpu.ARCHITECTURES[arch]), runtime.record() as launches:
        call()
    return launches


def compile_call(job):
    call, arch = job
    return [examine(launch, gpu.ARCHITECTURES[arch]) for launch in launches_of(call, arch)]


def count_compilations(call):
    """For each kernel, how many keys Triton would compile it under. Its hook stops it from doing so."""
    keys = {}

    def note(key, fn, **_):
        keys.setdefault(fn.name.rpartition(".")[2], set()).add(key)
        return True

    triton.runtime.driver.set_active(TargetOnlyDriver(90))
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = note
        for launch in launches_of(call, 90):
            launch.kernel.device_caches.clear()  # the hook does not see what an earlier test has compiled
            launch.compile()
    return {name: len(found) for name, found in keys.items()}


def choose_with_a_config_that_does_not_fit(table):
    """As a tuned entry and then as an argument. Meta tensors skip the check of the fit, so it is switched back on."""
    card, (q, k) = gpu.ARCHITECTURES[89], (meta(1, 512, heads, 128) for heads in (4, 1))
    large = tileattn.PrefillConfig(block_m=16, block_n=64, num_stages=8)
    (launch,) = launches_of(lambda: tileattn.attention(q, k, k), 89)
    tables.update_table(table, card.name, {bucket_of(launch.choice.kernel, launch.choice.problem): large})
    triton.runtime.driver.set_active(TargetOnlyDriver(89))
    with mock.patch.dict(os.environ, TILEATTN_TUNED=str(table)), mock.patch.object(Meta, "compiles", True):
        with pytest.warns(UserWarning) as warned:
            (launch,) = launches_of(lambda: tileattn.attention(q, k, k), 89)
        with pytest.raises(ValueError) as raised:
            launches_of(lambda: tileattn.attention(q, k, k, config=large), 89)
    return launch.choice.source, str(warned[0].message), str(raised.value)
