"""A warp-specialised Gluon matmul, whole and with one fault at a time."""

import re

import pytest
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from support.planting import edited
from support.reports import reported
from tileattn import emulator

pytestmark = pytest.mark.emulator

TILE, STEPS = gl.constexpr(64), gl.constexpr(5)
LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)


@gluon.jit
def loader(a, b, tiles, full, empty, FAULT: gl.constexpr):
    for step in range(STEPS):
        slot = step % 2
        if FAULT != "refill without waiting":
            mbarrier.wait(empty.index(slot), step // 2 % 2 ^ 1)
        mbarrier.expect(full.index(slot), (3 if FAULT == "expect too much" else 2) * a.block_type.nbytes)
        tma.async_copy_global_to_shared(a, [0, step * TILE], full.index(slot), tiles.index(2 * slot))
        tma.async_copy_global_to_shared(b, [step * TILE, 0], full.index(slot), tiles.index(2 * slot + 1))


@gluon.jit
def multiplier(c, tiles, full, empty, FAULT: gl.constexpr):
    layout: gl.constexpr = gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 64, 16])
    total = gl.zeros([TILE, TILE], gl.float32, layout)
    for step in range(STEPS):
        slot = step % 2
        mbarrier.wait(full.index(slot), step // 2 % 2, pred=FAULT != "use before the load")
        product = hopper.warpgroup_mma(tiles.index(2 * slot), tiles.index(2 * slot + 1), total, is_async=True)
        if FAULT == "release before the product":
            mbarrier.arrive(empty.index(slot))
        total = hopper.warpgroup_mma_wait(0, deps=[product])
        if FAULT != "release before the product":
            mbarrier.arrive(empty.index(slot))
    result = gl.allocate_shared_memory(gl.float16, [TILE, TILE], c.layout, total.to(gl.float16))
    hopper.fence_async_shared()
    tma.async_copy_shared_to_global(c, [0, 0], result)
    if FAULT == "reuse before the store":
        result.store(gl.zeros_like(total).to(gl.float16))
    if FAULT != "end before the store":
        tma.store_wait(0)


@gluon.jit
def matmul_kernel(a, b, c, FAULT: gl.constexpr):
    tiles = gl.allocate_shared_memory(gl.float16, [4, TILE, TILE], a.layout)
    full = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(2):
        if FAULT != "no initialisation":
            mbarrier.init(full.index(slot), count=1)
        mbarrier.init(empty.index(slot), count=1)
    if FAULT == "a second initialisation":
        mbarrier.init(empty.index(0), count=2)
    gl.warp_specialize(
        [(multiplier, (c, tiles, full, empty, FAULT)), (loader, (a, b, tiles, full, empty, FAULT))], [1], [40]
    )


def matmul(fault=None):
    a, b = (torch.randint(-2, 3, shape).half() for shape in ((50, 300), (300, 56)))  # no tile is whole
    a, c = torch.nn.functional.pad(a, (0, 4))[:, :300], torch.full((50, 56), torch.nan).half()
    matmul_kernel[(1,)](*(TensorDescriptor.from_tensor(x, [64, 64], LAYOUT) for x in (a, b, c)), fault, maxnreg=128)
    assert torch.equal(c.float(), a.float() @ b.float())
    return a, b, c


@pytest.mark.parametrize("schedule", range(4))
def test_it_is_right_under_any_schedule(schedule):
    with emulator.card("sm_90", schedule=schedule) as card:
        a, b, c = matmul()
    assert "setmaxnreg" in card.launches[0].ptx
    assert (card.loaded(a), card.loaded(b), card.stored()) == (a.nbytes, b.nbytes, c.nbytes)


FAULTS = {
    "use before the load": (emulator.Hazard, "TMA load", "warpgroup_mma("),
    "refill without waiting": (emulator.EmulatorError, "mbarrier|wgmma", "full.index(slot)"),
    "release before the product": (emulator.Hazard, "read by a wgmma", "warpgroup_mma(", "copy_global_to_shared"),
    "reuse before the store": (emulator.Hazard, "read by a TMA store", "result.store(", "copy_shared_to_global"),
    "end before the store": (emulator.Hazard, "no wait for a TMA store", "copy_shared_to_global"),
    "expect too much": (emulator.Deadlock, "lacks 0 arrivals and 8192 bytes", "wait(full.index", "wait(empty.index"),
    "no initialisation": (emulator.Fault, "no initialised mbarrier", "full.index(slot)"),
    "a second initialisation": (emulator.Fault, "initialised twice", "count=2"),
}


@gluon.jit
def two_phases_kernel(source, WAITS_FOR_BOTH: gl.constexpr):
    tiles = gl.allocate_shared_memory(gl.float16, [2, TILE, TILE], source.layout)
    barrier = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(barrier, count=1)
    for phase in gl.static_range(2):
        mbarrier.expect(barrier, source.block_type.nbytes)
        tma.async_copy_global_to_shared(source, [0, 0], barrier, tiles.index(phase))
        if WAITS_FOR_BOTH or phase == 1:
            mbarrier.wait(barrier, phase)


def test_a_wait_that_skips_a_phase_could_pass_at_once():
    source = TensorDescriptor.from_tensor(torch.zeros(64, 64).half(), [64, 64], LAYOUT)
    two_phases_kernel[(1,)](source, True)
    with reported(emulator.Hazard, "can pass early, with no wait for phase 0", "mbarrier.wait(barrier, phase)"):
        two_phases_kernel[(1,)](source, False)


@gluon.jit
def refill_kernel(source, out):
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])
    tile = gl.allocate_shared_memory(gl.float16, [TILE, TILE], source.layout)
    barrier = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(barrier, count=1)
    total = gl.zeros([TILE, TILE], gl.float16, layout)
    for phase in gl.static_range(2):
        mbarrier.expect(barrier, source.block_type.nbytes)
        tma.async_copy_global_to_shared(source, [0, 0], barrier, tile)
        mbarrier.wait(barrier, phase)
        total += tile.load(layout)
        hopper.fence_async_shared()
    gl.store(out, gl.sum(gl.sum(total, 1), 0))


def test_a_barrier_alone_does_not_keep_a_tma_load_behind_a_read():
    source, out = TensorDescriptor.from_tensor(torch.eye(64).half(), [64, 64], LAYOUT), torch.empty(1)
    refill_kernel[(1,)](source, out)
    assert out == 128
    with edited(lambda ptx: re.sub(r"fence\.proxy.*;", "", ptx)):  # Triton would put back a fence that the source lacks
        with reported(emulator.Hazard, "no fence.proxy.async", "tile.load(layout)", "copy_global_to_shared"):
            refill_kernel[(1,)](source, out)


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_reported_under_any_schedule(fault):
    for schedule in range(3):
        with emulator.card("sm_90", schedule=schedule), reported(*FAULTS[fault]):
            matmul(fault)
