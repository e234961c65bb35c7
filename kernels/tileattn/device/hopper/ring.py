"""A ring of shared-memory buffers, which a producer fills and consumers empty in the same order."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.language.core import _aggregate as aggregate  # public after Triton 3.6

from tileattn.device.common.spec import ConstChannels

PANEL = gl.constexpr(64)  # the 16-bit channels that fill the 128 bytes of a swizzled row


@aggregate
class Ring:
    """Each side counts the buffers that it has passed, from 0, and names a buffer by that `count`.

    A producer calls `load`, or `acquire` and then `publish`. Every consumer calls `wait` and then `release`, for every
    buffer. Triton puts a barrier of the partition before each arrival, so a partition arrives once for all its warps.
    """

    buffers: gl.shared_memory_descriptor  # (stages, ...)
    full: gl.shared_memory_descriptor  # an mbarrier for each stage
    free: gl.shared_memory_descriptor

    @gluon.constexpr_function
    def __init__(self, buffers: gl.tensor, full: gl.tensor, free: gl.tensor) -> None:
        self.buffers, self.full, self.free = buffers, full, free

    @gluon.jit
    def stage(self, count: gl.tensor) -> gl.tensor:
        return (gl.to_tensor(count).to(gl.uint32) % self.buffers.shape[0]).to(gl.int32)

    @gluon.jit
    def phase(self, count: gl.tensor) -> gl.tensor:
        return (gl.to_tensor(count).to(gl.uint32) // self.buffers.shape[0] & 1).to(gl.int32)

    @gluon.jit
    def acquire(self, count: gl.tensor) -> tuple:
        """Wait until the buffer is free. Return it, and the mbarrier on which to announce that it is full."""
        stage = self.stage(count)
        mbarrier.wait(self.free.index(stage), self.phase(count) ^ 1)  # a new mbarrier has just completed phase 1
        return self.buffers.index(stage), self.full.index(stage)

    @gluon.jit
    def publish(self, count: gl.tensor) -> None:
        """Hand over a buffer. If it was filled by plain stores and wgmma is to read it, fence_async_shared first."""
        mbarrier.arrive(self.full.index(self.stage(count)))

    @gluon.jit
    def load(self, count: gl.tensor, descriptor: gl.tensor, coordinates: gl.tuple) -> None:
        """Acquire a buffer and fill it with one TMA box, whose arrival publishes it."""
        buffer, full = self.acquire(count)
        mbarrier.expect(full, descriptor.block_type.nbytes)
        tma.async_copy_global_to_shared(descriptor, coordinates, full, buffer)

    @gluon.jit
    def wait(self, count: gl.tensor) -> gl.shared_memory_descriptor:
        """Wait until the buffer is full, and return it."""
        stage = self.stage(count)
        mbarrier.wait(self.full.index(stage), self.phase(count))
        return self.buffers.index(stage)

    @gluon.jit
    def release(self, count: gl.tensor) -> None:
        """Give the buffer back. Every wgmma that reads it must have been waited for."""
        mbarrier.arrive(self.free.index(self.stage(count)))


@gluon.jit
def allocate_barriers(count: gl.constexpr, arrivals: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(count):
        mbarrier.init(barriers.index(i), count=arrivals)
    return barriers


@gluon.jit
def make_ring(buffers: gl.shared_memory_descriptor, consumers: gl.constexpr, producers: gl.constexpr = 1) -> Ring:
    """Call fence_async_shared after the last of these and before warp_specialize, so that TMA sees the mbarriers."""
    stages: gl.constexpr = buffers.shape[0]
    return Ring(buffers, allocate_barriers(stages, producers), allocate_barriers(stages, consumers))


@gluon.jit
def make_tma_ring(descriptor: gl.tensor, stages: gl.constexpr, consumers: gl.constexpr) -> Ring:
    """Make a ring whose buffers each hold one box of the descriptor."""
    shape: gl.constexpr = _stacked(stages, descriptor.block_shape)
    return make_ring(gl.allocate_shared_memory(descriptor.dtype, shape, descriptor.layout), consumers)


@gluon.constexpr_function
def _stacked(stages: int, shape: list[int]) -> list[int]:
    return [stages, *map(int, shape)]


@gluon.jit
def make_tile_ring(
    dtype: gl.constexpr,
    tokens: gl.constexpr,
    channels: ConstChannels,
    stages: gl.constexpr,
    consumers: gl.constexpr,
    producers: gl.constexpr = 1,
) -> Ring:
    """Make a ring of swizzled (1, 1, tokens, channels) tiles, each of which may be filled by several boxes."""
    layout: gl.constexpr = tile_layout(dtype.primitive_bitwidth, channels)
    return make_ring(gl.allocate_shared_memory(dtype, [stages, 1, 1, tokens, channels], layout), consumers, producers)


@gluon.constexpr_function
def tile_layout(bits: int, channels: int) -> gl.NVMMASharedLayout:
    """Return the widest swizzle that a row fills."""
    return gl.NVMMASharedLayout(min(channels * bits // 8, 128), bits, rank=4)


@gluon.jit
def make_record_ring(fields: gl.constexpr, consumers: gl.constexpr) -> Ring:
    """Make a ring that carries tuples of int32 scalars."""
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return make_ring(gl.allocate_shared_memory(gl.int32, [2, fields], layout), consumers)


@gluon.jit
def send_record(ring: Ring, count: gl.tensor, fields: gl.tuple) -> None:
    index = gl.arange(0, ring.buffers.shape[1], gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    words = gl.zeros_like(index)
    for i in gl.static_range(len(fields)):
        words = gl.where(index == i, fields[i], words)
    ring.acquire(count)[0].store(words)
    ring.publish(count)


@gluon.jit
def read_record(ring: Ring, count: gl.tensor) -> tuple:
    """It may be read again until it is released."""
    size: gl.constexpr = ring.buffers.shape[1]
    layout: gl.constexpr = gl.BlockedLayout([size], [32], [gl.num_warps()], [0])  # every thread holds them all
    words, index = ring.wait(count).load(layout), gl.arange(0, size, layout)
    fields = ()
    for i in gl.static_range(size):
        fields += (gl.sum(gl.where(index == i, words, 0), 0),)  # type: ignore[assignment]
    return fields
