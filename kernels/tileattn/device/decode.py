"""Few queries: the keys are cut into pieces until every SM has its share, and a second kernel joins the pieces.

An item is one tile of query rows of one KV head of one sequence. Laid end to end, the items' key tiles make a line
of work, and each program takes an equal length of it. So a program may finish one item, do several whole, and open
another: it leaves at most two partial results, however long the context is.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tileattn.device.attend import Queries, attend, store_result
from tileattn.device.keys import Keys
from tileattn.device.merge import States, merge
from tileattn.device.scores import Scoring
from tileattn.device.sequences import SIZES, Batch, Index, Rows, Sequence, query_rows, sequence
from tileattn.device.spec import tiled_name
from tileattn.device.tiles import Span, clip, key_span
from tileattn.device.views import Seal, at, store_rows

SCAN = tl.constexpr(256)  # sequences measured at a time
LEAST_SHARE = tl.constexpr(2)  # tiles


class Scratch(NamedTuple):
    states: States  # (slot, row of the tile)
    tickets: tl.tensor  # (program, 3): how many pieces the item it left open has, its sequence, and which item it is
    opened: int  # a program's slot is its id, plus this for a piece that opens its item
    seal: Seal = None


class Work(NamedTuple):
    """Of a sequence, or of a vector of them."""

    seq: Sequence
    span: Span
    items: int
    cost: int  # of each item: its tiles, and one more for starting and finishing


@triton.jit
def work_of(batch: Batch, id: tl.tensor, scoring: Scoring, short: int, S: tl.constexpr) -> Work:
    seq = sequence(batch, id)
    span = key_span(seq, 0, seq.q_len * S.group, scoring, S)
    mine = (id < sequence_count(batch)) & (seq.q_len <= short)
    items = tl.where(mine, S.kv_heads * tl.cdiv(seq.q_len * S.group, S.block_m), 0)
    return Work(seq, span, items, span.end - span.first + 1)


@triton.jit
def sequence_count(batch: Batch) -> tl.tensor:
    return batch.size + (batch.tensors.cu_q is not None)


@triton.jit
def my_share(batch: Batch, scoring: Scoring, short: int, S: tl.constexpr) -> tuple:
    """The length of a share, the sequence in which this program's begins, and how far into that sequence."""
    total = tl.zeros([], tl.int64)
    for first in range(0, sequence_count(batch), SCAN):
        work = work_of(batch, first + tl.arange(0, SCAN), scoring, short, S)
        total += tl.sum(work.items.to(tl.int64) * work.cost)
    share = tl.maximum(tl.cdiv(total, tl.num_programs(0)), LEAST_SHARE)

    id, skip, ahead = 0, share * tl.program_id(0), share * tl.program_id(0)
    for first in range(0, sequence_count(batch), SCAN):
        work = work_of(batch, first + tl.arange(0, SCAN), scoring, short, S)
        lengths = work.items.to(tl.int64) * work.cost
        passed = tl.cumsum(lengths, 0) <= ahead
        id += tl.sum(passed.to(tl.int32))
        skip -= tl.sum(tl.where(passed, lengths, 0))
        ahead -= tl.sum(lengths)
    return share.to(tl.int32), id, skip


@triton.jit(do_not_specialize=[*SIZES, "short", "splits"], repr=tiled_name("decode_kernel"))
def decode_kernel(
    queries: Queries,
    keys: Keys,
    scoring: Scoring,
    scratch: Scratch,
    index: Index,
    size: int,
    q_size: int,
    k_size: int,
    table_stride: int,
    short: int,  # sequences with more queries than this are the prefill kernel's
    splits: tl.tensor,  # None shares the work evenly
    S: tl.constexpr,
) -> None:
    batch = Batch(index, size, q_size, k_size, table_stride)
    ticket = scratch.tickets + 3 * tl.program_id(0).to(tl.int64)
    pieces, open_id, open_item = 0, 0, 0
    if splits is None:
        share, id, skip = my_share(batch, scoring, short, S)
        left = share
        # What the compiler hoists out of these two loops takes registers from the loop over the tiles.
        while tl.condition(left > 0 and id < sequence_count(batch), disable_licm=True):
            work = work_of(batch, id, scoring, short, S)
            item, done = (skip // work.cost).to(tl.int32), (skip % work.cost).to(tl.int32)
            while tl.condition(left > 0 and item < work.items, disable_licm=True):
                take = tl.minimum(work.cost - done, left)
                attend_piece(queries, keys, scoring, scratch, batch, work, item, done, take, S)
                if done == 0 and take < work.cost:
                    pieces, open_id, open_item = 1 + tl.cdiv(work.cost - take, share), id, item
                left, item, done = left - take, item + 1, 0
            id, skip = id + 1, skip * 0
    else:
        # Each item is cut by its own length alone, so the rest of the batch cannot change its bits.
        room = S.kv_heads * tl.cdiv(short * S.group, S.block_m) * splits
        id, place = tl.program_id(0) // room, tl.program_id(0) % room
        work = work_of(batch, id, scoring, short, S)
        share = tl.maximum(tl.cdiv(work.cost, splits), LEAST_SHARE)
        item, done = place // splits, place % splits * share
        if item < work.items and done < work.cost:
            attend_piece(queries, keys, scoring, scratch, batch, work, item, done, share, S)
            if done == 0 and share < work.cost:
                pieces, open_id, open_item = tl.cdiv(work.cost, share), id, item
    tl.store(ticket, pieces)
    tl.store(ticket + 1, open_id)
    tl.store(ticket + 2, open_item)


@triton.jit
def item_rows(batch: Batch, seq: Sequence, item: tl.tensor, row: tl.tensor, S: tl.constexpr) -> Rows:
    return query_rows(batch, seq, item % S.kv_heads, item // S.kv_heads * S.block_m + row, S)


@triton.jit
def attend_piece(
    queries: Queries,
    keys: Keys,
    scoring: Scoring,
    scratch: Scratch,
    batch: Batch,
    work: Work,
    item: tl.tensor,
    done: tl.tensor,
    take: tl.tensor,
    S: tl.constexpr,
) -> None:
    """`take` of an item's tiles, after the first `done`."""
    row = tl.arange(0, S.block_m)
    rows = item_rows(batch, work.seq, item, row, S)
    first = work.span.first + done
    span = clip(work.span, first, tl.minimum(first + take, work.span.end))
    out, lse = attend(queries.q, keys, (None, None), batch, scoring, work.seq, rows, span, done == 0, S)
    if done == 0 and take >= work.cost:
        store_result(queries, work.seq, rows, out, lse, S)
    else:
        slot = tl.program_id(0) + tl.where(done == 0, scratch.opened, 0)
        store_rows(at(scratch.states.outs, slot, row, 0), out, rows.exists, S)
        place = at(scratch.states.lses, slot, row, 0)
        tl.store(place, lse.top, rows.exists)
        tl.store(place + scratch.states.to_rest, lse.rest, rows.exists)


@triton.jit(do_not_specialize=[*SIZES, "lanes"])
def combine_kernel(
    queries: Queries,
    scratch: Scratch,
    index: Index,
    size: int,
    q_size: int,
    k_size: int,
    table_stride: int,
    lanes: int,  # programs that share the rows of one ticket
    block: tl.constexpr,  # pieces joined at a time
    S: tl.constexpr,
) -> None:
    opener = tl.program_id(0) // lanes
    ticket = scratch.tickets + 3 * opener.to(tl.int64)
    pieces, id, item = tl.load(ticket), tl.load(ticket + 1), tl.load(ticket + 2)
    if pieces > 0:
        batch = Batch(index, size, q_size, k_size, table_stride)
        seq = sequence(batch, id)
        count = tl.minimum(seq.q_len * S.group - item // S.kv_heads * S.block_m, S.block_m)
        for lane in range(tl.program_id(0) % lanes, count, lanes):
            row = lane + tl.arange(0, 1)
            rows = item_rows(batch, seq, item, row, S)
            out, lse = merge(scratch.states, opener, scratch.opened, pieces, row, rows.exists, block, S)
            store_result(queries, seq, rows, out, lse, S)
