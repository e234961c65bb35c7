"""The launch after the latent decode kernel, in plain Triton. It merges the splits of the items that shares have cut.

A partial result of 64 rows is 128 KiB, too much for the last program to merge alone. So each team whose share starts
inside an item lends it some programs, and an item has as many more of them as it has more splits.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tileattn.device.common.sequences import SIZES, Batch, IndexTensors, query_rows, sequence
from tileattn.device.common.spec import ConstSpec
from tileattn.device.common.views import QueryViews
from tileattn.device.hopper.decode_jobs import SPLIT_FIELDS, FirstSplit
from tileattn.device.triton.attend import store_result
from tileattn.device.triton.merge import States, merge

# A program takes this many rows of an item that has up to this many splits, and one row of any other.
FEW = tl.constexpr(4)


@triton.jit(do_not_specialize=SIZES)
def merge_splits_kernel(
    queries: QueryViews,
    partials: States,
    first_splits: tl.tensor,
    index: IndexTensors,
    size: int,
    q_size: int,
    k_size: int,
    table_stride: int,
    spec: ConstSpec,
) -> None:
    gdc_wait()
    gdc_launch_dependents()
    batch, lent = Batch(index, size, q_size, k_size, table_stride), spec.block_m // FEW
    team = tl.program_id(0) // lent
    fields = first_splits + team * SPLIT_FIELDS
    split = FirstSplit(tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3))
    rank = (split.number - 1) * lent + tl.program_id(0) % lent  # among the item's programs
    first_slot = 2 * (team - split.number)  # as next_split gives it
    if split.total <= FEW:
        if rank >= 0 and rank < lent:
            merge_rows(queries, partials, batch, split, first_slot, rank * FEW + tl.arange(0, FEW), 2, spec)
    elif rank >= 0 and rank < spec.block_m:
        merge_rows(queries, partials, batch, split, first_slot, rank + tl.arange(0, 1), 16, spec)


@triton.jit
def merge_rows(
    queries: QueryViews,
    partials: States,
    batch: Batch,
    split: FirstSplit,
    first_slot: tl.tensor,
    row: tl.tensor,
    block: tl.constexpr,  # splits that are loaded at a time
    spec: ConstSpec,
) -> None:
    seq = sequence(batch, split.seq_id)
    rows = query_rows(batch, seq, 0, split.first_row + row, spec)
    out, lse = merge(partials, first_slot, 1, split.total, row, rows.exists, block, spec.v)
    store_result(queries, seq, rows, out, lse, spec)
