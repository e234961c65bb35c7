"""The forward kernel for few queries, and the whole of a decode step: append, attend over splits of the keys, merge.

shares.py says which program takes which split. Programs meet only at `counters`, which every launch finds as zeros and
leaves as zeros.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tileattn.device.common.rotations import RopeTables
from tileattn.device.common.scores import Scoring
from tileattn.device.common.sequences import SIZES, Batch, IndexTensors, query_rows, sequence_count
from tileattn.device.common.spec import ConstSpec, tiled_name
from tileattn.device.common.tile_lists import listed, tile_list
from tileattn.device.common.tiles import clip
from tileattn.device.common.views import KVViews, QueryViews
from tileattn.device.triton.append import APPEND_COUNTERS, NewTokens, append_by_ticket, await_append, reset_append
from tileattn.device.triton.attend import attend
from tileattn.device.triton.merge import States
from tileattn.device.triton.shares import (
    SCAN,
    Routing,
    Split,
    Work,
    Worker,
    find_share,
    next_split,
    route,
    uniform_share,
    work_of,
)
from tileattn.device.triton.splits import LOAD_ELEMENTS, leaf, merge_in_strips, merge_whole

LIMITS = ["max_q_len", "max_turn_len", "sm_count", "splits", "max_items", "counters_per_item"]


@triton.jit(do_not_specialize=[*SIZES, *LIMITS], repr=tiled_name("decode_kernel"))
def decode_kernel(
    queries: QueryViews,
    kv: KVViews,
    scoring: Scoring,
    new: NewTokens,  # these two may be None
    rope: RopeTables,
    partials: States,  # (slot, row of the tile)
    counters: tl.tensor,
    taken: tl.tensor,  # where to mark the sequences that a prefill kernel must skip, or None
    index: IndexTensors,
    size: int,
    q_size: int,
    k_size: int,
    table_stride: int,
    max_q_len: int,  # these three are for `route`
    max_turn_len: int,
    sm_count: int,
    splits: tl.tensor,  # of each item, or None to cut items only where shares end
    max_items: int,  # these two matter only with `splits`
    counters_per_item: int,
    dependent_launch: tl.constexpr,
    append_spec: tl.constexpr,  # None unless this is a decode step
    spec: ConstSpec,
) -> None:
    if dependent_launch:
        gdc_wait()  # before any access to memory: the kernel ahead may still be running
        gdc_launch_dependents()
    batch = Batch(index, size, q_size, k_size, table_stride)

    if append_spec is not None:
        append_by_ticket(new, kv, rope, batch, counters, append_spec)
    worker = Worker(tl.program_id(0), tl.num_programs(0), tl.arange(0, SCAN))
    if taken is None:
        routing = Routing(max_q_len, 0, 0)
    else:
        routing = route(worker, batch, scoring, max_q_len, max_turn_len, sm_count, spec)
    share, seq_id, item, done, earlier_items = uniform_share(find_share(worker, batch, scoring, routing, taken, spec))
    if append_spec is not None:
        await_append(batch, counters, append_spec)

    left = share
    # What the compiler hoists out of these two loops takes registers from the loop over the tiles.
    while tl.condition(left > 0 and seq_id < sequence_count(batch), disable_licm=True):
        work = work_of(batch, seq_id, scoring, routing, spec)
        while tl.condition(left > 0 and item < work.items, disable_licm=True):
            split = next_split(
                worker.id, work.cost, earlier_items + item, done, left, share, splits, max_items, counters_per_item
            )
            if split.starts:
                attend_split(queries, kv, scoring, partials, counters, batch, work, item, done, split, spec)
            left, done = left - split.length, done + split.length
            item, done = item + (done == work.cost).to(tl.int32), tl.where(done == work.cost, 0, done)
        seq_id, item, earlier_items = seq_id + 1, 0, earlier_items + work.items

    if append_spec is not None:
        reset_append(batch, counters, append_spec)


@triton.jit
def attend_split(
    queries: QueryViews,
    kv: KVViews,
    scoring: Scoring,
    partials: States,
    counters: tl.tensor,
    batch: Batch,
    work: Work,
    item: tl.tensor,
    done: tl.tensor,
    split: Split,
    spec: ConstSpec,
) -> None:
    """Attend to the split's tiles, which follow the item's first `done`. The last split to end stores the result."""
    row, kv_head, first_row = tl.arange(0, spec.block_m), item % spec.kv_heads, item // spec.kv_heads * spec.block_m
    rows = query_rows(batch, work.seq, kv_head, first_row + row, spec)
    order = tile_list(scoring, work.seq.id, kv_head, first_row, spec)
    tiles = listed(work.tiles, order)
    if order is None:
        first = tiles.first + done
        tiles = clip(tiles, first, tl.minimum(first + split.length, tiles.end))
    else:  # the line of work knows no mask, so a split takes its fraction of the item's list
        count = tiles.end.to(tl.int64)
        first, end = done * count // work.cost, (done + split.length) * count // work.cost
        tiles = clip(tiles, first.to(tl.int32), end.to(tl.int32))
    out, lse = attend(queries.q, kv, (None, None), batch, scoring, work.seq, rows, tiles, order, done == 0, spec)

    node = leaf(split, counters + APPEND_COUNTERS)
    if spec.block_m * spec.v.block_d <= LOAD_ELEMENTS:
        merge_whole(out, lse, node, partials, queries, work.seq, rows, spec)
    else:
        merge_in_strips(out, lse, node, partials, queries, work.seq, rows, batch, first_row, spec)
