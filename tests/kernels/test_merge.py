"""merge_states."""

from math import inf

import pytest
import torch

import tileattn
import tileattn_ref
from support.calls import poisoned_allocations
from support.case import BF16, DENSE, FP16, FP32
from support.judge import assert_matches_reference, build
from support.layouts import restrided
from tileattn_ref.tolerance import FACTOR, WIDE_FACTOR, assert_close, widen


def states(count, shape, dtype, device):
    """LSEs too large for a plain exp. A third of the states are empty, and so is every state of the first row."""
    outs, lses = torch.randn(count, *shape, device=device), 100 + 2 * torch.randn(count, *shape[:-1], device=device)
    empty = torch.rand_like(lses) < 1 / 3
    empty.flatten(1)[:, 0] = True
    return outs.masked_fill(empty[..., None], 0).to(dtype), lses.masked_fill(empty, -inf)


@pytest.mark.parametrize(
    "count, shape, dtype, strides",
    [
        (1, (5, 2, 16), FP16, "contiguous"),
        (2, (2, 9, 3, 80), BF16, "heads_first"),
        (3, (37, 2, 256), FP16, "odd"),
        (7, (2, 5, 4, 24), FP32, "dim_first"),
    ],
    ids=str,
)
@pytest.mark.parametrize("form", [list, lambda stacked: stacked], ids=["lists", "stacked"])
def test_results_and_gradients(device, count, shape, dtype, strides, form):
    outs, lses = states(count, shape, dtype, device)
    upstream = torch.randn_like(outs[0]), torch.randn_like(lses[0])

    def run(merge, cast=lambda x: x):
        leaves = [cast(x).detach().requires_grad_() for x in (restrided(outs, strides), lses)]
        results = merge(*map(form, leaves))
        return *results, *torch.autograd.grad(results, leaves, [cast(x) for x in upstream])

    with poisoned_allocations():
        actual = run(tileattn.merge_states)
    naive, exact = run(tileattn_ref.merge_states), run(tileattn_ref.merge_states, widen)
    for i, factor in enumerate([FACTOR, FACTOR, WIDE_FACTOR, WIDE_FACTOR]):
        assert actual[i].dtype == naive[i].dtype
        assert_close(actual[i], naive[i], exact[i], factor)


def test_two_empty_states(device):
    out, lse = torch.zeros(3, 2, 16, dtype=FP16, device=device), torch.full((3, 2), -inf, device=device)
    merged = tileattn.merge_states([out, out], [lse, lse])
    assert torch.equal(merged[0], out) and torch.equal(merged[1], lse)


def test_shards_of_the_keys_merge_into_the_whole_with_sinks_given_to_one(device):
    def sharded(q, k, v, sinks, **options):
        first = tileattn.attention(q, k[:, :20], v[:, :20], sinks=sinks, **options | {"causal": False})
        second = tileattn.attention(q, k[:, 20:], v[:, 20:], **options)
        return tileattn.merge_states(*zip(first, second, strict=True))

    call = build(DENSE.but(sinks=True, backward=True), device)
    assert_matches_reference(call.kernel(sharded), call)
