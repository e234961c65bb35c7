"""Which calls the warp-specialised decode kernel takes, and what the cycle model makes of its inner loop."""

import functools

import pytest
import torch

import tileattn
from compile.calls import BF16, FP32, cache, indices, launches_of, meta
from tileattn import HopperDecodeConfig
from tileattn.runtime.gpu import ARCHITECTURES
from tileattn_bench.inspect.compiler import examine

FP8, INT8 = torch.float8_e4m3fn, torch.int8


def latent(dtype=BF16, dim=576, v_dim=512):
    return tileattn.PagedKV.allocate_latent(4096, 64, dim, v_dim, dtype=dtype, device="meta")


def decode(pages=None, heads=128, queries=1, width=128, dtype=BF16, **options):
    pages = latent() if pages is None else pages
    q = meta(32, queries, heads, pages.k.shape[-1], dtype=dtype)
    tileattn.paged_attention(q, pages, indices(32, width), indices(32), scale=0.07, **options)


def dense_keys(dtype):
    decode(latent(dtype))


def sparse(dtype):
    tileattn.sparse_attention(meta(32, 128, 576), latent(dtype), indices(32, 2048), scale=0.07)


def names(call, arch=90):
    return [launch.choice.kernel.name for launch in launches_of(call, arch) if launch.choice]


def modelled(call):
    return examine(launches_of(call, 90)[0], ARCHITECTURES[90], modelled=True)


@pytest.mark.parametrize(
    "call, dtype, least",
    [
        pytest.param(dense_keys, BF16, 0.85, marks=pytest.mark.slow, id="bf16"),
        pytest.param(dense_keys, FP8, 0.75, marks=pytest.mark.slow, id="fp8"),
        pytest.param(dense_keys, INT8, 0.70, marks=pytest.mark.long, id="int8"),
        pytest.param(sparse, BF16, 0.80, marks=pytest.mark.long, id="sparse-bf16"),
        pytest.param(sparse, FP8, 0.70, marks=pytest.mark.long, id="sparse-fp8"),
    ],
)
def test_the_tensor_cores_do_only_useful_work_and_in_most_of_the_modelled_cycles(in_worker, call, dtype, least):
    kernel = in_worker(modelled, functools.partial(call, dtype))
    assert kernel.name == "hopper_decode_kernel" and kernel.blocks_per_sm == 1
    assert not kernel.serialised and not kernel.spills_in_inner_loop
    leader, follower = (loop.matrix for loop in kernel.loops if loop.inner)
    assert follower == {"HGMMA.64x256x16": 64 // 16} and leader == follower | {"HGMMA.64x64x16": 576 // 16}
    assert len(kernel.modelled) == 3 and min(each.tensor_share for each in kernel.modelled.values()) >= least


@pytest.mark.parametrize(
    "heads, queries, block_m",
    [(32, 1, 0), (16, 2, 0), (16, 3, 64), (64, 1, 64), (128, 1, 128), (64, 3, 192), (128, 4, 256)],
)
def test_it_is_the_default_above_32_rows_with_an_sm_for_each_64(heads, queries, block_m):
    (choice,) = (each.choice for each in launches_of(lambda: decode(None, heads, queries), 90) if each.choice)
    assert choice.config == HopperDecodeConfig(block_m=block_m) if block_m else choice.kernel.name == "decode"


def test_it_takes_the_short_sequences_of_a_mixed_batch():
    def mixed():
        paging = {"cu_seqlens_q": indices(9), "max_seqlen_q": 2048, "scale": 0.07}
        tileattn.paged_attention(meta(4000, 128, 576), latent(), indices(8, 128), indices(8), **paging)

    assert names(mixed) == ["hopper_decode", "prefill"]


def test_its_scratch_does_not_follow_the_context():
    short, long = (launches_of(functools.partial(decode, width=width), 90)[1].args[1] for width in (2, 16384))
    assert short.outs.ptr.shape == long.outs.ptr.shape == (132, 128, 512)


DECLINED = {
    "a latent cache": lambda **options: decode(cache(BF16, kv_heads=1), 64, **options),
    "fp16 or bf16": lambda **options: decode(latent(FP32), dtype=FP32, **options),
    "values of 128, 256 or 512": lambda **options: decode(latent(dim=448, v_dim=384), **options),
    "up to 64 more": lambda **options: decode(latent(dim=384, v_dim=256), **options),
    "batch_invariant": lambda **options: decode(batch_invariant=True, **options),
    "num_splits": lambda **options: decode(num_splits=4, **options),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_what_it_cannot_take_goes_to_the_plain_kernel_unless_its_config_is_given(reason):
    (launch,) = launches_of(DECLINED[reason], 90)
    assert launch.choice.kernel.name == "decode" and reason in launch.choice.passed_over["hopper_decode"]
    with pytest.raises(ValueError, match=f"hopper_decode kernel cannot take this call: .*{reason}"):
        launches_of(lambda: DECLINED[reason](config=HopperDecodeConfig()), 90)


@pytest.mark.parametrize("arch", [80, 89, 100, 120])
def test_other_cards_get_the_plain_kernel(arch):
    assert names(decode, arch) == ["decode"]
