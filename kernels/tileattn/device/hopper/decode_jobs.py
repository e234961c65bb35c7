"""How the latent decode kernel divides a batch: as shares.py says, but among teams of programs.

A program holds 64 rows, so a team has one for each 64 of an item's `block_m` rows. They walk the same keys at the same
time, and L2 serves all but the first. A job is one program's part of a split.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tileattn.device.common.scores import Scoring
from tileattn.device.common.sequences import Batch
from tileattn.device.common.spec import ConstSpec
from tileattn.device.common.tiles import TileRange, clip
from tileattn.device.hopper.ring import Ring, read_record, send_record
from tileattn.device.hopper.scheduler import FIELDS, LANES, Work, work_fields, work_from
from tileattn.device.hopper.warpgroup import ROWS
from tileattn.device.triton.shares import SCAN, Routing, Share, Worker, next_split, work_of

JOB_FIELDS = gl.constexpr(16)
WHOLE = gl.constexpr(-1)  # in place of a slot, for a split that is all of its item


class Job(NamedTuple):
    work: Work
    tiles: TileRange  # may be empty
    slot: gl.tensor  # of its partial result, or WHOLE
    takes_sinks: gl.tensor


class FirstSplit(NamedTuple):
    """What the merge kernel needs to know of the split with which a team's share starts."""

    seq_id: int
    first_row: int  # of the item
    number: int  # 0 unless it continues an item of an earlier team
    total: int


SPLIT_FIELDS = gl.constexpr(len(FirstSplit._fields))


@gluon.jit
def this_team(spec: ConstSpec) -> Worker:
    size: gl.constexpr = spec.block_m // ROWS
    scan = gl.arange(0, SCAN, gl.BlockedLayout([1], [LANES], [gl.num_warps()], [0]))
    return Worker(gl.program_id(0) // size, gl.num_programs(0) // size, scan)


@gluon.jit
def first_row_in_item(spec: ConstSpec) -> gl.tensor:
    return gl.program_id(0) * ROWS % spec.block_m


@gluon.jit
def note_first_split(
    first_splits: gl.tensor, share: Share, batch: Batch, scoring: Scoring, routing: Routing, spec: ConstSpec
) -> None:
    team, work = this_team(spec).id, work_of(batch, share.seq_id, scoring, routing, spec)
    split = next_split(team, work.cost, 0, share.done, share.length, share.length, None, 0, 0)
    number = gl.where(share.item < work.items, split.number, 0)
    fields = FirstSplit(share.seq_id, share.item * spec.block_m, number, split.total)
    for i in gl.static_range(SPLIT_FIELDS):
        gl.store(first_splits + team * SPLIT_FIELDS + i, fields[i], first_row_in_item(spec) == 0)


@gluon.jit
def next_job(
    rest: Share, length: gl.tensor, batch: Batch, scoring: Scoring, routing: Routing, spec: ConstSpec
) -> tuple:
    """Return the job with which `rest` starts, and what is then left of a share of `length`.

    The job does not exist if the sequence is left to prefill, or has no rows for this program.
    """
    left, seq_id, item, done, _ = rest
    work = work_of(batch, seq_id, scoring, routing, spec)
    split = next_split(this_team(spec).id, work.cost, 0, done, left, length, None, 0, 0)
    first_row = item * spec.block_m + first_row_in_item(spec)
    first = work.tiles.first + done
    job = Job(
        Work(work.seq, gl.to_tensor(0), first_row, (work.items > 0) & (first_row < work.seq.q_len * spec.group)),
        clip(work.tiles, first, gl.minimum(first + split.length, work.tiles.end)),
        gl.where(split.total > 1, split.first_slot + split.number, WHOLE),
        done == 0,
    )
    left -= gl.where(work.items > 0, split.length, 0)
    ends = item + 1 >= work.items  # A split ends with its item or with the share, so the next starts an item.
    zero = gl.to_tensor(0)
    return job, Share(left, seq_id + ends.to(gl.int32), gl.where(ends, 0, item + 1), zero, zero)


@gluon.jit
def send_job(ring: Ring, count: gl.tensor, job: Job) -> None:
    lo, hi, first, inner, inner_end, end = job.tiles
    rest = lo, hi, first, inner, inner_end, end, job.slot, job.takes_sinks.to(gl.int32)
    send_record(ring, count, work_fields(job.work) + rest)


@gluon.jit
def send_end(ring: Ring, count: gl.tensor) -> None:
    """A record of zeros is a job that does not exist."""
    send_record(ring, count, (0,))


@gluon.jit
def read_job(ring: Ring, count: gl.tensor) -> Job:
    """A consumer reads a job again after its tiles, which spares the loop the registers."""
    fields = read_record(ring, count)
    lo, hi, first, inner, inner_end, end, slot, takes_sinks = fields[FIELDS:]
    return Job(work_from(fields[:FIELDS]), TileRange(lo, hi, first, inner, inner_end, end), slot, takes_sinks != 0)
