"""How TMA brings a tile of K or V into shared memory: as one box of a dense tensor, or as a box from each of its pages.

TMA checks a box against the bounds of the tensor, and gives zeros for what lies outside. So a wrong page id reads
nothing outside the cache, and a box that no query sees is sent there on purpose.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tileattn.device.common.scores import Scoring
from tileattn.device.common.sequences import Batch, page_and_slot
from tileattn.device.common.spec import ConstSpec
from tileattn.device.hopper.scheduler import Work

NO_PAGE = gl.constexpr(-1)


class Tile(NamedTuple):
    """Where a tile's keys and values are. A dense tensor counts as one page for each sequence."""

    head: gl.tensor
    boxes: gl.tuple  # the (page, slot) at which each box starts
    first: gl.tensor  # Some query of the sequence sees the tile's rows [first, end). The others may hold anything.
    end: gl.tensor


@gluon.jit
def locate_tile(
    source: gl.tensor, work: Work, start: gl.tensor, batch: Batch, page_size: int, scoring: Scoring, spec: ConstSpec
) -> Tile:
    """Look up the block_n keys from `start`. It reads no table entry that lies outside the seen rows."""
    seq, first, end = work.seq, 0, spec.block_n
    if spec.has_left_window:
        first = gl.minimum(gl.maximum(seq.k_len - seq.q_len - scoring.left, start) - start, spec.block_n)
    if spec.packed or batch.tensors.table is not None:  # a dense sequence ends with its tensor
        end = gl.minimum(gl.maximum(seq.k_len - start, 0), spec.block_n)

    tokens: gl.constexpr = source.block_shape[2]
    boxes = ()
    for row in gl.static_range(0, gl.constexpr(spec.block_n), tokens):
        seen = (row + tokens > first) & (row < end)
        if batch.tensors.table is None:
            page, slot = 0 if spec.packed else seq.id, seq.k_start + start
        else:
            page, slot = page_and_slot(batch, seq.id, start, row, seen, page_size, spec)
        boxes += ((gl.where(seen, page.to(gl.int32), NO_PAGE), slot),)  # type: ignore[assignment, attr-defined]
    return Tile(work.kv_head, boxes, first, end)


@gluon.jit
def copy_tile(
    source: gl.tensor,
    tile: Tile,
    buffer: gl.shared_memory_descriptor,
    barrier: gl.shared_memory_descriptor,
    first_channel: gl.constexpr = 0,
) -> None:
    """Start to copy the tile into `buffer`. That counts as an arrival on `barrier`, once the last byte has landed.

    A swizzled tile lies in shared memory as (panels, keys, 128 bytes), so a page takes one copy for each panel.
    """
    tokens: gl.constexpr = source.block_shape[2]
    channels: gl.constexpr = source.block_shape[3]
    boxes: gl.constexpr = len(tile.boxes)
    panels: gl.constexpr = buffer.shape[3] // channels
    places = buffer._reinterpret(source.dtype, [panels * boxes, 1, 1, tokens, channels], source.layout)
    mbarrier.expect(barrier, panels * boxes * source.block_type.nbytes)
    for box in gl.static_range(boxes):
        page, slot = tile.boxes[box]
        for panel in gl.static_range(panels):
            corner = [page, tile.head, slot, first_channel + panel * channels]
            tma.async_copy_global_to_shared(source, corner, barrier, places.index(panel * boxes + box))
