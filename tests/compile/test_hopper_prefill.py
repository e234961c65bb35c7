"""Which calls the warp-specialised forward kernel takes, and what the cycle model makes of its inner loop."""

import pytest
import torch

import tileattn
from compile.calls import cache, indices, launches_of, meta
from tileattn import HopperPrefillConfig
from tileattn.runtime.gpu import ARCHITECTURES
from tileattn_bench.inspect.compiler import examine


def dense(q=None, k=None, **options):
    q, k = meta(2, 8192, 32, 128) if q is None else q, meta(2, 8192, 8, 128) if k is None else k
    tileattn.attention(q, k, k, causal=True, **options)


def varlen():
    q, k = meta(16384, 32, 128), meta(16384, 8, 128)
    tileattn.varlen_attention(q, k, k, indices(5), indices(5), 8192, 8192, causal=True)


def paged(dtype=torch.bfloat16, dim=128, **options):
    tileattn.paged_attention(meta(2, 8192, 32, dim), cache(dtype, dim), indices(2, 512), indices(2), **options)


def modelled(call):
    (launch,) = launches_of(call, 90)
    return examine(launch, ARCHITECTURES[90], modelled=True)


def shares(kernel):
    return [estimate.tensor_share for estimate in kernel.modelled.values()]


@pytest.mark.parametrize("call", [dense, varlen, paged], ids=lambda call: call.__name__)
def test_the_tensor_cores_work_in_95_percent_of_the_modelled_cycles(in_worker, call):
    kernel = in_worker(modelled, call)
    assert kernel.name == "hopper_prefill_kernel" and not kernel.serialised and not kernel.spills_in_inner_loop
    assert len(shares(kernel)) == 3 and min(shares(kernel)) >= 0.95


def deepseek():
    tileattn.attention(*(meta(2, 8192, 32, dim) for dim in (192, 192, 128)), causal=True)


@pytest.mark.slow
def test_192_with_128_does_the_arithmetic_of_192_on_tiles_of_128_keys(in_worker):
    kernel = in_worker(modelled, deepseek)
    assert kernel.loops[0].matrix == {"HGMMA.64x128x16": (192 + 128) // 16}
    assert kernel.blocks_per_sm and not kernel.serialised and not kernel.spills_in_inner_loop
    assert min(shares(kernel)) >= 0.95


@pytest.mark.parametrize("kv_dtype", ["fp8", "int8"])
def test_unpacking_leaves_the_tensor_cores_75_percent_of_the_modelled_cycles(compiled, kv_dtype):
    """The margin is thin: a small change in ptxas's schedule moves the figure by several points."""
    _, (kernel,) = compiled(90, True, kernel="prefill", kv_dtype=kv_dtype)
    assert [partition.role for partition in kernel.partitions].count("unpacks") == 2
    assert not kernel.serialised and not kernel.spills_in_inner_loop and min(shares(kernel)) >= 0.75


@pytest.mark.long
@pytest.mark.parametrize(
    "shape",
    [
        *({"kv_dtype": "fp8", "dim": dim} for dim in (64, 128)),
        {"dim": 64},
        {"dim": 64, "batch": 1, "seq": 512},
        {"dim": 128},
        {"dim": 256},
        {"softcap": 30.0},
    ],
    ids=str,
)
def test_the_model_prefers_it_to_the_plain_kernel(compiled, shape):
    (hopper,), (plain,) = (compiled(90, True, variant, kernel="prefill", **shape)[1] for variant in (None, "triton"))
    assert all(ours > theirs for ours, theirs in zip(shares(hopper), shares(plain), strict=True))


DECLINED = {
    "fp16 or bf16": lambda **options: dense(*[meta(1, 512, 4, 128, dtype=torch.float32)] * 2, **options),
    "aligned to 16 bytes": lambda **options: dense(meta(2, 512, 32, 132)[..., :128], **options),
    "stride of 0": lambda **options: dense(k=meta(1, 512, 8, 128).expand(2, -1, -1, -1), **options),
    "head dim of at most 128": lambda **options: paged(torch.int8, 256, **options),
    "empty": lambda **options: dense(k=meta(2, 0, 8, 128), **options),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_what_it_cannot_take_goes_to_the_plain_kernel_unless_its_config_is_given(reason):
    (launch,) = launches_of(DECLINED[reason], 90)
    assert launch.choice.kernel.name == "prefill" and reason in launch.choice.passed_over["hopper_prefill"]
    with pytest.raises(ValueError, match=f"hopper_prefill kernel cannot take this call: .*{reason}"):
        launches_of(lambda: DECLINED[reason](config=HopperPrefillConfig()), 90)


@pytest.mark.parametrize("arch", [80, 89, 100, 120])
def test_other_cards_get_the_plain_kernel(arch):
    assert [launch.choice.kernel.name for launch in launches_of(dense, arch)] == ["prefill"]


def test_the_environment_brings_back_the_plain_kernel(monkeypatch):
    monkeypatch.setenv("TILEATTN_KERNELS", "triton")
    assert [launch.choice.kernel.name for launch in launches_of(dense, 90)] == ["prefill"]


@pytest.mark.parametrize("queries, dim, name", [(16, 40, "prefill"), (17, 32, "prefill"), (17, 40, "hopper_prefill")])
def test_it_is_the_default_above_64_rows_and_dim_32(queries, dim, name):
    launches = launches_of(lambda: dense(meta(2, queries, 32, dim), meta(2, 512, 8, dim)), 90)
    assert [launch.choice.kernel.name for launch in launches] == [name]


def test_tiles_that_exceed_the_registers_are_refused():
    with pytest.raises(ValueError, match="tiles of 192 by 128 exceed the registers at dim 128"):
        launches_of(lambda: dense(config=HopperPrefillConfig(block_m=192)), 90)
