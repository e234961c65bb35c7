"""Well-known models, as the config fields that the planner reads."""

from typing import Any, NamedTuple


class ModelSource(NamedTuple):
    config: dict[str, Any]
    params: int | None = None  # the exact count, with the biases and small norms that counting a config leaves out


def _config(family: str, layers: int, heads: int, kv_heads: int, dim: int, context: int, **more: Any) -> dict[str, Any]:
    shape = {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return shape | {"model_type": family, "head_dim": dim, "max_position_embeddings": context} | more


def _widths(hidden: int, mlp: int, vocabulary: int) -> dict[str, Any]:
    return {"hidden_size": hidden, "intermediate_size": mlp, "vocab_size": vocabulary}


_DEEPSEEK_V3 = (
    _config("deepseek_v3", 61, 128, 128, 64, 163_840, num_experts=256, num_experts_per_tok=8)
    | _widths(7168, 18_432, 129_280)
    | {"moe_intermediate_size": 2048, "n_shared_experts": 1, "first_k_dense_replace": 3}
    | {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
)

DEFAULT_PRESET = "llama-3.1-8b"
PRESETS = {
    "llama-2-7b": ModelSource(_config("llama", 32, 32, 32, 128, 4096) | _widths(4096, 11_008, 32_000)),
    "llama-3.1-8b": ModelSource(_config("llama", 32, 32, 8, 128, 131_072) | _widths(4096, 14_336, 128_256)),
    "llama-3.1-70b": ModelSource(_config("llama", 80, 64, 8, 128, 131_072) | _widths(8192, 28_672, 128_256)),
    "llama-3.1-405b": ModelSource(_config("llama", 126, 128, 8, 128, 131_072) | _widths(16_384, 53_248, 128_256)),
    "qwen2.5-7b": ModelSource(
        _config("qwen2", 28, 28, 4, 128, 131_072) | _widths(3584, 18_944, 152_064), 7_615_616_512
    ),
    "mixtral-8x7b": ModelSource(
        _config("mixtral", 32, 32, 8, 128, 32_768, num_experts=8, num_experts_per_tok=2) | _widths(4096, 14_336, 32_000)
    ),
    "gpt-oss-120b": ModelSource(
        _config("gpt_oss", 36, 64, 8, 64, 131_072, num_experts=128, num_experts_per_tok=4)
        | _widths(2880, 2880, 201_088)
        | {"sliding_window": 128, "sliding_window_pattern": 2, "quantization_config": {"quant_method": "mxfp4"}},
        116_829_156_672,
    ),
    "deepseek-v3": ModelSource(_DEEPSEEK_V3, 671_026_404_352),
    "deepseek-v3.2": ModelSource(
        _DEEPSEEK_V3 | {"model_type": "deepseek_v32", "index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
    ),
}
