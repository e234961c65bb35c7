"""The forward kernel's producer: one warp that takes the program's work and keeps the K and V rings full by TMA."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from tileattn.device.common.scores import Scoring
from tileattn.device.common.sequences import Batch
from tileattn.device.common.spec import ConstSpec
from tileattn.device.common.views import KVViews
from tileattn.device.hopper.pages import Tile, copy_tile, locate_tile
from tileattn.device.hopper.ring import Ring
from tileattn.device.hopper.scheduler import LANES, Cursor, Schedule, find_work, next_ticket, send_work
from tileattn.device.hopper.visits import first_key, visit_count, visit_start, work_tiles


class Rings(NamedTuple):
    work: Ring
    k: Ring
    v: Ring
    scales: gl.shared_memory_descriptor  # the slots of scales.py, or None
    k_rest: gl.shared_memory_descriptor  # K's second piece for each stage of its ring, or None


@gluon.jit
def producer(
    rings: Rings,
    landed: gl.shared_memory_descriptor,
    k_tma: gl.tensor,
    v_tma: gl.tensor,
    kv: KVViews,
    batch: Batch,
    scoring: Scoring,
    schedule: Schedule,
    spec: ConstSpec,
) -> None:
    zero = gl.to_tensor(0)
    work, cursor = find_work(gl.program_id(0), Cursor(zero, zero), batch, schedule, spec)
    send_work(rings.work, 0, work)
    item, count = zero, zero
    while work.exists:
        tiles = work_tiles(work, scoring, spec)
        start = first_key(visit_start(tiles, 0, spec), work, tiles, scoring, spec)
        tile = locate_tile(k_tma, work, start, batch, kv.page_size, scoring, spec)
        load_k(rings, count, k_tma, tile)
        for visit in range(1, visit_count(tiles)):  # K runs one tile ahead of V, as the consumers do
            start = first_key(visit_start(tiles, visit, spec), work, tiles, scoring, spec)
            next_tile = locate_tile(k_tma, work, start, batch, kv.page_size, scoring, spec)
            load_k(rings, count + 1, k_tma, next_tile)
            load_v(rings.v, count, v_tma, tile, landed)
            count, tile = count + 1, next_tile

        # The last V has to wait for a buffer, which hides the search. An earlier ticket would balance the SMs worse.
        next_work, cursor = find_work(next_ticket(schedule), cursor, batch, schedule, spec)
        send_work(rings.work, item + 1, next_work)
        load_v(rings.v, count, v_tma, tile, landed)
        item, count, work = item + 1, count + 1, next_work


@gluon.jit
def load_k(rings: Rings, count: gl.tensor, source: gl.tensor, tile: Tile) -> None:
    """Keys that no query sees may hold anything, since the mask replaces their scores."""
    buffer, full = rings.k.acquire(count)
    copy_tile(source, tile, buffer, full)
    if rings.k_rest is not None:
        copy_tile(source, tile, rings.k_rest.index(rings.k.stage(count)), full, buffer.shape[3])


@gluon.jit
def load_v(ring: Ring, count: gl.tensor, source: gl.tensor, tile: Tile, landed: gl.shared_memory_descriptor) -> None:
    """TMA takes no mask, and a weight of 0 would not silence a NaN. So a box that is seen only in part is trimmed here.

    The rest of it is the next packed sequence, the unused slots of a page, or keys left of every window. Codes of 8
    bits are left to their unpacker.
    """
    tokens: gl.constexpr = source.block_shape[2]
    buffer, full = ring.acquire(count)
    if source.dtype != gl.uint8 and (tile.first | tile.end) % tokens != 0:
        copy_tile(source, tile, buffer, landed)
        mbarrier.wait(landed, 0)
        mbarrier.arrive(landed)  # skips phase 1, so that the next tile lands in phase 0 again
        mbarrier.wait(landed, 1)  # returns at once, but PTX wants every phase waited for
        clear_rows(buffer, tile.first // tokens * tokens, tile.first)
        clear_rows(buffer, tile.end, gl.cdiv(tile.end, tokens) * tokens)
        fence_async_shared()
        ring.publish(count)
    else:
        copy_tile(source, tile, buffer, full)


@gluon.jit
def clear_rows(buffer: gl.shared_memory_descriptor, first: gl.tensor, end: gl.tensor) -> None:
    """The swizzle permutes only the 128 bytes that a row has in a panel, so one store of the warp clears them."""
    tokens: gl.constexpr = buffer.shape[2]
    panels: gl.constexpr = buffer.shape[3] // (2 * LANES)
    lines = buffer._reinterpret(gl.int32, [panels * tokens, LANES], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    zeros = gl.zeros([LANES], gl.int32, gl.BlockedLayout([1], [LANES], [1], [0]))
    for row in range(first, end):
        for panel in gl.static_range(panels):
            lines.index(panel * tokens + row).store(zeros)
