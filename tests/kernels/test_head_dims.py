"""Head dims up to 512, of which v may have another than q and k, on every path."""

import pytest
import torch

import tileattn
import tileattn_ref
from support.case import BACKWARD, DECODE, DENSE, INT8, PATHS, STEP, each, each_change
from support.judge import check

SMALL = {"heads": 2, "kv_heads": 1}


@each("case", PATHS)
@pytest.mark.parametrize("dim, v_dim", [(192, 128), (24, 72), (512, 512)])
def test_every_path(device, case, dim, v_dim):
    assert check(case.but(dim=dim, v_dim=v_dim, **SMALL), device)["out"].shape[-1] == v_dim


@each_change({"kv_dtype": INT8, "rotate": True, "k_offset": 1}, {"rotary_dim": 16, "num_splits": 2})
@pytest.mark.parametrize("dim, v_dim", [(48, 32), (328, 512), (512, 264)])
def test_the_cache_options(device, change, dim, v_dim):
    check(STEP.but(dim=dim, v_dim=v_dim, **change, **SMALL), device)


@each_change({"bias": "hk", "mask": "qk", "dropout": 0.2}, {"sinks": True, "softcap": 5.0, "strides": "odd"})
def test_the_backward_options_with_q_and_k_in_two_pieces(device, change):
    check(BACKWARD.but(dim=136, v_dim=64, **change, **SMALL), device)


def test_merge_states_at_512(device):
    outs, lses = torch.randn(3, 5, 512, device=device), torch.randn(3, 5, device=device)
    torch.testing.assert_close(tileattn.merge_states(outs, lses), tileattn_ref.merge_states(outs, lses))


@pytest.mark.compiled
@each("case", {"dense": DENSE, "backward": BACKWARD, "decode": DECODE})
def test_192_with_128(device, case):
    check(case.but(dim=192, v_dim=128, **SMALL), device)


@pytest.mark.slow
@pytest.mark.compiled
@each("case", {"backward": BACKWARD.but(lengths=((70, 100),)), "step": STEP.but(kv_dtype=INT8, rotate=True, heads=16)})
def test_512_at_the_default_configs(device, case):
    check(case.but(dim=512, kv_heads=1, config=None, backward_config=None), device)


def test_allocate():
    cache = tileattn.PagedKV.allocate(4, 16, 2, 192, v_dim=128, dtype=torch.int8, device="meta")
    assert (cache.k.shape, cache.v.shape, cache.head_dim) == ((4, 16, 2, 192), (4, 16, 2, 128), 192)
