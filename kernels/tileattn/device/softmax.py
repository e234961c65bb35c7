"""The online softmax. A score in log2 units is `x * unit`, with one positive unit for each row."""

from typing import NamedTuple

import triton
import triton.language as tl

from tileattn.device.scores import LN2

# Finite, so that a row that has seen nothing yet never computes inf - inf.
LOWEST = tl.constexpr(-3.4028234663852886e38)


class Softmax(NamedTuple):
    """A weight is exp2((x - top) * unit - lift). A large top would absorb the lift, so the two stay apart."""

    top: tl.tensor
    lift: tl.tensor
    total: tl.tensor  # the sum of the weights so far


class Lse(NamedTuple):
    """A natural-log LSE in two terms. Their sum may round the second away, and the weights depend on it."""

    top: tl.tensor
    rest: tl.tensor


@triton.jit
def softmax_start(top: tl.tensor) -> Softmax:
    """`top` must lie below the row's largest x."""
    return Softmax(top, tl.zeros_like(top), tl.zeros_like(top))


@triton.jit
def softmax_step(state: Softmax, x: tl.tensor, unit: tl.tensor, sizes: tl.tensor) -> tuple:
    """Gives the new state, the tile's weights, and the factor by which all earlier weights shrink.

    With `sizes`, one for each key and a unit of 1, it is the largest of weight * 2**size that is held to 1.
    """
    top, lift = tl.maximum(state.top, tl.max(x, 1)), state.lift
    x, earlier = (x - top[:, None]) * unit[:, None], (state.top - top) * unit
    if sizes is not None:
        lift = tl.maximum(earlier + state.lift, tl.max(x + sizes[None, :], 1))
        x, earlier = x - lift[:, None], earlier + state.lift - lift
    return weigh(Softmax(top, lift, state.total), x, earlier)


@triton.jit
def quick_step(state: Softmax, x: tl.tensor, unit: tl.tensor, sizes: tl.tensor) -> tuple:
    """The same in one multiply-add a score. Each exponent is off by the rounding of the top, so that must be small."""
    top = tl.maximum(state.top, tl.max(x if sizes is None else x + sizes[None, :], 1))
    x = x * unit[:, None] - (top * unit)[:, None]
    return weigh(Softmax(top, state.lift, state.total), x, (state.top - top) * unit)


@triton.jit
def weigh(state: Softmax, exponents: tl.tensor, earlier: tl.tensor) -> tuple:
    weights, decay = tl.exp2(exponents), tl.exp2(earlier)
    return Softmax(state.top, state.lift, state.total * decay + tl.sum(weights, 1)), weights, decay[:, None]


@triton.jit
def softmax_finish(state: Softmax, top: tl.tensor, sink: tl.tensor) -> tuple:
    """What the weights must be multiplied by, and the LSE. A row that saw nothing gives 0, and its sink or -inf.

    `top` is the state's in natural units, counted from the same origin as `sink`, which may be None.
    """
    blind = state.total == 0
    total = tl.where(blind, 1.0, state.total)
    norm, rest = 1 / total, tl.fma(state.lift, LN2, tl.log(total))
    if sink is None:
        top = tl.where(blind, -float("inf"), top)
    else:
        lead = sink - top - rest
        tail = tl.log(1 + tl.exp(-tl.abs(lead)))
        norm /= 1 + tl.exp(lead)
        top, rest = tl.where(blind | (lead > 0), sink, top), tl.where(lead > 0, tail, rest + tail)
    return tl.where(blind, 0.0, norm), Lse(top, tl.where(blind, 0.0, rest))
