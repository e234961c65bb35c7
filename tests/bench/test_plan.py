"""The planner's arithmetic, against figures worked out apart from it."""

import pytest

from tileattn import PagedKV
from tileattn_bench.plan import Card, Setup, compare, load_model, plan, search, sweep

GB, GIB = 10**9, 2**30
CARD = Card("example", capacity=80 * GB, bandwidth=3e12)


def setup(kv_heads=8, layers=32, heads=32, params=8e9, **serving):
    model = load_model(layers=layers, heads=heads, kv_heads=kv_heads, dim=128, params=params)
    return Setup(model, **{"card": CARD, "reserve": 0, "scales": "tensor", "page_size": 1} | serving)


def gb(count, digits):
    return round(count / GB, digits)


def test_multi_head():
    assert plan(setup(32)).kv_bytes_per_token == 524_288
    assert gb(plan(setup(32, context=8192)).cache_bytes, 2) == 4.29
    assert gb(plan(setup(32, context=65_536)).cache_bytes, 1) == 34.4
    result = plan(setup(32, context=8192, batch=16))
    assert (gb(result.total_bytes, 1), result.fits, result.largest_batch) == (84.7, False, 14)


def test_grouped_queries_and_fp8():
    result = plan(setup(batch=16, context=8192))
    assert (gb(result.cache_bytes, 2), gb(result.total_bytes, 2), result.largest_batch) == (17.18, 33.18, 59)
    assert gb(plan(setup(batch=16, context=8192, kv_dtype="fp8")).cache_bytes, 2) == 8.59
    assert [gb(plan(setup(batch=16, context=32_768, kv_dtype=t)).total_bytes, 1) for t in ("bf16", "fp8")] == [
        84.7,
        50.4,
    ]


def test_tokens_a_second():
    assert round(plan(setup(context=8192)).tokens_per_second) == 176
    result = plan(setup(context=8192, batch=48))
    assert (round(result.tokens_per_second_per_user), round(result.tokens_per_second)) == (44, 2132)


def test_tensor_parallelism_shards_kv_heads_and_then_repeats_them():
    one, eight, sixteen = (plan(setup(layers=80, heads=64, params=70e9, context=131_072, gpus=n)) for n in (1, 8, 16))
    assert (one.cache_bytes, eight.cache_bytes, sixteen.cache_bytes) == (40 * GIB, 5 * GIB, 5 * GIB)
    assert eight.weight_bytes == 17.5 * GB and "replicated 2 times" in " ".join(sixteen.notes)


def test_naive_scores():
    assert [plan(setup(context=n)).naive_score_bytes / GIB for n in (4096, 8192, 16_384)] == [1, 4, 16]


def test_scales_rounding_and_reserve_are_lines_of_their_own():
    result = plan(setup(context=17, page_size=16, kv_dtype="int8", scales="token", reserve=GB))
    lines = result.cache_bytes, result.scale_bytes, result.page_rounding_bytes
    assert lines == (17 * 65_536, 17 * 2048, 15 * (65_536 + 2048))
    assert result.total_bytes == 17 * GB + sum(lines)


def test_the_limits_are_the_last_that_fit():
    base = setup(batch=7, context=5000, page_size=16, kv_dtype="int8", scales="token")
    for axis, limit in ("batch", plan(base).largest_batch), ("context", plan(base).longest_context):
        assert [plan(base.at(axis, n)).fits for n in (limit, limit + 1)] == [True, False]
        assert [each.fits for each in sweep(base, axis)][-2:] == [True, False]


def test_compare_and_search():
    assert [each.kv_bytes_per_token for each in compare(setup()).values()] == [524_288, 131_072, 65_536]
    found = search(setup(layers=80, heads=64, params=70e9, context=131_072))
    fewest = {(each.setup.weight_dtype, each.setup.kv_dtype): each.setup.gpus for each in found}
    assert (fewest["bf16", "bf16"], fewest["fp8", "int8"], fewest["int4", "bf16"]) == (4, 2, 1)


def test_a_mixture_of_experts_reads_its_active_weights_at_batch_1_and_all_at_a_large_one():
    model, table = load_model("mixtral-8x7b"), 32_000 * 4096  # The embedding is looked up, not read.
    assert (model.params, model.active_params) == (46_702_792_704, 12_879_925_248 - table)
    assert (round(model.params_read(1)), round(model.params_read(1000))) == (model.active_params, model.params - table)


def test_a_step_reads_each_weight_in_its_own_precision():
    result = plan(Setup(load_model("gpt-oss-120b"), context=1, card=CARD))
    experts, attention = 4 * 3 * 2880**2 * 4.25 / 8, 2 * 2880 * (2 * 4096 + 2 * 512 + 128)
    assert 3e12 / result.tokens_per_second == pytest.approx(36 * (experts + attention) + 2 * 201_088 * 2880, rel=1e-3)


def test_what_does_not_fit_has_no_speed():
    result = plan(Setup(load_model("llama-3.1-70b"), measured_bandwidth=3e12))
    assert (result.fits, result.tokens_per_second, result.tokens_per_second_per_user) == (False, None, None)
    assert result.tokens_per_second_at_measured_bandwidth is None
    result = plan(Setup(load_model("gpt-oss-120b"), context=131_072, batch=3))
    assert result.tokens_per_second is None and result.capped.tokens_per_second > 0


def test_contexts_end_at_the_models_positions():
    base = Setup(load_model("llama-3.1-8b"))
    assert plan(base).longest_context == sweep(base, "context")[-1].setup.context == 131_072


def test_a_tokens_bytes_include_its_scales(command):
    assert plan(setup(kv_dtype="int8", scales="token")).cache_bytes_per_token == 65_536 + 32 * 2 * 8 * 4
    assert plan(setup(kv_dtype="int8", scales="tensor")).cache_bytes_per_token == 65_536
    assert "67,584" in command("plan --kv-dtype int8")


def allocated(*tensors):
    return sum(x.nbytes for x in tensors if x is not None)


@pytest.mark.parametrize("kv_dtype, v_dtype", [("int4", None), ("int8", "int4"), ("bf16", "int4"), ("fp8", "bf16")])
def test_a_token_takes_what_the_library_allocates(kv_dtype, v_dtype):
    cache = PagedKV.allocate(1, 1, 8, 128, dtype=kv_dtype, v_dtype=v_dtype, device="meta")
    result = plan(setup(kv_dtype=kv_dtype, v_dtype=v_dtype, scales="token"))
    assert result.kv_bytes_per_token == 32 * allocated(cache.k, cache.v)
    assert result.cache_bytes_per_token == 32 * allocated(cache.k, cache.v, cache.k_scale, cache.v_scale)


@pytest.mark.parametrize("kv_dtype, index_key", [("bf16", 256), ("fp8", 132)])
def test_a_latent_token_takes_what_the_library_allocates(kv_dtype, index_key):
    cache = PagedKV.allocate_latent(1, 1, 576, 512, dtype=kv_dtype, device="meta")
    dense, sparse = (plan(Setup(load_model(name), kv_dtype=kv_dtype)) for name in ("deepseek-v3", "deepseek-v3.2"))
    assert dense.cache_bytes_per_token == 61 * allocated(cache.k, cache.k_scale)
    assert sparse.cache_bytes_per_token == dense.cache_bytes_per_token + 61 * index_key


def test_int4_has_its_scales_even_if_8_bits_have_fixed_ones(command):
    assert plan(setup(kv_dtype="int8", v_dtype="int4", scales="tensor")).cache_bytes_per_token == 32 * 8 * (
        128 + 64 + 4
    )
    result = command("plan --json --kv-dtype int8 --v-dtype int4 --compare --search")
    sizes = {name: each["cache_bytes_per_token"] for name, each in result["compare"].items()}
    assert sizes == {"multi-head": 524_288, "grouped-query": 131_072, "grouped-query, int8/int4": 51_200}
    assert {each["cache_bytes_per_token"] for each in result["search"]} == {131_072, 67_584, 51_200}


def test_128_heads_on_one_latent_are_bound_by_their_products():
    card = Card("example", capacity=10**13, bandwidth=3e12)._replace(tflops=300)
    model = load_model("deepseek-v3")
    notes = " ".join(plan(Setup(model, card=card, batch=256, context=131_072)).notes)
    flops = 2 * model.active_params + 61 * 131_072 * 128 * 2 * (576 + 512)
    assert f"allow only {300e12 / flops:,.0f} tokens/s" in notes


@pytest.mark.parametrize(
    "options",
    [
        "--model gpt-oss-120b --compare",
        pytest.param("--model deepseek-v3 --gpus 8 --gpu H200 --compare --sweep batch", marks=pytest.mark.long),
        pytest.param("--model llama-3.1-405b --compare", marks=pytest.mark.long),
        pytest.param("--compare --context 128", marks=pytest.mark.long),
    ],
)
def test_no_labels_collide_in_a_plot(command, options, tmp_path, labels):
    command(f"plan {options} --plot", tmp_path / "plan.png")
    assert len(labels) > 15


def test_the_command(command, tmp_path):
    results = [command(f"plan --json --context {context}") for context in ("8k", "8K", "8192")]
    assert results[0] == results[1] == results[2]
    assert (results[0]["kv_bytes_per_token"], results[0]["setup"]["capacity"]) == (131_072, 81_559 * 2**20)
    assert command("plan --json --capacity 24GiB --bandwidth 1TB/s")["setup"]["capacity"] == 24 * GIB
    text = command("plan --model gpt-oss-120b --batch 16 --sweep batch --compare --search")
    assert all(words in text for words in ("uncapped", "page rounding", "By batch", "multi-head", "fewest H100s"))
    pytest.importorskip("matplotlib")
    command("plan --compare --plot", tmp_path / "plan.svg")
    assert "capacity, 85.52 GB" in (tmp_path / "plan.svg").read_text()


@pytest.mark.parametrize(
    "options, message",
    [
        ("--context 0", "--context"),
        ("--context 1e17", "context must be"),
        ("--capacity 80 --bandwidth 3TB/s", "with its unit"),
        ("--capacity 80GB", "give both"),
        ("--model deepseek-v3 --kv-dtype int4", "at least 8 bits, got int4"),
        ("--model deepseek-v3 --v-dtype fp8", "one format, of at least 8 bits, got bf16/fp8"),
        ("--gpu V100", "known: A100"),
        ("--layers 32 --dim 128", "num_key_value_heads is missing"),
        ("--model ./nowhere/config.json", "no file, folder or preset"),
        ("--layers 2 --kv-heads 2 --dim 64 --search", "--params"),
    ],
)
def test_bad_input(command, options, message):
    command(f"plan {options}", fails=message)
