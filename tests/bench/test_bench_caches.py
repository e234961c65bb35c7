"""`tileattn bench` on unequal head dims, 4 bits, latent caches and top-k."""

import sys
import types

import pytest
import torch

import tileattn_ref
from tileattn_bench.bench.optional_peers import PeerUnsupported
from tileattn_bench.bench.peers import PEERS
from tileattn_bench.bench.suites import choose_cases
from tileattn_bench.workload import Case, Check, Workload

pytestmark = pytest.mark.interpreter

DECODE = "bench --json --table bandwidth --batch 2 --seq 70 --lengths ragged"
LATENT = {"latent": True, "heads": 2, "kv_heads": 1, "dim": 576, "page_size": 64}


@pytest.mark.parametrize(
    "options",
    [
        "--dim 48 --v-dim 32 --kv-dtype bf16 --layout vllm --no-step",
        "--dim 32 --kv-dtype int4 --rotate --step",
        "--dim 32 --kv-dtype fp8 --v-dtype int4 --scales head --layout vllm --no-step --config num_splits=1",
        "--latent --dim 48 --v-dim 32 --kv-dtype bf16 --no-step",
        "--latent --dim 48 --v-dim 32 --kv-dtype int8 --no-step",
        "--latent --dim 48 --v-dim 32 --kv-dtype fp8 --step",
        "--top-k 40 --dim 32 --kv-dtype int8 --heads 4 --kv-heads 2",
        "--top-k 40 --latent --dim 48 --v-dim 32 --kv-dtype bf16",
    ],
)
def test_decode_is_right_and_moves_about_its_fewest_bytes(command, options):
    (row,) = command(f"{DECODE} {options}")["rows"]
    assert row["status"] == "ok" and row["moved_bytes"] >= row["fewest_bytes"]
    if not row["case"]["step"]:  # which reads the new token back
        fixed_scales = 2 * 4 * ("--scales head" in options)  # Each split of the two sequences reads K's.
        assert row["kv_loaded_bytes"] == Case(**row["case"]).kv_bytes + fixed_scales


@pytest.mark.slow
def test_unequal_dims_in_the_dense_tables(command):
    rows = command("bench --json --table prefill backward --seq 32 --dim 48 --v-dim 16")["rows"]
    assert [row["status"] for row in rows] == ["ok", "ok"]
    assert rows[0]["fewest_bytes"] == 32 * (4 + 1) * (48 + 16) * 2


def test_sparse_prefill_takes_the_decode_kernels_config(command):
    (row,) = command("bench --json --table prefill --seq 12 --dim 16 --top-k 5 --config programs_per_sm=1")["rows"]
    assert (row["status"], row["config_source"]) == ("ok", "explicit")
    assert row["flops"] == (1 + 2 + 3 + 4 + 8 * 5) * 4 * 4 * 16


@pytest.mark.slow
def test_the_memory_table_has_the_peers_that_suit(command):
    text = command("bench --table memory --seq 48 --latent --dim 48 --v-dim 32 --kv-dtype fp8 --top-k 16")
    assert "latent, top 16" in text and "naive" in text and "forward" not in text and "Not measured" not in text
    rows = command("bench --json --table memory --seq 32 --dim 16 --v-dim 32 --kv-dtype bf16 --v-dtype int4")["rows"]
    assert {row["status"] for row in rows} == {"ok"} and "unfused" in {row["implementation"] for row in rows}


def test_a_function_of_ones_own_is_called_as_sparse_attention_is(command):
    options = "--top-k 8 --latent --dim 32 --v-dim 16 --kv-dtype bf16 --peers tileattn:sparse_attention"
    assert [row["status"] for row in command(f"{DECODE} {options}")["rows"]] == ["ok", "ok"]


def test_the_check_notices_one_wrong_slot():
    work = Workload(Case(kernel="decode", seq=40, top_k=4, heads=1, kv_heads=1, dim=16), "cpu")
    check = Check(work)
    assert check(work.reference()()).ok
    work.slots[0, 1] = work.slots[0, 0]
    assert not check(work.reference()()).ok


@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_default_tables_have_every_kind_until_a_shape_is_given(on_gpu):
    def kinds(**given):
        cases = choose_cases(["bandwidth"], given, on_gpu=on_gpu)["bandwidth"]
        return {name for case in cases for name in ("latent", "top_k", "v_dtype") if getattr(case, name)}

    assert (kinds(), kinds(batch=[2]), kinds(latent=True)) == ({"latent", "top_k", "v_dtype"}, set(), {"latent"})


@pytest.fixture
def flash_mla(monkeypatch):
    """A module with FlashMLA's signatures, whose results come from the reference."""

    def dense(q, k_cache, block_table, cache_seqlens, head_dim_v, schedule, num_splits, softmax_scale, causal):
        assert k_cache.shape[1:] == (64, 1, 576) and block_table.dtype == cache_seqlens.dtype == torch.int32
        paging = k_cache, k_cache[..., :head_dim_v], block_table, cache_seqlens
        return tileattn_ref.paged_attention(q, *paging, scale=softmax_scale, causal=causal, return_lse=True)

    def sparse(q, kv, indices, sm_scale, d_v=512):
        assert kv.shape[1:] == (1, 576) and indices.shape[:2] == (len(q), 1) and indices.dtype == torch.int32
        return (
            tileattn_ref.sparse_attention(q, kv[None], kv[None, ..., :d_v], indices[:, 0], scale=sm_scale),
            None,
            None,
        )

    functions = {"flash_mla_with_kvcache": dense, "flash_mla_sparse_fwd": sparse}
    module = types.SimpleNamespace(get_mla_metadata=lambda lengths, rows, kv_heads: (None, None), **functions)
    monkeypatch.setitem(sys.modules, "flash_mla", module)
    return PEERS["flash-mla"]


@pytest.mark.parametrize("top_k", [None, 8])
def test_flash_mla_is_given_the_same_cache(flash_mla, top_k):
    work = Workload(Case(kernel="decode", batch=2, seq=70, q_len=2, top_k=top_k, **LATENT), "cpu")
    assert flash_mla.suits(work.case) and Check(work)(flash_mla.bind(work)()).ok


def test_flash_mla_says_what_it_needs(flash_mla):
    assert not flash_mla.suits(Case(kernel="decode"))
    with pytest.raises(PeerUnsupported, match="pages of 64"):
        flash_mla.bind(Workload(Case(kernel="decode", **LATENT | {"page_size": 16}), "meta"))


@pytest.mark.parametrize(
    "options, message",
    [
        ("--dim 576", "dim must be a multiple of 8 from 16 to 512"),
        ("--v-dim 20", "v_dim must be a multiple of 8"),
        ("--latent --kv-heads 2", "needs one KV head"),
        ("--latent --dim 64 --v-dim 128", "v_dim of at most dim"),
        ("--latent --kv-dtype int4", "takes no v_dtype, rotate or int4"),
        ("--table prefill backward --latent", "latent needs a paged cache"),
        ("--table backward --top-k 8", "takes no top_k"),
        ("--top-k 8 --window 4", "takes no window"),
        ("--v-dtype fp16", "v_dtype must be dtype (bf16)"),
    ],
)
def test_bad_input(command, options, message):
    command(f"bench {options}", fails=message)
