"""How the programs of the decode kernel combine the splits of one item.

The splits are the leaves of a tree. The last program to arrive at a node merges its children in the order of their keys
and goes on, so no program waits, and the bits do not depend on which came last.
"""

import triton
import triton.language as tl

from tileattn.device.common.sequences import Batch, Sequence, query_rows
from tileattn.device.common.softmax import Lse
from tileattn.device.common.spec import ConstSpec
from tileattn.device.common.views import QueryViews, at, store_rows
from tileattn.device.triton.attend import store_result
from tileattn.device.triton.merge import States, merge
from tileattn.device.triton.shares import Split

LOAD_ELEMENTS = tl.constexpr(8192)  # 64 registers a thread, on four warps
LOADS_PER_NODE = tl.constexpr(4)  # they run one after another, and a further level of the tree costs about as much


@triton.constexpr_function
def splits_per_load(rows: int, block_d: int) -> int:
    return min(max(LOAD_ELEMENTS.value // (rows * block_d), 1), 8)


@triton.constexpr_function
def rows_per_load(rows: int, block_d: int) -> int:
    """Merged whole, a large tile would spill, and ptxas would then reload what it spilled in the inner loop too."""
    return min(rows, LOAD_ELEMENTS.value // block_d)


@triton.constexpr_function
def fan_in(rows: int, block_d: int) -> int:
    return LOADS_PER_NODE.value * splits_per_load(rows, block_d)


@triton.jit
def store_partial(
    partials: States, slot: tl.tensor, row: tl.tensor, out: tl.tensor, lse: Lse, exists: tl.tensor, spec: ConstSpec
) -> None:
    store_rows(at(partials.outs, slot, row, 0), out, exists, spec.v)
    tl.store(at(partials.lses, slot, row, 0), lse.row_max, exists)
    tl.store(at(partials.lses, slot, row, 0) + partials.log_sum_offset, lse.log_sum, exists)


@triton.jit
def merge_splits(
    queries: QueryViews,
    partials: States,
    counters: tl.tensor,
    batch: Batch,
    seq: Sequence,
    kv_head: tl.tensor,
    first_row: tl.tensor,
    split: Split,
    spec: ConstSpec,
) -> None:
    """Count in a split whose partial result is stored. The program that merges the root stores the item's result."""
    block: tl.constexpr = splits_per_load(spec.block_m, spec.v.block_d)
    width: tl.constexpr = fan_in(spec.block_m, spec.v.block_d)
    height: tl.constexpr = rows_per_load(spec.block_m, spec.v.block_d)
    index, count, stride, is_last = split.number, split.total, 1, True
    while is_last and count > 1:
        node = index // width
        slot, children = split.first_slot + node * width * stride, tl.minimum(count - node * width, width)
        tl.debug_barrier()  # one thread makes the atomic, and it releases the others' stores only after a barrier
        is_last = tl.atomic_add(counters + node, 1, sem="acq_rel") == children - 1
        if is_last:
            tl.store(counters + node, 0)
            for top in tl.range(0, spec.block_m, height, disable_licm=True):
                row = top + tl.arange(0, height)
                rows = query_rows(batch, seq, kv_head, first_row + row, spec)
                out, lse = merge(partials, slot, stride, children, row, rows.exists, block, spec.v)
                if count <= width:
                    store_result(queries, seq, rows, out, lse, spec)
                else:
                    tl.debug_barrier()  # the node's result overwrites its first child's
                    store_partial(partials, slot, row, out, lse, rows.exists, spec)
        index, count, stride = node, tl.cdiv(count, width), stride * width
        counters += count
