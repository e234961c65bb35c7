"""Joins attention over separate sets of keys: a softmax over their LSEs weighs their outputs."""

from typing import NamedTuple

import triton
import triton.language as tl

from tileattn.device.softmax import LOWEST, Lse
from tileattn.device.views import Seal, View, at, load_rows, store_rows


class States(NamedTuple):
    outs: View  # the batch axis counts the states
    lses: View
    to_rest: int | None = None  # from an LSE's first term to its second, or None where it has one term
    seal: Seal = None


@triton.jit
def merge(
    states: States,
    first: tl.tensor,
    jump: int,
    count: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    block: tl.constexpr,
    S: tl.constexpr,
) -> tuple:
    """Of `count` states from `first` on, `block` at a time. The first of them lies `jump` further along.

    It keeps to natural logarithms: a round trip through log2 would cost a large LSE its last bits.
    """
    rows: tl.constexpr = row.shape[0]
    top, total = tl.full([rows], LOWEST, tl.float32), tl.zeros([rows], tl.float32)
    acc = tl.full([rows, S.block_d], 0.0, tl.float32)
    for start in range(0, count, block):
        piece = start + tl.arange(0, block)[None, :]
        state, mask = first + tl.where(piece == 0, jump, piece), exists[:, None] & (piece < count)
        place = at(states.lses, state, row[:, None], 0)
        lses = tl.load(place, mask, -float("inf"))  # (rows, block)
        outs = load_rows(at(states.outs, state, row[:, None], 0).ravel(), mask.ravel(), S)
        outs = tl.where(lses[:, :, None] == -float("inf"), 0.0, outs.reshape(rows, block, S.block_d).to(tl.float32))
        new_top = tl.maximum(top, tl.max(lses, 1))
        exponents = lses - new_top[:, None]
        if states.to_rest is not None:
            exponents += tl.load(place + states.to_rest, mask, 0)
        weights, decay = tl.exp(exponents), tl.exp(top - new_top)
        top, total = new_top, total * decay + tl.sum(weights, 1)
        acc = acc * decay[:, None] + tl.sum(weights[:, :, None] * outs, 1)
    divisor = tl.where(total == 0, 1.0, total)
    return acc / divisor[:, None], Lse(tl.where(total == 0, -float("inf"), top), tl.log(divisor))


@triton.jit(do_not_specialize=["count", "rows"])
def merge_kernel(states: States, result: States, count: int, rows: int, S: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64) * S.block_m + tl.arange(0, S.block_m)
    out, lse = merge(states, 0, 0, count, row, row < rows, 1, S)
    store_rows(at(result.outs, 0, row, 0), out, row < rows, S)
    tl.store(at(result.lses, 0, row, 0), lse.top + lse.rest, row < rows)
