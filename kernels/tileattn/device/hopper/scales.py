"""An 8-bit cache's token scales: a warp of their own loads them, and the consumers read them from shared memory.

A tile's scales are published together with its K, and have no mbarriers of their own. A consumer has read them by the
time it releases the next K, so one slot more than the K ring has stages keeps them safe.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tileattn.device.common.quantize import FP16_EXPONENT, bits, exponent, power_of_two
from tileattn.device.common.scores import Scoring, score_units
from tileattn.device.common.sequences import Batch, page_and_slot
from tileattn.device.common.spec import ConstChannels, ConstSpec
from tileattn.device.common.tiles import TileRange, in_range
from tileattn.device.common.views import KVViews, at
from tileattn.device.hopper.producer import Rings
from tileattn.device.hopper.scheduler import LANES, Work, receive_work
from tileattn.device.hopper.visits import visit_count, visit_start, work_tiles
from tileattn.device.hopper.warpgroup import mma_layout

# The vectors of a slot, each with a number for every key. The last two are one number repeated, and only for fp16.
K_SCALES = gl.constexpr(0)
V_SCALES = gl.constexpr(1)
V_UNIT = gl.constexpr(2)  # what V_SCALES are multiples of
V_RESCALE = gl.constexpr(3)  # the unit of the tile before, over this tile's
VECTORS = gl.constexpr(4)

MIN_EXPONENT = gl.constexpr(-100)  # keeps a unit and its inverse within fp32


@gluon.jit
def scale_loader(rings: Rings, kv: KVViews, batch: Batch, scoring: Scoring, spec: ConstSpec) -> None:
    item, count = gl.to_tensor(0), gl.to_tensor(0)
    work = receive_work(rings.work, item)
    while work.exists:
        tiles, v_exponent = work_tiles(work, scoring, spec), gl.to_tensor(MIN_EXPONENT)
        for visit in range(visit_count(tiles)):
            k_scales, v_scales = load_scales(kv, batch, work, tiles, visit_start(tiles, visit, spec), spec)
            rings.k.acquire(count)
            if spec.k.token_scales:
                vector(rings.scales, count, K_SCALES).store(k_scales * scale_factor(scoring, spec))
            if spec.v.token_scales:
                if rings.v.buffers.dtype == gl.float16:
                    v_scales, v_exponent = fit_fp16(v_scales, v_exponent, rings.scales, count)
                vector(rings.scales, count, V_SCALES).store(v_scales)
            rings.k.publish(count)
            count += 1
        item += 1
        work = receive_work(rings.work, item)


@gluon.jit
def load_scales(kv: KVViews, batch: Batch, work: Work, tiles: TileRange, start: gl.tensor, spec: ConstSpec) -> tuple:
    """Return the (block_n,) scales of K and V, which are 0 for the keys that no row sees."""
    step = gl.arange(0, spec.block_n, gl.BlockedLayout([1], [LANES], [1], [0]))
    seen = in_range(tiles, start + step)
    page, slot = page_and_slot(batch, work.seq.id, start, step, seen, kv.page_size, spec)
    seen &= (page >= 0) & (page < kv.pages)  # a wrong id reads nothing
    k_scales = gl.load(at(kv.k_scale, page, slot, work.kv_head), seen, 0.0)
    return k_scales, gl.load(at(kv.v_scale, page, slot, work.kv_head), seen, 0.0)


@gluon.jit
def scale_factor(scoring: Scoring, spec: ConstSpec) -> gl.tensor:
    """With `scale_only`, K's scales take in the mantissa of the softmax's unit, which leaves that a power of two."""
    factor = 1.0
    if spec.scale_only:
        factor = (bits(score_units(scoring, spec)[0]) & 0x7FFFFF | 0x3F800000).to(gl.float32, bitcast=True)
    return factor


@gluon.jit
def fit_fp16(scales: gl.tensor, earlier: gl.tensor, slots: gl.shared_memory_descriptor, count: gl.tensor) -> tuple:
    """Return V's scales in a unit that puts the item's largest so far just under 2**15, and that one's exponent.

    A weight times a scale must fit V's type. bf16 has the range. With fp16 the consumers rescale as the unit grows.
    """
    largest = gl.maximum(earlier, gl.max(exponent(scales), 0))
    inverse, zeros = power_of_two(FP16_EXPONENT - largest), gl.zeros_like(scales)
    vector(slots, count, V_UNIT).store(zeros + power_of_two(largest - FP16_EXPONENT))
    vector(slots, count, V_RESCALE).store(zeros + power_of_two(earlier - FP16_EXPONENT) * inverse)
    return scales * inverse, largest


@gluon.jit
def per_key(rings: Rings, count: gl.tensor, which: gl.constexpr, channels: ConstChannels) -> gl.tensor:
    """Read a tile's scales as a row that broadcasts against its scores. Return 1 if there are none."""
    scales = 1.0
    if channels.token_scales:
        keys = vector(rings.scales, count, which)
        scales = keys.load(gl.SliceLayout(0, mma_layout(keys.shape[0])))[None, :]
    return scales


@gluon.jit
def per_tile(rings: Rings, count: gl.tensor, which: gl.constexpr, spec: ConstSpec) -> gl.tensor:
    """Read a tile's V_UNIT or V_RESCALE. Return 1 if there is none."""
    number = 1.0
    if spec.v.token_scales and rings.v.buffers.dtype == gl.float16:
        layout: gl.constexpr = gl.BlockedLayout([1], [LANES], [4], [0])
        number = gl.max(vector(rings.scales, count, which).slice(0, 1).load(layout), 0)
    return number


@gluon.jit
def vector(slots: gl.shared_memory_descriptor, count: gl.tensor, which: gl.constexpr) -> gl.shared_memory_descriptor:
    slot = (count.to(gl.uint32) % (slots.shape[0] // VECTORS)).to(gl.int32)
    return slots.index(slot * VECTORS + which)


@gluon.jit
def allocate_scale_slots(stages: gl.constexpr, spec: ConstSpec) -> gl.shared_memory_descriptor:
    shape: gl.constexpr = [(stages + 1) * VECTORS, spec.block_n]
    return gl.allocate_shared_memory(gl.float32, shape, vector_layout(spec.block_n))


@gluon.constexpr_function
def vector_layout(keys: int) -> gl.SharedLinearLayout:
    """A thread has columns 0, 1, 8, 9 and so on of the scores. They are stored together, for loads of 16 bytes."""
    return gl.SharedLinearLayout([[key] for key in (1, 8, 2, 4, 16, 32, 64) if key < keys])
