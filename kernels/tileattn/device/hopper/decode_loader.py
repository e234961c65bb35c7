"""The latent decode kernel's loader: a warpgroup that walks the team's share, and gathers each tile's keys row by row.

Pointers take a mask, unlike TMA. So pages may have any size, a sparse call may name any slots, and a key that no query
sees arrives as zeros without being read.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared

from tileattn.device.common.scores import Scoring
from tileattn.device.common.sequences import Batch, page_and_slot, sequence_count
from tileattn.device.common.spec import ConstChannels, ConstSpec
from tileattn.device.common.tiles import in_range, tile_count
from tileattn.device.common.views import KVViews, at
from tileattn.device.hopper.codes import unpack_words
from tileattn.device.hopper.decode_buffers import LEFT, REST, RIGHT, Buffers, piece
from tileattn.device.hopper.decode_jobs import Job, next_job, send_end, send_job
from tileattn.device.hopper.ring import Ring
from tileattn.device.hopper.scales import scale_factor
from tileattn.device.hopper.visits import visit_start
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
    while rest.length > 0 and rest.seq_id < sequence_count(batch):
        job, rest = next_job(rest, share.length, batch, scoring, routing, spec)
        if job.work.exists:
            send_job(buffers.jobs, jobs, job)
            if spec.k.quantised:
                unpack_tiles(buffers, count, job, kv, batch, scoring, spec)
            else:
                copy_tiles(buffers, count, job, kv, batch, spec)
            jobs, count = jobs + 1, count + job.tiles.end - job.tiles.first
    send_end(buffers.jobs, jobs)
    if not spec.k.quantised:  # a thread must not end before its copies
        async_copy.commit_group()
        async_copy.wait_group(0)


@gluon.jit
def copy_tiles(buffers: Buffers, count: gl.tensor, job: Job, kv: KVViews, batch: Batch, spec: ConstSpec) -> None:
    for visit in range(job.tiles.end - job.tiles.first):
        keys = find_keys(job, visit, kv, batch, VALUE_LAYOUT, spec)
        left, stage = buffers.left.acquire(count)[0], buffers.left.stage(count)
        copy_piece(left, kv, keys, piece(spec, LEFT))
        copy_piece(buffers.rest.index(stage), kv, keys, piece(spec, REST))
        if spec.sparse:
            buffers.present.index(stage).store(keys.present.to(gl.int32))
        publish_after_copies(buffers.left, count)
        copy_piece(buffers.right.acquire(count)[0], kv, keys, piece(spec, RIGHT))
        publish_after_copies(buffers.right, count)
        count += 1


@gluon.jit
def unpack_tiles(
    buffers: Buffers, count: gl.tensor, job: Job, kv: KVViews, batch: Batch, scoring: Scoring, spec: ConstSpec
) -> None:
    """Shared memory has no room for the codes. They wait in registers, half a tile at a time, for their buffer."""
    keys, visit = find_keys(job, 0, kv, batch, WORD_LAYOUT, spec), gl.to_tensor(0)
    for inner in gl.static_range(1 if spec.sparse else 2):
        for _ in range(tile_count(job.tiles, not inner)):
            left, rest = (
                load_words(kv, keys, not inner, piece(spec, LEFT)),
                load_words(kv, keys, not inner, piece(spec, REST)),
            )
            stage = buffers.left.stage(count + visit)
            if spec.k.token_scales:
                scales = gl.load(at(kv.k_scale, keys.page, keys.slot, 0), keys.present, 0.0)
            store_values(buffers.left.acquire(count + visit)[0], left, spec)
            store_values(buffers.rest.index(stage), rest, spec)
            if spec.k.token_scales:
                buffers.scales.index(stage).store(scales * scale_factor(scoring, spec))
            if spec.sparse:
                buffers.present.index(stage).store(keys.present.to(gl.int32))
            fence_async_shared()
            buffers.left.publish(count + visit)

            right = load_words(kv, keys, not inner, piece(spec, RIGHT))
            keys = find_keys(job, visit + 1, kv, batch, WORD_LAYOUT, spec)
            store_values(buffers.right.acquire(count + visit)[0], right, spec)
            fence_async_shared()
            buffers.right.publish(count + visit)
            visit += 1


@gluon.jit
def find_keys(job: Job, visit: gl.tensor, kv: KVViews, batch: Batch, layout: gl.constexpr, spec: ConstSpec) -> Keys:
    """After the job's last visit no key is present."""
    seq, tiles = job.work.seq, job.tiles
    start, step = visit_start(tiles, visit, spec), gl.arange(0, spec.block_n, gl.SliceLayout(1, layout))
    present = in_range(tiles, start + step) & (visit < tiles.end - tiles.first)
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
def copy_piece(buffer: gl.shared_memory_descriptor, kv: KVViews, keys: Keys, channels: ConstChannels) -> None:
    pointers, mask = piece_pointers(kv, keys, True, buffer.dtype, channels, VALUE_LAYOUT)
    async_copy.async_copy_global_to_shared(buffer, pointers, mask, cache_modifier=".cg")


@gluon.jit
def publish_after_copies(ring: Ring, count: gl.tensor) -> None:
    """Each thread holds the phase open until its copies have landed, so the loader need not wait for them."""
    async_copy.mbarrier_arrive(ring.full.index(ring.stage(count)))
    ring.publish(count)


@gluon.jit
def load_words(kv: KVViews, keys: Keys, edge: gl.constexpr, channels: ConstChannels) -> gl.tensor:
    pointers, mask = piece_pointers(kv, keys, edge, gl.int32, channels, WORD_LAYOUT)
    return gl.load(pointers, mask, 0, cache_modifier=".cg")


@gluon.jit
def store_values(buffer: gl.shared_memory_descriptor, words: gl.tensor, spec: ConstSpec) -> None:
    pairs = unpack_words(words, spec.k.codec)
    buffer._reinterpret(gl.int32, pairs.shape, gl.NVMMASharedLayout(128, 32)).store(pairs)
