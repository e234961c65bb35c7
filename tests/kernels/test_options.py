"""Every option, type and shape in every way through the kernels."""

import pytest

from support.case import BF16, E4M3, EIGHT_BIT, FP32, INT8, PAGED, PATHS, each, each_change
from support.judge import assert_same_bits, build, check

paths = each("case", PATHS)
EVERYTHING = {"window": (20, 0), "softcap": 4.0, "alibi": "sequence", "sinks": True, "scale": 0.25}


@paths
def test_plain(device, case):
    """And the same call gives the same bits."""
    assert_same_bits(check(case, device), build(case, device).kernel())


@paths
@each_change(
    {"causal": False, "return_lse": False},
    {"window": (19, 0)},
    {"window": (3, 2), "causal": False},
    {"softcap": 3.0},
    {"alibi": "head", "causal": False},
    {"sinks": True},
    {"scale": -0.3},
    EVERYTHING,
)
def test_options(device, case, change):
    check(case.but(**change), device)


@each("case", PAGED)
@pytest.mark.parametrize("kv_dtype", [E4M3, INT8], ids=str)
def test_options_on_8_bit_caches(device, case, kv_dtype):
    check(case.but(kv_dtype=kv_dtype, **EVERYTHING), device)


@paths
@each_change(
    {"dtype": BF16, "dim": 80},
    {"dtype": FP32, "dim": 16},
    {"heads": 7, "kv_heads": 1, "dim": 96},
    {"dim": 256, "config": None, "backward_config": None},
    {"arch": 80, "dim": 24},
)
def test_types_shapes_and_cards(device, case, change):
    check(case.but(**change), device)


@each("case", {name: PAGED[name] for name in ("step", "prefill")})
@pytest.mark.parametrize("kv_dtype", EIGHT_BIT, ids=str)
def test_8_bit_caches_on_sm_80(device, case, kv_dtype):
    check(case.but(arch=80, kv_dtype=kv_dtype, dtype=BF16), device)
