"""The reference's quantiser, rotations and paged cache."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import tileattn_ref as ref
from tileattn_ref.quantizer import QMAX

eight_bit = pytest.mark.parametrize("dtype", QMAX, ids=str)
TABLE = torch.tensor([[3, 1, -1], [2147480000] * 3])


def nan_cache():
    return torch.full((2, 4, 4, 2, 24), math.nan, dtype=torch.float64)


@eight_bit
def test_quantising_picks_the_nearest_code_and_the_even_one_of_a_tie(dtype):
    values = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    values = values[values.isfinite()].unique()
    x = torch.randn(2000) * torch.logspace(-6, 6, 2000)
    nearest = values[(x.double()[:, None] - values).abs().argmin(1)]
    assert torch.equal(ref.quantize(x, dtype, torch.tensor(1.0))[0].float(), nearest)
    ties, _ = ref.quantize((values[1:] + values[:-1]) / 2, dtype, torch.tensor(1.0))
    assert not (ties.view(torch.uint8) % 2).any()


@eight_bit
def test_a_computed_scale_fills_the_range_and_keeps_zeros(dtype):
    x = torch.randn(4, 64) * torch.tensor([0, 1e-20, 1, 1e20])[:, None]
    stored, scale = ref.quantize(x, dtype)
    assert stored.float().abs().amax(1).tolist() == [0, *[QMAX[dtype]] * 3]
    assert_close(ref.dequantize(stored, scale).abs().amax(1), x.abs().amax(1), atol=0, rtol=1e-6)


@pytest.mark.parametrize("dim, block", [(16, 16), (24, 8), (80, 16), (96, 32), (256, 256)])
def test_the_rotation_is_sylvesters_matrix_in_blocks(dim, block):
    signs = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(block)] for i in range(block)])
    rotation = ref.hadamard(torch.eye(dim))
    assert_close(rotation, torch.block_diag(*[signs / math.sqrt(block)] * (dim // block)))
    assert_close(rotation @ rotation, torch.eye(dim))


@pytest.mark.parametrize("interleaved, real, imaginary", [(False, [0, 1, 2], [3, 4, 5]), (True, [0, 2, 4], [1, 3, 5])])
def test_rope_is_a_complex_product(interleaved, real, imaginary):
    x, angles, positions = torch.randn(2, 5, 8), torch.randn(9, 3), torch.tensor([7, 2])
    out = ref.apply_rope(x, angles.cos(), angles.sin(), positions, interleaved)
    turned = torch.complex(x[..., real], x[..., imaginary]) * torch.exp(1j * angles[positions, None])
    assert_close((out[..., real], out[..., imaginary], out[..., 6:]), (turned.real, turned.imag, x[..., 6:]))


@pytest.mark.parametrize("scale_shape", [(), (2,), (4, 4, 2)], ids=str)
def test_append_writes_its_slot_alone_as_stored_times_scale(scale_shape):
    caches, x = torch.zeros(2, 4, 4, 2, 24, dtype=torch.int8), torch.rand(2, 2, 2, 24)
    scales = 0.01 + 0.01 * torch.rand(2, *scale_shape)
    ref.append_kv(*caches, *x, torch.tensor([6, -1]), k_scale=scales[0], v_scale=scales[1])
    for cache, scale, tokens in zip(caches, scales, x, strict=True):
        assert_close((cache * scale[..., None])[1, 2], tokens[0], atol=0.01, rtol=0)
        assert cache.count_nonzero() == cache[1, 2].count_nonzero()


@pytest.mark.parametrize("form", [{}, {"rotate": True, "k_offset": torch.randn(2, 24)}], ids=["plain", "rotated"])
def test_steps_through_a_cache_equal_dense_attention(form):
    q, k, v = torch.randn(3, 2, 7, 2, 24, dtype=torch.float64)
    angles, cache = torch.randn(7, 4), nan_cache()
    rope = SimpleNamespace(cos=angles.cos(), sin=angles.sin(), interleaved=False, positions=None)
    options = {"window": (3, 0), "sinks": torch.randn(2), "return_lse": True}
    turned = (ref.apply_rope(x[:1], rope.cos, rope.sin, torch.arange(7)) for x in (q, k))
    expected = ref.attention(*turned, v[:1], causal=True, **options)
    for start, end in (0, 4), (4, 5), (5, 7):
        new = (x[:, start:end] for x in (q, k, v))
        out, lse = ref.decode_step(*new, *cache, TABLE, torch.tensor([end, 0]), rope=rope, **options, **form)
        assert_close([out[:1], lse[:1]], [x[:, start:end] for x in expected])
        assert not out[1].any() and lse[1].isneginf().all()


def test_ragged_queries_before_position_0_and_past_the_batch_are_padding():
    q, k, v = torch.randn(3, 5, 2, 24, dtype=torch.float64)
    cache = nan_cache()
    ref.append_kv(*cache, k[:2], v[:2], torch.tensor([12, 13]))
    out = ref.paged_attention(q, *cache, TABLE, torch.tensor([2, 9]), cu_seqlens_q=torch.tensor([0, 3, 3]))
    assert_close(out[None, 1:3], ref.attention(q[None, 1:3], k[None, :2], v[None, :2], causal=True))
    assert not out[[0, 3, 4]].any()
