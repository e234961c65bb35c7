"""The judge of every kernel test must itself be able to say no."""

from math import inf, nan

import pytest
import torch

from tileattn_ref.tolerance import assert_close, relative_error, tolerance_used

EXACT = torch.tensor([1.0, 0.0, -inf], dtype=torch.float64)
NAIVE = torch.tensor([1.0, 0.25, -inf], dtype=torch.float16)


@pytest.mark.parametrize("factor", [2, 3])
def test_allows_a_multiple_of_the_naive_error_and_one_rounding_step(factor):
    actual = torch.tensor([1.0, factor * 0.25 + 2**-10, -inf])
    assert tolerance_used(actual, NAIVE, EXACT, factor) == 1
    assert_close(actual, NAIVE, EXACT, factor)


@pytest.mark.parametrize("actual", [[1, 0.502, -inf], [nan, 0, -inf], [1, inf, -inf], [1, 0, -1e30], [1, 0, inf]])
def test_refuses_anything_more(actual):
    with pytest.raises(AssertionError, match="off by"):
        assert_close(torch.tensor(actual), NAIVE, EXACT)


def test_a_broken_reference_or_a_broadcast_does_not_pass():
    with pytest.raises(ValueError, match="not finite"):
        assert_close(NAIVE, torch.full_like(NAIVE, nan), EXACT)
    with pytest.raises(ValueError, match="shape"):
        assert_close(NAIVE[None], NAIVE, EXACT)


def test_relative_error():
    assert relative_error(torch.tensor([3.0, 5.0]), torch.tensor([3.0, 4.0])) == pytest.approx(0.2)
