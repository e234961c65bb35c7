"""What the inner loops cost on sm_90, at 32 query heads on 8 KV heads, dim 128 and pages of 16."""

from functools import partial

import pytest
import torch

from compile import calls

SLOW_CONVERSIONS = ("F2F", "I2F", "I2FP")


@pytest.mark.parametrize("kv_dtype, most", [("bf16", 42), ("fp8", 84), ("int8", 100)])
@pytest.mark.parametrize("form", [{}, {"step": True, "layout": "vllm", "window": 1024}], ids=["plain", "vllm_step"])
def test_decode(compiled, kv_dtype, most, form):
    config, (kernel,) = compiled(90, kernel="decode", kv_dtype=kv_dtype, **form)
    loop, threads = kernel.loops[0], 32 * config.num_warps
    tile_bytes = 2 * config.block_n * 128 * (2 if kv_dtype == "bf16" else 1)
    assert loop.per_kib <= most and not loop.spills
    assert loop.loads["LDGSTS.16B"] * 16 * threads >= tile_bytes and loop.buffers >= 2
    # A thread unpacks 256 values of a tile, and reads the exponents of a few scales.
    assert sum(loop.opcodes.get(name, 0) for name in SLOW_CONVERSIONS) <= 8


def per_token(compiled, **fields):
    config, (kernel,) = compiled(90, kernel="decode", **fields)
    assert not kernel.loops[0].spills and kernel.loops[0].buffers >= 2
    return kernel.loops[0].instructions * config.num_warps / config.block_n


@pytest.mark.slow
@pytest.mark.parametrize("kv_dtype, most", [("int8", 1.0), ("int4", 0.95)])
def test_4_bits_take_no_more_instructions_than_int8(compiled, kv_dtype, most):
    assert per_token(compiled, kv_dtype=kv_dtype, v_dtype="int4") <= most * per_token(compiled, kv_dtype="int8")


@pytest.mark.slow
@pytest.mark.parametrize("page_size", [16, 64])
def test_latent_decode_with_16_heads(compiled, page_size):
    latent = {"latent": True, "dim": 576, "heads": 16, "kv_heads": 1, "page_size": page_size}
    assert per_token(compiled, **latent) / (2 * 576 / 1024) <= 60  # for each KiB


@pytest.mark.slow
@pytest.mark.parametrize(
    "dtype, static_length, most",
    [(torch.bfloat16, None, 1.15), (torch.int8, None, 1.15), (torch.bfloat16, 8192, 1.6), (torch.bfloat16, 8000, 2.1)],
    ids=str,
)
def test_the_mask_of_a_transformers_step(in_worker, dtype, static_length, most):
    pytest.importorskip("transformers")
    steps = partial(calls.plain_step, dtype), partial(calls.masked_step, dtype, static_length)
    (plain,), (masked,) = (in_worker(calls.compile_call, (step, 90)) for step in steps)
    assert masked.loops[0].instructions <= most * plain.loops[0].instructions


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields, channels",
    [
        ({"kernel": "prefill", "dim": 192, "v_dim": 128}, [192 + 128]),
        ({"kernel": "backward", "dim": 192, "v_dim": 128}, [2 * 192 + 128, 2 * (192 + 128)]),
        ({"kernel": "decode", "latent": True, "dim": 576, "heads": 64, "kv_heads": 1}, [576 + 512]),
    ],
    ids=["prefill", "backward", "latent"],
)
def test_no_product_is_padded_or_repeated(compiled, fields, channels):
    """On sm_80, where a product has one shape. `channels` has each kernel's multiply-adds for one score."""
    config, kernels = compiled(80, **fields)
    widths = (config.dq_block_n, config.block_n) if len(kernels) == 2 else (config.block_n,)
    for kernel, block_n, needed in zip(kernels, widths, channels, strict=True):
        done = kernel.loops[0].matrix["HMMA.16816"] * kernel.warps * 16 * 8 * 16
        assert done == config.block_m * block_n * needed


@pytest.mark.long
@pytest.mark.parametrize("q_len, most", [(4, 130), (8, 190)])
def test_int8_decode_with_many_rows(compiled, q_len, most):
    _, (kernel,) = compiled(90, kernel="decode", kv_dtype="int8", heads=64, q_len=q_len)
    assert kernel.loops[0].per_kib <= most and not kernel.loops[0].spills


def test_rotation_stays_outside_the_loop(compiled):
    plain, rotated = (compiled(90, kernel="decode", kv_dtype="int8", rotate=on)[1][0].loops[0] for on in (False, True))
    assert rotated.per_kib <= 1.05 * plain.per_kib and not rotated.spills


@pytest.mark.parametrize("kv_dtype, dim, width", [("fp8", 80, 16), ("bf16", 72, 16), ("fp8", 72, 8)])
def test_loads_are_as_wide_as_the_rows_alignment_allows(compiled, kv_dtype, dim, width):
    loop = compiled(90, kernel="decode", kv_dtype=kv_dtype, dim=dim)[1][0].loops[0]
    assert loop.loads[f"LDGSTS.{width}B"] >= 16 and loop.buffers >= 2


def test_causal_forward_is_tma_and_wgmma_with_masks_at_the_edge_only(compiled):
    inner, edge = compiled(90, variant="triton", kernel="prefill")[1][0].loops
    assert set(inner.loads) == {"UTMALDG"} and inner.buffers >= 2
    assert all(name.startswith("HGMMA") for name in inner.matrix)
    selects = [loop.opcodes.get("FSEL", 0) + loop.opcodes.get("ISETP", 0) for loop in (inner, edge)]
    assert selects[0] < 16 and selects[1] >= 32  # a thread has 32 scores
    assert inner.opcodes["MUFU"] <= 32 + 2  # one exp2 for each, and one for each of its rows: no option costs any
    assert inner.instructions <= 400


def test_the_plain_forward_loop_runs_its_softmax_under_the_next_product(compiled):
    """The overlap is ptxas's doing, and a few more live registers can undo it. Without it the model gives about 60%."""
    (kernel,) = compiled(90, modelled=True, variant="triton", kernel="prefill")[1]
    shares = [estimate.tensor_share for estimate in kernel.modelled.values()]
    assert sum(shares) / len(shares) >= 0.64
