"""Shrinks the default config of any family in transformers, and keeps each kind of layer that it has."""

import dataclasses

from support.hf import transformers

SIZES = {
    64: "vocab_size unpadded_vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab",
    32: """hidden_size d_model n_embd emb_dim embedding_size embedding_dim word_embed_proj_dim embed_dim
        intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size ffn_dim d_ff
        intermediate_size_mlp decoder_ffn_dim encoder_ffn_dim ffn_hidden_size n_inner d_inner dff lru_width
        expert_ffn_hidden_size dense_intermediate_size moe_shared_expert_intermediate_size hidden_size_global
        max_position_embeddings n_positions max_seq_len max_target_positions adapter_in_dim adapter_input_size""",
    24: "v_head_dim",
    16: """head_dim d_head kv_channels q_lora_rank kv_lora_rank o_lora_rank index_head_dim linear_key_head_dim
        linear_value_head_dim linear_head_dim hidden_size_per_layer_input""",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size mamba_chunk_size",
    4: """sliding_window attention_chunk_size window_size attention_window_size sliding_window_size index_topk
        keep_window_size num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads""",
    2: """num_attention_heads num_heads n_head n_heads decoder_attention_heads encoder_attention_heads
        num_key_value_heads num_kv_heads swa_num_attention_heads swa_num_key_value_heads index_n_heads
        linear_num_key_heads linear_num_value_heads linear_num_heads num_decoder_attention_heads
        num_encoder_attention_heads num_experts_per_tok moe_topk moe_k""",
    1: "n_group topk_group first_k_dense_replace n_shared_experts num_codebooks",
    0: "num_kv_shared_layers num_nextn_predict_layers pad_token_id bos_token_id decoder_start_token_id",
    1.5: "attn_logit_softcapping",
    0.2: "initializer_range init_std",  # large, so that attention is far from uniform and every option shows
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
UNSET_BUT_NEEDED = "head_dim num_key_value_heads num_experts_per_tok n_routed_experts n_shared_experts".split()
DEPTHS = "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers depth num_decoder_layers".split()

ROPE = {"rope_type": "default", "rope_theta": 1e4}
GEMMA_4 = {"global_head_dim": 32}
# What the rules get wrong, by the model_type of a config or of a config within it.
OVERRIDES = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"use_cache": False},
    "codegen": {"n_head": 4, "n_embd": 64},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE | {"mrope_section": [2, 2, 4]}}},
    "dbrx": {"attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"num_hidden_layers": 3, "n_input_layers": 1, "n_output_layers": 1, "layer_types": None},
    "dots3_note_text": {
        "num_key_value_heads": 2,
        **{f"swa_{name}": SIZE_OF[name] for name in ("num_attention_heads", "num_key_value_heads", "head_dim")},
        **{f"swa_{name}": SIZE_OF[name] for name in ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim")},
    },
    "gemma4_text": GEMMA_4,
    "gemma4_unified_text": GEMMA_4,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"kv_source_layers": None, "index_num_heads": 1, "index_compression": 2, "index_pool_size": 4}
    | {"index_num_local_tokens": 1, "index_num_sink_tokens": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8, "num_layers": 1},
    "mamba2": {"num_heads": 4, "n_groups": 1},
    "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 48},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 4, "indexer_compress_ratio": 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"]},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk(config, overrides=OVERRIDES):
    fields = {each.name: vars(config).get(each.name) for each in dataclasses.fields(config) if each.init}
    depth = next((fields[name] for name in DEPTHS if isinstance(fields.get(name), int)), 0)
    per_layer = [name for name, x in fields.items() if isinstance(x, list | tuple) and len(x) == depth > 1]
    kinds = [repr([fields[name][i] for name in per_layer if "type" in name]) for i in range(depth)]
    kept = sorted(map(kinds.index, set(kinds))) if len(set(kinds)) > 1 else [0, 1]
    changed = {}
    for name, value in fields.items():
        if isinstance(value, transformers.PreTrainedConfig):
            changed[name] = shrunk(value, overrides)
        elif name in per_layer:
            changed[name] = [SIZE_OF.get(name, value[i]) for i in kept]
        elif name in DEPTHS and value:
            changed[name] = len(kept)
        elif name == "num_key_value_heads" and value and value < (fields.get("num_attention_heads") or 0):
            changed[name] = 1
        elif name in SIZE_OF and (value or name in UNSET_BUT_NEEDED):
            changed[name] = SIZE_OF[name]
        elif name == "is_decoder":
            changed[name] = True
    return type(config)(**changed | overrides.get(config.model_type, {}))
