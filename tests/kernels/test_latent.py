"""Latent caches, whose values are the first channels of their keys."""

import copy
import io
import pickle

import pytest
import torch

import tileattn
from support.case import BF16, DECODE, E4M3, FP32, INT8, PAGED, STEP, each, each_change
from support.judge import assert_same_bits, build, check
from tileattn import DecodeConfig, PagedKV

SMALL = {"latent": True, "dim": 48, "v_dim": 32, "heads": 4, "kv_heads": 1}
DEEPSEEK = {"latent": True, "dim": 576, "v_dim": 512, "kv_heads": 1, "dtype": BF16, "config": None}
ROPE = {"rotary_dim": 64, "rope_offset": 512, "interleaved": True}


@each("case", PAGED)
@pytest.mark.parametrize("kv_dtype", [None, INT8], ids=str)
def test_every_path(device, case, kv_dtype):
    assert check(case.but(**SMALL, kv_dtype=kv_dtype), device)["out"].shape[-1] == 32


@each_change(
    {"kv_dtype": E4M3, "scales": ("tensor", "tensor"), "dim": 40, "v_dim": 24, "layout": "vllm_inline_scales"},
    {"kv_dtype": INT8, "layout": "odd", "dtype": FP32},
    {"rotary_dim": 16, "rope_offset": 32, "num_splits": 2},
    {"v_dim": 48, "page_size": 24},
    {"window": (20, 0), "softcap": 5.0, "sinks": True, "alibi": "head"},
    {"tree": True, "batch_invariant": True},
)
def test_options(device, change):
    check(STEP.but(**SMALL | change), device)


@pytest.mark.compiled
@each_change(
    {"heads": 16, **ROPE},
    {"heads": 16, "kv_dtype": E4M3},
)
def test_deepseek(device, change):
    check(STEP.but(lengths=((1, 130), (1, 0), (1, 2)), **DEEPSEEK | change), device)


@pytest.mark.slow
@pytest.mark.compiled
def test_a_tall_tile_is_merged_in_strips(device):
    """The sequences have one split, three that are merged at once, and six that take two levels of the tree."""
    config = DecodeConfig(block_m=32, block_n=16, num_stages=3, num_splits=6)
    lengths = (1, 10), (1, 70), (1, 360)
    check(DECODE.but(lengths=lengths, heads=24, sinks=True, **DEEPSEEK | {"config": config}), device)


@pytest.mark.slow
@pytest.mark.compiled
def test_sixteen_warps_as_on_sm_100(device):
    config = DecodeConfig(block_m=64, block_n=16, num_warps=16, num_stages=3, programs_per_sm=1, num_splits=2)
    check(DECODE.but(lengths=((1, 70),), heads=40, kv_dtype=INT8, **DEEPSEEK | {"config": config}), device)


def test_allocate(device):
    cache = PagedKV.allocate_latent(3, 16, 576, 512, dtype="fp8", device=device)
    assert (cache.k.shape, cache.dtype, cache.head_dim, cache.v_dim) == ((3, 16, 1, 576), E4M3, 576, 512)
    assert cache.is_latent and cache.v.data_ptr() == cache.k.data_ptr() and cache.v_scale is cache.k_scale


def saved_and_loaded(cache):
    torch.save(cache, file := io.BytesIO())
    file.seek(0)
    with torch.serialization.safe_globals([PagedKV]):
        return torch.load(file)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_loaded])
def test_a_copy_is_latent_too(device, duplicate):
    call = build(STEP.but(**SMALL, kv_dtype=INT8), device)
    twin = duplicate(call.cache)
    assert twin.v.data_ptr() == twin.k.data_ptr() != call.cache.k.data_ptr()
    assert_same_bits(call.kernel(cache=twin), call.kernel())


@pytest.mark.parametrize("case", [DECODE, STEP], ids=["paged_attention", "decode_step"])
def test_the_scale_must_be_given(device, case):
    with pytest.raises(ValueError, match="scale must be given with a latent cache"):
        build(case.but(**SMALL), device).kernel(scale=None)


def test_v_is_given_exactly_when_the_cache_has_its_own(device):
    latent, ordinary = (build(STEP.but(**SMALL | {"latent": each}), device) for each in (True, False))
    k, v, slots = ordinary.new["k"][0], ordinary.new["v"][0], torch.arange(3, device=device)
    for call in lambda: latent.kernel(v=ordinary.new["v"]), lambda: tileattn.append_kv(latent.cache, k, v, slots):
        with pytest.raises(ValueError, match="v must be None with a latent cache"):
            call()
    for call in lambda: ordinary.kernel(v=None), lambda: tileattn.append_kv(ordinary.cache, k, None, slots):
        with pytest.raises(TypeError, match="v must be a tensor, got NoneType"):
            call()


@pytest.mark.parametrize(
    "shape, dtype, v_dim, message",
    [
        ((2, 16, 2, 48), BF16, 32, r"kv must have shape \(pages, page_size, kv_heads=1, dim\)"),
        ((2, 16, 1, 584), BF16, 512, "a latent cache must be a multiple of 8 from 16 to 576"),
        ((2, 16, 1, 576), BF16, 520, "its values must be a multiple of 8 from 16 to 512"),
        ((2, 16, 1, 48), BF16, 56, "v_dim must be at most the latent cache's 48 channels"),
        ((2, 16, 1, 48), INT8, 32, "needs kv_scale"),
        ((2, 16, 1, 48), torch.uint8, 32, "kv must have dtype"),
    ],
)
def test_bad_caches(device, shape, dtype, v_dim, message):
    with pytest.raises((ValueError, TypeError), match=message):
        PagedKV.latent(torch.zeros(shape, dtype=dtype, device=device), v_dim)


@pytest.mark.parametrize("offset, message", [(-1, "rope.offset must be at least 0"), (40, "from 1 to 4 columns")])
def test_the_rotary_channels_must_exist(device, offset, message):
    with pytest.raises(ValueError, match=message):
        build(STEP.but(**SMALL, rotary_dim=16, rope_offset=offset), device).kernel()
