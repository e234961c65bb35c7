"""A consumer's query rows: their way from q into shared memory, and from the accumulator to the output.

Both use masked pointers. A TMA box cannot hold a group of any size, nor stop at the end of a packed sequence.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared

from tileattn.device.common.sequences import Batch, Rows, query_rows
from tileattn.device.common.softmax import Lse
from tileattn.device.common.spec import ConstChannels, ConstSpec
from tileattn.device.common.views import View, at
from tileattn.device.hopper.scheduler import Work
from tileattn.device.hopper.warpgroup import ROWS, sync_partition


@gluon.constexpr_function
def copy_layout(columns: int) -> gl.DistributedLinearLayout:
    """A thread has the same two rows as in an accumulator, and its channels in runs of 16 bytes."""
    registers = [[0, 1], [0, 2], [0, 4], *([0, run] for run in (32, 64, 128) if run < columns), [8, 0]]
    lanes, warps = [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [ROWS.value, columns])


@gluon.jit
def consumer_rows(batch: Batch, work: Work, consumer: gl.constexpr, layout: gl.constexpr, spec: ConstSpec) -> Rows:
    """Return the rows as vectors that broadcast against a tile of this layout."""
    row = work.first_row + consumer * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, layout))
    return query_rows(batch, work.seq, work.kv_head, row, spec)


@gluon.jit
def row_pointers(
    view: View, work: Work, rows: Rows, mask: gl.tensor, channels: ConstChannels, width: gl.constexpr
) -> tuple:
    """Return the (ROWS, width) pointers to the rows' channels, and the mask of those that exist."""
    channel = gl.arange(0, width, gl.SliceLayout(0, copy_layout(width)))[None, :]
    first = at(view, work.seq.id, rows.token, rows.head) + channels.start
    pointers = gl.multiple_of(first[:, None] + channel, [1, 16])
    return pointers, mask[:, None] & (channel < channels.dim)


@gluon.jit
def fetch_query(
    buffer: gl.shared_memory_descriptor,
    q: View,
    batch: Batch,
    work: Work,
    consumer: gl.constexpr,
    channels: ConstChannels,
    spec: ConstSpec,
) -> None:
    """Start to copy these channels of the item's rows of q, padded with zeros."""
    if work.exists:
        rows = consumer_rows(batch, work, consumer, copy_layout(buffer.shape[1]), spec)
        pointers, mask = row_pointers(q, work, rows, rows.attends, channels, buffer.shape[1])
        async_copy.async_copy_global_to_shared(buffer, pointers, mask)
        async_copy.commit_group()


@gluon.jit
def await_query() -> None:
    async_copy.wait_group(0)
    fence_async_shared()
    sync_partition()


@gluon.jit
def store_output(
    out: View, x: gl.tensor, batch: Batch, work: Work, consumer: gl.constexpr, channels: ConstChannels, spec: ConstSpec
) -> None:
    layout: gl.constexpr = copy_layout(x.shape[1])
    rows = consumer_rows(batch, work, consumer, layout, spec)
    pointers, mask = row_pointers(out, work, rows, rows.exists, channels, x.shape[1])
    gl.store(pointers, gl.convert_layout(x.to(out.ptr.dtype.element_ty), layout), mask)


@gluon.jit
def store_lse(view: View, lse: Lse, work: Work, rows: Rows) -> None:
    if view is not None:
        gl.store(at(view, work.seq.id, rows.token, rows.head), lse.row_max + lse.log_sum, rows.exists)


@gluon.jit
def by_shuffles(x: gl.tensor) -> gl.tensor:
    """Take an accumulator halfway to `copy_layout`. Triton would go all the way through shared memory."""
    return gl.convert_layout(x, _halfway_layout(x.shape[1]))


@gluon.constexpr_function
def _halfway_layout(columns: int) -> gl.DistributedLinearLayout:
    registers = [[0, 1], [0, 2], *([0, run] for run in (16, 32, 64, 128) if run < columns), [8, 0]]
    lanes, warps = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [ROWS.value, columns])
