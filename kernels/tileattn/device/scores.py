"""From q·k to scores in log2 units, and which of them a query may see."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from tileattn.device.views import Seal, View, at

LOG2E = tl.constexpr(math.log2(math.e))
LN2 = tl.constexpr(math.log(2))


class Scoring(NamedTuple):
    scale: float
    softcap: float
    left: int
    right: int  # causal is a right of 0
    slopes: View  # or None
    sinks: View  # or None
    seal: Seal = None


@triton.jit
def visible(query: tl.tensor, key: tl.tensor, k_len: tl.tensor, scoring: Scoring, S: tl.constexpr) -> tl.tensor:
    """The mask, from positions that broadcast against each other."""
    last = k_len - 1
    if S.right:
        last = tl.minimum(query + scoring.right, last)
    seen = key <= last
    if S.left:
        seen = seen & (key >= query - scoring.left)
    return seen


@triton.jit
def head_values(view: View, id: tl.tensor, head: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Slopes or sinks, and zeros if the call has none."""
    if view is None:
        values = head * 0.0
    else:
        values = tl.load(at(view, id, 0, head), mask, 0).to(tl.float32)
    return values


@triton.jit
def tanh(x: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if S.fp32:
        # The exponential form cancels near 0, where the series is exact to fp32.
        s = x * x
        series = x + x * s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835 + s * (-1382 / 155925)))))
        y = tl.where(s < 0.1, series, 1 - 2 / (tl.exp(2 * x) + 1))
    else:
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1)
    return y


@triton.jit
def score_factor(scoring: Scoring, S: tl.constexpr) -> tl.tensor:
    """What `scores` wants q·k multiplied by."""
    if S.softcap:
        factor = scoring.scale / scoring.softcap
    else:
        factor = scoring.scale * LOG2E
    return factor


@triton.jit
def score_units(scoring: Scoring, S: tl.constexpr) -> tuple:
    """What the softmax's x must be multiplied by for log2 units, and for natural ones. Plain scores leave it as q·k."""
    if S.plain:
        units = scoring.scale * LOG2E, scoring.scale
    else:
        units = 1.0, LN2
    return units


@triton.jit
def scores(
    x: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    slope: tl.tensor,
    scoring: Scoring,
    exact: tl.constexpr,
    S: tl.constexpr,
) -> tuple:
    """Softcap, then ALiBi. Also gives the softcap's derivative, which only the backward pass keeps.

    Positions count from the tile's first key, since fp32 holds whole numbers only up to 2**24. An `exact` score never
    ends in a bare product: a compiler may fuse that into one use and round it for another, so x - max(x) misses 0.
    """
    derivative = 1.0
    if S.softcap:
        x = tanh(x, S)
        derivative = 1 - x * x
        x *= scoring.softcap * LOG2E
    if scoring.slopes is not None:
        x = tl.fma(slope * -LOG2E, tl.abs(query.to(tl.float32) - key.to(tl.float32)), x)
    elif exact:
        x += 0.0  # turns -0 into 0, so it cannot be dropped, and the product fuses with this instead
    return x, derivative
