"""The order of a persistent grid's work, and how a program's producer takes an item and tells its consumers.

An item is `block_m` query rows of one (sequence, KV head) pair. Programs take items by an atomic ticket as they come
free, and never wait for each other. Tickets run through sections of pairs whose keys fit in L2 together. Within a
section the last rows come first, because under a causal mask they see the most keys, and short items fill the gaps.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tileattn.device.common.sequences import Batch, Sequence, sequence
from tileattn.device.common.spec import ConstSpec
from tileattn.device.hopper.ring import Ring, make_record_ring, read_record, send_record

LANES = gl.constexpr(32)  # a section has at most one pair for each lane of the producer's warp
FIELDS = gl.constexpr(8)  # of a Work, with those of its Sequence


class Schedule(NamedTuple):
    tickets: gl.tensor  # a counter that is 0 at launch
    section_keys: int  # how many keys, with their values, fit in L2
    max_decode_q_len: int  # sequences with no more queries than this are the decode kernel's


class Cursor(NamedTuple):
    """The start of a section. A program's tickets only grow, so its search goes on from where the last one ended."""

    pair: gl.tensor
    ticket: gl.tensor


class Work(NamedTuple):
    seq: Sequence
    kv_head: gl.tensor
    first_row: gl.tensor
    exists: gl.tensor  # false once the tickets have run out


@gluon.jit
def next_ticket(schedule: Schedule) -> gl.tensor:
    """A program's first ticket is its id."""
    return gl.num_programs(0) + gl.atomic_add(schedule.tickets, 1, sem="relaxed")


@gluon.jit
def find_work(ticket: gl.tensor, cursor: Cursor, batch: Batch, schedule: Schedule, spec: ConstSpec) -> tuple:
    """Return a ticket's item, and the cursor for the next ticket. One warp runs this."""
    pairs = (batch.size + spec.packed) * spec.kv_heads  # packed padding is one more sequence
    pair, first_ticket = cursor
    width, items = read_section(pair, pairs, batch, schedule, spec)
    while pair < pairs and ticket - first_ticket >= gl.sum(items, 0):
        pair, first_ticket = pair + width, first_ticket + gl.sum(items, 0)
        width, items = read_section(pair, pairs, batch, schedule, spec)
    lane, row_tile = find_in_section(ticket - first_ticket, items)
    seq = sequence(batch, (pair + lane) // spec.kv_heads)
    return Work(seq, (pair + lane) % spec.kv_heads, row_tile * spec.block_m, pair < pairs), Cursor(pair, first_ticket)


@gluon.jit
def read_section(pair: gl.tensor, pairs: gl.tensor, batch: Batch, schedule: Schedule, spec: ConstSpec) -> tuple:
    """Return the number of pairs in the section that starts at `pair`, and in each lane its pair's number of items."""
    lane = gl.arange(0, LANES, gl.BlockedLayout([1], [LANES], [1], [0]))
    seq = sequence(batch, (pair + lane) // spec.kv_heads)
    items = item_count(seq, schedule, spec)
    keys = running_sum(gl.where(items > 0, gl.minimum(seq.k_len, schedule.section_keys), 0))
    fit, left = count_true(keys <= schedule.section_keys), pairs - pair
    # A narrow last section has too few short items to even out its long ones. So the last may be up to twice as wide
    # as fits, and if the pairs still do not divide evenly, an earlier section is the narrow one.
    width = gl.where(left <= count_true(keys <= 2 * schedule.section_keys), left, gl.minimum(fit, left - fit))
    # A mixed batch has long runs of the decode kernel's sequences, which are passed a warp's worth at a time.
    ahead = item_count(sequence(batch, pair // spec.kv_heads + lane), schedule, spec)
    width = gl.maximum(width, gl.min(gl.where(ahead > 0, lane, LANES), 0) * spec.kv_heads - pair % spec.kv_heads)
    return width, gl.where(lane < width, items, 0)


@gluon.jit
def item_count(seq: Sequence, schedule: Schedule, spec: ConstSpec) -> gl.tensor:
    """Count the items of one of the sequence's KV heads."""
    return gl.where(seq.q_len > schedule.max_decode_q_len, gl.cdiv(seq.q_len * spec.group, spec.block_m), 0)


@gluon.jit
def find_in_section(rank: gl.tensor, items: gl.tensor) -> tuple:
    """Return the (lane, row tile) of a section's item. They are ordered by falling row tile, and then by lane."""
    low, high = rank * 0, gl.max(items, 0)
    while high - low > 1:
        middle = (low + high) // 2
        reached = rank < items_from(middle, items)
        low, high = gl.where(reached, middle, low), gl.where(reached, high, middle)
    rank -= items_from(low + 1, items)
    return count_true(running_sum((items > low).to(gl.int32)) <= rank), low


@gluon.jit
def items_from(row_tile: gl.tensor, items: gl.tensor) -> gl.tensor:
    """Count the section's items at this row tile or a later one."""
    return gl.sum(gl.maximum(items - row_tile, 0), 0)


@gluon.jit
def count_true(flags: gl.tensor) -> gl.tensor:
    return gl.sum(flags.to(gl.int32), 0)


@gluon.jit
def running_sum(x: gl.tensor) -> gl.tensor:
    return gl.associative_scan(x, 0, _add)


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def make_work_ring(consumers: gl.constexpr) -> Ring:
    return make_record_ring(FIELDS, consumers)


@gluon.jit
def send_work(ring: Ring, count: gl.tensor, work: Work) -> None:
    send_record(ring, count, work_fields(work))


@gluon.jit
def receive_work(ring: Ring, count: gl.tensor) -> Work:
    fields = read_record(ring, count)
    ring.release(count)
    return work_from(fields)


@gluon.jit
def work_fields(work: Work) -> tuple:
    seq_id, q_start, q_len, k_start, k_len = work.seq
    return seq_id, q_start, q_len, k_start, k_len, work.kv_head, work.first_row, work.exists.to(gl.int32)


@gluon.jit
def work_from(fields: gl.tuple) -> Work:
    seq_id, q_start, q_len, k_start, k_len, kv_head, first_row, exists = fields
    return Work(Sequence(seq_id, q_start, q_len, k_start, k_len), kv_head, first_row, exists != 0)
