"""The bytes that kernels load, counted by the interpreter."""

import pytest
import torch

import tileattn
from support.case import BACKWARD, BF16, DECODE, DENSE, E4M3, INT4, INT8, PREFILL, SPARSE, STEP, VARLEN, Case, each
from support.judge import build
from tileattn import runtime
from tileattn.interpreter import trace
from tileattn.runtime import gpu

pytestmark = pytest.mark.interpreter


def traced(case, device):
    call = build(case, device)
    with trace() as traffic:
        call.kernel()
    return call, traffic


def cached(call):
    cache = call.cache
    tensors = (cache.k, cache.k_scale) if cache.is_latent else (cache.k, cache.k_scale, cache.v, cache.v_scale)
    return [x for x in tensors if x is not None]


def bytes_per_token(call):
    return sum(x[0, 0].nbytes for x in cached(call))


LLAMA = Case("paged", ((1, 300), (1, 1)), heads=32, kv_heads=8, dim=128, dtype=BF16)
LATENT = LLAMA.but(latent=True, dim=576, v_dim=512, kv_heads=1, lengths=((1, 100), (1, 1)))


@each(
    "case",
    {
        "16_bit": LLAMA,
        "fp8": LLAMA.but(kv_dtype=E4M3),
        "int8_step": LLAMA.but(call="step", kv_dtype=INT8),
        "splits": DECODE.but(num_splits=3, kv_dtype=INT8, dim=80, page_size=24),
        "speculative": LLAMA.but(lengths=((4, 300),), heads=8, kv_heads=1),
        "ragged_speculative": LLAMA.but(call="ragged", lengths=((1, 70), (4, 300)), heads=4, kv_heads=1),
        "int4": LLAMA.but(kv_dtype=INT4, heads=8, kv_heads=2),
        "latent_16_heads": LATENT.but(heads=16, kv_dtype=E4M3),
        "latent_64_heads": LATENT.but(heads=64),
        "latent_64_rows": LATENT.but(heads=16, lengths=((4, 100),), call="step", kv_dtype=INT8),
    },
)
def test_decode_reads_each_byte_of_the_cache_once(device, case):
    call, traffic = traced(case, device)
    fewest = sum(call.k_lens) * bytes_per_token(call)
    assert fewest <= traffic.loaded(*cached(call)) <= 1.01 * fewest


@pytest.mark.parametrize("arch, rows", [(80, 64), (89, 32), (90, 64), (100, 64), (120, 32)])
@pytest.mark.parametrize("dtype", ["bf16", "int8"])
def test_on_each_card_one_tile_holds_a_latent_sequence_s_rows(arch, rows, dtype):
    cache = tileattn.PagedKV.allocate_latent(64, 64, 576, 512, dtype=dtype, device="meta")
    q, table = (
        torch.empty(2, rows // 16, 16, 576, dtype=BF16, device="meta"),
        torch.empty(2, 32, dtype=torch.int32, device="meta"),
    )
    with gpu.assume(gpu.ARCHITECTURES[arch]), runtime.record() as launches:
        tileattn.paged_attention(q, cache, table, table[:, 0], scale=0.1)
    assert [launch.choice.config.block_m for launch in launches if launch.choice] == [rows]


@each("case", {"ordinary": SPARSE.but(kv_dtype=INT8), "latent": SPARSE.but(latent=True, dim=48, v_dim=32, kv_heads=1)})
def test_sparse_attention_reads_only_the_listed_slots(device, case):
    call, traffic = traced(case.but(lengths=((2, 2000), (1, 0))), device)
    assert traffic.loaded(*cached(call)) == (call.slots >= 0).sum() * bytes_per_token(call)


@pytest.mark.parametrize("place", [0, 13])
def test_a_long_sequence_among_short_ones_is_shared_out(device, place):
    """One sequence is half of the bytes, as one of 128k tokens is among 255 of 512."""
    lengths = [(1, 16)] * 31
    lengths.insert(place, (1, 512))
    call, traffic = traced(DECODE.but(lengths=tuple(lengths), heads=4, kv_heads=1, sm_count=8), device)
    even_share = sum(call.k_lens) * bytes_per_token(call) / 8
    assert max(traffic.loaded_by_program(*cached(call))) <= 2 * even_share


@each("case", {"decode": DECODE, "step": STEP.but(kv_dtype=INT8), "prefill": PREFILL})
def test_paged_kernels_read_no_key_outside_the_window(device, case):
    call, traffic = traced(case.but(lengths=((3, 400),), window=(20, 0)), device)
    assert traffic.loaded(*cached(call)) == (20 + 3) * bytes_per_token(call)


@each("case", {"dense": DENSE, "varlen": VARLEN, "backward": BACKWARD})
@pytest.mark.parametrize("window", [(8, 0), (4, 4)], ids=str)
def test_dense_kernels_read_no_tile_outside_the_window(device, case, window):
    case = case.but(lengths=((112, 112),), heads=1, kv_heads=1, window=window, causal=False).tiled(block_m=16)
    call, traffic = traced(case, device)
    for x in call.q, call.k, call.v:
        assert max(traffic.loaded_by_program(x)) <= 3 * 16 * case.dim * x.itemsize  # its own tile and one each side


def test_causal_attention_reads_no_tile_above_the_diagonal(device):
    call, traffic = traced(DENSE.but(lengths=((64, 64),), heads=1, kv_heads=1).tiled(block_m=16), device)
    assert traffic.loaded(call.k, call.v) == (1 + 2 + 3 + 4) * 2 * call.k[0, :16].nbytes
