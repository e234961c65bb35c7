"""The inline PTX, on every pair of codes. Compiled code runs it, and the interpreter evaluates its text."""

import pytest
import torch
import triton
import triton.language as tl

from support.case import E4M3, E5M2, INT4, INT8
from tileattn.device.common.unpack import unpack
from tileattn.formats import FORMATS
from tileattn.runtime.gpu import gpu_of
from tileattn_ref import dequantize

pytestmark = pytest.mark.compiled


@triton.jit
def unpack_kernel(words, even, odd, codec: tl.constexpr):
    place = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    first, second = unpack(tl.load(words + place), codec)
    tl.store(even + place, first)
    tl.store(odd + place, second)


@triton.jit
def unpack_nibbles_kernel(words, values, codec: tl.constexpr):
    place = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    parts = unpack(tl.load(words + place), codec)
    for i in tl.static_range(4):
        tl.store(values + 4 * place + i, parts[i])


def test_every_word_of_int4(device):
    words, codec = torch.randperm(2**16).to(torch.uint16).to(device), FORMATS[INT4].codec
    values = torch.empty(2**18, dtype=torch.float16, device=device)
    unpack_nibbles_kernel[(16,)](words, values, codec)
    assert torch.equal(values * codec.unit, dequantize(words.view(INT4), None, torch.float16))


@pytest.mark.parametrize("code, dtype", [("e4m3", E4M3), ("e4m3 by bits", E4M3), ("e5m2", E5M2), ("int8", INT8)])
def test_every_word(device, code, dtype):
    if code == "e4m3" and gpu_of(device).arch < 89:
        pytest.skip("the card has no FP8 conversion")
    words = torch.randperm(2**16).to(torch.uint16)  # shuffled, since a snippet takes two at a time
    halves = torch.empty(2, 2**16, dtype=torch.float16, device=device)
    codec = FORMATS[dtype].codec_for(80 if code == "e4m3 by bits" else 90)
    unpack_kernel[(16,)](words.to(device), *halves, codec)
    codes = words.view(dtype).view(-1, 2).T
    expected = codes.half()
    if code == "e4m3 by bits":  # a documented limit: the NaN codes read as the next value up
        expected = torch.where(expected.isnan(), 480 * codes.view(INT8).sign().half(), expected)
    torch.testing.assert_close(halves.cpu(), expected, rtol=0, atol=0, equal_nan=True)
