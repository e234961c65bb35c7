"""The online softmax, in log2 units."""

from typing import NamedTuple

import triton
import triton.language as tl

from tileattn.device.scores import LN2

# Finite, so that a row that has seen nothing yet never computes inf - inf.
LOWEST = tl.constexpr(-1e30)


class Softmax(NamedTuple):
    top: tl.tensor  # what has been subtracted from the scores so far
    total: tl.tensor  # the sum of their exponentials


@triton.jit
def softmax_start(rows: tl.constexpr) -> Softmax:
    return Softmax(tl.full([rows], LOWEST, tl.float32), tl.zeros([rows], tl.float32))


@triton.jit
def softmax_step(state: Softmax, scores: tl.tensor, peak: tl.tensor) -> tuple:
    """Gives the new state, the tile's weights, and the factor by which all earlier weights shrink."""
    top = tl.maximum(state.top, peak)
    weights = tl.exp2(scores - top[:, None])
    decay = tl.exp2(state.top - top)
    return Softmax(top, state.total * decay + tl.sum(weights, 1)), weights, decay[:, None]


@triton.jit
def softmax_finish(state: Softmax, weighted: tl.tensor, attends: tl.tensor) -> tuple:
    """The output and the natural-log LSE. Padding, and rows that saw nothing, give 0 and -inf."""
    empty = ~attends | (state.total == 0)
    total = tl.where(empty, 1.0, state.total)
    out = tl.where(empty[:, None], 0.0, weighted * (1 / total)[:, None])
    return out, tl.where(empty, -float("inf"), tl.fma(state.top, LN2, tl.log(total)))
