"""Each cache format in the engine: the bytes in vLLM's own tensor, their size, and the results."""

import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import DynamicCache

import tileattn
import tileattn_ref
from support.vllm_engine import (
    PROMPTS,
    SHARED_KV,
    assert_matches,
    engine,
    expected_logprobs,
    generate,
    layers,
    logprobs,
    prompt,
    tiny_model,
)
from tileattn.vllm import save_k_offsets
from tileattn.vllm.formats import QUANTISED, CrossKV, view_cache

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def rounded(x, dtype, scale=None, offset=0):
    """Return (batch, kv_heads, tokens, dim) as a cache gives it back. With no `scale` it is rotated and per token."""
    if scale is not None:
        return (x / scale).to(dtype).float() * scale
    restored = tileattn_ref.dequantize(*tileattn_ref.quantize(tileattn_ref.hadamard(x - offset), dtype))
    return tileattn_ref.hadamard(restored) + offset


class RoundingCache(DynamicCache):
    """Passes transformers' keys and values through `store(k, v, layer)`."""

    def __init__(self, store):
        super().__init__()
        self.store = store

    def update(self, k, v, layer, *args, **kwargs):
        return super().update(*self.store(k, v, layer), layer, *args, **kwargs)


def assert_rounds_like(store, model, results):
    """The error from quantising must be the expected one. A value at a tie may round the other way in the two."""
    exact, expected = expected_logprobs(model, results), expected_logprobs(model, results, lambda: RoundingCache(store))
    assert (logprobs(results) - expected).norm() < 0.1 * (exact - expected).norm()


@pytest.mark.parametrize(
    ("name", "k_dtype", "v_dtype", "row_bytes"),
    [
        ("int8_per_token_head", "int8", "int8", 80),
        ("tileattn_k8v4", "int8", "int4", 64),
        pytest.param("fp8_per_token_head", "fp8", "fp8", 80, marks=pytest.mark.slow),
        pytest.param("int4_per_token_head", "int4", "int4", 48, marks=pytest.mark.slow),
    ],
)
def test_a_format_with_token_scales_is_rotated(tmp_path, name, k_dtype, v_dtype, row_bytes):
    model = tiny_model(tmp_path, "llama")
    with engine(tmp_path, kv_cache_dtype=name) as llm:
        results = generate(llm)
        caches = [layer.kv_cache for layer in layers(llm)]
        assert all(cache.shape[1:] == (2, 16, row_bytes) and cache.any() for cache in caches)
        assert 0.99 < sum(cache.nbytes for cache in caches) / (4 << 20) <= 1
    assert_rounds_like(lambda k, v, _: (rounded(k, k_dtype), rounded(v, v_dtype)), model, results)


@pytest.mark.slow
def test_e5m2_has_a_scale_of_one(tmp_path):
    model = tiny_model(tmp_path, "llama")
    with engine(tmp_path, kv_cache_dtype="fp8_e5m2") as llm:
        results = generate(llm)
    assert_rounds_like(lambda k, v, _: (rounded(k, E5M2, 1.0), rounded(v, E5M2, 1.0)), model, results)


def add_scales(folder, strategy, count):
    """Make the checkpoint one that llm-compressor calibrated, and return its (layer, K or V, count) scales."""
    scales, weights = 0.03 + 0.03 * torch.rand(2, 2, count), load_file(folder / "model.safetensors")
    for layer, pair in enumerate(scales):
        weights |= {f"model.layers.{layer}.self_attn.{x}_scale": s.clone() for x, s in zip("kv", pair, strict=True)}
    save_file(weights, folder / "model.safetensors")
    scheme = {"type": "float", "num_bits": 8, "strategy": strategy, "symmetric": True, "dynamic": False}
    quantisation = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}}
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = quantisation | {"kv_cache_scheme": scheme}
    (folder / "config.json").write_text(json.dumps(config))
    return scales[..., None, None]


@pytest.mark.parametrize(("strategy", "count"), [pytest.param("tensor", 1, marks=pytest.mark.slow), ("attn_head", 2)])
def test_fp8_takes_the_scales_of_the_checkpoint(tmp_path, strategy, count):
    model = tiny_model(tmp_path, "llama")
    scales = add_scales(tmp_path, strategy, count)
    with engine(tmp_path) as llm:
        results = generate(llm)
    assert_rounds_like(lambda k, v, i: (rounded(k, E4M3, scales[i, 0]), rounded(v, E4M3, scales[i, 1])), model, results)


def test_k_offsets_are_the_mean_keys_and_reach_layers_that_share_a_cache(tmp_path):
    model, path = tiny_model(tmp_path, "gemma4_text", **SHARED_KV), tmp_path / "offsets" / "k.safetensors"
    path.parent.mkdir()
    save_k_offsets(model, sample := torch.tensor([prompt(10)]), path)
    offsets, cache = load_file(path), model(sample).past_key_values
    torch.testing.assert_close(offsets["1"], cache.layers[1].keys[0].mean(1))

    with engine(
        tmp_path, kv_cache_dtype="int8_per_token_head", additional_config={"tileattn_k_offsets": str(path)}
    ) as llm:
        results = generate(llm)

    def store(k, v, layer):
        return rounded(k, torch.int8, offset=offsets[str(layer)][:, None]), rounded(v, torch.int8)

    assert_rounds_like(store, model, results)


@pytest.mark.slow
def test_two_workers_divide_the_offsets_of_a_4_bit_cache(tmp_path):
    model = tiny_model(tmp_path / "model", "llama")
    save_k_offsets(model, torch.tensor([prompt(3)]), path := tmp_path / "k.safetensors")
    settings = {"kv_cache_dtype": "int4_per_token_head", "additional_config": {"tileattn_k_offsets": str(path)}}
    with engine(tmp_path / "model", tensor_parallel_size=2, **settings) as llm:
        results = generate(llm)
    offsets = load_file(path)
    assert_rounds_like(
        lambda k, v, i: (rounded(k, "int4", offset=offsets[str(i)][:, None]), rounded(v, "int4")), model, results
    )


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["LBNHC", "BLHNC"])
def test_other_layouts_of_the_cache(tmp_path, monkeypatch, layout):
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", layout)
    model = tiny_model(tmp_path, "llama")
    with engine(tmp_path, block_size=48) as llm:
        assert_matches(model, generate(llm, PROMPTS[:2], tokens=5))
        assert not layers(llm)[0].kv_cache.is_contiguous()


def test_cross_attention_with_more_queries_than_keys_and_a_narrower_v():
    layer = SimpleNamespace(head_size=48, head_size_v=16, kv_cache_dtype="int8_per_token_head")
    kv_cache = torch.zeros(2, 1, 16, QUANTISED[layer.kv_cache_dtype].bytes_with_scales(48, 16), dtype=torch.int8)
    q, k, v = torch.randn(9, 1, 48), torch.randn(4, 1, 48), torch.randn(4, 1, 16)
    tileattn.append_kv(cache := view_cache(kv_cache, layer, None, CrossKV), k, v, 16 + torch.arange(4))
    out = tileattn.paged_attention(q[None], cache, torch.tensor([[1]]), torch.tensor([4]), causal=False)
    torch.testing.assert_close(out, tileattn_ref.attention(q[None], rounded(k, "int8")[None], rounded(v, "int8")[None]))
