"""The warp-specialised forward kernel on a paged cache. Each case of SHAPES costs one compilation.

Every slot that no query sees holds NaN, and every such table entry a page id that is out of range.
"""

import os
import random

import pytest
import torch

import tileattn
from support.case import BF16, E4M3, E5M2, FP16, INT8, Case, each
from support.hopper import on_sm_90, scheduled  # noqa: F401
from support.judge import assert_matches_reference, assert_same_bits, build, check
from tileattn import HopperPrefillConfig, runtime
from tileattn.runtime.gpu import ARCHITECTURES, assume
from tileattn_ref.tolerance import largest_error, widen

pytestmark = pytest.mark.emulator

DEFAULT, NARROW, TALL = HopperPrefillConfig(), HopperPrefillConfig(block_n=64), HopperPrefillConfig(block_m=192)

# Two SMs take several items each. Windows and sequences end inside pages.
PAGED = Case(
    "paged", ((70, 420), (70, 0), (70, 41)), dim=128, dtype=BF16, window=(300, 0), config=DEFAULT, sm_count=2
)  # fmt: skip
RAGGED = Case(
    "ragged", ((1, 150), (90, 400), (0, 5), (3, 2), (50, 130), (40, 9)), padding=70, heads=6, dim=48, causal=False,
    window=(200, 5), softcap=5.0, alibi="sequence", sinks=True, rotate=True, k_offset=30, page_size=32, layout="nhd",
    index_dtype=torch.int64, config=NARROW, sm_count=2,
)  # fmt: skip
CAUSAL = PAGED.but(window=(-1, -1))
EIGHT_BIT = {
    "e4m3": PAGED.but(kv_dtype=E4M3),
    "int8": PAGED.but(kv_dtype=INT8),
    "e5m2_fp16": PAGED.but(kv_dtype=E5M2, dtype=FP16, dim=64, page_size=128),
    "e4m3_fixed_scales": PAGED.but(kv_dtype=E4M3, scales=("head", "head"), layout="vllm"),
    "int8_ragged_with_every_option": RAGGED.but(kv_dtype=INT8),
    "int8_rotated": CAUSAL.but(
        kv_dtype=INT8, scales=("token", "tensor"), heads=2, rotate=True, k_offset=30, sinks=True,
        config=HopperPrefillConfig(block_n=32),
    ),
    "e5m2_three_stages": CAUSAL.but(
        kv_dtype=E5M2, scales=("tensor", "token"), dim=96, scale=-0.1, page_size=384,
        config=HopperPrefillConfig(block_n=64, num_stages=3),
    ),
}  # fmt: skip
QUICK = {"bf16": PAGED, "e4m3": EIGHT_BIT["e4m3"]}
SHAPES = (
    QUICK
    | EIGHT_BIT
    | {
        "ragged_with_every_option": RAGGED,
        "rotated_fp16": CAUSAL.but(dtype=FP16, rotate=True, k_offset=30, sinks=True, page_size=64),
        "rotated_bf16_dim_96": PAGED.but(dim=96, rotate=True, page_size=256),
        "pages_of_384": PAGED.but(dim=64, page_size=384, heads=7, kv_heads=1),
        "dim_256": CAUSAL.but(dim=256, heads=2, config=NARROW),
        "rotated_dim_192_with_128": CAUSAL.but(dim=192, v_dim=128, dtype=FP16, rotate=True, k_offset=30),
        "three_consumers": CAUSAL.but(call="ragged", dim=64, config=TALL),
        "step": CAUSAL.but(call="step", dim=64, rotary_dim=32),
    }
)


def kernels_of(function, *args, **options):
    with runtime.record() as launches:
        function(*args, **options)
    return [launch.choice.kernel.name for launch in launches if launch.choice]


@each("case", QUICK)
@pytest.mark.parametrize("schedule", [0, 1, 2])
def test_matches_the_reference(device, case, schedule):
    with scheduled(device, schedule):
        check(case, device)


@each("case", QUICK)
@pytest.mark.parametrize("queries, keys", [(1, 1), (21, 16), (3, 128), (3, 129), (6, 322), (5, 433), (141, 4)])
def test_lengths_at_the_edges_of_pages_and_tiles(device, case, queries, keys):
    """A window starts at a page's first slot with 322 keys, and at a tile's with 433."""
    check(case.but(lengths=((queries, keys),) * len(case.lengths)), device)


@each("case", QUICK)
def test_a_poisoned_cache_gives_the_bits_of_a_clean_one(device, case):
    poisoned, clean = build(case, device), build(case, device)
    clean.block_table[(clean.block_table < 0) | (clean.block_table >= clean.cache.num_pages)] = 0
    for x in (*clean.stores, *([clean.cache.k_scale, clean.cache.v_scale] if case.kv_dtype else [])):
        x.copy_(x.float().nan_to_num(0))
    assert not torch.equal(clean.memory(), poisoned.memory())
    assert_same_bits(poisoned.kernel(), clean.kernel())


@each("case", QUICK)
@pytest.mark.parametrize("page", [-1, -(2**31), 2**31 - 1, "the first past the end"])
def test_a_wrong_page_id_reaches_nothing_outside_the_cache(device, case, page):
    """The emulator reports an address outside it. The other sequences are still right."""
    call = build(case, device)
    right = call.kernel()["out"][1:]
    call.block_table[0] = page if isinstance(page, int) else call.cache.num_pages
    assert torch.equal(call.kernel()["out"][1:], right)
    call.seq_lens[0] = 2**31 - 1
    assert torch.equal(call.kernel()["out"][1:], right)


def test_only_pages_that_some_query_sees_are_read(device):
    if device.type == "cuda":
        pytest.skip("the emulator counts the bytes")
    call = build(PAGED.but(lengths=((10, 420), (10, 0), (10, 41))), device)  # one item for each KV head
    with scheduled(device, 0) as card:
        call.kernel()
    pages = ((call.block_table > 0) & (call.block_table < call.cache.num_pages)).sum()
    assert card.loaded(*call.stores) == 2 * pages * call.cache.k[0].nbytes


@pytest.mark.parametrize("page_size", [1, 8, 16, 48, 64, 192, 384, 512])
def test_it_is_the_default_for_pages_that_tile(page_size):
    kernel = "hopper_prefill" if page_size in (16, 64, 384, 512) else "prefill"
    cache = tileattn.PagedKV.allocate(8, page_size, 2, 128, dtype=BF16, device="meta")
    q = torch.empty(1, 200, 4, 128, dtype=BF16, device="meta")
    table = torch.empty(1, 2, dtype=torch.int32, device="meta")
    with assume(ARCHITECTURES[90]):
        assert kernels_of(tileattn.paged_attention, q, cache, table, table[:, 0]) == [kernel]
        if kernel == "prefill":
            with pytest.raises(ValueError, match="needs pages of 16, 32 or 64 tokens"):
                kernels_of(tileattn.paged_attention, q, cache, table, table[:, 0], config=DEFAULT)


@pytest.mark.long
@each("case", {name: SHAPES[name] for name in ("ragged_with_every_option", "int8_ragged_with_every_option")})
def test_a_sequence_has_the_same_bits_alone_and_in_a_mixed_batch(device, case):
    case = case.but(config=None, batch_invariant=True, alibi=None)
    call = build(case, device)
    assert kernels_of(call.kernel) == ["decode", "hopper_prefill"]
    together, starts = call.kernel()["out"], call.options["cu_seqlens_q"].tolist()
    for i in 0, 1, 3, 4:
        one = {"block_table": call.block_table[i : i + 1].clone(), "seq_lens": call.seq_lens[i : i + 1].clone()}
        q = call.q[starts[i] : starts[i + 1]]
        alone = call.kernel(q=q, cu_seqlens_q=call.indices([0, len(q)]), **one)["out"]
        assert torch.equal(alone, together[starts[i] : starts[i + 1]])


def eight_bit(*names):
    """Only e4m3 is compiled by the plain run."""
    marked = [pytest.param(EIGHT_BIT[name], id=name, marks=[pytest.mark.long] * (name not in QUICK)) for name in names]
    return pytest.mark.parametrize("case", marked)


def assert_near(actual, exact, steps):
    """Within so many rounding steps at the size of the largest result."""
    assert largest_error(actual, exact) <= steps * torch.finfo(actual.dtype).eps * exact.abs().max()


@pytest.mark.long
@eight_bit("e4m3", "int8", "e5m2_fp16", "e4m3_fixed_scales")
def test_every_code_is_unpacked_exactly_and_to_its_own_channel(device, case):
    """Each sequence has one key, so the output is its value, and the LSE of a one-hot query is one channel of it."""
    count = 256 // case.dim
    call = build(case.but(lengths=((1, 1),) * (2 * count + 1), scale=1.0), device)
    codes = torch.arange(256, device=device).to(torch.uint8).view(case.kv_dtype).view(count, case.dim)
    codes.view(torch.uint8)[~codes.float().isfinite()] = 0
    for store in call.stores:
        store.view(torch.uint8)[call.block_table[:count, 0], 0] = codes.view(torch.uint8)[:, None]
    call.cache.k_scale.fill_(1), call.cache.v_scale.fill_(1)
    for first in range(0, case.dim, case.heads):
        call.q[:] = torch.eye(case.dim, device=device)[first : first + case.heads]
        results = {name: x[:count, 0].float() for name, x in call.kernel().items()}
        assert torch.equal(results["out"], codes.float()[:, None].expand_as(results["out"]))
        torch.testing.assert_close(results["lse"], codes.float()[:, first : first + case.heads], rtol=1e-6, atol=0)


@eight_bit("e4m3", "e5m2_fp16", "e4m3_fixed_scales")
@pytest.mark.parametrize("score", [-2e38, -1e6, 3e4, 1e9, 2e38])
def test_equal_scores_of_any_size_give_the_mean_of_the_values(device, case, score):
    call = build(case, device)
    call.q.fill_(1 if score > 0 else -1)
    call.cache.k.copy_(torch.ones_like(call.cache.k, dtype=torch.float32))
    call.cache.k_scale.fill_(1.1)
    results, mean = call.kernel(scale=abs(score) / 1.1 / case.dim), call.reference(widen)
    assert_near(results["out"], mean["out"], 2)
    assert ((results["lse"] - score)[mean["lse"].isfinite()].abs() <= 7 + 1e-6 * abs(score)).all()  # 7 > log(keys)


@eight_bit("e4m3", "int8", "e4m3_fixed_scales")
@pytest.mark.parametrize("sizes", [(1e-20, 1, 1e-20), (1e20, 1e-20, 1), (1, 1e20, 1e20)], ids=str)
def test_the_range_of_bf16_survives(device, case, sizes):
    check(case.but(sizes=sizes, scale=case.dim**-0.5 / (sizes[0] * sizes[1])), device)


@eight_bit("e4m3", "int8")
def test_a_huge_value_that_gets_no_weight_costs_the_others_nothing(device, case):
    call = build(case, device)
    page = call.block_table[0, 20]
    call.q.abs_()
    call.cache.k[page, 3] = torch.full_like(call.cache.k[page, 3], -64, dtype=torch.float32).to(case.kv_dtype)
    call.cache.k_scale[page, 3], call.cache.v_scale[page, 3] = 1, 1e20
    assert_matches_reference(call.kernel(), call)


@eight_bit("e5m2_fp16")
@pytest.mark.parametrize("growth", [1 / 128, 128])
def test_v_scales_that_change_from_tile_to_tile_fit_fp16(device, case, growth):
    call = build(case, device)
    for tile in range(4):
        call.cache.v_scale[call.block_table[0, tile]] *= growth ** (tile - 1.5)
    assert_matches_reference(call.kernel(), call)


@eight_bit("e4m3", "e4m3_fixed_scales")
@pytest.mark.parametrize("factor", [0, -1])
def test_scales_that_are_not_positive(device, case, factor):
    call = build(case, device)
    call.cache.k_scale[..., 0] *= factor
    call.cache.v_scale[..., 1] *= factor
    assert_matches_reference(call.kernel(), call)


@pytest.mark.long
def test_a_rotated_cache_takes_queries_near_the_top_of_fp16(device):
    top = torch.finfo(FP16).max
    call = build(SHAPES["rotated_fp16"].but(scale=1 / top / 128**0.5), device)
    call.q.copy_(call.q.sign() * top)
    assert_near(call.kernel()["out"], call.reference(widen)["out"], 2)


@pytest.mark.long
@each("case", SHAPES)
def test_random_cases(device, case):
    """Lengths, windows, SM counts, schedules and data vary, and what the kernel is compiled for does not."""
    draw = random.Random(f"{case} {os.environ.get('TILEATTN_SEED', 0)}")
    group = case.heads // case.kv_heads

    def length(most):
        return draw.choice([draw.randint(1, 8), draw.randint(1, most), 16 * draw.randint(1, 24) + draw.randint(-1, 1)])

    for _ in range(-(-int(os.environ.get("TILEATTN_EXAMPLES", 120)) // len(SHAPES))):
        keys = [length(600) * (draw.random() > 0.1) for _ in range(draw.randint(1, 4))]
        queries = [-(-length(300) // group) for _ in keys]
        # Triton specialises on a 1 and on a multiple of 16, in the LSE's strides and in the window.
        if not case.packed:
            queries = [queries[0] | 1] * len(keys)
        window = tuple(16 * draw.randint(0, 20) + draw.randint(2, 15) if side > 0 else side for side in case.window)
        drawn = case.but(
            lengths=tuple(zip(queries, keys, strict=True)),
            padding=draw.choice([0, 1, 70]) * case.packed,
            window=window,
            seed=draw.randrange(2**16),
            sm_count=draw.choice([1, 2, 3, 132]),
        )
        schedule = draw.choice([0, 1, draw.randrange(2, 2**16)])
        print(drawn, schedule)
        with scheduled(device, schedule):
            check(drawn, device)
