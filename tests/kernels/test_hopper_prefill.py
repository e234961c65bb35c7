"""The warp-specialised forward kernel. Each case of SHAPES costs one compilation, which the tests share."""

import os
import random

import pytest
import torch

from support.case import BF16, FP16, Case, each
from support.hopper import on_sm_90, scheduled  # noqa: F401
from support.judge import assert_matches_reference, assert_same_bits, build, check
from tileattn import HopperPrefillConfig, runtime
from tileattn_ref.tolerance import largest_error, widen

pytestmark = pytest.mark.compiled

DEFAULT, NARROW, TALL = HopperPrefillConfig(), HopperPrefillConfig(block_n=64), HopperPrefillConfig(block_m=192)

# Two SMs take several items each. The lengths give inner tiles, edge tiles and ragged ends.
DENSE = Case("dense", ((150, 420),) * 2, dim=128, dtype=BF16, config=DEFAULT, sm_count=2)
VARLEN = Case(
    "varlen", ((90, 400), (0, 3), (7, 4), (5, 0), (50, 130)), padding=3, heads=6, dim=48, causal=False,
    window=(200, 5), softcap=5.0, alibi="sequence", sinks=True, config=NARROW, sm_count=2,
)  # fmt: skip
QUICK = {"dense": DENSE, "varlen_with_every_option": VARLEN}
SHAPES = QUICK | {
    "varlen": VARLEN.but(dim=128, heads=8, causal=True, window=(-1, -1), softcap=0.0, alibi=None, config=DEFAULT),
    "full": DENSE.but(heads=2, causal=False, dtype=FP16, strides="heads_first"),
    "window": DENSE.but(heads=7, kv_heads=1, dim=80, window=(130, 0), strides="packed"),
    "dim_256": DENSE.but(heads=1, kv_heads=1, dim=256, softcap=30.0, config=NARROW),
    "dim_192_varlen": VARLEN.but(dim=192, heads=2, dtype=BF16, window=(-1, 20), softcap=0.0, alibi=None),
    "dim_192_with_128": DENSE.but(dim=192, v_dim=128),
    "dim_136_with_64_varlen": VARLEN.but(dim=136, v_dim=64, heads=2, config=DEFAULT),
    "three_consumers": DENSE.but(dim=64, config=TALL),
    "three_consumers_varlen": VARLEN.but(dim=64, causal=True, softcap=0.0, alibi=None, config=TALL),
    "alibi_and_a_negative_scale": DENSE.but(dim=64, alibi="head", scale=-0.2),
    "three_stages": VARLEN.but(
        dim=16, window=(-1, -1), index_dtype=torch.int64, config=HopperPrefillConfig(block_n=32, num_stages=3)
    ),
    "group_of_160": DENSE.but(lengths=((3, 200),), heads=160, kv_heads=1, dim=32, sinks=True),
}


@each("case", QUICK)
@pytest.mark.parametrize("schedule", [0, 1, 2])
def test_matches_the_reference(device, case, schedule):
    with scheduled(device, schedule):
        check(case, device)


@pytest.mark.slow
def test_q_and_k_in_two_pieces(device):
    check(SHAPES["dim_192_with_128"], device)


@each("case", QUICK)
def test_the_bits_do_not_depend_on_which_program_takes_an_item(device, case):
    assert_same_bits(build(case, device).kernel(), build(case.but(sm_count=7), device).kernel())


@each("case", QUICK)
@pytest.mark.parametrize("queries, keys", [(301, 4), (1, 1), (129, 129), (65, 256)])
def test_lengths_at_the_edges_of_tiles(device, case, queries, keys):
    check(case.but(lengths=((queries, keys),) * len(case.lengths)), device)


@pytest.mark.parametrize("victim", [0, 1, 2])
def test_nan_in_a_packed_sequence_stays_out_of_its_neighbours(device, victim):
    """One tile holds all three sequences, so each also lies within the other two's rows of output."""
    call = build(VARLEN.but(lengths=((5, 9),) * 3), device)
    clean = call.kernel()
    call.q[5 * victim : 5 * victim + 5] = torch.nan
    call.k[9 * victim : 9 * victim + 9] = call.v[9 * victim : 9 * victim + 9] = torch.nan
    others = [token for token in range(len(call.q)) if token // 5 != victim]
    assert_same_bits(*({name: x[others] for name, x in run.items()} for run in (call.kernel(), clean)))


def test_nan_left_of_every_window_is_not_seen(device):
    call = build(VARLEN, device)
    clean, unseen = call.kernel(), 400 - 90 - 200
    call.k[:unseen] = call.v[:unseen] = torch.nan
    assert_same_bits(call.kernel(), clean)


def test_each_row_of_the_output_is_stored_once(device):
    if device.type == "cuda":
        pytest.skip("the emulator counts the bytes")
    with scheduled(device, 0) as card:
        results = build(VARLEN, device).kernel()
    assert card.stored(results["out"]) == results["out"].nbytes


def test_wrong_offsets_reach_nothing_outside_the_tensors(device):
    """The emulator reports an address outside them. The rows of the first sequence are still right."""
    call = build(VARLEN, device)
    right = call.kernel()["out"][:90]
    for offsets in (-5, 2**30, 90, 2**31 - 1), (2**31 - 1,) * 4:
        call.lengths["cu_seqlens_k"][2:] = call.indices(offsets)
        assert torch.equal(call.kernel()["out"][:90], right)
    call.lengths["cu_seqlens_q"][2:] = 2**31 - 1
    assert torch.equal(call.kernel()["out"][:90], right)


@pytest.mark.parametrize("score", [-2e38, -1e6, 3e4, 1e9, 2e38])
def test_equal_scores_of_any_size_give_the_mean_of_the_values(device, score):
    call = build(DENSE, device)
    call.q.fill_(1 if score > 0 else -1)
    call.k.fill_(1)
    mean = call.reference(widen)["out"]
    results = call.kernel(scale=abs(score) / DENSE.dim)
    assert largest_error(results["out"], mean) <= torch.finfo(BF16).eps * mean.abs().max()
    assert ((results["lse"] - score).abs() <= 7 + 1e-6 * abs(score)).all()  # the log of the keys is at most 6.1


def test_q_and_k_of_size_1e5(device):
    """One key takes all the weight, so the output is as exact as its type."""
    call = build(DENSE.but(sizes=(1e5, 1e5, 1)), device)
    results, exact = call.kernel(), call.reference(widen)["out"]
    assert_matches_reference(results, call)
    assert largest_error(results["out"], exact) <= torch.finfo(BF16).eps * exact.abs().max()


def test_a_replayed_call_has_its_own_tensors_and_tickets(device):
    for seed in range(3):
        check(DENSE.but(seed=seed), device)


def test_it_is_the_default(device):
    with runtime.record() as launches:
        check(DENSE.but(config=None), device)
    assert [launch.choice.config for launch in launches] == [DEFAULT]


@pytest.mark.long
@each("case", SHAPES)
def test_random_cases(device, case):
    """Lengths, windows, SM counts, schedules and data vary, and what the kernel is compiled for does not."""
    draw = random.Random(f"{case} {os.environ.get('TILEATTN_SEED', 0)}")
    group = case.heads // case.kv_heads

    def length(most):
        return draw.choice([draw.randint(1, 8), draw.randint(1, most), 64 * draw.randint(1, 4) + draw.randint(-1, 1)])

    def lengths():
        return -(-length(400) // draw.choice([group, -(-group // 4)])), length(600)

    for _ in range(-(-int(os.environ.get("TILEATTN_EXAMPLES", 120)) // len(SHAPES))):
        if case.packed:
            some = [lengths(), *([n * (draw.random() > 0.2) for n in lengths()] for _ in range(draw.randint(0, 4)))]
            batch = {"lengths": tuple(draw.sample(some, len(some))), "padding": draw.choice([0, 1, 70])}
        else:
            batch = {"lengths": (lengths(),) * draw.randint(1, 3)}
        # Triton specialises on a 1 and on a multiple of 16.
        window = tuple(16 * draw.randint(0, 20) + draw.randint(2, 15) if side > 0 else side for side in case.window)
        drawn = case.but(**batch, window=window, seed=draw.randrange(2**16), sm_count=draw.choice([1, 2, 3, 132]))
        schedule = draw.choice([0, 1, draw.randrange(2, 2**16)])
        print(drawn, schedule)
        with scheduled(device, schedule):
            check(drawn, device)
