"""Stray and misaligned addresses, failed assertions, and instructions that the emulator does not know."""

import pytest
import torch
import triton
import triton.language as tl

from support.reports import reported
from tileattn.emulator import Fault, Unsupported

pytestmark = pytest.mark.emulator


@triton.jit
def copy_kernel(source, target, shift):
    i = tl.arange(0, 128)
    values = tl.load(source + i + shift)
    tl.store(target + i, values)


def test_a_load_past_the_end_or_before_the_start():
    with reported(Fault, r"load .* at offset 128 of source \(shape \(128,\)", "tl.load(source"):
        copy_kernel[(1,)](torch.zeros(1000)[500:628], torch.zeros(128), 3)
    with reported(Fault, "load .* at offset -3 of source", "tl.load(source"):
        copy_kernel[(1,)](torch.zeros(1000)[500:628], torch.zeros(128), -3)


def test_a_store_between_the_rows_of_a_view_is_refused_before_it_lands():
    whole = torch.zeros(2, 128)
    with reported(Fault, "store .* at offset 100 of target", "tl.store(target"):
        copy_kernel[(1,)](torch.ones(200), whole[:, :100], 3)
    assert not whole[:, 100:].any()


def test_tensors_with_no_memory():
    freed = torch.zeros(200)
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="source has no memory for its elements"):
        copy_kernel[(1,)](freed, torch.zeros(128), 3)
    with reported(Fault, "address 0xc, by a null pointer", "tl.load(source"):
        copy_kernel[(1,)](torch.zeros(0), torch.zeros(128), 3)


@triton.jit
def hinted_kernel(source, target, shift):
    i = tl.arange(0, 512)
    tl.store(target + i, tl.load(source + tl.multiple_of(shift * 3, 4) + i))


def test_a_false_alignment_hint():
    with reported(Fault, "misaligned: it must be a multiple of 16, and is offset 6 of source", "tl.multiple_of"):
        hinted_kernel[(1,)](torch.zeros(600), torch.zeros(512), 2)


@triton.jit
def load_row(x):
    return tl.load(x + tl.arange(0, 128))


@triton.jit(debug=True)
def asserting_kernel(x):
    tl.device_assert(load_row(x) >= 0, "x is negative")


def test_a_fault_in_an_inlined_function_names_its_caller_too():
    with reported(Fault, "outside every tensor", "return tl.load", "load_row(x) >= 0"):
        asserting_kernel[(1,)](torch.arange(100))


def test_a_failed_assertion():
    asserting_kernel[(1,)](torch.arange(128))
    with reported(Fault, "x is negative", "tl.device_assert"):
        asserting_kernel[(1,)](100 - torch.arange(128))


@triton.jit
def asm_kernel(x, ptx: tl.constexpr):
    tl.store(x, tl.inline_asm_elementwise(ptx, "=r,r", [tl.load(x)], tl.int32, False, 1))


@pytest.mark.parametrize(
    "ptx, name",
    [
        ("sad.s32 $0, $1, 1, 2;", "sad.s32"),
        ("prmt.b32.f4e $0, $1, $1, 1;", "prmt.b32.f4e"),
        ("mov.u32 $0, $1;\nmov.u32 $0, $1;\nmov.u32 $0, %clock;", "%clock"),
        ("add.s32 $0, $1, 2 -1;", "2 -1"),
    ],
    ids=["instruction", "modifier", "register", "expression"],
)
def test_what_is_not_known_is_named(ptx, name):
    with reported(Unsupported, name, "tl.inline_asm_elementwise"):
        asm_kernel[(1,)](torch.zeros(1, dtype=torch.int32), ptx)


def test_comments_and_spaces_hide_no_instruction():
    ptx = "{ .reg .pred p; setp.eq.s32 p, $1, 1; /* ; */ add.s32 $0, $1, 1; @ p add.s32 $0, $0, 10; }"
    asm_kernel[(1,)](x := torch.ones(1, dtype=torch.int32), ptx)
    assert x == 12


def test_a_cluster_is_unsupported():
    with reported(Unsupported, "cluster of 2", ""):
        copy_kernel[(1,)](torch.zeros(200), torch.zeros(128), 3, num_ctas=2)
