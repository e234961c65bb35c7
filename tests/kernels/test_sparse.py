"""sparse_attention: each token attends to its own list of slots."""

import pytest
import torch

import tileattn
from support.case import BF16, E4M3, FP32, INT4, INT8, PREFILL_TILES, SPARSE, each_change
from support.judge import assert_same_bits, build, check
from tileattn import DecodeConfig

LATENT = {"latent": True, "dim": 48, "v_dim": 32, "kv_heads": 1}


@each_change(
    {},
    {"dtype": FP32, "sinks": True, "index_dtype": torch.int64},
    {"page_size": 24, "layout": "vllm", "strides": "odd", "return_lse": False},
    {"kv_dtype": INT8, "v_dtype": INT4, "rotate": True, "k_offset": 2, "dtype": BF16},
    {"heads": 40, "config": DecodeConfig(block_n=16, num_splits=2)},
    {"config": PREFILL_TILES},
    {"top_k": 1},
    {"top_k": 0, "sinks": True},
    LATENT,
    LATENT | {"kv_dtype": E4M3, "scales": ("tensor", "tensor")},
)
def test_against_the_reference(device, change):
    check(SPARSE.but(**change), device)


@pytest.mark.compiled
@each_change({"dim": 64, "kv_dtype": INT8}, {"latent": True, "dim": 576, "v_dim": 512, "heads": 16, "kv_heads": 1})
def test_the_default_config(device, change):
    check(SPARSE.but(config=None, top_k=150, **change), device)


def test_a_row_of_padding_gives_zero(device):
    call = build(SPARSE, device)
    results, padding = call.kernel(), (call.slots < 0).all(1)
    assert padding.tolist() == [False, True, False, False, False, True]
    assert not results["out"][padding].any() and results["lse"][padding].isneginf().all()


def test_a_slot_that_is_listed_twice_counts_twice(device):
    cache = tileattn.PagedKV.allocate(1, 16, 1, 16, dtype=FP32, device=device)
    cache.v[0, 3] = 3
    slots = torch.tensor([[3, 5, -1, 3]], device=device)
    out = tileattn.sparse_attention(torch.ones(1, 1, 16, device=device), cache, slots)
    torch.testing.assert_close(out, torch.full_like(out, 2))


def test_strided_slots_and_out(device):
    call = build(SPARSE, device)
    out = torch.empty_like(call.q)
    results = call.kernel(slots=call.slots.T.contiguous().T, out=out)
    assert results["out"] is out
    assert_same_bits(results, call.kernel())


def test_no_tokens(device):
    call = build(SPARSE, device)
    assert call.kernel(q=call.q[:0], slots=call.slots[:0])["out"].shape == (0, 4, 32)


def test_a_slot_out_of_range_is_bad_input(device, monkeypatch):
    monkeypatch.setenv("TILEATTN_CHECK", "1")
    call = build(SPARSE, device)
    call.slots[2, 7] = count = call.cache.num_pages * call.cache.page_size
    with pytest.raises(ValueError, match=rf"slots\[2, 7\] must be below the cache's {count} slots"):
        call.kernel()


def test_bad_arguments(device):
    call = build(SPARSE.but(**LATENT), device)
    for change, message in (
        ({"scale": None}, "scale must be given"),
        ({"slots": call.slots[1:]}, r"slots must have shape \(tokens=6, top_k\)"),
        ({"slots": call.slots.float()}, "slots must have dtype"),
        ({"q": call.q[None]}, r"q must have shape \(tokens, heads, dim=48\)"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            call.kernel(**change)


def test_a_backward_pass_is_refused(device):
    call = build(SPARSE, device)
    out = call.kernel(q=call.q.requires_grad_())["out"]
    with pytest.raises(RuntimeError, match="sparse_attention, .* have no backward"):
        out.sum().backward()
