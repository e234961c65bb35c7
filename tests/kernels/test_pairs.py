"""Every kernel, format and option, in pairs, at the default configs. Each case costs two or three compilations."""

import pytest
import torch

from support.case import BF16, E4M3, EIGHT_BIT, FP16, FP32, INT4, INT8, Case
from support.judge import check
from support.pairs import covering

pytestmark = pytest.mark.pairwise

# Long enough for whole tiles, edge tiles and a ragged end.
PATHS = {
    "dense": Case("dense", ((150, 290),), backward=True),
    "varlen": Case("varlen", ((140, 290), (0, 3), (7, 4)), padding=3, backward=True),
    "decode": Case("paged", ((1, 600), (1, 0), (1, 17))),
    "step": Case("step", ((3, 400), (3, 0), (3, 2))),
    "prefill": Case("paged", ((70, 300), (70, 9))),
    "mixed": Case("ragged", ((1, 400), (70, 290), (0, 5), (3, 2)), padding=2),
    "sparse": Case("sparse", ((2, 400), (1, 0), (1, 17)), padding=1, top_k=300),
}
LATENT = {"latent": True, "dim": 576, "v_dim": 512, "kv_heads": 1}
# A setting that is no field of a Case is a set of them.
SETTINGS = {
    "causal": {},
    "full": {"causal": False},
    "window": {"causal": False, "window": (200, 5)},
    "multi-head": {"heads": 2, "kv_heads": 2},
    "grouped": {"heads": 3, "kv_heads": 1},
    "token scales": {},
    "fixed scales": {"scales": ("head", "tensor")},
    "no rope": {},
    "rope": {"rotary_dim": 32},
    "int4": {"kv_dtype": INT4, "dim": 72, "rotate": True, "k_offset": 2},
    "int4 values": {"kv_dtype": INT8, "v_dtype": INT4, "dim": 192, "v_dim": 128, "rotate": True},
    "latent": LATENT | {"heads": 16},
    "8-bit latent": LATENT | {"heads": 20, "kv_dtype": E4M3},
}
SHARED = {
    "dtype": [FP16, BF16, FP32],
    "dim": [72, 128],
    "band": ["causal", "full", "window"],
    "group": ["multi-head", "grouped"],
    "softcap": [0.0, 5.0],
    "alibi": [None, "sequence"],
    "sinks": [False, True],
    "return_lse": [False, True],
    "index_dtype": [torch.int32, torch.int64],
}
TRAINING = {"path": ["dense", "varlen"], "strides": ["contiguous", "odd"], **SHARED}
PAGED = {
    "path": ["decode", "step", "prefill", "mixed"],
    "kv_dtype": [None, *EIGHT_BIT],
    "scaling": ["token scales", "fixed scales"],
    "rotate": [False, True],
    "k_offset": [0, 2],
    "page_size": [16, 24],
    "layout": ["hnd", "vllm_inline_scales"],
    "num_splits": [None, 3],
    "rope": ["no rope", "rope"],
    **SHARED,
}
SMALL_CACHES = {
    "path": ["step", "prefill", "sparse"],
    "cache": ["int4", "int4 values", "latent", "8-bit latent"],
    "dtype": [FP16, BF16],
    "page_size": [16, 24, 64],
    "sinks": [False, True],
    "index_dtype": [torch.int32, torch.int64],
}


def applies(name, row):
    if name == "scaling":
        return row["kv_dtype"] is not None
    return name != "rope" or row["path"] == "step"


def case_of(row):
    case = PATHS[row.pop("path")]
    for name, value in row.items():
        case = case.but(**{name: value} if hasattr(case, name) else SETTINGS[value])
    return case.but(interleaved=case.rotate, own_positions=case.sinks) if case.rotary_dim else case


CASES = [case_of(row) for row in covering(TRAINING) + covering(PAGED, applies)]


def each_of(cases):
    ids = [f"{n}-{case.call}-half{n % 2}" for n, case in enumerate(cases)]  # `-k "not half0"` takes every other one
    return pytest.mark.parametrize("case", cases, ids=ids)


@each_of(CASES)
def test_pairs(device, case):
    check(case, device)


@pytest.mark.slow
@each_of([case_of(row) for row in covering(SMALL_CACHES)])
def test_pairs_of_latent_sparse_and_4_bit_settings(device, case):
    check(case, device)
