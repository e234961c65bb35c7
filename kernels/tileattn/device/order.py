"""Which tile of which sequence a program of the prefill and backward kernels takes."""

import triton
import triton.language as tl

from tileattn.device.sequences import Batch, bounded

PROBES = tl.constexpr(128)


@triton.jit
def my_tile(
    batch: Batch,
    cu: tl.tensor,
    tokens: int,
    section: int,
    rows_per_token: tl.constexpr,
    late_first: tl.constexpr,
    S: tl.constexpr,
) -> tuple:
    """(sequence, KV head, first row). Under a causal mask the longest tiles start first, so the last wave is short."""
    program = tl.program_id(0)
    if cu is None:
        # The programs of a section of (sequence, KV head) streams run together, and find their streams in L2.
        tiles = tl.cdiv(tokens * rows_per_token, S.block_m)
        first = program // (section * tiles) * section
        width = tl.minimum(section, batch.size * S.kv_heads - first)
        rank = program - first * tiles
        stream, tile = first + rank % width, rank // width
        id, kv_head = stream // S.kv_heads, stream % S.kv_heads
        if late_first:
            tile = tiles - 1 - tile
    else:
        places = tl.num_programs(0) // S.kv_heads
        kv_head, place = program // places, program % places
        if late_first:
            place = places - 1 - place
        id, tile = find_place(cu, batch.size, tokens, place, rows_per_token, S)
    return id, kv_head, tile * S.block_m


@triton.jit
def find_place(
    cu: tl.tensor, size: int, tokens: int, place: tl.tensor, rows_per_token: tl.constexpr, S: tl.constexpr
) -> tuple:
    """Sequence i's tiles start at place cu[i] // block_m + i, in rows: room for all, with no prefix sum."""
    id, first, candidates = place * 0, place * 0, size + 1
    while candidates > 1:
        candidates = tl.cdiv(candidates, PROBES)
        probe = id + tl.arange(0, PROBES) * candidates
        starts = bounded(cu + probe, probe <= size, 0, tokens) * rows_per_token // S.block_m + probe
        before = (probe <= size) & (starts <= place)
        id, first = tl.max(tl.where(before, probe, id)), tl.max(tl.where(before, starts, first))
    return id, place - first
