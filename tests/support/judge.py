"""Runs a case through the kernels and holds it to the tolerance rule."""

import torch

from support.calls import DenseCall
from support.paged import PagedCall, SparseCall
from tileattn_ref import tolerance
from tileattn_ref.quantizer import QMAX
from tileattn_ref.tolerance import widen


def build(case, device):
    return (SparseCall if case.call == "sparse" else PagedCall if case.paged else DenseCall)(case, device)


def check(case, device):
    call, twin = build(case, device), build(case, device)
    results = call.kernel()
    assert_matches_reference(results, twin)
    if case.paged:
        assert torch.equal(call.memory(), twin.memory()), "the cache's bytes differ from the reference's"
    if (case.kv_dtype or case.v_dtype) and scales_fit(call):
        assert quantisation_error(results, call) <= quantisation_bound(case)
    return results


def assert_matches_reference(results, call):
    naive, exact = call.reference(), call.reference(widen)
    assert results.keys() == exact.keys()
    for name, actual in results.items():
        assert (name, actual.dtype, actual.device) == (name, naive[name].dtype, naive[name].device)
        wide = call.case.softcap or name not in ("out", "lse")
        factor = tolerance.WIDE_FACTOR if wide else tolerance.FACTOR
        tolerance.assert_close(actual, naive[name], exact[name], factor, name)
    assert not results["out"][exact["out"].eq(0).all(-1)].any(), "a row that sees no key is not exactly 0"


def scales_fit(call):
    """A format's bound is for scales that fit. Now and then a random value saturates a fixed one."""
    fixed = (store for store, form in zip(call.stores, call.case.scales, strict=True) if form != "token")
    return not any((store.float().abs() >= QMAX[store.dtype]).any() for store in fixed if store.dtype in QMAX)


def quantisation_error(results, call):
    """Against the same tokens in a cache that is not quantised."""
    exact = build(call.case.but(kv_dtype=None, v_dtype=None), call.device).reference(widen)["out"]
    return tolerance.relative_error(results["out"], exact) if exact.any() else 0


def quantisation_bound(case):
    """The stated bound is for scores of size 1, and K's share of the error grows with them."""
    score_size = case.sizes[0] * case.sizes[1] * (1 if case.scale is None else abs(case.scale) * case.dim**0.5)
    k_bound, v_bound = (tolerance.QUANTISATION_BOUND.get(dtype, 0) for dtype in case.stored)
    return max(k_bound * max(1, score_size), v_bound)


def assert_same_bits(results, others):
    assert results.keys() == others.keys()
    for name in results:
        assert torch.equal(results[name], others[name]), f"{name} differs"
