"""The latent decode kernel's leader and follower: two warpgroups that each add up half of the output's channels."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tileattn.device.common.quantize import FP16_EXPONENT, power_of_two
from tileattn.device.common.scores import Scoring
from tileattn.device.common.sequences import Batch
from tileattn.device.common.softmax import Lse
from tileattn.device.common.spec import ConstSpec
from tileattn.device.common.views import KVViews, QueryViews, at
from tileattn.device.hopper.decode_buffers import LEFT, RIGHT, Buffers, piece
from tileattn.device.hopper.decode_jobs import WHOLE, Job, first_row_in_item, read_job
from tileattn.device.hopper.decode_steps import HANDED_OVER, TAKEN_OVER, Progress, add_right, attend, take_over
from tileattn.device.hopper.rows import by_shuffles, consumer_rows, fetch_query, store_lse, store_output
from tileattn.device.hopper.scales import MIN_EXPONENT, scale_factor
from tileattn.device.hopper.warpgroup import ROWS, await_turn, give_turn, mma_layout, per_row
from tileattn.device.hopper.weights import finish_softmax, lowest_max, prepare_query
from tileattn.device.triton.merge import States


@gluon.jit
def leader(
    buffers: Buffers,
    queries: QueryViews,
    partials: States,
    kv: KVViews,
    batch: Batch,
    scoring: Scoring,
    spec: ConstSpec,
) -> None:
    jobs, count = gl.to_tensor(0), gl.to_tensor(0)
    job = start_job(buffers, jobs, queries, batch, spec)
    # What the compiler hoists out of this loop takes registers from the loop over the tiles.
    while tl.condition(job.work.exists, disable_licm=True):
        rows = consumer_rows(batch, job.work, 0, mma_layout(spec.block_n), spec)
        query = prepare_query(buffers.q, buffers.rest.dtype, kv, job.work.seq, rows, scoring, spec)
        row_sums = gl.full([ROWS, 8], 0.0, gl.float32, mma_layout(8))
        progress = Progress(lowest_max(query, spec), row_sums, zero_half(spec), gl.to_tensor(MIN_EXPONENT))
        if job.tiles.end > job.tiles.first:
            progress, count = attend(progress, query, buffers, count, job.tiles, scoring, spec)

        await_turn(TAKEN_OVER)
        job = read_job(buffers.jobs, jobs)
        buffers.jobs.release(jobs)
        next_job = start_job(buffers, jobs + 1, queries, batch, spec)  # its q travels while this job is finished
        norm, lse = finish_softmax(progress.row_max, progress.row_sums, query, scoring, job.takes_sinks, spec)
        if spec.k.token_scales:
            norm *= power_of_two(progress.v_exponent - FP16_EXPONENT) / scale_factor(scoring, spec)
        elif spec.k.quantised:
            norm *= gl.load(kv.k_scale.ptr)
        buffers.factors.store(norm)
        give_turn(HANDED_OVER)
        await_turn(TAKEN_OVER)
        if job.slot == WHOLE:
            store_lse(queries.lse, lse, job.work, rows)
        else:
            store_partial_lse(partials, lse, rows.exists, job, spec)
        store_half(progress.acc * per_row(norm, progress.acc), norm, job, queries, partials, batch, LEFT, spec)
        jobs, job = jobs + 1, next_job


@gluon.jit
def follower(buffers: Buffers, queries: QueryViews, partials: States, batch: Batch, spec: ConstSpec) -> None:
    jobs, count = gl.to_tensor(0), gl.to_tensor(0)
    job = read_job(buffers.jobs, jobs)
    while job.work.exists:
        await_turn(TAKEN_OVER)
        acc, weights, factor = take_over(zero_half(spec), buffers, spec)
        for _ in range(job.tiles.end - job.tiles.first):
            acc = add_right(acc, weights, buffers, count, spec)
            acc, weights, factor = take_over(acc, buffers, spec)  # after the last tile, the factor normalises
            count += 1
        job = read_job(buffers.jobs, jobs)
        buffers.jobs.release(jobs)
        store_half(acc, factor, job, queries, partials, batch, RIGHT, spec)
        jobs += 1
        job = read_job(buffers.jobs, jobs)


@gluon.jit
def zero_half(spec: ConstSpec) -> gl.tensor:
    return gl.full([ROWS, spec.v.dim // 2], 0.0, gl.float32, mma_layout(spec.v.dim // 2))


@gluon.jit
def start_job(buffers: Buffers, count: gl.tensor, queries: QueryViews, batch: Batch, spec: ConstSpec) -> Job:
    """Wait for the job, and start to copy its q."""
    job = read_job(buffers.jobs, count)
    for which in gl.static_range(3):
        fetch_query(buffers.q[which], queries.q, batch, job.work, 0, piece(spec, which), spec)
    return job


@gluon.jit
def store_half(
    acc: gl.tensor,
    norm: gl.tensor,
    job: Job,
    queries: QueryViews,
    partials: States,
    batch: Batch,
    which: gl.constexpr,
    spec: ConstSpec,
) -> None:
    """`acc` is already multiplied by `norm`, which is 0 for a row that must give 0 whatever it has summed."""
    out = gl.where(per_row(norm, acc) == 0, 0.0, acc)
    if job.slot == WHOLE:
        rounded = by_shuffles(out.to(queries.out.ptr.dtype.element_ty))
        store_output(queries.out, rounded, batch, job.work, 0, piece(spec, which), spec)
    else:
        layout: gl.constexpr = acc.type.layout
        row = first_row_in_item(spec) + gl.arange(0, ROWS, gl.SliceLayout(1, layout))
        channel = piece(spec, which).start + gl.arange(0, acc.shape[1], gl.SliceLayout(0, layout))
        exists = consumer_rows(batch, job.work, 0, layout, spec).exists
        gl.store(at(partials.outs, job.slot, row, 0)[:, None] + channel[None, :], out, exists[:, None])


@gluon.jit
def store_partial_lse(partials: States, lse: Lse, exists: gl.tensor, job: Job, spec: ConstSpec) -> None:
    pointers = at(partials.lses, job.slot, first_row_in_item(spec) + gl.arange(0, ROWS, exists.type.layout), 0)
    gl.store(pointers, lse.row_max, exists)
    gl.store(pointers + partials.log_sum_offset, lse.log_sum, exists)
