"""The byte and FLOP formulas, against counting."""

import itertools

import pytest
import torch
from torch.utils.flop_counter import sdpa_backward_flop_count, sdpa_flop_count

from tileattn_bench import costs
from tileattn_bench.workload import Case, Workload
from tileattn_bench.workload.top_k import chosen_mask, chosen_positions


@pytest.mark.parametrize("causal", [False, True])
def test_visible_pairs(causal):
    for q_len, k_len, left, right in itertools.product([1, 3, 8], [1, 5, 8], [-1, 0, 2, 20], [-1, 0, 3]):
        reach = 0 if causal else right
        distances = [key - (query + k_len - q_len) for query in range(q_len) for key in range(k_len)]
        seen = sum((left < 0 or d >= -left) and (reach < 0 or d <= reach) for d in distances)
        assert costs.visible_pairs(q_len, k_len, causal=causal, window=(left, right)) == seen


@pytest.mark.parametrize(("kernel", "products"), [("prefill", 2), ("backward", 5)])
def test_flops_count_each_matrix_product_once_as_pytorch_does(kernel, products):
    """Backward has the scores, dP, dv, dq and dk. It counts neither the forward pass nor what our kernels recompute."""
    shape = {"kernel": kernel, "batch": 3, "seq": 40, "heads": 4, "kv_heads": 2, "dim": 32}
    qkv = [(3, 4, 40, 32)] * 3
    by_pytorch = sdpa_flop_count(*qkv) if kernel == "prefill" else sdpa_backward_flop_count(qkv[0], *qkv)
    assert Case(**shape, causal=False).cost.flops == products * 2 * 3 * 4 * 40 * 40 * 32 == by_pytorch
    assert Case(**shape, causal=True).cost.flops == products * 2 * 3 * 4 * (40 * 41 // 2) * 32


@pytest.mark.parametrize("kernel", ["prefill", "backward"])
def test_flops_follow_each_head_dim(kernel):
    q, v = (3, 4, 40, 192), (3, 4, 40, 128)
    by_pytorch = sdpa_flop_count(q, q, v) if kernel == "prefill" else sdpa_backward_flop_count(v, q, q, v)
    case = Case(kernel=kernel, batch=3, seq=40, heads=4, kv_heads=2, dim=192, v_dim=128, causal=False)
    assert case.cost.flops == by_pytorch


@pytest.mark.parametrize(
    "fields, token_bytes",
    [
        ({"dim": 192, "v_dim": 128}, 640),
        ({"kv_dtype": "int4"}, 136),
        ({"kv_dtype": "int8", "v_dtype": "int4", "scales": "head"}, 196),
        ({"dim": 576, "latent": True}, 1152),
        ({"dim": 576, "latent": True, "kv_dtype": "fp8"}, 580),
    ],
)
def test_the_bytes_of_a_token(fields, token_bytes):
    assert Case(kernel="decode", seq=100, kv_heads=1, **fields).kv_bytes == 100 * token_bytes


def test_the_chosen_keys_are_those_that_a_sparse_case_counts():
    for length, queries, top_k in itertools.product([9, 10, 40], [1, 2, 5, 9], [1, 2, 4, 9, 64]):
        case = Case(seq=length, q_len=queries, top_k=top_k, heads=1, kv_heads=1, dim=16)
        positions, mask = (choose(length, queries, top_k, "cpu") for choose in (chosen_positions, chosen_mask))
        assert torch.equal(mask, mask.tril(length - queries)) and torch.equal(mask.sum(1), (positions >= 0).sum(1))
        assert case.cost.flops == 4 * 16 * mask.sum()
        assert case.cost.bytes == 64 * mask.any(0).sum() + queries * (64 + 4 * top_k)


def test_sparse_work_follows_top_k_and_not_the_context():
    short, long = (Case(kernel="decode", batch=2, seq=seq, top_k=64, heads=2, kv_heads=1) for seq in (100, 4000))
    assert short.cost == long.cost and len(Workload(long, "cpu").slots.unique()) == 128


def test_the_floor_is_the_slower_of_the_two_roofs():
    assert costs.floor_seconds(costs.Cost(bytes=10**9, flops=10**9), 1e12, 100) == 1e-3
    assert costs.floor_seconds(costs.Cost(bytes=10**9, flops=10**12), 1e12, 100) == 1e-2
