"""Tiny random models, each as a pair with the same weights: one on eager attention and one on ours."""

import copy
from functools import cache

import pytest
import torch

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.3,  # large, so that attention is far from uniform and every option shows
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
FAMILIES = {
    "llama": {},
    "qwen2": {"num_attention_heads": 6},
    "mistral": {"sliding_window": 4},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 24},
    "gpt_oss": {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 2},
}
SHARING = {  # The last two layers use the K and V of the first two.
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 4,
    "vocab_size_per_layer_input": 64,
    "hidden_size_per_layer_input": 8,
}
# These have tests of their own.
OTHERS = {
    "llama4_text": {"attention_chunk_size": 4, "num_local_experts": 2, "intermediate_size_mlp": 32},
    "bart": {"num_hidden_layers": 1, "decoder_layers": 2, "num_attention_heads": 2, "decoder_attention_heads": 2}
    | {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "init_std": 0.3, "forced_eos_token_id": None},
    "deepseek_v3": {"kv_lora_rank": 32, "q_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8}
    | {"v_head_dim": 16, "head_dim": 8, "num_key_value_heads": 4, "first_k_dense_replace": 2},
    "gemma3n_text": SHARING | {"altup_num_inputs": 2, "laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": SHARING | {"global_head_dim": 32},
    "t5": {"d_ff": 32, "num_decoder_layers": 1, "num_hidden_layers": 1, "decoder_start_token_id": 0},
}


@pytest.fixture(scope="session")
def pair(device):
    transformers = pytest.importorskip("transformers")
    import tileattn.hf  # noqa: F401

    @cache
    def make(family, head=None, **settings):
        config = transformers.AutoConfig.for_model(family, **SIZES | (FAMILIES | OTHERS).get(family, {}) | settings)
        head = head or ("AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM")
        models = []
        for name in "eager", "tileattn":
            torch.manual_seed(0)
            models.append(getattr(transformers, head).from_config(copy.deepcopy(config), attn_implementation=name))
        return [model.to(device).eval() for model in models]

    return make


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def batch(device):
    """Two prompts, the second padded on the left."""
    mask = torch.tensor([[1] * 7, [0] * 2 + [1] * 5], device=device)
    return {"input_ids": torch.randint(1, 64, (2, 7), device=device) * mask, "attention_mask": mask}
