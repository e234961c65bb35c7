"""Loads a tile of K and V: from dense tensors, through a block table, or from a list of slots."""

from typing import NamedTuple

import triton
import triton.language as tl

from tileattn.device.common.sequences import Batch, Sequence, page_and_slot
from tileattn.device.common.spec import ConstChannels, ConstSpec
from tileattn.device.common.tiles import TileRange, in_range
from tileattn.device.common.unpack import load_unpacked
from tileattn.device.common.views import KVViews, View, at, load_rows, load_tile, load_values, row_elements
from tileattn.device.triton.pieces import load_tile_pieces


class KVTile(NamedTuple):
    k: tl.tuple  # (block_n, channels) tensors, as in pieces.py
    v: tl.tuple  # for `load_v`
    k_scale: tl.tensor  # (block_n,): ones unless the cache has per-token scales
    v_scale: tl.tensor
    present: tl.tensor  # (block_n,): the keys that were loaded, which in an inner tile are all


@triton.jit
def load_kv(
    kv: KVViews,
    tma: tl.tuple,
    batch: Batch,
    seq: Sequence,
    head: tl.tensor,
    tiles: TileRange,
    start: tl.tensor,
    edge: tl.constexpr,
    spec: ConstSpec,
    k_start: tl.tensor = None,  # takes dense K from another inner tile than V
) -> KVTile:
    step = tl.arange(0, spec.block_n)
    present = in_range(tiles, start + step)
    if spec.sparse:
        slots = tl.load(
            batch.tensors.table + tl.cast(seq.id, tl.int64) * batch.table_stride + start + step, present, -1
        )
        present = slots >= 0
    mask = present if edge else None
    k_scale = tl.full([spec.block_n], 1.0, tl.float32)
    v_scale = k_scale
    if batch.tensors.table is None:
        k = load_dense_k(kv, tma, seq, head, start if k_start is None else k_start, mask, spec)
        v = (load_tile(kv.v, tma[1], seq.id, seq.k_start + start, head, mask, spec.v, spec),)
    else:
        first = 0
        if spec.sparse:
            page, slot = split_slots(slots, kv.page_size, spec)
        elif spec.wide and spec.block_n <= 2 * spec.page_size:
            page, first, slot = one_or_two_pages(batch, seq, tiles, start, edge, spec)
        else:
            page, slot = page_and_slot(batch, seq.id, seq.k_start + start, step, mask, kv.page_size, spec)
        page = tl.minimum(page.to(tl.uint32), tl.cast(kv.pages - 1, tl.uint32))  # a wrong id stays in the cache
        place = page, first, slot
        k = load_parts(rows_at(kv.k, place, head), mask, spec.k_pieces[0], spec.keys_first)
        if spec.latent:
            v = k
        elif spec.v.quantised:
            v = (rows_at(kv.v, place, head),)
        else:
            v = load_parts(rows_at(kv.v, place, head), mask, spec.v)
        if spec.k_split:
            k = k + load_parts(rows_at(kv.k, place, head), mask, spec.k_pieces[1], spec.keys_first)
        if spec.k.token_scales and spec.v.token_scales and spec.block_n == 64 and not spec.latent:
            k_scale, v_scale = load_pair(rows_at(kv.k_scale, place, head), rows_at(kv.v_scale, place, head), mask)
        else:
            if spec.k.token_scales:
                k_scale = load_values(rows_at(kv.k_scale, place, head), mask)
            if spec.v.token_scales:
                v_scale = k_scale if spec.latent else load_values(rows_at(kv.v_scale, place, head), mask)
    return KVTile(k, v, k_scale, v_scale, present)


@triton.jit
def rows_at(view: View, place: tl.tuple, head: tl.tensor) -> tl.tensor:
    """`place` is (page, first, slot). Slots count from `first`, so that their offsets are the same in every tile."""
    page, first, slot = place
    return at(view, page, slot, head) + tl.cast(first, tl.int64) * view.token_stride


@triton.jit
def one_or_two_pages(
    batch: Batch, seq: Sequence, tiles: TileRange, start: tl.tensor, edge: tl.constexpr, spec: ConstSpec
) -> tuple:
    """Look up each page once. A warp spans a wide row, so each thread would otherwise look up many rows."""
    step, middle = tl.arange(0, spec.block_n), start + spec.page_size
    page, first = page_and_slot(batch, seq.id, start, 0, middle > tiles.lo if edge else None, 0, spec)
    page = tl.broadcast_to(page, [spec.block_n])
    if spec.block_n > spec.page_size:
        second, _ = page_and_slot(batch, seq.id, middle, 0, middle < tiles.hi if edge else None, 0, spec)
        page = tl.where(step < spec.page_size, page, second)
    slot = step % spec.page_size
    if spec.keys_first:  # These tall tiles have no registers to spare, so the offsets are recomputed for each tile.
        first, slot = 0, first + slot
    return page, first, slot


@triton.jit
def split_slots(slots: tl.tensor, page_size: int, spec: ConstSpec) -> tuple:
    """Return each slot's page, and its place there. Those of a negative slot mean nothing."""
    slots = slots.to(tl.uint64 if slots.dtype == tl.int64 else tl.uint32)
    size = tl.cast(spec.page_size if spec.page_size else page_size, slots.dtype)
    return slots // size, slots % size


@triton.jit
def load_dense_k(
    kv: KVViews, tma: tl.tuple, seq: Sequence, head: tl.tensor, start: tl.tensor, mask: tl.tensor, spec: ConstSpec
) -> tuple:
    return load_tile_pieces(kv.k, tma[0], seq.id, seq.k_start + start, head, mask, spec)


@triton.jit
def load_v(tile: KVTile, edge: tl.constexpr, spec: ConstSpec) -> tuple:
    """Return V's parts. A quantised V is loaded only now, or it would sit in registers through the softmax."""
    if spec.v.quantised and not spec.latent:
        parts = load_parts(tile.v[0], tile.present if edge else None, spec.v)
    else:
        parts = tile.v
    return parts


@triton.jit
def load_parts(rows: tl.tensor, mask: tl.tensor, channels: ConstChannels, shared: tl.constexpr = False) -> tuple:
    if channels.quantised:
        parts = load_unpacked(rows, mask, channels, shared)
    else:
        parts = (load_rows(rows, mask, channels),)
    return parts


@triton.jit
def load_pair(first: tl.tensor, second: tl.tensor, mask: tl.tensor) -> tuple:
    """Load two vectors as one. Triton 3.6 repeats a load of under one value a thread in each thread that uses it."""
    pointers = tl.where(tl.arange(0, 2)[None, :] == 0, first[:, None], second[:, None])
    return load_values(pointers, None if mask is None else mask[:, None]).split()


@triton.jit
def load_offset(kv: KVViews, head: tl.tensor, mask: tl.tensor, channels: ConstChannels) -> tl.tensor:
    """Return (heads, block_d) of the cache's `k_offset`."""
    rows = at(kv.k_offset, 0, 0, head) + channels.start
    pointers, exists = row_elements(rows, mask, 4, channels.dim, channels.block_d)
    return tl.load(pointers, exists, 0)
