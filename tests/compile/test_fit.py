"""The launches of the public functions compile and fit, for each architecture in TILEATTN_ARCHS (default: 90)."""

import os

import pytest

from compile import calls

pytestmark = pytest.mark.slow

ARCHS = [int(arch) for arch in os.environ.get("TILEATTN_ARCHS", "90").split()]
DEFAULTS = {
    "prefill": {"kernel": "prefill"},
    "backward": {"kernel": "backward"},
    "decode": {"kernel": "decode"},
    "fp8_decode": {"kernel": "decode", "kv_dtype": "fp8"},
    "int8_decode": {"kernel": "decode", "kv_dtype": "int8"},
    "speculative": {"kernel": "decode", "q_len": 16},
    "int8_speculative": {"kernel": "decode", "q_len": 8, "kv_dtype": "int8"},
    "paged_prefill": {"kernel": "prefill", "kv_dtype": "bf16"},
    "int8_prefill": {"kernel": "prefill", "kv_dtype": "int8"},
}
LATENT = {"kernel": "decode", "latent": True, "kv_heads": 1, "dim": 576}
# The plain kernels' other shapes. CI compiles the first table, and `scripts/test-long archs` both.
SHAPES = {
    "latent_16": LATENT | {"heads": 16},
    "latent_64": LATENT | {"heads": 64},
    "latent_int8_64": LATENT | {"heads": 64, "kv_dtype": "int8"},
    "prefill_512": {"kernel": "prefill", "dim": 512},
    "backward_512": {"kernel": "backward", "dim": 512},
    "backward_192_128": {"kernel": "backward", "dim": 192, "v_dim": 128},
}
MORE_SHAPES = {
    "latent_32": LATENT | {"heads": 32},
    "latent_16_by_4": LATENT | {"heads": 16, "q_len": 4, "page_size": 64},
    "latent_128_step": LATENT | {"heads": 128, "step": True, "page_size": 64},
    "latent_fp8_16": LATENT | {"heads": 16, "kv_dtype": "fp8"},
    "latent_fp8_32": LATENT | {"heads": 32, "kv_dtype": "fp8", "scales": "tensor"},
    "latent_prefill": LATENT | {"heads": 16, "kernel": "prefill"},
    "latent_fp8_prefill": LATENT | {"heads": 16, "kernel": "prefill", "kv_dtype": "fp8"},
    "sparse": {"kernel": "decode", "top_k": 2048},
    "sparse_int8": {"kernel": "decode", "top_k": 2048, "kv_dtype": "int8"},
    "sparse_latent_16": LATENT | {"heads": 16, "top_k": 2048},
    "sparse_latent_fp8_128": LATENT | {"heads": 128, "top_k": 2048, "kv_dtype": "fp8"},
    "decode_512": {"kernel": "decode", "dim": 512},
    "speculative_512": {"kernel": "decode", "dim": 512, "q_len": 16},
    "int8_decode_512": {"kernel": "decode", "dim": 512, "kv_dtype": "int8"},
    "int8_prefill_512": {"kernel": "prefill", "dim": 512, "kv_dtype": "int8"},
    "prefill_192_128": {"kernel": "prefill", "dim": 192, "v_dim": 128},
    "paged_prefill_192_128": {"kernel": "prefill", "dim": 192, "v_dim": 128, "kv_dtype": "bf16"},
    "decode_192_128": {"kernel": "decode", "dim": 192, "v_dim": 128},
    "int4_decode": {"kernel": "decode", "kv_dtype": "int4"},
    "int4_decode_64": {"kernel": "decode", "kv_dtype": "int4", "dim": 64},
    "int4_v_decode": {"kernel": "decode", "kv_dtype": "int8", "v_dtype": "int4"},
    "int4_v_decode_256": {"kernel": "decode", "kv_dtype": "int8", "v_dtype": "int4", "dim": 256},
    "int4_prefill": {"kernel": "prefill", "kv_dtype": "int4"},
    "int4_v_prefill": {"kernel": "prefill", "kv_dtype": "int8", "v_dtype": "int4"},
}


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("call", calls.COVERAGE, ids=lambda call: call.__name__)
def test_every_option_and_type_fits(in_worker, call, arch):
    kernels = in_worker(calls.compile_call, (call, arch))
    assert kernels and not [(kernel.name, kernel.flag) for kernel in kernels if not kernel.blocks_per_sm]


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("name", DEFAULTS)
def test_defaults_fit_and_do_not_spill_in_the_inner_loop(compiled, name, dim, arch):
    config, kernels = compiled(arch, dim=dim, **DEFAULTS[name])
    for kernel in kernels:
        assert kernel.blocks_per_sm, kernel.flag
        if arch in (80, 90) or (arch >= 100 and DEFAULTS[name]["kernel"] != "decode"):  # those chosen for no spills
            assert kernel.loops and not kernel.spills_in_inner_loop and not kernel.serialised, kernel.flag
            assert kernel.blocks_per_sm >= getattr(config, "programs_per_sm", 1)  # decode runs as one wave


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("name", [*SHAPES, *(pytest.param(name, marks=pytest.mark.long) for name in MORE_SHAPES)])
def test_other_shapes_fit_and_do_not_spill_in_the_inner_loop(compiled, name, arch):
    config, kernels = compiled(arch, variant="triton", **(SHAPES | MORE_SHAPES)[name])
    for kernel in kernels:
        assert kernel.blocks_per_sm >= getattr(config, "programs_per_sm", 1), kernel.flag
        if arch in (80, 90):
            assert kernel.loops and not kernel.spills_in_inner_loop and not kernel.serialised, kernel.flag


@pytest.mark.parametrize(
    "call, most",
    [
        (calls.decode_with_tables_1_to_100_wide, 1),
        (calls.decode_with_batches_of_1_to_100, 2),
        (calls.training_at_lengths_1_to_1000, 6),
        (calls.masked_training_at_lengths_1_to_1000, 16),  # for the small kernel that lists tiles; 5 for the others
        (calls.chunked_prefill_at_lengths_1_to_1000, 6),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_a_handful_of_compilations(in_worker, call, most):
    assert 1 <= max(in_worker(calls.count_compilations, call).values()) <= most


def test_a_serving_trace_takes_at_most_8_compilations(in_worker):
    counts = in_worker(calls.count_compilations, calls.serving_mixed_batches)
    assert sum(counts.values()) <= 8, counts


def test_a_tuned_config_that_does_not_fit_is_skipped_and_an_explicit_one_refused(in_worker, tmp_path):
    source, warning, error = in_worker(calls.choose_with_a_config_that_does_not_fit, tmp_path / "table.json")
    assert source == "default"
    assert "the tuned config" in warning and "skipped" in warning
    assert "the explicit config" in error and "bytes of shared memory" in error
