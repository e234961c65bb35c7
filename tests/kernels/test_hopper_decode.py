"""The warp-specialised decode kernel for a latent cache. Each case of SHAPES costs one compilation.

Every slot that no query sees holds NaN, and every such table entry a page id that is out of range.
"""

import os
import random

import pytest
import torch

from support.case import BF16, E4M3, E5M2, FP16, INT8, Case
from support.hopper import on_sm_90, scheduled  # noqa: F401
from support.judge import assert_matches_reference, assert_same_bits, build, check
from tileattn import HopperDecodeConfig, runtime
from tileattn_ref.tolerance import largest_error, widen

pytestmark = pytest.mark.emulator

ONE, PAIR = HopperDecodeConfig(), HopperDecodeConfig(block_m=128)

# Three SMs cut two of the sequences, and one of those twice.
DEEPSEEK = Case(
    "paged", ((1, 420), (1, 0), (1, 41), (1, 130)), latent=True, heads=64, kv_heads=1, dim=576, v_dim=512, dtype=BF16,
    sinks=True, config=ONE, sm_count=3,
)  # fmt: skip
SMALL = DEEPSEEK.but(dim=192, v_dim=128)
# The second program of a pair has no rows of most sequences, and the longest has two items. The hint keeps that one
# from a prefill kernel.
RAGGED = SMALL.but(
    call="ragged", lengths=((1, 150), (7, 400), (0, 5), (3, 2), (4, 70)), padding=2, heads=20, dim=160, dtype=FP16,
    causal=False, window=(200, 5), softcap=5.0, alibi="sequence", page_size=24, index_dtype=torch.int64, config=PAIR,
    hint=1, sm_count=7,
)  # fmt: skip
SPARSE = SMALL.but(call="sparse", lengths=((1, 183), (1, 0), (3, 17)), padding=1, top_k=150)
FP8 = SMALL.but(kv_dtype=E4M3)

SHAPES = {
    "bf16": DEEPSEEK,
    "e4m3": FP8,
    "ragged_with_every_option": RAGGED,
    "sparse": SPARSE,
    "e4m3_at_576": DEEPSEEK.but(kv_dtype=E4M3, heads=128, page_size=64, config=PAIR, sm_count=4),
    "int8_ragged_with_every_option": RAGGED.but(kv_dtype=INT8),
    "int8_sparse": SPARSE.but(kv_dtype=INT8, scale=-0.1, page_size=24, index_dtype=torch.int64),
    "e5m2_fixed_scale": SMALL.but(kv_dtype=E5M2, scales=("tensor", "tensor"), dim=288, v_dim=256, page_size=256),
    "e4m3_sparse_fixed_scale": SPARSE.but(kv_dtype=E4M3, scales=("tensor", "tensor"), dtype=FP16, page_size=1),
    "step": SMALL.but(call="step", lengths=((3, 200), (3, 0), (3, 2)), heads=16, rotary_dim=64, rope_offset=128),
    "mixed_batch": SMALL.but(call="ragged", lengths=((1, 150), (9, 100), (2, 70), (5, 2100)), padding=1, config=None),
    "tree": SMALL.but(lengths=((9, 260), (9, 9)), heads=16, tree=True, config=HopperDecodeConfig(block_m=192)),
    "mods": SMALL.but(mask_mod=True, score_mod=True, return_lse=False, sinks=False),
    "narrow_tiles": SMALL.but(page_size=32, config=HopperDecodeConfig(block_n=32, num_stages=3)),
}


IN_CI = ("bf16", "e4m3", "ragged_with_every_option", "sparse")


def shapes(*names):
    """Each takes several seconds to compile, so the plain run has none, and the long tests have most."""
    marked = [pytest.param(SHAPES[n], id=n, marks=pytest.mark.slow if n in IN_CI else pytest.mark.long) for n in names]
    return pytest.mark.parametrize("case", marked)


def assert_near(actual, exact, steps):
    """Within so many rounding steps at the size of the largest result."""
    assert largest_error(actual, exact) <= steps * torch.finfo(actual.dtype).eps * exact.abs().max()


@shapes(*SHAPES)
def test_matches_the_reference(device, case):
    check(case, device)


@shapes(*IN_CI)
def test_the_bits_repeat_under_any_schedule_and_from_the_launch_cache(device, case):
    call = build(case, device)
    first = call.kernel()
    for schedule in 0, 1, 2:
        with scheduled(device, schedule):
            assert_same_bits(call.kernel(), first)


@shapes("bf16", "e4m3")
@pytest.mark.parametrize("sm_count", [1, 2, 5, 7, 132])
def test_any_number_of_splits(device, case, sm_count):
    """The long sequence has up to six, and more than four are merged row by row."""
    check(case.but(lengths=((1, 64), (1, 577), (1, 0), (1, 1)), sm_count=sm_count), device)


@shapes("bf16", "e4m3")
def test_each_byte_that_a_query_sees_is_read_once_and_no_other(device, case):
    if device.type == "cuda":
        pytest.skip("the emulator counts the bytes")
    call = build(case, device)
    with scheduled(device, 0) as card:
        call.kernel()
    assert card.loaded(call.cache.k) == sum(call.k_lens) * case.dim * call.cache.k.itemsize


@shapes("bf16")
def test_the_sms_share_a_ragged_batch_evenly(device, case):
    """The line has 72 steps, of which 65 are the long sequence's. So each of eight SMs takes a part of that one."""
    call = build(case.but(lengths=((1, 30), (1, 4096), (1, 0), (1, 130)), sm_count=8), device)
    with runtime.record() as launches:
        call.kernel()
    for launch in launches:
        launch()
    _, _, first_splits, *_ = launches[1].args
    assert first_splits[1:].tolist() == [[1, 0, number, 8] for number in range(1, 8)]


@shapes("bf16", "e4m3")
@pytest.mark.parametrize("page", [-1, -(2**31), 2**31 - 1])
def test_a_wrong_page_id_reaches_nothing_outside_the_cache(device, case, page):
    """The emulator reports an address outside it. The other sequences are still right."""
    call = build(case, device)
    right = call.kernel()["out"][1:]
    call.block_table[0] = page
    assert torch.equal(call.kernel()["out"][1:], right)
    call.seq_lens[0] = 2**31 - 1
    assert_near(call.kernel()["out"][1:], right, 1)  # the shares have moved


@shapes("bf16", "e4m3")
def test_nan_in_a_sequence_stays_out_of_the_next(device, case):
    """One program takes them all, through the same buffers."""
    call = build(case.but(sm_count=1), device)
    clean = call.kernel()["out"]
    call.q[0] = torch.nan
    (call.cache.k_scale if case.kv_dtype else call.cache.k)[call.block_table[2, 0]] = torch.nan
    out = call.kernel()["out"]
    assert out[0].isnan().all() and out[2].isnan().all() and torch.equal(out[1::2], clean[1::2])


@shapes("e4m3", "int8_ragged_with_every_option", "e5m2_fixed_scale")
def test_every_code_is_unpacked_exactly_and_to_its_own_channel(device, case):
    """Each sequence has one key, so its output is that key's value."""
    call = build(case.but(lengths=((1, 1),) * len(case.lengths), padding=0), device)
    codes = (torch.arange(case.dim) + torch.tensor([[0], [128]])).to(device, torch.uint8)
    codes[~codes.view(case.kv_dtype).float().isfinite()] = 0
    call.cache.k.view(torch.uint8)[call.block_table[:2, 0], 0, 0] = codes
    call.cache.k_scale.fill_(1)
    call.options["sinks"].fill_(-torch.inf)
    out = call.kernel()["out"][:2].float().view(2, case.heads, -1)
    assert torch.equal(out, codes.view(case.kv_dtype).float()[:, None, : case.v_dim].expand_as(out))


@shapes("bf16", "e4m3")
@pytest.mark.parametrize("score", [-2e38, -1e6, 3e4, 1e9, 2e38])
def test_equal_scores_of_any_size_give_the_mean_of_the_values(device, case, score):
    """Only the channels after the values count towards a score here."""
    call = build(case, device)
    call.q.zero_()
    call.q[..., case.v_dim :] = 1 if score > 0 else -1
    call.cache.k[..., case.v_dim :] = torch.ones(1, device=device).to(call.cache.k.dtype)
    call.options["sinks"].fill_(-torch.inf)
    if case.kv_dtype:
        call.cache.k_scale.fill_(1)
    results, mean = call.kernel(scale=abs(score) / (case.dim - case.v_dim)), call.reference(widen)
    assert_near(results["out"], mean["out"], 2)
    assert ((results["lse"] - score)[mean["lse"].isfinite()].abs() <= 7 + 1e-6 * abs(score)).all()  # 7 > log(keys)


@shapes("e4m3")
@pytest.mark.parametrize("sizes", [(1e-20, 1, 1), (1e20, 1e-20, 1), (1e-5, 1e20, 1)], ids=str)
def test_the_range_of_bf16_survives_products_in_fp16(device, case, sizes):
    check(case.but(sizes=sizes, scale=case.dim**-0.5 / (sizes[0] * sizes[1])), device)


@shapes("e4m3")
@pytest.mark.parametrize("factor", [1 / 16, 16, 0, -1])
def test_scales_that_change_from_tile_to_tile(device, case, factor):
    call = build(case.but(sizes=(2e-7 if factor == 16 else 2, 1, 1)), device)
    for tile in range(1, 7):
        call.cache.k_scale[call.block_table[0, 4 * tile : 4 * tile + 3]] *= factor**tile
    assert_matches_reference(call.kernel(), call)


@pytest.mark.long
@pytest.mark.parametrize("case", SHAPES.values(), ids=SHAPES)
def test_random_cases(device, case):
    """Lengths, SM counts, schedules and data vary, and mostly what the kernel is compiled for does not."""
    draw = random.Random(f"{case} {os.environ.get('TILEATTN_SEED', 0)}")

    def length(most):
        return draw.choice([draw.randint(0, 8), draw.randint(1, most), 64 * draw.randint(1, 8) + draw.randint(-1, 1)])

    for _ in range(-(-int(os.environ.get("TILEATTN_EXAMPLES", 120)) // len(SHAPES))):
        keys = [length(900) for _ in range(draw.randint(2, 6))]
        queries = [draw.randint(1, 8) if case.packed else case.lengths[0][0] for _ in keys]
        # Triton specialises on a 1 and on a multiple of 16.
        window = tuple(16 * draw.randint(0, 20) + draw.randint(2, 15) if side > 0 else side for side in case.window)
        drawn = case.but(
            lengths=tuple(zip(queries, keys, strict=True)),
            padding=draw.choice([0, 1, 5]) * case.packed,
            window=window,
            top_k=case.top_k and max(length(300), 1),
            seed=draw.randrange(2**16),
            sm_count=draw.choice([1, 2, 3, 5, 8, 20]),
        )
        schedule = draw.choice([0, 1, draw.randrange(2, 2**16)])
        print(drawn, schedule)
        with scheduled(device, schedule):
            check(drawn, device)
