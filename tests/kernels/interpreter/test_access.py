"""Planted faults, which the access check that every test runs under must catch."""

import os
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl

from tileattn.interpreter import AccessError, trace

pytestmark = pytest.mark.interpreter


@triton.jit
def copy_kernel(source, target, read_from, read_step, write_to, write_step):
    program, place = tl.program_id(0), tl.arange(0, 4)
    tl.store(
        target + write_to + program * write_step + place, tl.load(source + read_from + program * read_step + place)
    )


def copy(source, target, read=(0, 4), write=(0, 4)):
    copy_kernel[(2,)](source, target, *read, *write)


def test_a_correct_kernel_passes_and_its_bytes_are_counted():
    source, target = torch.randn(2, 8)
    with trace() as traffic:
        copy(source, target)
    assert torch.equal(source, target)
    assert (traffic.loaded(source), traffic.loaded(target), traffic.stored(target)) == (32, 0, 32)
    assert traffic.loaded_by_program(source) == [16, 16]


@pytest.mark.parametrize(
    "fault, message",
    [
        ({"read": (1, 4)}, "load outside the tensor, at offset 8 of source"),
        ({"read": (-1, 4)}, "load outside the tensor, at offset -1 of source"),
        ({"write": (0, 5)}, "store outside the tensor, at offset 8 of target"),
        ({"write": (0, 3)}, "race in copy_kernel: program . stores and program . stores offset 3"),
    ],
)
def test_faults(fault, message):
    """The two tensors are neighbours, so a stray address of one lies inside the other."""
    with pytest.raises(AccessError, match=message):
        copy(*torch.zeros(2, 8), **fault)


def test_a_stray_store_is_stopped_before_it_happens():
    memory = torch.zeros(16)
    with pytest.raises(AccessError):
        copy(torch.ones(8), memory[:8], write=(0, 8))
    assert not memory[8:].any()


def test_the_gaps_of_a_strided_view_are_outside_it():
    rows = torch.zeros(2, 8)[:, :4]
    copy(rows, torch.zeros(8), read=(0, 8))
    with pytest.raises(AccessError, match="load outside"):
        copy(rows, torch.zeros(8), read=(0, 4))


def test_reading_what_another_program_writes_is_a_race():
    memory = torch.zeros(12)
    copy(memory, memory)  # each program in place
    with pytest.raises(AccessError, match="program 0 stores and program 1 loads offset 4"):
        copy(memory, memory, write=(4, 4))


def test_users_switch_the_check_on_from_the_environment():
    script = f"import runpy, torch; runpy.run_path({__file__!r})['copy'](*torch.zeros(2, 8), read=(1, 4))"
    environment = os.environ | {"TILEATTN_CHECK_ACCESS": "1"}
    run = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert "AccessError: load outside the tensor" in run.stderr
