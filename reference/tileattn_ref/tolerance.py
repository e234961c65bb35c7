"""How far a kernel may be from the float64 reference.

`exact` is the reference run in float64, and `naive` the reference run in the kernel's dtype. The kernel's largest
error may be `factor` times that of `naive`, plus one rounding step at the magnitude of the largest result.
"""

from typing import Any

import torch
from torch import Tensor

FACTOR = 2
WIDE_FACTOR = 3  # for gradients and softcap

# Bounds on `relative_error` against the unquantised result, for standard normal q, k and v and matching scales.
QUANTISATION_BOUND = {torch.int8: 0.02, torch.float8_e4m3fn: 0.06, torch.float8_e5m2: 0.12, torch.uint8: 0.25}


def largest_error(actual: Tensor, exact: Tensor) -> float:
    """Return the largest absolute difference. It is infinite if either has a NaN, or an infinity the other lacks."""
    if actual.shape != exact.shape:
        raise ValueError(f"cannot compare shape {tuple(actual.shape)} with {tuple(exact.shape)}")
    actual, exact = actual.detach().double(), exact.detach().double()
    error = (actual - exact).abs().masked_fill(actual == exact, 0).nan_to_num(nan=torch.inf, posinf=torch.inf)
    return error.max().item() if error.numel() else 0.0


def relative_error(actual: Tensor, exact: Tensor) -> float:
    """Return the root mean square of the error divided by that of `exact`."""
    return ((actual.double() - exact.double()).norm() / exact.double().norm()).item()


def allowed_error(naive: Tensor, exact: Tensor, factor: int = FACTOR) -> float:
    """Return the largest absolute error that a kernel may have."""
    naive_error = largest_error(naive, exact)
    if naive_error == torch.inf:
        raise ValueError(f"the reference is not finite in {naive.dtype} on these inputs, so it sets no tolerance")
    size = largest_error(exact.nan_to_num(neginf=0), torch.zeros_like(exact))
    kind = torch.finfo(naive.dtype)
    return factor * naive_error + kind.eps * max(size, kind.smallest_normal)


def tolerance_used(actual: Tensor, naive: Tensor, exact: Tensor, factor: int = FACTOR) -> float:
    """Return the kernel's error as a fraction of the allowed error. It passes at 1 or less."""
    return largest_error(actual, exact) / allowed_error(naive, exact, factor)


def assert_close(actual: Tensor, naive: Tensor, exact: Tensor, factor: int = FACTOR, name: str = "result") -> None:
    error, allowed = largest_error(actual, exact), allowed_error(naive, exact, factor)
    if error > allowed:
        raise AssertionError(f"{name} is off by {error:.3g}, and {allowed:.3g} is allowed")


def widen(x: Any) -> Any:
    """Convert an argument for the oracle: a floating-point tensor becomes float64, and anything else is unchanged."""
    return x.double() if isinstance(x, Tensor) and x.is_floating_point() else x
