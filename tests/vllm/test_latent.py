"""Latent attention, on a tiny DeepSeek V3."""

import pytest
import torch

from support.vllm_engine import (
    LATENT,
    LONG,
    PROMPTS,
    assert_matches,
    engine,
    expected_logprobs,
    generate,
    layers,
    logprobs,
    prompt,
    tiny_model,
)
from tileattn import runtime


def test_folded_and_expanded_queries_in_one_batch(tmp_path):
    """The long prompt's second chunk is expanded, with a context. The last prompt finds a prefix, and is folded."""
    model = tiny_model(tmp_path, "deepseek_v3", **LATENT)
    with engine(tmp_path, **LONG) as llm, runtime.record() as launches:
        results = generate(llm, [prompt(5, 1), prompt(300), prompt(300)[:40] + prompt(20, 2)], tokens=3)
    assert_matches(model, results)
    assert results[2].num_cached_tokens == 32
    problems = [launch.choice.problem for launch in launches if launch.choice]
    assert {(each.kv.latent, each.causal) for each in problems} == {(True, True), (False, True), (False, False)}


@pytest.mark.slow
def test_fp8_with_a_scale(tmp_path):
    model, scale = tiny_model(tmp_path, "deepseek_v3", **LATENT), 0.05
    with engine(tmp_path, kv_cache_dtype="fp8") as llm:
        for layer in layers(llm):
            layer._k_scale.fill_(scale)
        results = generate(llm, PROMPTS[:2])
        stored = layers(llm)[0].kv_cache.view(torch.float8_e4m3fn).float()[..., :256].flatten(0, 1) * scale
    # Each latent has passed through an RMS norm.
    sizes = stored[stored.any(1)].square().mean(1).sqrt()
    torch.testing.assert_close(sizes, torch.ones(5 + 45 + 2 * 3), rtol=2**-5, atol=0)
    exact = expected_logprobs(model, results)
    spread = exact - exact.mean(-1, keepdim=True)
    assert (logprobs(results) - exact).norm() < 0.06 * spread.norm()  # the bound for e4m3
