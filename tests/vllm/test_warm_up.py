"""With the kernels compiled for an H100 and emulated: vLLM's start-up compiles them all, and serving compiles none."""

import contextlib

import pytest
import torch
import transformers
import triton

from support.vllm_engine import LATENT, LONG, engine, expected_logprobs, generate, logprobs, prompt, tiny_model

pytestmark = pytest.mark.emulator

# Without enforce_eager, which turns off vLLM's warm-up.
WARMED = {"enforce_eager": False, "compilation_config": {"mode": 0, "custom_ops": ["none"]}, "dtype": "float16"}
WARMED |= {"max_num_batched_tokens": 128}


@contextlib.contextmanager
def compilations():
    """Yield a list that gains the name of each of our kernels that Triton compiles, or loads from its disk cache."""
    names = []

    def note(*, fn, **_):
        if fn.module.startswith("tileattn."):
            names.append(fn.name)

    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_post_compile_hook = note
        yield names


def assert_close_in_fp16(actual, expected, factor=1):
    """All the other layers round to 11 bits too, and two layers grow that some tenfold."""
    assert (actual - expected).norm() < factor * 2**-7 * expected.norm()


@pytest.mark.parametrize("kv_cache_dtype", ["auto", pytest.param("int8_per_token_head", marks=pytest.mark.slow)])
def test_a_decoder(tmp_path, kv_cache_dtype):
    model = tiny_model(tmp_path, "llama", head_dim=64)
    batches = [[prompt(2)], [prompt(17, 1), prompt(9, 2)], [prompt(3, 3), prompt(120, 4), prompt(40, 5)]]
    with compilations() as at_start, engine(tmp_path, kv_cache_dtype=kv_cache_dtype, **WARMED) as llm:
        with compilations() as serving:
            results = [result for prompts in batches for result in generate(llm, prompts, tokens=3)]
    assert not serving
    assert set(at_start) == {"append_kernel", "decode_kernel", "hopper_prefill_kernel"} and len(at_start) <= 4
    assert_close_in_fp16(logprobs(results), expected_logprobs(model, results), 1 if kv_cache_dtype == "auto" else 2)


@pytest.mark.slow
def test_an_encoder(tmp_path):
    model = tiny_model(tmp_path, "bert", transformers.AutoModel, num_attention_heads=1, head_dim=None)
    pooling = {"runner": "pooling", "pooler_config": {"task": "token_embed", "use_activation": False}}
    with compilations() as at_start, engine(tmp_path, **WARMED, **pooling) as llm, compilations() as serving:
        for tokens in prompt(1), prompt(30), prompt(90):
            [result] = llm.encode({"prompt_token_ids": tokens}, pooling_task="token_embed")
            assert_close_in_fp16(result.outputs.data, model(torch.tensor([tokens])).last_hidden_state[0])
    assert not serving and sorted(at_start) == ["hopper_prefill_kernel", "prefill_kernel"]


@pytest.mark.slow
def test_latent_attention(tmp_path):
    model = tiny_model(tmp_path, "deepseek_v3", **LATENT, num_hidden_layers=1)
    batches = [[prompt(2)], [prompt(40, 1), prompt(9, 2)], [prompt(3, 3), prompt(300, 4)]]
    with compilations() as at_start, engine(tmp_path, **WARMED | LONG) as llm, compilations() as serving:
        results = [result for prompts in batches for result in generate(llm, prompts, tokens=2)]
    assert not serving and "decode_kernel" in at_start
    assert_close_in_fp16(logprobs(results), expected_logprobs(model, results))
