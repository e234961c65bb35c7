"""The forward kernel's unpackers: warps that turn tiles of 8-bit codes into 16 bits, once for both consumers.

One stands between the producer and the consumers for K, and one for V. A warp waits for shared memory about as long as
it computes, so the two hide each other's waits. The conversion is exact, since the scales stay apart: the consumers
multiply the scores by K's and the weights by V's.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from tileattn.device.common.scores import Scoring
from tileattn.device.common.spec import ConstChannels, ConstSpec
from tileattn.device.common.tiles import TileRange, in_range, tile_count
from tileattn.device.hopper.codes import unpack_in_order
from tileattn.device.hopper.ring import Ring, make_tile_ring
from tileattn.device.hopper.scales import allocate_scale_slots
from tileattn.device.hopper.scheduler import make_work_ring, receive_work
from tileattn.device.hopper.visits import visit_count, visit_start, work_tiles

CHUNK = gl.constexpr(4096)  # the codes that an unpacker holds at a time: up to 16 registers of each thread


@gluon.jit
def make_unpacking_rings(dtype: gl.constexpr, stages: gl.constexpr, spec: ConstSpec) -> tuple:
    """Return the work ring, the slots of the scales, and the rings of K and V: as values, and then as codes.

    Products are in fp16, which is cheapest to unpack to. But V's token scales multiply the weights, which then need all
    the range of q's `dtype`.
    """
    v_dtype: gl.constexpr = dtype if spec.v.token_scales else gl.float16
    work, scales = make_work_ring(5), allocate_scale_slots(stages, spec)  # every partition but the producer receives
    k = make_tile_ring(gl.float16, spec.block_n, spec.k.block_d, stages, 2, producers=2)  # the scale loader is one
    v = make_tile_ring(v_dtype, spec.block_n, spec.v.block_d, stages, 2)
    k_codes = make_tile_ring(gl.uint8, spec.block_n, spec.k.block_d, 1, 1)
    v_codes = make_tile_ring(gl.uint8, spec.block_n, spec.v.block_d, 1, 1)
    return work, scales, k, v, k_codes, v_codes


@gluon.jit
def unpacker(
    work_ring: Ring,
    codes: Ring,
    values: Ring,
    scoring: Scoring,
    channels: ConstChannels,
    trims: gl.constexpr,
    spec: ConstSpec,
) -> None:
    """`trims` zeroes the tokens that no row sees. V needs that, since a weight of 0 would not silence a NaN."""
    item, count = gl.to_tensor(0), gl.to_tensor(0)
    work = receive_work(work_ring, item)
    while work.exists:
        tiles, edges = work_tiles(work, scoring, spec), 0
        if trims:
            edges = gl.maximum(tile_count(tiles, True), 1)
            for visit in range(edges):
                unpack_tile(codes, values, count + visit, tiles, visit_start(tiles, visit, spec), channels, spec)
        for visit in range(edges, visit_count(tiles)):
            unpack_tile(codes, values, count + visit, tiles, None, channels, spec)
        item, count = item + 1, count + visit_count(tiles)
        work = receive_work(work_ring, item)


@gluon.jit
def unpack_tile(
    codes: Ring,
    values: Ring,
    count: gl.tensor,
    tiles: TileRange,
    start: gl.tensor,  # the tile's first key, or None to keep every token
    channels: ConstChannels,
    spec: ConstSpec,
) -> None:
    # The eight threads that use shared memory together have 16 codes each of eight rows, which the swizzle spreads over
    # all banks, both as codes and as values.
    layout: gl.constexpr = gl.BlockedLayout([1, 16], [8, 4], [gl.num_warps(), 1], [0, 1])
    rows: gl.constexpr = min(spec.block_n, CHUNK // channels.block_d)
    source = codes.wait(count).reshape([spec.block_n, channels.block_d])
    target = values.acquire(count)[0].reshape([spec.block_n, channels.block_d])
    for row in gl.static_range(0, gl.constexpr(spec.block_n), rows):
        x = unpack_in_order(source.slice(row, rows).load(layout), channels.codec, target.dtype)
        if start is not None:
            x = gl.where(in_range(tiles, start + row + gl.arange(0, rows, gl.SliceLayout(1, layout)))[:, None], x, 0.0)
        target.slice(row, rows).store(x)
    fence_async_shared()  # wgmma is to read what plain stores wrote, and TMA to overwrite what plain loads read
    values.publish(count)
    codes.release(count)
