"""The latent decode kernel's loader: a warpgroup that walks the team's share, and gathers each tile's keys row by row.

Pointers take a mask, unlike TMA. So pages may have any size, a sparse call may name any slots, and a key that no query
sees arrives as zeros without being read.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared

from tileattn.device.common.scores import Scoring
from tileattn.device.common.sequences import Batch, page_and_slot, sequence_count
from tileattn.device.common.spec import ConstChannels, ConstSpec
from tileattn.device.common.tiles import in_range, tile_count, tile_start
from tileattn.device.common.views import KVViews, at
from tileattn.device.hopper.codes import unpack_words
from tileattn.device.hopper.decode_buffers import LEFT, REST, RIGHT, Buffers, piece
from tileattn.device.hopper.decode_jobs import Job, next_job, send_end, send_job
from tileattn.device.hopper.ring import Ring
from tileattn.device.hopper.scales import scale_factor
from tileattn.device.triton.keys import split_slots
from tileattn.device.triton.shares import Routing, Share

# A thread moves 16 bytes at a time. Eight threads copy one swizzled row of values.
VALUE_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
# Words of codes double as they are unpacked. Eight threads then store to two rows, which the swizzle keeps apart.
WORD_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0]))


class Keys(NamedTuple):
    """Where each key of a tile is."""

    page: gl.tensor
    slot: gl.tensor
    present: gl.tensor


@gluon.jit
def loader(
    buffers: Buffers, share: Share, routing: Routing, kv: KVViews, batch: Batch, scoring: Scoring, spec: ConstSpec
) -> None:
    rest, jobs, count = share, gl.to_tensor(0), gl.to_tensor(0)
    # What the compiler hoists out of this loop takes registers from the loop over the tiles.
    while tl.condition(rest.length > 0 and rest.seq_id < sequence_count(batch), disable_licm=True):
        job, rest = next_job(rest, share.length, batch, scoring, routing, spec)
        if job.work.exists:
            send_job(buffers.jobs, jobs, job)
            count = load_tiles(buffers, count, job, kv, batch, scoring, True, spec)
            if not spec.sparse:
                count = load_tiles(buffers, count, job, kv, batch, scoring, False, spec)
            jobs += 1
    send_end(buffers.jobs, jobs)
    if not spec.k.quantised:  # a thread must not end before its copies
        async_copy.commit_group()
        async_copy.wait_group(0)


@gluon.jit
def load_tiles(
    buffers: Buffers,
    count: gl.tensor,
    job: Job,
    kv: KVViews,
    batch: Batch,
    scoring: Scoring,
    edge: gl.constexpr,
    spec: ConstSpec,
) -> gl.tensor:
    """Load the job's edge tiles or its inner tiles, and return the count of the next. Pages are looked up ahead."""
    keys = find_keys(job, 0, kv, batch, edge, spec)
    for visit in range(tile_count(job.tiles, edge)):
        if spec.k.quantised:
            unpack_left(buffers, count, keys, kv, edge, spec)
            next_keys = find_keys(job, visit + 1, kv, batch, edge, spec)
            unpack_right(buffers, count, keys, kv, scoring, edge, spec)
        else:
            next_keys = find_keys(job, visit + 1, kv, batch, edge, spec)
            copy_tile(buffers, count, keys, kv, edge, spec)
        keys, count = next_keys, count + 1
    return count


@gluon.jit
def copy_tile(buffers: Buffers, count: gl.tensor, keys: Keys, kv: KVViews, edge: gl.constexpr, spec: ConstSpec) -> None:
    copy_piece(buffers.left.acquire(count)[0], kv, keys, edge, piece(spec, LEFT))
    copy_piece(buffers.rest.index(buffers.left.stage(count)), kv, keys, edge, piece(spec, REST))
    prefetch(kv, keys, piece(spec, RIGHT))
    publish_after_copies(buffers.left, count)
    copy_piece(buffers.right.acquire(count)[0], kv, keys, edge, piece(spec, RIGHT))
    note_padding(buffers, count, keys, spec)
    publish_after_copies(buffers.right, count)


@gluon.jit
def unpack_left(
    buffers: Buffers, count: gl.tensor, keys: Keys, kv: KVViews, edge: gl.constexpr, spec: ConstSpec
) -> None:
    """Shared memory has no room for the codes. They wait for their buffer in registers, half a tile at a time."""
    left, rest = load_words(kv, keys, edge, piece(spec, LEFT)), load_words(kv, keys, edge, piece(spec, REST))
    prefetch(kv, keys, piece(spec, RIGHT))
    store_values(buffers.left.acquire(count)[0], left, spec)
    store_values(buffers.rest.index(buffers.left.stage(count)), rest, spec)
    publish_after_stores(buffers.left, count)


@gluon.jit
def unpack_right(
    buffers: Buffers, count: gl.tensor, keys: Keys, kv: KVViews, scoring: Scoring, edge: gl.constexpr, spec: ConstSpec
) -> None:
    right = load_words(kv, keys, edge, piece(spec, RIGHT))
    if spec.k.token_scales:
        scales = gl.load(at(kv.k_scale, keys.page, keys.slot, 0), keys.present if edge else True, 0.0)
    store_values(buffers.right.acquire(count)[0], right, spec)
    if spec.k.token_scales:
        buffers.scales.index(buffers.right.stage(count)).store(scales * scale_factor(scoring, spec))
    note_padding(buffers, count, keys, spec)
    publish_after_stores(buffers.right, count)


@gluon.jit
def find_keys(job: Job, visit: gl.tensor, kv: KVViews, batch: Batch, edge: gl.constexpr, spec: ConstSpec) -> Keys:
    """After the last visit no key is present."""
    seq, start = job.work.seq, tile_start(job.tiles, visit, edge, spec)
    step = gl.arange(0, spec.block_n, gl.SliceLayout(1, WORD_LAYOUT if spec.k.quantised else VALUE_LAYOUT))
    present = gl.full_like(step, True, dtype=gl.int1) & (visit < tile_count(job.tiles, edge))
    if edge:
        present &= in_range(job.tiles, start + step)
    if spec.sparse:
        table = batch.tensors.table + gl.cast(seq.id, gl.int64) * batch.table_stride
        slots = gl.load(table + start + step, present, -1)
        present = slots >= 0
        page, slot = split_slots(slots, kv.page_size, spec)
    else:
        page, slot = page_and_slot(batch, seq.id, seq.k_start + start, step, present, kv.page_size, spec)
    page = gl.minimum(page.to(gl.uint32), gl.cast(kv.pages - 1, gl.uint32))  # a wrong id stays in the cache
    return Keys(page, slot, present)


@gluon.jit
def note_padding(buffers: Buffers, count: gl.tensor, keys: Keys, spec: ConstSpec) -> None:
    if spec.sparse:
        buffers.present.index(buffers.right.stage(count)).store(keys.present.to(gl.int32))


@gluon.jit
def prefetch(kv: KVViews, keys: Keys, channels: ConstChannels) -> None:
    """The right half is loaded late, and would not come from memory in time. This brings it into L2."""
    rows: gl.constexpr = keys.page.type.layout.parent
    layout: gl.constexpr = gl.BlockedLayout([1, 1], rows.threads_per_warp, rows.warps_per_cta, rows.order)
    first = gl.convert_layout(at(kv.k, keys.page, keys.slot, 0), gl.SliceLayout(1, layout), assert_trivial=True)
    lanes: gl.constexpr = rows.threads_per_warp[1]
    channel = channels.start + gl.arange(0, lanes, gl.SliceLayout(0, layout)) * (channels.dim // lanes)
    code: gl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
    gl.inline_asm_elementwise(code, "=r,l", [first[:, None] + channel[None, :]], gl.int32, is_pure=False, pack=1)


@gluon.jit
def piece_pointers(
    kv: KVViews, keys: Keys, edge: gl.constexpr, dtype: gl.constexpr, channels: ConstChannels, layout: gl.constexpr
) -> tuple:
    """Return pointers to a piece of each key, as elements of `dtype`, and the mask of those that exist."""
    packed: gl.constexpr = dtype.primitive_bitwidth // kv.k.ptr.dtype.element_ty.primitive_bitwidth
    first = (at(kv.k, keys.page, keys.slot, 0) + channels.start).to(gl.pointer_type(dtype))
    column = gl.arange(0, channels.block_d // packed, gl.SliceLayout(0, layout))[None, :]
    exists = column < channels.dim // packed
    return gl.multiple_of(first[:, None] + column, [1, 16]), keys.present[:, None] & exists if edge else exists


@gluon.jit
def copy_piece(
    buffer: gl.shared_memory_descriptor, kv: KVViews, keys: Keys, edge: gl.constexpr, channels: ConstChannels
) -> None:
    pointers, mask = piece_pointers(kv, keys, edge, buffer.dtype, channels, VALUE_LAYOUT)
    async_copy.async_copy_global_to_shared(buffer, pointers, mask, cache_modifier=".cg")


@gluon.jit
def publish_after_copies(ring: Ring, count: gl.tensor) -> None:
    """Each thread holds the phase open until its copies have landed, so the loader need not wait for them."""
    async_copy.mbarrier_arrive(ring.full.index(ring.stage(count)))
    ring.publish(count)


@gluon.jit
def publish_after_stores(ring: Ring, count: gl.tensor) -> None:
    fence_async_shared()
    ring.publish(count)


@gluon.jit
def load_words(kv: KVViews, keys: Keys, edge: gl.constexpr, channels: ConstChannels) -> gl.tensor:
    pointers, mask = piece_pointers(kv, keys, edge, gl.int32, channels, WORD_LAYOUT)
    return gl.load(pointers, mask, 0, cache_modifier=".cg")


@gluon.jit
def store_values(buffer: gl.shared_memory_descriptor, words: gl.tensor, spec: ConstSpec) -> None:
    pairs = unpack_words(words, spec.k.codec)
    buffer._reinterpret(gl.int32, pairs.shape, gl.NVMMASharedLayout(128, 32)).store(pairs)
