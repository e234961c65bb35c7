"""append_kv stores the reference quantiser's bytes, and no others."""

import pytest
import torch

import tileattn
import tileattn_ref
from support.case import BF16, DECODE, E4M3, E5M2, EIGHT_BIT, FP16, FP32, INT8, each_change
from support.judge import build
from support.layouts import LAYOUTS, restrided

CACHE = DECODE.but(lengths=((1, 40),))
formats = pytest.mark.parametrize("kv_dtype", [None, *EIGHT_BIT], ids=str)
eight_bit = pytest.mark.parametrize("kv_dtype", EIGHT_BIT, ids=str)


def check_append(case, device, slots=(17, -1, 0, 3 * 16 + 15, 18), edit=lambda k, v: None):
    call, twin = build(case, device), build(case, device)
    k, v = (3 * call.normal(name, len(slots), case.kv_heads, case.dim).to(case.dtype) for name in "kv")
    edit(k, v)
    with call.conditions():
        tileattn.append_kv(call.cache, restrided(k, case.strides), v, call.indices(slots))
    tileattn_ref.append_kv(*twin.stores, k, v, twin.indices(slots), **twin.form)
    assert torch.equal(call.memory(), twin.memory())


def stored(values, kv_dtype, device, dtype=FP32):
    """What the kernel makes of these values at scale 1, as one page of rows of 256."""
    rows = torch.nn.functional.pad(values, (0, -len(values) % 256)).view(-1, 1, 256).to(device, dtype)
    k, v = torch.zeros(2, 1, *rows.shape, device=device).to(kv_dtype)
    one = torch.ones(1, device=device)
    cache = tileattn.PagedKV(k, v, k_scale=one, v_scale=one)
    tileattn.append_kv(cache, rows, rows, torch.arange(len(rows), device=device))
    assert torch.equal(k.view(torch.uint8), v.view(torch.uint8))
    return k.flatten()[: len(values)].cpu()


@formats
@pytest.mark.parametrize("dtype", [FP16, BF16, FP32], ids=str)
def test_types(device, dtype, kv_dtype):
    check_append(CACHE.but(dtype=dtype, kv_dtype=kv_dtype), device)


@eight_bit
@pytest.mark.parametrize("scales", [("tensor", "head"), ("head", "token"), ("token", "tensor")], ids="-".join)
def test_scale_forms(device, scales, kv_dtype):
    check_append(CACHE.but(kv_dtype=kv_dtype, scales=scales), device)


@pytest.mark.parametrize("kv_dtype", [None, E4M3], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout, kv_dtype):
    check_append(CACHE.but(kv_dtype=kv_dtype, layout=layout), device)


@pytest.mark.parametrize("dim", range(16, 257, 8))
def test_rotate_and_k_offset_at_every_head_dim(device, dim):
    check_append(CACHE.but(dim=dim, kv_dtype=INT8, rotate=True, k_offset=2), device, slots=(17, 3))


@each_change(
    {"rotate": True},
    {"k_offset": 2, "dtype": BF16},
    {"rotate": True, "k_offset": 2, "dtype": FP32, "kv_dtype": E5M2},
    {"page_size": 1},
    {"page_size": 24, "kv_dtype": INT8},
    {"heads": 5, "kv_heads": 5, "dim": 80, "kv_dtype": E4M3},
    {"index_dtype": torch.int64},
    {"strides": "dim_first"},
    {"strides": "odd", "kv_dtype": INT8},
    {"arch": 80, "kv_dtype": E4M3},
)
def test_variants(device, change):
    check_append(CACHE.but(**change), device, slots=(17, -1, 0, 41, 18))


@formats
@pytest.mark.parametrize("slots", [(0, -1), (-1, -7), ()], ids=str)
def test_negative_slots_write_nothing(device, slots, kv_dtype):
    check_append(CACHE.but(kv_dtype=kv_dtype), device, slots)


@eight_bit
@pytest.mark.parametrize("size", [0, 1e-38, 1e-30, 1e30])
def test_rows_of_any_size(device, size, kv_dtype):
    check_append(CACHE.but(kv_dtype=kv_dtype, dtype=BF16), device, edit=lambda k, v: (k[0].mul_(size), v.mul_(size)))


@eight_bit
def test_every_tie_and_its_neighbours_round_to_nearest_even(device, kv_dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(kv_dtype).float()
    codes = codes[codes.isfinite()].unique()
    ties = (codes[1:] + codes[:-1]) / 2
    extremes = torch.tensor([-0.0, 1e-45, 1e38, torch.inf, -torch.inf, torch.nan])
    values = torch.cat([codes, ties, ties.nextafter(codes[1:]), ties.nextafter(codes[:-1]), extremes])
    expected, _ = tileattn_ref.quantize(values, kv_dtype, torch.tensor(1.0))
    assert torch.equal(stored(values, kv_dtype, device).view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.parametrize("dtype", [FP16, FP32], ids=str)
@pytest.mark.parametrize(
    "kv_dtype, values, expected",
    [
        (E4M3, [465, 1000, -1000], [448, 448, -448]),
        (E5M2, [62000, -65000], [57344, -57344]),
        (INT8, [127, 0.9, -0.9, 1000, 0.5, 1.5], [127, 1, -1, 127, 0, 2]),
    ],
)
def test_rounds_and_saturates(device, kv_dtype, values, expected, dtype):
    assert stored(torch.tensor(values), kv_dtype, device, dtype).float().tolist() == expected


@formats
def test_allocate_gives_zeros_and_token_scales(device, kv_dtype):
    cache = tileattn.PagedKV.allocate(3, 4, 2, 16, dtype=kv_dtype or FP16, device=device)
    assert (cache.num_pages, cache.page_size, cache.kv_heads, cache.head_dim) == cache.k.shape == (3, 4, 2, 16)
    assert (cache.dtype, cache.device) == (kv_dtype or FP16, device)
    for store, scale in (cache.k, cache.k_scale), (cache.v, cache.v_scale):
        assert scale.shape == (3, 4, 2) if kv_dtype else scale is None
        assert not tileattn_ref.dequantize(store, scale).any()
