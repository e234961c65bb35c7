"""How the programs of the decode kernel combine the splits of one item.

The splits are the leaves of a tree. The last program to arrive at a node merges its children in the order of their keys
and goes on, so no program waits, and the bits do not depend on which came last.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tileattn.device.common.sequences import Batch, Rows, Sequence, query_rows
from tileattn.device.common.softmax import Lse
from tileattn.device.common.spec import ConstSpec
from tileattn.device.common.views import QueryViews, at, store_rows
from tileattn.device.triton.attend import store_result
from tileattn.device.triton.merge import States, merge
from tileattn.device.triton.shares import Split

LOAD_ELEMENTS = tl.constexpr(8192)  # 64 registers a thread, on four warps
LOADS_PER_NODE = tl.constexpr(4)  # they run one after another, and a further level of the tree costs about as much


class Node(NamedTuple):
    """A node of an item's tree. All but `number` is the same for its whole level."""

    number: int
    total: int
    first_slot: int
    stride: int  # between the slots of neighbours
    counters: tl.tensor  # one for each node of the next level


@triton.constexpr_function
def splits_per_load(rows: int, block_d: int, warps: int = 4) -> int:
    return min(max(LOAD_ELEMENTS.value * warps // 4 // (rows * block_d), 1), 8)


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
def leaf(split: Split, counters: tl.tensor) -> Node:
    return Node(split.number, split.total, split.first_slot, tl.cast(1, tl.int32), counters + split.first_counter)


@triton.jit
def slot_of(node: Node) -> tl.tensor:
    return node.first_slot + node.number * node.stride


@triton.jit
def arrive(node: Node, spec: ConstSpec) -> tuple:
    """Count a stored node in. Return its parent, the parent's number of children, and whether this was the last."""
    width: tl.constexpr = fan_in(spec.block_m, spec.v.block_d)
    number, total = node.number // width, tl.cdiv(node.total, width)
    children = tl.minimum(node.total - number * width, width)
    tl.debug_barrier()  # one thread makes the atomic, and it releases the others' stores only after a barrier
    is_last = tl.atomic_add(node.counters + number, 1, sem="acq_rel") == children - 1
    if is_last:
        tl.store(node.counters + number, 0)
    return Node(number, total, node.first_slot, node.stride * width, node.counters + total), children, is_last


@triton.jit
def merge_children(
    partials: States, parent: Node, stride: int, children: int, row: tl.tensor, exists: tl.tensor, spec: ConstSpec
) -> tuple:
    block: tl.constexpr = splits_per_load(spec.block_m, spec.v.block_d, spec.merging_warps)
    out, lse = merge(partials, slot_of(parent), stride, children, row, exists, block, spec.v)
    tl.debug_barrier()  # the parent's result will overwrite its first child's
    return out, lse


@triton.jit
def merge_whole(
    out: tl.tensor,
    lse: Lse,
    node: Node,
    partials: States,
    queries: QueryViews,
    seq: Sequence,
    rows: Rows,
    spec: ConstSpec,
) -> None:
    """Carry a split's result up the tree in registers. The program that merges the root stores the item's result."""
    row, is_last = tl.arange(0, spec.block_m), node.total > 0
    while is_last and node.total > 1:
        store_partial(partials, slot_of(node), row, out, lse, rows.exists, spec)
        parent, children, is_last = arrive(node, spec)
        if is_last:
            out, lse = merge_children(partials, parent, node.stride, children, row, rows.exists, spec)
        node = parent
    if is_last:
        store_result(queries, seq, rows, out, lse, spec)


@triton.jit
def merge_in_strips(
    out: tl.tensor,
    lse: Lse,
    node: Node,
    partials: States,
    queries: QueryViews,
    seq: Sequence,
    rows: Rows,
    batch: Batch,
    first_row: tl.tensor,
    spec: ConstSpec,
) -> None:
    """Do the same a few rows at a time. A large tile would spill, and the inner loop would reload the spills."""
    height: tl.constexpr = LOAD_ELEMENTS // spec.v.block_d
    if node.total == 1:
        store_result(queries, seq, rows, out, lse, spec)
    else:
        store_partial(partials, slot_of(node), tl.arange(0, spec.block_m), out, lse, rows.exists, spec)
        is_last = True
        while is_last and node.total > 1:
            parent, children, is_last = arrive(node, spec)
            if is_last:
                for top in tl.range(0, spec.block_m, height, disable_licm=True):
                    row = top + tl.arange(0, height)
                    strip = query_rows(batch, seq, rows.kv_head, first_row + row, spec)
                    merged, merged_lse = merge_children(
                        partials, parent, node.stride, children, row, strip.exists, spec
                    )
                    if parent.total == 1:
                        store_result(queries, seq, strip, merged, merged_lse, spec)
                    else:
                        store_partial(partials, slot_of(parent), row, merged, merged_lse, strip.exists, spec)
            node = parent
