"""Random cases against the reference.

TILEATTN_EXAMPLES is how many to draw, and TILEATTN_SEED picks which: shard a long run by giving each process its own.
A failure prints a Case that can be pasted into `check`.

fp32 is left to the fixed cases. There the kernels and the naive reference round about equally, so the ratio of their
errors, which the tolerance rule bounds, passes 2 by chance in some small draws.
"""

import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, assume, given, seed, settings
from hypothesis import strategies as st

from support.case import BF16, EIGHT_BIT, FP16, INT4, Case
from support.judge import check
from support.layouts import LAYOUTS, STRIDES
from tileattn import BackwardConfig, DecodeConfig, PrefillConfig
from tileattn_bench.costs import visible_pairs

CALLS = ("dense", "varlen", "paged", "ragged", "step", "sparse")
EXAMPLES = int(os.environ.get("TILEATTN_EXAMPLES", 30))
SEED = int(os.environ.get("TILEATTN_SEED", 0))


def one_of(*values):
    return st.sampled_from(values)


def configs(kind, **more):
    tile = one_of(16, 32, 64)
    return st.builds(kind, block_m=tile, block_n=tile, num_warps=one_of(4, 2, 8), num_stages=one_of(1, 2), **more)


def lengths(call):
    queries = st.integers(0, 40) if call in ("dense", "varlen") else st.integers(1, 4) | st.integers(1, 40)
    keys = st.integers(0, 100)
    if call in ("varlen", "ragged", "sparse"):
        return st.lists(st.tuples(queries | st.just(0), keys), min_size=1, max_size=4)
    if call == "dense":
        return st.builds(lambda q, k, batch: [(q, k)] * batch, queries, keys, one_of(1, 2))
    return st.builds(lambda q, all_keys: [(q, k) for k in all_keys], queries, st.lists(keys, min_size=1, max_size=4))


side = st.just(-1) | st.integers(0, 50)
prefill_configs = configs(PrefillConfig, tma=st.booleans())
scale_forms = one_of("token", "head", "tensor")
COMMON = {
    "dim": one_of(16, 32, 64, 128) | one_of(*range(16, 257, 8)) | one_of(*range(16, 513, 8)),
    "v_dim": st.none() | one_of(*range(16, 513, 8)),
    "dtype": one_of(FP16, BF16),
    "strides": one_of(*STRIDES),
    "index_dtype": one_of(torch.int32, torch.int64),
    "seed": st.integers(0, 2**16),
    "causal": st.booleans(),
    "scale": one_of(None, 0.1, -0.2),
    "window": st.tuples(side, side),
    "softcap": one_of(0.0, 0.0, 2.0, 30.0),
    "alibi": one_of(None, None, "head", "sequence"),
    "sinks": st.booleans(),
    "return_lse": st.booleans(),
    "hint": one_of(None, 1, 5000),
    "arch": one_of(None, 80),
}
TRAINING = {
    "backward": st.booleans(),
    "config": st.none() | prefill_configs,
    "backward_config": st.none() | configs(BackwardConfig, dq_block_n=one_of(16, 64), tma=st.booleans()),
}
PAGED = {
    "kv_dtype": one_of(None, *EIGHT_BIT, INT4),
    "v_dtype": st.none() | one_of(*EIGHT_BIT, INT4),
    "scales": st.tuples(scale_forms, scale_forms),
    "page_size": one_of(16, 1, 2, 3, 8, 24, 32, 128),
    "layout": one_of(*LAYOUTS),
    "rotate": st.booleans(),
    "k_offset": one_of(0, 1),
    "config": st.none() | prefill_configs | configs(DecodeConfig, programs_per_sm=one_of(1, 2, 3)),
    "sm_count": one_of(None, 1, 5),
}


@st.composite
def cases(draw, call):
    kv_heads, group = draw(one_of(1, 2, 3)), draw(one_of(1, 2, 3, 4, 7))
    case = Case(call, tuple(draw(lengths(call))), heads=kv_heads * group, kv_heads=kv_heads)
    case = case.but(**draw(st.fixed_dictionaries(COMMON | (PAGED if case.paged else TRAINING))))
    if max(case.dim, case.v_dim or 0) > 256:  # most drawn tiles would not fit
        case = case.but(config=None, backward_config=None)
    if case.paged and case.kv_dtype != INT4 and draw(one_of(False, False, True)):
        form = {"kv_heads": 1, "v_dtype": None, "scales": case.scales[:1] * 2, "rotate": False, "k_offset": 0}
        case = case.but(latent=True, v_dim=min(case.v_dim or case.dim, case.dim), **form)
    if call == "sparse":
        case = case.but(top_k=draw(st.integers(1, 100)), window=(-1, -1), softcap=0.0)
    if case.packed:
        case = case.but(padding=draw(one_of(0, 1, 20)))
    if case.paged:
        case = case.but(**draw(one_of({}, {}, {"batch_invariant": True}, {"num_splits": 1}, {"num_splits": 3})))
    if call == "step" and draw(st.booleans()):
        pairs = draw(st.just(case.dim // 2) | st.integers(1, case.dim // 2))
        case = case.but(rotary_dim=2 * pairs, interleaved=draw(st.booleans()), own_positions=draw(st.booleans()))
        case = case.but(rope_offset=draw(st.integers(0, case.dim - 2 * pairs)))
    if case.backward and not (case.sinks or case.return_lse):
        # If no row has two keys to weigh, dq and dk are exactly 0, and the tolerance rule allows no rounding at all.
        mask = {"causal": case.causal, "window": case.window}
        assume(any(visible_pairs(q, k, **mask) > q for q, k in case.lengths))
    return case


@pytest.mark.parametrize("call", CALLS)
def test_random_cases(device, call):
    @seed(f"{call} {SEED}")
    @settings(
        max_examples=-(-EXAMPLES // len(CALLS)),
        phases=[Phase.generate],  # shrinking would take the interpreter minutes
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(cases(call))
    def run(case):
        check(case, device)

    run()
