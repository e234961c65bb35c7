"""Merges attention over separate sets of keys: a softmax over their LSEs gives the weights of their outputs."""

from typing import NamedTuple

import triton
import triton.language as tl

from tileattn.device.common.softmax import LOWEST, Lse
from tileattn.device.common.spec import ConstChannels
from tileattn.device.common.views import EndMarker, View, at, load_rows, store_rows


class States(NamedTuple):
    outs: View  # the batch axis counts the states
    lses: View
    log_sum_offset: int | None = None  # from an LSE's first term to its second, or None where it has one term
    end: EndMarker = None


@triton.jit
def merge(
    states: States,
    first: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    block: tl.constexpr,
    channels: ConstChannels,
) -> tuple:
    """Merge `count` states that lie `stride` apart, from `first` on, in that order and `block` at a time.

    It keeps to natural logarithms: a round trip through log2 would cost a large LSE its last bits.
    """
    rows: tl.constexpr = row.shape[0]
    row_max, row_sum = tl.full([rows], LOWEST, tl.float32), tl.zeros([rows], tl.float32)
    acc = tl.full([rows, channels.block_d], 0.0, tl.float32)
    for start in range(0, count, block):
        for step in tl.static_range(block):  # unrolled, so that the loads are in flight together
            state, mask = first + (start + step) * stride, exists & (start + step < count)
            lse = tl.load(at(states.lses, state, row, 0), mask, -float("inf"))
            out = load_rows(at(states.outs, state, row, 0), mask, channels).to(tl.float32)
            new_max = tl.maximum(row_max, lse)
            log_weight = lse - new_max
            if states.log_sum_offset is not None:
                log_weight += tl.load(at(states.lses, state, row, 0) + states.log_sum_offset, mask, 0)
            weight, rescale = tl.exp(log_weight), tl.exp(row_max - new_max)
            row_max, row_sum = new_max, row_sum * rescale + weight
            acc = acc * rescale[:, None] + weight[:, None] * tl.where(lse[:, None] == -float("inf"), 0.0, out)
    divisor = tl.where(row_sum == 0, 1.0, row_sum)
    return acc / divisor[:, None], Lse(tl.where(row_sum == 0, -float("inf"), row_max), tl.log(divisor))


@triton.jit(do_not_specialize=["count", "rows"])
def merge_kernel(
    states: States, result: States, count: int, rows: int, block_m: tl.constexpr, channels: ConstChannels
) -> None:
    row = tl.program_id(0).to(tl.int64) * block_m + tl.arange(0, block_m)
    out, lse = merge(states, 0, 1, count, row, row < rows, 1, channels)
    store_rows(at(result.outs, 0, row, 0), out, row < rows, channels)
    tl.store(at(result.lses, 0, row, 0), lse.row_max + lse.log_sum, row < rows)
