"""Gradients of attention and varlen_attention, through the output and the LSE."""

import pytest
import torch

import tileattn
from support.case import BACKWARD, DECODE, VARLEN_BACKWARD, each, each_change
from support.judge import assert_matches_reference, build, check
from tileattn_ref.tolerance import WIDE_FACTOR, assert_close, widen

both = each("case", {"dense": BACKWARD, "varlen": VARLEN_BACKWARD})


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("lengths", [(1, 8), (32, 32), (49, 49), (40, 7), (0, 5), (5, 0)], ids=str)
def test_lengths(device, lengths, causal):
    check(BACKWARD.but(lengths=(lengths,), heads=2, kv_heads=1, causal=causal), device)


@pytest.mark.parametrize("tma", [True, False])
@pytest.mark.parametrize("block_m, block_n", [(16, 64), (64, 16), (32, 32)])
def test_tiles(device, block_m, block_n, tma):
    case = BACKWARD.but(lengths=((70, 90),), heads=1, kv_heads=1)
    check(case.tiled(block_m=block_m, block_n=block_n, tma=tma), device)


@both
@pytest.mark.parametrize("strides", ["heads_first", "packed", "odd", "dim_first"])
def test_strides(device, case, strides):
    check(case.but(strides=strides), device)


@each_change(
    {"lengths": ((16, 16), (17, 0), (0, 0), (33, 33)), "padding": 40, "heads": 2, "kv_heads": 1},
    {"index_dtype": torch.int64, "hint": 1},
)
def test_packed_batches(device, change):
    check(VARLEN_BACKWARD.but(**change), device)


def test_a_window_of_one_key(device):
    call = build(BACKWARD.but(window=(0, 0), sinks=True), device)
    assert_matches_reference(call.kernel(), call)


@pytest.mark.parametrize("wanted, through", [("q", "lse"), ("k", "out"), ("v", "out"), ("sinks", "lse")])
def test_one_input_through_one_output(device, wanted, through):
    """The other output's gradient is absent, and this one's is a broadcast 1 with strides of 0."""
    call = build(BACKWARD.but(lengths=((9, 20),), sinks=True, backward=False), device)
    leaf = call.arguments()[wanted].requires_grad_()
    runs = call.kernel(), call.reference(), call.reference(widen)
    assert_close(*(torch.autograd.grad(run[through].sum(), leaf)[0] for run in runs), WIDE_FACTOR)


def test_paged_attention_has_no_backward(device):
    call = build(DECODE, device)
    with pytest.raises((RuntimeError, ValueError), match="backward|gradient"):
        tileattn.paged_attention(call.q.requires_grad_(), call.cache, call.block_table, call.seq_lens).sum().backward()
