"""Inputs of the kinds that have broken other attention libraries."""

import pytest
import torch

import tileattn
from support.case import (
    BACKWARD,
    BF16,
    DECODE,
    DENSE,
    E4M3,
    EIGHT_BIT,
    FP16,
    FP32,
    INT8,
    PAGED,
    PATHS,
    PREFILL,
    STEP,
    VARLEN,
    VARLEN_BACKWARD,
    each,
    each_change,
)
from support.judge import assert_matches_reference, assert_same_bits, build, check
from tileattn_ref.quantizer import QMAX
from tileattn_ref.tolerance import relative_error

paths = each("case", PATHS)
paged_kernels = each("case", {"decode": DECODE, "prefill": PREFILL})


@each("case", PAGED)
@pytest.mark.parametrize("kv_dtype", [None, E4M3, INT8], ids=str)
def test_a_poisoned_cache_gives_the_bits_of_a_clean_one(device, case, kv_dtype):
    case = case.but(lengths=((case.lengths[0][0], 17),), kv_dtype=kv_dtype)
    poisoned, clean = build(case, device), build(case, device)
    clean.block_table[:, 2:] = 0
    for x in (clean.cache.k_scale, clean.cache.v_scale) if kv_dtype else ():
        x.nan_to_num_(0)
    for x in clean.stores:
        x.copy_(x.float().nan_to_num(0))
    assert not torch.equal(clean.memory(), poisoned.memory())
    assert_same_bits(poisoned.kernel(), clean.kernel())


@each("case", {"forward": VARLEN, "backward": VARLEN_BACKWARD})
@pytest.mark.parametrize("causal", [True, False])
def test_nan_in_a_packed_sequence_stays_out_of_its_neighbours(device, case, causal):
    call = build(case.but(lengths=((5, 5),) * 3, padding=0, causal=causal), device)
    clean = call.kernel()
    for x in call.q, call.k, call.v:
        x[5:10] = torch.nan
    others = [*range(5), *range(10, 15)]
    assert_same_bits(*({name: x[others] for name, x in run.items()} for run in (call.kernel(), clean)))


@paths
@pytest.mark.parametrize("keys, window, seen", [(8, (-1, -1), range(8)), (11, (3, 0), range(7, 11))], ids=str)
def test_which_keys_one_query_sees(device, case, keys, window, seen):
    """With equal scores and V as the identity, the output is each key's weight."""
    call = build(case.but(lengths=((1, keys),), padding=0, window=window), device)
    identity = torch.eye(case.dim, device=device)[:keys, None]
    call.q.zero_()
    (call.cache.v[call.block_table[0, 0], :keys] if case.paged else call.v).copy_(identity)
    if case.call == "step":
        call.new["v"].copy_(identity[-1])
    assert (call.kernel()["out"] == identity[list(seen)].mean(0)).all()


@paths
def test_more_queries_than_keys(device, case):
    results = check(case.but(lengths=((9, 4),), padding=0), device)
    assert not results["out"].flatten(0, -3)[:5].any()
    assert results.pop("lse").flatten(0, -2)[:5].isneginf().all()
    assert all(x.isfinite().all() for x in results.values())


@paths
def test_28_heads_on_4(device, case):
    check(case.but(lengths=((3, 10),), heads=28, kv_heads=4, dim=16), device)


@each("case", {"dense": DENSE, "backward": BACKWARD, "decode": DECODE, "int8": DECODE.but(kv_dtype=INT8)})
@each_change({"scale": 0.0}, {"window": (2**31 - 1, 2**31 - 1), "causal": False}, {"softcap": 1000.0, "dtype": FP32})
def test_options_at_their_extremes(device, case, change):
    check(case.but(**change), device)


@each("case", {"dense": DENSE, "backward": BACKWARD, "step": STEP})
@pytest.mark.parametrize("sink", [-torch.inf, -200, 200])
def test_sinks_far_from_the_scores(device, case, sink):
    call = build(case.but(sinks=True), device)
    call.options["sinks"][0] = sink
    assert_matches_reference(call.kernel(), call)


@each("case", {"dense": DENSE, "backward": BACKWARD, "decode": DECODE, "prefill": PREFILL})
@pytest.mark.parametrize("softcap", [0.0, 5.0])
def test_scores_too_large_for_a_plain_exp(device, case, softcap):
    check(case.but(sizes=(15, 15, 1), softcap=softcap), device)


@paged_kernels
@pytest.mark.parametrize("kv_dtype", EIGHT_BIT, ids=str)
def test_fixed_scales_of_a_half_and_two(device, case, kv_dtype):
    scale = 1 / QMAX[kv_dtype]  # keeps the scores at their usual size
    call = build(case.but(kv_dtype=kv_dtype, scales=("tensor", "tensor"), dtype=BF16, scale=scale), device)
    call.cache.k_scale.fill_(0.5)
    call.cache.v_scale.fill_(2)
    assert_matches_reference(call.kernel(), call)


@paged_kernels
@pytest.mark.parametrize("size", [1e-6, 1e6])
@pytest.mark.parametrize("which", "qkv")
@each_change({"kv_dtype": INT8}, {"kv_dtype": E4M3, "scales": ("head", "head")})
def test_bf16_range_survives_an_8_bit_cache(device, case, which, size, change):
    """Both judgements are of relative error, so these are the bounds that unscaled inputs meet."""
    sizes = tuple(size if name == which else 1 for name in "qkv")
    scale = case.dim**-0.5 / (sizes[0] * sizes[1])
    check(
        case.but(lengths=case.lengths[:1], heads=2, kv_heads=1, dtype=BF16, sizes=sizes, scale=scale, **change), device
    )


@paged_kernels
@pytest.mark.parametrize("kv_dtype", [E4M3, INT8], ids=str)
def test_a_huge_value_that_gets_no_weight_costs_the_others_nothing(device, case, kv_dtype):
    call = build(case.but(lengths=case.lengths[:1], dtype=BF16, kv_dtype=kv_dtype, alibi="head"), device)
    call.options["alibi_slopes"].fill_(1)
    call.cache.v_scale[call.block_table[0, 0], 0] *= 1e9
    assert_matches_reference(call.kernel(), call)


@paged_kernels
def test_a_k_offset_rescues_channels_near_300(device, case):
    """`check` holds the output to INT8's usual bound."""
    check(case.but(kv_dtype=INT8, k_offset=300, sizes=(1, 1, 1)), device)


@pytest.mark.parametrize("kernel", ["dense", "decode", "prefill"])
def test_128k_keys_of_equal_score(device, kernel):
    keys, one = 128 * 1024, torch.ones(1, 256, 1, 16, dtype=FP16, device=device)
    tiles = (tileattn.DecodeConfig if kernel == "decode" else tileattn.PrefillConfig)(block_m=16, block_n=256)
    if kernel == "dense":
        k = one.repeat(1, keys // 256, 1, 1)
        out, lse = tileattn.attention(one[:, :1], k, k, config=tiles, return_lse=True)
    else:
        stored, scale = (127 * one).to(INT8), torch.full((1, 256, 1), 1 / 127, device=device)
        cache = tileattn.PagedKV(stored, stored.clone(), k_scale=scale, v_scale=scale.clone())
        table, length = torch.zeros(1, keys // 256, dtype=torch.int32, device=device), torch.tensor([keys]).to(device)
        out, lse = tileattn.paged_attention(one[:, :1], cache, table, length, config=tiles, return_lse=True)
    # Tensor cores truncate. A product loses up to 2**-24 of the running sum, and the sum as much again for every four,
    # while the sum averages half its final size. The dense case adds only ones, which lose nothing.
    allowed = 0 if kernel == "dense" else keys * 2.0**-24
    assert (out.float() - 1).abs().max() <= allowed
    assert relative_error(lse.cpu(), 4 + torch.tensor(keys).log()) < 1e-6
