"""`tileattn bench accuracy`, on a real model."""

import json

import pytest

from support.hf import real_model_folder, transformers


@pytest.mark.slow
def test_the_best_int8_form_costs_less_than_kl_3e_4(command):
    result = command("bench accuracy --json --facts 0 --formats int8-rotate-offset --model", real_model_folder())
    plain, best = result["formats"]
    assert result["tokens"] == 2048 and plain["kl"] == 0 < best["kl"] <= 3e-4
    assert best["bytes_per_token"] == 30 * 3 * 2 * (64 + 4)
    assert best["perplexity"] == pytest.approx(plain["perplexity"], rel=0.005)


@pytest.mark.long
def test_int4_values_cost_half_of_what_fp8_does_and_int4_for_both_under_kl_4_5e_2(command):
    formats = "fp8-scale-1 int8-int4-rotate-offset int4-rotate-offset"
    result = command(f"bench accuracy --json --facts 0 --formats {formats} --model", real_model_folder())
    _, fp8, mixed, int4 = result["formats"]
    assert 0 < mixed["kl"] <= fp8["kl"] / 2 < int4["kl"] <= 4.5e-2


@pytest.mark.slow
def test_the_bytes_and_the_order_of_the_4_bit_forms(command):
    formats = "int8-rotate-offset int8-int4-rotate-offset int4-rotate-offset"
    result = command(f"bench accuracy --json --facts 0 --tokens 64 --formats {formats} --model", real_model_folder())
    _, int8, mixed, int4 = result["formats"]
    assert [each["bytes_per_token"] for each in (mixed, int4)] == [30 * 3 * (68 + 36), 30 * 3 * (36 + 36)]
    assert 5 * int8["kl"] < mixed["kl"] < int4["kl"] < 0.1


@pytest.fixture
def latent_model(tmp_path):
    """A DeepSeek V3 with random weights, whose cache has 32 + 16 channels."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model_folder())
    config = transformers.DeepseekV3Config(
        vocab_size=len(tokenizer), hidden_size=32, intermediate_size=32, num_hidden_layers=1, first_k_dense_replace=1,
        num_attention_heads=2, num_key_value_heads=2, q_lora_rank=None, kv_lora_rank=32, qk_nope_head_dim=16,
        qk_rope_head_dim=16, v_head_dim=16, initializer_range=0.2,
    )  # fmt: skip
    transformers.set_seed(0)
    for each in tokenizer, transformers.AutoModelForCausalLM.from_config(config):
        each.save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.slow
@pytest.mark.interpreter
def test_a_latent_model_gets_the_formats_that_its_cache_can_have(command, latent_model):
    words = f"bench accuracy --json --facts 0 --model {latent_model}"
    sizes = {"unquantised": 192, "bf16-model": 96, "fp16": 96, "e5m2": 52, "fp8-scale-1": 48, "fp8": 52, "int8": 52}
    assert {row["format"]: row["bytes_per_token"] for row in command(f"{words} --tokens 2")["formats"]} == sizes
    two_chunks = f"{words} --tokens 144 --formats fp8 --quantiser"
    kernels, reference = (command(two_chunks, name)["formats"][1]["kl"] for name in ("kernels", "reference"))
    assert 1e-5 < kernels == pytest.approx(reference, rel=0.2)
    command(f"{words} --formats int4-rotate-offset", fails="the model has a latent cache")


@pytest.mark.interpreter
def test_the_kernels_cost_what_the_reference_quantisers_do(command):
    words = f"bench accuracy --json --facts 0 --tokens 48 --formats fp16 int8 --model {real_model_folder()}"
    kernels, reference = (command(f"{words} --quantiser {name}") for name in ("kernels", "reference"))
    assert (kernels["executor"], kernels["kernel_dtype"], reference["executor"]) == ("interpreter", "fp16", None)
    (_, plain, int8), expected = kernels["formats"], reference["formats"][2]
    assert 0 < plain["kl"] < 1e-5 and expected["kl"] / 2 < int8["kl"] < 2 * expected["kl"]


@pytest.mark.long
def test_the_best_int8_form_costs_as_little_on_the_compiled_kernels(fresh_bench):
    words = "accuracy --json --executor emulator --facts 0 --tokens 512 --formats int8-rotate-offset --model"
    result = json.loads(fresh_bench(words, real_model_folder()).stdout)
    assert (result["quantiser"], result["executor"]) == ("kernels", "emulator")
    assert 0 < result["formats"][1]["kl"] <= 3e-4


def test_recall_on_a_text_of_ones_own(command, tmp_path):
    (tmp_path / "text.txt").write_text("The café opens at nine and shuts at five.\n" * 20, "utf-8-sig", newline="\r\n")
    options = "--facts 2 --formats fp8 --quantiser reference --text"
    text = command(f"bench accuracy --model {real_model_folder()} {options}", tmp_path / "text.txt")
    assert "No kernel ran" in text and "25%" in text and "75%" in text and "yes" in text


def test_bad_input(command, tmp_path):
    (tmp_path / "text.txt").write_bytes(b"caf\xe9")
    command("bench accuracy --model unused --text", tmp_path / "text.txt", fails="text.txt is not")
    command("bench accuracy --model unused --quantiser reference --kernel-dtype bf16", fails="runs no kernel")
    command("bench accuracy --tokens 1M --model", real_model_folder(), fails="8,192 positions")
