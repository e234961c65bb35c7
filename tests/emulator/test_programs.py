"""Programs that share global memory: races, acquire and release, and waiting for one another."""

import pytest
import torch
import triton
import triton.language as tl

from support.reports import reported
from tileattn import emulator
from tileattn.emulator import Deadlock, Hazard

pytestmark = pytest.mark.emulator

each_schedule = pytest.mark.parametrize("schedule", range(3))


def integers(*shape):
    return torch.zeros(shape, dtype=torch.int32)


@triton.jit
def shift_kernel(x, load_shift, store_shift):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    value = tl.load(x + i + tl.program_id(0) * load_shift)
    tl.store(x + i + tl.program_id(0) * store_shift, value + 1)


@each_schedule
def test_races_are_found_in_whichever_order_the_programs_run(schedule):
    with emulator.card("sm_90", schedule=schedule):
        shift_kernel[(2,)](integers(256), 0, 0)
        with reported(Hazard, "offset 127 of x .* no release and acquire", "tl.load(x", "tl.store(x"):
            shift_kernel[(2,)](integers(256), -1, 0)
        with reported(Hazard, "offset 127 of x .* no release and acquire", "tl.store(x"):
            shift_kernel[(2,)](torch.arange(256).int(), 0, -1)


@triton.jit
def take_kernel(x, out):
    if tl.program_id(0) == 0:
        tl.store(out, tl.load(x))
    tl.store(x, 7)


@each_schedule
def test_stores_of_equal_bytes_do_not_hide_a_read(schedule):
    with emulator.card("sm_90", schedule=schedule), reported(Hazard, "global", "tl.load(x)", "tl.store(x, 7)"):
        take_kernel[(2,)](integers(1), integers(1), num_warps=1)


@triton.jit
def merge_kernel(parts, arrivals, total, SEM: tl.constexpr, SCOPE: tl.constexpr, BARRIER: tl.constexpr):
    """The last program to finish adds up the parts."""
    column = tl.arange(0, 128)
    tl.store(parts + tl.program_id(0) * 128 + column, column + tl.program_id(0))
    if BARRIER:
        tl.debug_barrier()
    if tl.atomic_add(arrivals, 1, sem=SEM, scope=SCOPE) == tl.num_programs(0) - 1:
        everything = tl.load(parts + tl.arange(0, 16)[:, None] * 128 + column[None, :])
        tl.store(total + column, tl.sum(everything, 0))


def merge(sem="acq_rel", scope="gpu", barrier=True):
    merge_kernel[(16,)](integers(16, 128), integers(1), total := integers(128), sem, scope, barrier)
    assert torch.equal(total, 16 * torch.arange(128).int() + 120)


@each_schedule
def test_a_release_and_an_acquire_order_programs(schedule):
    with emulator.card("sm_90", schedule=schedule):
        merge()


@pytest.mark.parametrize(
    "fault", [{"sem": "relaxed"}, {"sem": "acquire"}, {"sem": "release"}, {"scope": "cta"}], ids=str
)
def test_half_of_that_does_not(fault):
    with reported(Hazard, "reads global memory .* parts", "tl.store(parts", "tl.load(parts"):
        merge(**fault)


def test_a_release_covers_other_warps_only_after_a_barrier(card):
    try:
        merge(barrier=False)
    except Hazard as error:
        assert "write by warp" in str(error) and "write by warp 0" not in str(error)
    else:  # the compiler may put that barrier in by itself
        before = card.launches[-1].ptx.partition("atom.global")[0]
        assert "bar.sync" in before.rpartition("st.global")[2]


@triton.jit
def chain_kernel(sums, ready, step):
    """Each program adds to the sum of the one `step` away, once that is ready."""
    me, column = tl.program_id(0), tl.arange(0, 128)
    other, total = me + step, tl.full([128], 1, tl.int32)
    if other >= 0 and other < tl.num_programs(0):
        while tl.atomic_add(ready + other, 0, sem="acquire") == 0:
            pass
        total += tl.load(sums + other * 128 + column)
    tl.store(sums + me * 128 + column, total)
    tl.debug_barrier()
    tl.atomic_xchg(ready + me, 1, sem="release")


def chain(programs, step):
    chain_kernel[(programs,)](sums := integers(programs, 128), integers(programs), step)
    return sums[:, 0].tolist()


@each_schedule
def test_a_program_may_wait_for_an_earlier_one_or_a_resident_later_one(schedule):
    with emulator.card("sm_90", sm_count=2, schedule=schedule):
        assert chain(100, -1) == list(range(1, 101))
        assert chain(32, 1) == list(range(32, 0, -1))  # an SM holds 16 programs of four warps


def test_waiting_for_a_program_that_cannot_start_is_a_deadlock():
    with reported(Deadlock, "32 programs are resident, and the other 1 cannot start", "while tl.atomic_add"):
        chain(33, 1)


@triton.jit
def mixed_kernel(x):
    if tl.program_id(0) == 0:
        tl.store(x, 0)
    tl.atomic_add(x, 1)


@each_schedule
def test_an_atomic_races_with_the_store_that_clears_its_sum(schedule):
    """Its acquire would order it after that store, but an acquire covers only what follows it."""
    with emulator.card("sm_90", schedule=schedule), reported(Hazard, "global", "tl.store(x, 0)", "tl.atomic_add(x, 1)"):
        mixed_kernel[(2,)](integers(1))


@triton.jit
def meeting_kernel(flags, spins):
    """Every program waits for all, by going round their flags and counting its laps."""
    tl.atomic_xchg(flags + tl.program_id(0), 1)
    present = 0
    while present < tl.num_programs(0):
        present = 0
        for other in range(tl.num_programs(0)):
            present += tl.atomic_add(flags + other, 0, sem="acquire")
        if spins is not None:
            tl.atomic_add(spins, 1, sem="relaxed")


@each_schedule
def test_a_spin_over_several_flags_gives_way(schedule):
    with emulator.card("sm_90", schedule=schedule):
        meeting_kernel[(100,)](integers(100), spins := integers(1))
    assert spins >= 100


def test_such_a_spin_can_be_a_deadlock_too():
    with reported(Deadlock, "cannot start", "present += tl.atomic_add"):
        meeting_kernel[(33,)](integers(33), None)


@triton.jit
def reverse_kernel(x, out, BARRIER: tl.constexpr):
    i = tl.arange(0, 128)
    tl.store(x + i, i)
    if BARRIER:
        tl.debug_barrier()
    tl.store(out + i, tl.load(x + 127 - i))


@each_schedule
def test_warps_of_one_program_need_a_barrier_to_pass_data_through_global_memory(schedule):
    with emulator.card("sm_90", schedule=schedule):
        reverse_kernel[(1,)](integers(128), out := integers(128), True)
        assert out.tolist() == list(range(127, -1, -1))
        with reported(Hazard, "with no barrier", "tl.store(x", "tl.load(x"):
            reverse_kernel[(1,)](integers(128), out, False)
