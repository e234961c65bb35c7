"""Offsets past 2**31 elements, in strided views of buffers that are otherwise untouched."""

import mmap
import tempfile

import pytest
import torch

import tileattn
import tileattn_ref
from support.case import BACKWARD, DECODE, DENSE, FP16, INT8, PAGED, PREFILL, VARLEN_BACKWARD, each
from support.judge import assert_matches_reference, build


def untouched(count, dtype, device):
    size = count * dtype.itemsize
    if device.type == "cuda":
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info(device)[0] < size + 2**30:
            pytest.skip("the card has too little memory")
        return torch.empty(count, dtype=dtype, device=device)
    with tempfile.TemporaryFile() as file:  # sparse, so it needs neither memory nor disk
        file.truncate(size)
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=dtype)


def far(x, axis, index=-1):
    """A copy whose offsets pass 2**31 from `index` on, also when counted in 16-bit words. Its strides fit 32 bits."""
    size, inner = x.shape[axis], x.select(axis, 0).contiguous()
    stride = 16 * -(-(2**27) * max(1, 2 // x.itemsize) // (index % size))
    assert inner.numel() <= stride < 2**31
    buffer = untouched((size - 1) * stride + inner.numel(), x.dtype, x.device)
    return buffer.as_strided((size, *inner.shape), (stride, *inner.stride())).movedim(0, axis).copy_(x)


def far_cache(call, axis, index=-1):
    scales = {name: far(x, axis, index) for name, x in call.form.items() if name.endswith("scale")}
    return tileattn.PagedKV(*(far(x, axis, index) for x in call.stores), **scales)


@pytest.mark.parametrize("block, tma", [(16, True), (16, False), (64, False)])
@each(
    "case, axis",
    {
        "batch": (BACKWARD.but(lengths=((5, 9),) * 3, heads=1, kv_heads=1), 0),
        "token": (BACKWARD.but(lengths=((33, 33),), heads=1, kv_heads=1), 1),
        "head": (BACKWARD.but(lengths=((5, 9),), heads=3, kv_heads=3), 2),
        "head_in_group": (BACKWARD.but(lengths=((5, 9),), heads=3, kv_heads=1), 2),
        "channel": (DENSE.but(lengths=((5, 9),), heads=1, kv_heads=1), 3),
        "sequence": (VARLEN_BACKWARD.but(lengths=((8, 8), (1, 1)), padding=0, heads=1, kv_heads=1), 0),
    },
)
def test_dense(device, case, axis, block, tma):
    call = build(case.tiled(block_m=block, block_n=block, tma=tma), device)
    tensors = {name: far(x, axis) for name in "qkv" if (x := getattr(call, name)).shape[axis] > 1}
    assert_matches_reference(call.kernel(**tensors), call)


@each("case", PAGED)
@pytest.mark.parametrize("kv_dtype", [None, INT8], ids=str)
def test_pages(device, case, kv_dtype):
    call = build(case.but(kv_dtype=kv_dtype), device)
    cache = far_cache(call, 0, index=-2)  # at most one of the last two pages is unused
    assert_matches_reference(call.kernel(cache=cache), call)


@each("case", {"decode": DECODE, "step": PAGED["step"], "prefill": PREFILL})
@pytest.mark.parametrize("axis", [1, 2], ids=["offset_in_page", "head"])
def test_other_axes_of_the_cache(device, case, axis):
    call = build(case.but(lengths=((2, 16),), heads=3, kv_heads=3), device)
    assert_matches_reference(call.kernel(cache=far_cache(call, axis)), call)


@each("case", PAGED)
@pytest.mark.parametrize("axis", [0, -3, -2], ids=["first", "token", "head"])
def test_paged_queries_and_outputs(device, case, axis):
    call = build(case.but(lengths=((3, 9),) * 3, heads=3, kv_heads=1, padding=0), device)
    tensors = {"q": call.q, "out": torch.zeros_like(call.q)} | call.new
    assert_matches_reference(call.kernel(**{n: far(x, axis) for n, x in tensors.items() if x.shape[axis] > 1}), call)


@each("case", PAGED)
def test_rows_of_the_block_table(device, case):
    call = build(case.but(lengths=((3, 9),) * 3, heads=1, kv_heads=1, padding=0), device)
    assert_matches_reference(call.kernel(block_table=far(call.block_table, 0)), call)


@pytest.mark.parametrize("kv_dtype", [None, INT8], ids=str)
def test_append(device, kv_dtype):
    call = build(DECODE.but(kv_dtype=kv_dtype), device)
    cache, (k, v) = far_cache(call, 0), call.normal("tokens", 2, 3, 2, 32).to(FP16)
    slots = call.indices([1, 40, cache.num_pages * 16 - 1])
    tileattn.append_kv(cache, far(k, 0), v, slots)
    tileattn_ref.append_kv(*call.stores, k, v, slots, **call.form)
    for name in ("k", "v", "k_scale", "v_scale") if kv_dtype else ("k", "v"):
        torch.testing.assert_close(getattr(cache, name), getattr(call.cache, name), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("axis", [0, 1], ids=["state", "token"])
def test_merge(device, axis):
    outs, lses = torch.randn(3, 5, 2, 16, device=device).to(FP16), torch.randn(3, 5, 2, device=device)
    near = tileattn.merge_states(outs, lses)
    torch.testing.assert_close(tileattn.merge_states(far(outs, axis), far(lses, axis)), near, rtol=0, atol=0)
