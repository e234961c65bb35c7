"""The reference against the definition written with Python numbers, and against PyTorch."""

import math
from functools import partial
from itertools import product

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.testing import assert_close

import tileattn_ref as ref

randn = partial(torch.randn, dtype=torch.float64)


def by_definition(q, k, v, causal=False, scale=None, window=(-1, -1), softcap=0, alibi_slopes=None, sinks=None):
    (batch, q_len, heads, dim), (_, k_len, kv_heads, _) = q.shape, k.shape
    left, right = (math.inf if side < 0 else side for side in window)
    out, lse = torch.zeros_like(q), torch.full_like(q[..., 0], -math.inf)
    for b, i, h in product(range(batch), range(q_len), range(heads)):
        position, kv_head = i + k_len - q_len, h // (heads // kv_heads)
        total = 0 if sinks is None else math.exp(sinks[h])
        for j in range(k_len):
            if position - left <= j <= position + (0 if causal else right):
                score = float(q[b, i, h] @ k[b, j, kv_head]) * (scale or 1 / math.sqrt(dim))
                if softcap:
                    score = softcap * math.tanh(score / softcap)
                if alibi_slopes is not None:
                    score -= alibi_slopes.expand(batch, heads)[b, h] * abs(position - j)
                total += math.exp(score)
                out[b, i, h] += math.exp(score) * v[b, j, kv_head]
        if total:
            out[b, i, h] /= total
            lse[b, i, h] = math.log(total)
    return out, lse


@pytest.mark.parametrize("q_len, k_len", [(1, 8), (5, 5), (6, 3), (2, 0)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "scale": -0.3},
        {"window": (2, 1)},
        {"window": (-1, 1), "alibi_slopes": randn(4)},
        {"causal": True, "window": (1, 3), "softcap": 0.7, "alibi_slopes": randn(2, 4), "sinks": randn(4)},
    ],
    ids="+".join,
)
def test_follows_the_definition(q_len, k_len, options):
    q, k, v = randn(2, q_len, 4, 8), randn(2, k_len, 2, 8), randn(2, k_len, 2, 8)
    assert_close(ref.attention(q, k, v, return_lse=True, **options), by_definition(q, k, v, **options))
    assert_close(ref.attention(q, k, v, **options), by_definition(q, k, v, **options)[0])


def test_agrees_with_pytorch():
    q, k, v = randn(2, 5, 6, 8), randn(2, 9, 2, 8), randn(2, 9, 2, 8)
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, causal_lower_right(5, 9), enable_gqa=True)
    assert_close(ref.attention(q, k, v, causal=True), expected.transpose(1, 2))


@pytest.mark.parametrize("sinks", [[], [randn(2)]], ids=["plain", "sinks"])
def test_gradients_are_right_with_rows_that_see_no_key(sinks):
    def attend(q, k, v, sinks=None):
        out, lse = ref.attention(q, k, v, causal=True, softcap=2.0, sinks=sinks, return_lse=True)
        return out, lse.clamp(min=-100)

    inputs = [randn(1, 4, 2, 2), randn(1, 2, 1, 2), randn(1, 2, 1, 2), *sinks]
    assert torch.autograd.gradcheck(attend, [x.requires_grad_() for x in inputs])


def test_varlen_is_attention_on_each_sequence():
    q, k, v, slopes = randn(7, 2, 8), randn(9, 1, 8), randn(9, 1, 8), randn(3, 2)
    starts = torch.tensor([0, 2, 2, 6]), torch.tensor([0, 5, 6, 9])
    out, lse = ref.varlen_attention(q, k, v, *starts, causal=True, alibi_slopes=slopes, return_lse=True)
    for i, rows, keys in (0, slice(0, 2), slice(0, 5)), (2, slice(2, 6), slice(6, 9)):
        expected = by_definition(q[None, rows], k[None, keys], v[None, keys], True, alibi_slopes=slopes[i])
        assert_close((out[None, rows], lse[None, rows]), expected)
    assert not out[6].any() and lse[6].isneginf().all()


def test_merged_shards_equal_the_whole():
    q, k, v = randn(1, 3, 2, 8), randn(1, 9, 2, 8), randn(1, 9, 2, 8)
    shards = [ref.attention(q, k[:, a:b], v[:, a:b], return_lse=True) for a, b in [(0, 4), (4, 4), (4, 9)]]
    assert_close(ref.merge_states(*zip(*shards, strict=True)), by_definition(q, k, v))


def test_merging_empty_states():
    out, lse = ref.merge_states(torch.zeros(2, 3, 8), torch.full((2, 3), -math.inf))
    assert not out.any() and lse.isneginf().all()
