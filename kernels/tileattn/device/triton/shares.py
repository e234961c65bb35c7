"""How the decode kernel divides a batch among its programs. The lengths are on the device, so the programs do it.

An item is one tile of query rows of one KV head of one sequence. Laid end to end, the items' key tiles make a line of
work, and each program takes an equal share of it. A split is a run of one item's tiles that gives one partial result.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tileattn.device.common.scores import Scoring
from tileattn.device.common.sequences import Batch, Sequence, sequence, sequence_count
from tileattn.device.common.spec import ConstSpec
from tileattn.device.common.tiles import TileRange, key_tiles, uniform

SCAN = tl.constexpr(256)  # sequences measured at a time
MIN_SPLIT = tl.constexpr(2)  # tiles
PREFILL_ROWS = tl.constexpr(128)  # of a usual prefill tile
LONG_CONTEXT = tl.constexpr(2048)  # keys
KEYS_PER_QUERY = tl.constexpr(4)  # at least, in a short turn


class Worker(NamedTuple):
    """Who takes a share: a program, or in the Hopper kernel a team of programs."""

    id: int
    workers: int
    scan: tl.tensor  # arange(SCAN), for which Gluon needs a layout


class Routing(NamedTuple):
    """Which sequences the decode kernel takes. The rest are left to a prefill kernel."""

    max_q_len: int  # all that have up to this many queries
    max_turn_len: int  # and short turns: those with up to this many queries
    min_context: int  # that see at least this many keys


class Work(NamedTuple):
    """The work of one sequence, or of a vector of sequences."""

    seq: Sequence
    tiles: TileRange
    items: int  # 0 for a sequence that is left to prefill
    cost: int  # of each item: its tiles, and one more for starting and finishing


class Share(NamedTuple):
    """Where a program's share of the line begins."""

    length: int
    seq_id: int
    item: int  # of that sequence
    done: int  # how far into that item
    earlier_items: int  # those of the sequences before it


class Split(NamedTuple):
    length: int  # on the line
    starts: bool  # false for the rest of a fixed split that began in an earlier share
    number: int  # among the splits of its item
    total: int  # of those splits
    first_slot: int  # of the item's partial results, which lie side by side
    first_counter: int  # of the item's counters, which do too


@triton.jit
def work_of(batch: Batch, seq_id: tl.tensor, scoring: Scoring, routing: Routing, spec: ConstSpec) -> Work:
    seq = sequence(batch, seq_id)
    tiles = key_tiles(seq, 0, seq.q_len * spec.group, scoring, spec)
    keys = tiles.hi - tiles.lo
    is_turn = (keys >= routing.min_context) & (seq.q_len <= tl.minimum(keys // KEYS_PER_QUERY, routing.max_turn_len))
    taken = (seq_id < sequence_count(batch)) & ((seq.q_len <= routing.max_q_len) | is_turn)
    items = tl.where(taken, spec.kv_heads * tl.cdiv(seq.q_len * spec.group, spec.block_m), 0)
    return Work(seq, tiles, items, tiles.end - tiles.first + 1)


@triton.jit
def route(
    worker: Worker, batch: Batch, scoring: Scoring, max_q_len: int, max_turn_len: int, sm_count: int, spec: ConstSpec
) -> Routing:
    """Split a turn if one prefill program would read over twice as many keys for it as the mean SM reads in all.

    An `sm_count` of 0 leaves the rest of the batch out of the choice.
    """
    min_context = tl.cast(LONG_CONTEXT, tl.int64)
    if sm_count > 0:
        load = tl.cast(0, tl.int64)  # the keys that all prefill programs would read
        for first in range(0, sequence_count(batch), SCAN):
            seq = sequence(batch, first + worker.scan)
            tiles = key_tiles(seq, 0, seq.q_len * spec.group, scoring, spec)
            keys = tl.maximum(tiles.hi - tiles.lo - (seq.q_len // 2 if spec.has_right_window else 0), 0)
            programs = spec.kv_heads * tl.cdiv(seq.q_len * spec.group, PREFILL_ROWS)
            load += tl.sum(tl.where(seq.q_len > max_q_len, programs.to(tl.int64) * keys, 0))
        min_context = tl.maximum(min_context, 2 * load // sm_count + 1)
    return Routing(max_q_len, max_turn_len, tl.minimum(min_context, batch.k_size + 1).to(tl.int32))


@triton.jit
def find_share(
    worker: Worker, batch: Batch, scoring: Scoring, routing: Routing, taken: tl.tensor, spec: ConstSpec
) -> Share:
    """`taken` may be None. Otherwise program 0 marks in it the sequences that the prefill kernel must skip."""
    total = tl.cast(0, tl.int64)
    for first in range(0, sequence_count(batch), SCAN):
        work = work_of(batch, first + worker.scan, scoring, routing, spec)
        total += tl.sum(work.items.to(tl.int64) * work.cost)
        if taken is not None:
            tl.store(taken + work.seq.id, work.items, (work.seq.id < sequence_count(batch)) & (tl.program_id(0) == 0))
    length = tl.maximum(tl.cdiv(total, worker.workers), MIN_SPLIT)

    seq_id, earlier_items, skip, ahead = 0, 0, length * worker.id, length * worker.id
    for first in range(0, sequence_count(batch), SCAN):
        work = work_of(batch, first + worker.scan, scoring, routing, spec)
        lengths = work.items.to(tl.int64) * work.cost
        passed = tl.cumsum(lengths, 0) <= ahead
        seq_id += tl.sum(passed.to(tl.int32))
        earlier_items += tl.sum(tl.where(passed, work.items, 0))
        skip -= tl.sum(tl.where(passed, lengths, 0))
        ahead -= tl.sum(lengths)
    cost = work_of(batch, seq_id, scoring, routing, spec).cost
    item = skip // cost
    return Share(length.to(tl.int32), seq_id, item.to(tl.int32), (skip - item * cost).to(tl.int32), earlier_items)


@triton.jit
def uniform_share(share: Share) -> Share:
    length, seq_id, item, done, earlier_items = share
    return Share(uniform(length), uniform(seq_id), uniform(item), uniform(done), uniform(earlier_items))


@triton.jit
def next_split(
    program: int,
    cost: int,
    item_id: int,
    done: int,
    left: int,
    share: int,
    splits: int,
    max_items: int,
    counters_per_item: int,
) -> Split:
    """Return the split that begins `done` into an item, for a program that has `left` of its share to go."""
    opener = program - tl.cdiv(tl.maximum(done - (share - left), 0), share)  # whose share holds the item's start
    closer = program + tl.cdiv(tl.maximum(cost - done - left, 0), share)  # and its end
    if splits is None:
        # Items are cut where shares end. A program has a part in at most two cut items, so it needs two slots.
        split = Split(tl.minimum(cost - done, left), True, program - opener, closer - opener + 1, 2 * opener, opener)
    else:
        # An item is cut by its own length alone, so the rest of the batch cannot change its bits. A split belongs to
        # the share in which it starts. The items that lie wholly in one share use the same place, one after another.
        size = tl.maximum(tl.cdiv(cost, splits), MIN_SPLIT)
        place = tl.minimum(2 * opener + (closer > opener).to(tl.int32), item_id)
        # Wrong offsets can make more items than there are places. All programs skip those alike.
        starts = (done % size == 0) & (item_id >= 0) & (item_id < max_items)
        length = tl.minimum(size - done % size, cost - done)
        split = Split(length, starts, done // size, tl.cdiv(cost, size), place * splits, place * counters_per_item)
    return split
