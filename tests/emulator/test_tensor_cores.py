"""mma and wgmma: their fragments and descriptors on exact integers, and their rounding on values that show it."""

import math

import pytest
import torch

from support.products import dot

pytestmark = pytest.mark.emulator

FP16, BF16, FP32, E4M3 = torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn


@pytest.mark.parametrize(
    "arch, dtype, result, transposed, instruction",
    [
        ("sm_80", FP16, FP32, False, "mma.sync.aligned.m16n8k16"),
        ("sm_80", FP16, FP16, True, "mma.sync.aligned.m16n8k16.row.col.f16"),
        ("sm_80", FP32, FP32, False, "mma.sync.aligned.m16n8k8"),
        ("sm_80", torch.int8, torch.int32, True, "mma.sync.aligned.m16n8k32"),
        ("sm_89", E4M3, FP32, True, "mma.sync.aligned.m16n8k32"),
        ("sm_90", BF16, FP32, False, "wgmma.mma_async"),
        ("sm_90", FP16, FP16, True, "wgmma.mma_async"),
        ("sm_90", FP32, FP32, False, "wgmma.mma_async"),
        ("sm_90", E4M3, FP32, True, "wgmma.mma_async"),
        ("sm_90", torch.int8, torch.int32, True, "wgmma.mma_async"),
    ],
    ids=str,
)
def test_products_of_small_integers_are_exact(card, dtype, result, transposed, instruction):
    a, b, c = (torch.randint(-3, 4, shape).float() for shape in ((64, 64), (64, 32), (64, 32)))
    left, right = (x.T.to(dtype).contiguous().T if transposed else x.to(dtype) for x in (a, b))
    assert torch.equal(dot(left, right, c.to(result, copy=True)).float(), a @ b + c)
    assert instruction in card.launches[-1].ptx


def one_sum(start, products, dtype=BF16):
    """start + sum(products), as one element of a product whose other factor is all ones."""
    a = torch.zeros(64, 32 // dtype.itemsize)
    a[:, : len(products)] = torch.tensor(products)
    return dot(a.to(dtype), torch.ones(32, a.shape[1]).to(dtype).T, torch.full((64, 32), start))[0, 0].item()


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_the_sum_is_truncated_and_infinities_pass(arch):
    assert one_sum(1.0, [2.0**-23, 2.0**-24]) == 1 + 2**-23  # to nearest even, it would be 1 + 2**-22
    assert one_sum(-1.0, [-(2.0**-23), -(2.0**-24)]) == -1 - 2**-23
    assert one_sum(1.0, [math.inf]) == math.inf
    assert math.isnan(one_sum(-math.inf, [math.inf]))


@pytest.mark.parametrize("arch, kept_bits", [("sm_80", 24), ("sm_89", 24), ("sm_90", 25)])
def test_each_product_loses_its_bits_below_the_largest_exponent(kept_bits):
    assert one_sum(1.0, [2.0**-kept_bits] * 8) == 1 + 8 * 2.0**-kept_bits
    assert one_sum(1.0, [2.0 ** -(kept_bits + 1)] * 8) == 1


@pytest.mark.parametrize("arch, expected", [("sm_80", 2.0**-40), ("sm_90", 0)])
def test_ampere_adds_eight_products_at_a_time_and_hopper_sixteen(expected):
    assert one_sum(1.0, [-1.0, *[0.0] * 7, 2.0**-40]) == expected


@pytest.mark.parametrize("arch", ["sm_89", "sm_90"])
def test_fp8_keeps_only_13_bits(arch):
    assert one_sum(0.0, [256.0, 2.0**-5], E4M3) == 256 + 2**-5
    assert one_sum(0.0, [256.0, 2.0**-6, 2.0**-6], E4M3) == 256
