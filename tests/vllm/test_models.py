"""Tiny random models, one for each feature, in the real engine against transformers."""

import pytest
import torch
import transformers
import vllm
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d

from support.hf import real_model_folder
from support.vllm_engine import PROMPTS, SHARED_KV, WINDOWED, assert_matches, engine, generate, prompt, tiny_model

LLAMA_4 = {"no_rope_layers": [1, 0], "interleave_moe_layer_step": 3, "intermediate_size_mlp": 64}
MODERN_BERT = {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2}
WHISPER = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
FAMILIES = {
    "window_and_softcap": ("gemma2", WINDOWED | {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 20}),
    "alibi": ("falcon", {"alibi": True, "num_key_value_heads": None, "head_dim": None}),
    "sinks": ("granite_swa", WINDOWED),
    "shared_kv": pytest.param("gemma4_text", SHARED_KV, marks=pytest.mark.slow),
    "chunked_local": pytest.param("llama4_text", {"attention_chunk_size": 16, **LLAMA_4}, marks=pytest.mark.slow),
}


def test_chunked_prefill_mixed_batches_and_prefix_caching(tmp_path, steps):
    model = tiny_model(tmp_path, "llama")
    with engine(tmp_path) as llm:
        results = generate(llm)
    assert_matches(model, results)
    assert results[2].num_cached_tokens == 32
    assert any((1, 6) in step and any(1 < queries < keys for queries, keys in step) for step in steps)


@pytest.mark.parametrize(("model_type", "settings"), FAMILIES.values(), ids=FAMILIES)
def test_a_family_matches_transformers(tmp_path, model_type, settings):
    model = tiny_model(tmp_path, model_type, **settings)
    with engine(tmp_path) as llm:
        assert_matches(model, generate(llm))


@pytest.mark.slow
def test_a_model_that_vllm_compiles(tmp_path):
    model = tiny_model(tmp_path, "gemma2", **WINDOWED)
    traced = {"mode": "DYNAMO_TRACE_ONCE", "backend": "eager", "custom_ops": ["none"]}
    with engine(
        tmp_path, enforce_eager=False, compilation_config=traced, kernel_config={"enable_jit_warmup": False}
    ) as llm:
        assert_matches(model, generate(llm))


@pytest.mark.slow
def test_a_hybrid_with_recurrent_state(tmp_path, monkeypatch):
    def update(x, states, weight, bias, activation, rows, *_):
        """The convolution's decode step is native code of the CPU wheel. This is the one that vLLM has for Arm."""
        out = causal_conv1d.causal_conv1d_update_torch(x[..., None], state := states[rows], weight, bias, activation)
        states[rows] = state
        return out[..., 0]

    monkeypatch.setattr(causal_conv1d, "causal_conv1d_update_cpu_vec", update)
    sizes = {"head_dim": None, "conv_dim": 64, "block_dim": 64}
    model = tiny_model(tmp_path, "lfm2", layer_types=["conv", "full_attention"], **sizes)
    with engine(tmp_path) as llm:
        assert_matches(model, generate(llm))


@pytest.mark.parametrize("method", ["ngram", pytest.param("draft_model", marks=pytest.mark.slow)])
def test_speculative_decoding(tmp_path, steps, method):
    model = tiny_model(tmp_path, "llama")
    drafter = {"model": str(tmp_path)} if method == "draft_model" else {"prompt_lookup_min": 1, "prompt_lookup_max": 2}
    with engine(tmp_path, speculative_config={"method": method, "num_speculative_tokens": 2, **drafter}) as llm:
        results = generate(llm, PROMPTS[:2], tokens=8)
    assert_matches(model, results)
    assert any(queries == 3 and keys > 47 for step in steps for queries, keys in step)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("bert", {}), pytest.param("modernbert", MODERN_BERT, marks=pytest.mark.slow)],
    ids=["bert", "window"],
)
def test_an_encoder_matches_transformers(tmp_path, model_type, settings):
    model = tiny_model(
        tmp_path, model_type, transformers.AutoModel, num_key_value_heads=None, head_dim=None, **settings
    )
    prompts = [prompt(5), prompt(70, 1), prompt(19, 2)]
    pooling = {"runner": "pooling", "pooler_config": {"task": "token_embed", "use_activation": False}}
    with engine(tmp_path, max_num_batched_tokens=128, **pooling) as llm:
        results = llm.encode([{"prompt_token_ids": each} for each in prompts], pooling_task="token_embed")
    for tokens, result in zip(prompts, results, strict=True):
        expected = model(torch.tensor([tokens])).last_hidden_state[0]
        torch.testing.assert_close(result.outputs.data, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_cross_attention_in_whisper(tmp_path):
    """The encoder's 1,500 positions are fixed, and so are the tokenizer and the audio features."""
    processor = transformers.AutoProcessor.from_pretrained(folder := real_model_folder("openai/whisper-tiny"))
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in WHISPER.items()}
    config = transformers.AutoConfig.from_pretrained(folder, d_model=32, init_std=0.2, **sizes)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path), processor.save_pretrained(tmp_path)
    audio, start = torch.randn(16000).numpy(), [50258, 50259, 50359, 50363]
    request = {"encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": (audio, 16000)}}}
    with engine(tmp_path, max_num_batched_tokens=1500, max_num_seqs=1) as llm:
        sampling = vllm.SamplingParams(temperature=0, max_tokens=3, logprobs=0, ignore_eos=True)
        result = llm.generate(request | {"decoder_prompt": {"prompt_token_ids": start}}, sampling)[0].outputs[0]
    features = processor(audio, sampling_rate=16000, return_tensors="pt").input_features
    logits = model(features, decoder_input_ids=torch.tensor([start + list(result.token_ids)[:-1]])).logits[0, -3:]
    expected = logits.log_softmax(-1).max(-1)
    assert list(result.token_ids) == expected.indices.tolist()
    assert result.cumulative_logprob == pytest.approx(expected.values.sum().item(), abs=1e-3)
