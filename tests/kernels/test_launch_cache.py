"""A repeated paged call launches what the first one did, with its own addresses. Only compiled code is cached."""

import pytest
import torch

from support.case import E4M3, STEP, Case
from support.judge import assert_matches_reference, build
from tileattn import PagedKV, runtime
from tileattn.launch import paged

pytestmark = pytest.mark.compiled

DECODE = Case("paged", ((1, 300), (1, 17)))
FUSED = STEP.but(kv_dtype=E4M3, scales=("head", "head"), rotary_dim=16, k_offset=1, sinks=True, window=(30, 0))


@pytest.fixture
def plans(device, monkeypatch):
    """Grows whenever a call works out its launches anew."""
    if not runtime.executor_for(device).caches_launches:
        pytest.skip("the interpreter has no launch cache")
    made, forward = [], paged.forward
    monkeypatch.setattr(paged, "forward", lambda *args: made.append(args) or forward(*args))
    return made


@pytest.mark.parametrize("case", [DECODE, FUSED], ids=["decode", "step"])
def test_a_second_call_is_replayed_on_its_own_tensors(device, plans, case):
    first, second, twin = (build(case.but(seed=seed), device) for seed in (1, 2, 2))
    first.kernel()
    before = first.memory()
    plans.clear()
    assert_matches_reference(second.kernel(), twin)
    assert not plans
    assert torch.equal(second.memory(), twin.memory()) and torch.equal(first.memory(), before)


def test_a_call_that_copies_an_input_is_not_replayed(device, plans):
    for seed in 1, 2:
        call = build(DECODE.but(seed=seed), device)
        assert_matches_reference(call.kernel(seq_lens=call.seq_lens.repeat_interleave(2)[::2]), call)
    assert len(plans) == 2


def test_tensors_that_were_one_in_the_first_call_may_differ_in_the_second(device, plans):
    first, second, twin = (build(FUSED.but(scale=0.3), device) for _ in range(3))
    first.kernel(cache=PagedKV(*first.stores, **first.form | {"v_scale": first.form["k_scale"]}))
    assert_matches_reference(second.kernel(), twin)
    assert len(plans) == 2
