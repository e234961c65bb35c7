"""The tensor cores' bits against MMA-Sim, a model fitted to real cards. docs/emulator.md says how to run this."""

import pytest
import torch

from support.products import dot
from tileattn import emulator

simulator = pytest.importorskip("mmasim.simulator.nv_ptx")
pytestmark = [pytest.mark.emulator, pytest.mark.long]

TYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "tf32": torch.float32, "e4m3": torch.float8_e4m3fn}
TYPES |= {"e5m2": torch.float8_e5m2, "f32": torch.float32}
NAMES = {"sm_80": "Ampere", "sm_89": "Ada Lovelace", "sm_90": "Hopper"}
PRODUCTS = [("f32", "f16"), ("f16", "f16"), ("f32", "bf16"), ("f32", "tf32"), ("f32", "e4m3"), ("f32", "e5m2")]


@pytest.mark.parametrize("result, kind", PRODUCTS)
@pytest.mark.parametrize("arch", NAMES)
def test_the_same_bits(arch, result, kind):
    if arch == "sm_80" and TYPES[kind].itemsize == 1:
        pytest.skip("Ampere has no FP8")
    depth = 32 // TYPES[kind].itemsize
    a, b, c = (
        torch.randn(shape) * 2.0 ** torch.randint(-8, 4, shape) for shape in ((64, depth), (16, depth), (64, 16))
    )
    a, b, c = a.to(TYPES[kind]), b.to(TYPES[kind]).T, c.to(TYPES[result])
    with emulator.card(arch):
        actual = dot(a, b, c.clone())
    if arch == "sm_90":
        expected = simulator.wgmma(NAMES[arch], f"m64n16k{depth}.{result}.{kind}.{kind}")(a, b, c)
    else:
        mma = simulator.mma(NAMES[arch], f"m16n8k{depth}.{result}.{kind}.{kind}.{result}")
        expected = torch.cat([mma(a[n : n + 16], b[:, :8], c[n : n + 16, :8]) for n in range(0, 64, 16)])
    assert torch.equal(actual[:, : expected.shape[1]], expected)
