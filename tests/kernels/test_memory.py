"""Peak memory, measured: the reference's grows with the scores or the gathered cache, and the kernels' does not."""

import pytest
import torch

import tileattn
import tileattn_ref
from support.case import E4M3, INT4, INT8, Case, each
from support.judge import build
from tileattn_bench.peak_memory import peak_bytes

ROUNDING = 4096  # CUDA's allocator hands out multiples of 512 bytes


def peaks(case, device):
    call = build(case, device)
    return peak_bytes(call.kernel, device), peak_bytes(call.reference, device), call


@pytest.mark.parametrize("function", ["dense", "varlen"])
@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.as_configured
def test_training_is_linear_in_the_length(device, function, backward):
    cases = (Case(function, ((n, n),), heads=1, kv_heads=1, dim=16, backward=backward) for n in (192, 384))
    (short, short_naive, _), (long, long_naive, call) = (peaks(case, device) for case in cases)
    assert long_naive > 3.5 * short_naive
    assert long <= 2 * short + ROUNDING
    results = call.q.nbytes + 4 * call.q[..., 0].numel()  # the output and the LSE
    # Backward adds three gradients, and the test's own random upstream gradient in fp32 and fp16.
    assert results <= long <= (6 * results if backward else results) + ROUNDING


@each(
    "case",
    {
        "decode": Case("paged", ((1, 0),)),
        "fp8_step": Case("step", ((1, 0),), kv_dtype=E4M3),
        "int8_rotated_step": Case("step", ((1, 0),), kv_dtype=INT8, rotate=True, k_offset=1, rotary_dim=32),
        "int4_step": Case("step", ((1, 0),), kv_dtype=INT4),
        "latent": Case("paged", ((1, 0),), latent=True, dim=48, v_dim=32),
        "int8_prefill": Case("paged", ((64, 0),), kv_dtype=INT8, config=tileattn.PrefillConfig(block_n=128)),
    },
)
def test_paged_attention_does_not_grow_with_the_context(device, case):
    cases = (case.but(lengths=((case.lengths[0][0], keys),), heads=1, kv_heads=1) for keys in (512, 1024))
    (short, short_naive, _), (long, long_naive, _) = (peaks(case, device) for case in cases)
    assert long_naive > 1.8 * short_naive
    assert 0 < long <= short


def test_sparse_attention_grows_with_neither_the_context_nor_top_k(device):
    cases = (Case("sparse", ((2, keys),), top_k=top_k) for keys, top_k in ((512, 128), (4096, 256)))
    (short, short_naive, _), (long, long_naive, _) = (peaks(case, device) for case in cases)
    assert long_naive > 1.5 * short_naive
    assert 0 < long <= short


def test_append_allocates_nothing(device):
    call = build(Case("paged", ((1, 64),), kv_dtype=INT8, rotate=True), device)
    k, slots = call.normal("k", 64, 2, 32).half(), torch.arange(64, device=device)
    naive = peak_bytes(lambda: tileattn_ref.append_kv(*call.stores, k, k, slots, **call.form), device)
    # On CPU the slots are checked, which takes a few copies of them.
    assert peak_bytes(lambda: tileattn.append_kv(call.cache, k, k, slots), device) < k.nbytes < naive


def test_merging_allocates_only_its_result(device):
    outs, lses = torch.randn(8, 16, 2, 64, device=device), torch.randn(8, 16, 2, device=device)
    assert peak_bytes(lambda: tileattn_ref.merge_states(outs, lses), device) > outs.nbytes
    assert peak_bytes(lambda: tileattn.merge_states(outs, lses), device) <= outs[0].nbytes + ROUNDING
