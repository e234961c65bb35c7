"""4-bit caches, caches whose K and V differ in format, and formats by name."""

import pytest
import torch

import tileattn
import tileattn_ref
from support.case import BF16, E4M3, E5M2, FP16, FP32, INT4, INT8, PAGED, STEP, each, each_change
from support.judge import assert_same_bits, build, check
from tileattn import PagedKV

BEST = {"rotate": True, "k_offset": 2}


@each("case", PAGED)
@each_change({"kv_dtype": INT4}, {"kv_dtype": INT8, "v_dtype": INT4})
def test_every_path(device, case, change):
    check(case.but(**change, **BEST), device)


@each_change(
    {"kv_dtype": INT4, "dim": 24, "layout": "odd", "dtype": FP32},
    {"kv_dtype": INT4, "dim": 72, "layout": "vllm_inline_scales", "dtype": BF16, "rotary_dim": 32},
    {"kv_dtype": INT4, "dim": 192, "v_dim": 128, "heads": 2, "kv_heads": 1, **BEST},
    {"kv_dtype": INT4, "softcap": 5.0, "window": (20, 0), "sinks": True, "k_offset": 2},
    {"kv_dtype": INT4, "sizes": (1e-12, 1e12, 1e30), "dtype": BF16},
    {"kv_dtype": INT4, "v_dtype": E5M2},
    {"kv_dtype": E4M3, "v_dtype": INT4, "scales": ("head", "token")},
    {"v_dtype": INT4, "dtype": BF16},
    {"v_dtype": INT8, "scales": ("token", "tensor"), **BEST},
    {"kv_dtype": INT8, "v_dtype": BF16, "dtype": BF16},
)
def test_options_and_mixed_formats(device, change):
    check(STEP.but(**change), device)


@pytest.mark.slow
@pytest.mark.compiled
@each_change({"kv_dtype": INT4}, {"kv_dtype": INT8, "v_dtype": INT4, "dtype": BF16})
def test_a_step_at_the_default_config(device, change):
    check(STEP.but(lengths=((1, 300), (1, 2)), dim=128, config=None, **change, **BEST), device)


def stored(rows, device):
    """Append rows of 16 channels, and return their bytes and scales, which must be the reference's."""
    x = torch.tensor(rows, dtype=FP32, device=device)[:, None]
    cache = PagedKV.allocate(1, len(x), 1, 16, dtype="int4", device=device)
    tileattn.append_kv(cache, x, x, torch.arange(len(x), device=device))
    results = cache.k[0], cache.k_scale[0]
    torch.testing.assert_close(results, tileattn_ref.quantize(x, "int4"), rtol=0, atol=0, equal_nan=True)
    return results


@pytest.mark.compiled
def test_the_bytes_of_int4(device):
    levels = [code - 7.5 for code in range(16)]
    rows = [levels, [0] * 16, [torch.nan, *levels[1:]], [torch.inf, *levels[1:]], [1e-42] * 16, [-3e38] * 16]
    codes, scales = stored(rows, device)
    assert codes[0, 0].tolist() == [0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]
    values = tileattn_ref.dequantize(codes, scales)[:, 0]
    assert values[0].tolist() == pytest.approx(levels, rel=1e-3)
    assert not values[1].any() and values[2:4].isnan().all()
    assert values[5].tolist() == pytest.approx(rows[5], rel=1e-3)


def test_the_error_of_int4_is_at_right_angles_to_the_row():
    x = torch.randn(100, 128, generator=torch.Generator().manual_seed(0))
    error = tileattn_ref.dequantize(*tileattn_ref.quantize(x, "int4")) - x
    assert ((error * x).sum(1) / (x * x).sum(1)).abs().max() < 1e-3
    assert error.norm() < 0.11 * x.norm()


@pytest.mark.parametrize("dim, most", [(64, 0.96), (128, 0.94)])
def test_choosing_among_bin_widths_beats_bins_that_span_the_row(dim, most):
    x = torch.randn(2000, dim, generator=torch.Generator().manual_seed(0))
    levels = (8 * x / x.abs().amax(1, keepdim=True)).floor().clamp(max=7) + 0.5
    spanning = levels * ((x * x).sum(1) / (x * levels).sum(1))[:, None]
    chosen = tileattn_ref.dequantize(*tileattn_ref.quantize(x, "int4"))
    assert (chosen - x).square().sum() < most * (spanning - x).square().sum()


@pytest.mark.parametrize("name, dtype", [("fp8", E4M3), ("e5m2", E5M2)])
def test_fp8_in_uint8_tensors(device, name, dtype):
    call, twin = (build(STEP.but(kv_dtype=dtype), device) for _ in range(2))
    cache = PagedKV(*(x.view(torch.uint8) for x in call.stores), **call.form, k_format=name, v_format=name)
    assert (cache.head_dim, cache.v_dim) == (32, 32)
    assert_same_bits(call.kernel(cache=cache), twin.kernel())
    assert torch.equal(call.memory(), twin.memory())


def test_allocate(device):
    cache = PagedKV.allocate(4, 16, 2, 128, dtype="int8", v_dtype="int4", device=device)
    assert (cache.k.dtype, cache.v.dtype, cache.k_format, cache.v_format) == (INT8, torch.uint8, None, "int4")
    assert (cache.v.shape, cache.v_scale.shape, cache.v_dim) == ((4, 16, 2, 64), (4, 16, 2), 128)
    assert PagedKV.allocate(4, 16, 2, 128, dtype="int4", device=device).head_dim == 128
    assert PagedKV.allocate(4, 16, 2, 128, dtype="bf16", v_dtype=E4M3, device=device).k_scale is None


def test_bad_formats(device):
    codes = torch.zeros(2, 16, 1, 32, dtype=torch.uint8, device=device)
    scales = {name: torch.ones(2, 16, 1, device=device) for name in ("k_scale", "v_scale")}
    int4 = {"k_format": "int4", "v_format": "int4"}

    def allocate(**types):
        return PagedKV.allocate(2, 16, 1, 32, **types, device=device)

    for make, message in (
        (lambda: PagedKV(codes, codes, **scales), "k is uint8, so k_format must say what it holds"),
        (lambda: PagedKV(codes, codes, **scales, k_format="nf4"), "k_format must be one of .* got 'nf4'"),
        (lambda: PagedKV(codes.half(), codes, **scales, **int4), "k must have dtype torch.uint8 to hold int4"),
        (lambda: PagedKV(codes, codes, **int4), "a cache of int4 needs k_scale"),
        (lambda: PagedKV(codes, codes, **int4, **scales | {"v_scale": codes.new_ones(1, dtype=FP32)}), "v_scale must"),
        (lambda: PagedKV(codes[..., :6], codes, **scales, **int4), "the head dim of k must be .* got 12"),
        (lambda: allocate(dtype=torch.uint8), "dtype must be one of .*'int4', got torch.uint8"),
        (lambda: allocate(dtype=BF16, v_dtype=FP16), "v must have dtype torch.bfloat16"),
        (lambda: PagedKV.allocate_latent(2, 16, 48, 32, dtype="int4", device=device), "at least 8 bits"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            make()
