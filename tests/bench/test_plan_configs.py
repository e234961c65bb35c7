"""From a config.json, and the checkpoint beside it, to a model."""

import json

import pytest

from tileattn_bench.plan import Setup, load_model, plan

EXPLICIT = {"num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 2560}
EXPLICIT |= {"head_dim": 128}
LATENT = {"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
SLIDING = {"num_hidden_layers": 36, "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128}
SLIDING |= {"layer_types": ["sliding_attention", "full_attention"] * 18}
HYBRID = {"num_hidden_layers": 32, "num_key_value_heads": 4, "head_dim": 256}
HYBRID |= {"layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8}
LLAMA4 = {"model_type": "llama4_text", "num_hidden_layers": 48, "num_key_value_heads": 8, "head_dim": 128}
LLAMA4 |= {"attention_chunk_size": 8192}
LISTED = {"num_hidden_layers": 62, "num_key_value_heads": 8, "head_dim": 128, "attn_type_list": [1] * 62}
INDEXED = {"num_hidden_layers": 60, "num_key_value_heads": 4, "head_dim": 128}
INDEXED |= {"sparse_attention_config": {"sparse_index_dim": 128, "sparse_attention_freq": [0] * 3 + [1] * 57}}
LATENT_INDEXED = LATENT | {"index_head_dim": 128, "index_topk": 2048}
COMPRESSED = {"num_hidden_layers": 3, "num_key_value_heads": 1, "head_dim": 512, "sliding_window": 128}
COMPRESSED |= {"compress_ratios": [0, 4, 128, 0], "index_head_dim": 128}
UNEQUAL = {"num_hidden_layers": 3, "num_key_value_heads": 4, "head_dim": 192, "v_head_dim": 128, "sliding_window": 128}
UNEQUAL |= {"hybrid_layer_pattern": [0, 1, 1]}
BLOCKS = {"num_hidden_layers": 2, "num_attention_heads": 64, "hidden_size": 8192}
BLOCKS["block_configs"] = [
    {"attention": own, "ffn": {"ffn_mult": 5.25}} for own in ({"n_heads_in_group": 8}, {"no_op": True})
]
DELTA = HYBRID | {"model_type": "qwen3_5_text", "hidden_size": 4096, "linear_conv_kernel_dim": 4}
DELTA |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
DELTA |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
MAMBA = {"model_type": "mamba2", "num_hidden_layers": 64, "hidden_size": 4096, "num_heads": 128, "expand": 2}
MAMBA |= {"state_size": 128, "n_groups": 8, "conv_kernel": 4, "vocab_size": 32_768}


def without(config, *names):
    return {name: value for name, value in config.items() if name not in names}


@pytest.fixture
def planned(command, tmp_path):
    def run(config, options="", encoding="utf-8", **how):
        text = config if isinstance(config, str) else json.dumps(config, indent=1)
        (tmp_path / "config.json").write_text(text, encoding, newline="\r\n")
        return command(f"plan --json {options} --model", tmp_path, **how)

    return run


@pytest.mark.parametrize(
    "config, expected",
    [
        (EXPLICIT, 147_456),
        (without(EXPLICIT, "head_dim"), 92_160),
        (LATENT, 70_272),
        (SLIDING, 73_728),
        (HYBRID, 32_768),
        (LLAMA4, 196_608),
        (LISTED, 253_952),
        (INDEXED, 137_472),
        (LATENT_INDEXED, 61 * (576 + 128) * 2),
        (LATENT_INDEXED | {"indexer_types": ["full"] + ["shared"] * 60}, 70_272 + 256),
        (COMPRESSED, 3 * 1024 + (1024 + 256) // 4 + 1024 // 128),
        (UNEQUAL | {"swa_num_key_value_heads": 16}, (4 + 16 + 16) * 320 * 2),
        (UNEQUAL | {"model_type": "mimo_v2_flash"}, (4 + 8 + 8) * 320 * 2),
        (BLOCKS, 4096),
        ({"text_config": EXPLICIT, "vision_config": {"num_hidden_layers": 2}}, 147_456),
        ({"model_type": "gpt2", "n_layer": 12, "n_head": 12, "n_embd": 768}, 36_864),
    ],
)
def test_bytes_a_token(planned, config, expected):
    result = planned(config)
    assert result["kv_bytes_per_token"] == expected
    assert result["fits"] is None and "--params" in result["notes"][-1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_windows_saves_it(planned, encoding):
    assert planned(EXPLICIT, encoding=encoding) == planned(EXPLICIT)


def test_past_a_window_both_sizes_are_given(planned):
    within, past = (planned(SLIDING, f"--context {n}") for n in (128, 1024))
    assert within["cache_bytes"] == within["capped"]["cache_bytes"] == 128 * 73_728
    assert (past["cache_bytes"], past["capped"]["cache_bytes"]) == (1024 * 73_728, (1024 + 128) * 73_728 // 2)


def test_three_in_four_of_llama_4s_layers_hold_one_chunk(planned):
    assert planned(LLAMA4, "--context 32k")["capped"]["cache_bytes"] == (36 * 8192 + 12 * 32_768) * 4096


def test_sparse_attention_reads_every_index_key_and_the_selected_tokens_with_their_slots(planned):
    result = planned(LATENT_INDEXED, "--context 32k --params 1B --capacity 80GB --bandwidth 1TB/s")
    assert 1e12 / result["tokens_per_second"] == pytest.approx(2e9 + 61 * (32_768 * 256 + 2048 * (1152 + 4)))


def test_a_compressor_is_charged_its_unfinished_entry_on_every_gpu(planned):
    """Each holds FP32 values and gates: 8 tokens of twice the width at a stride of 4, and 128 tokens at 128."""
    buffers = 2 * 4 * (8 * 2 * 512 + 8 * 2 * 128 + 128 * 512)
    assert planned(COMPRESSED, "--batch 3 --gpus 2")["state_bytes"] == 3 * buffers


def test_recurrent_layers_are_charged_their_state(planned):
    state = 24 * (32 * 128 * 128 * 4 + 3 * 8192 * 2)
    result = planned(DELTA, "--batch 5 --params 1B")
    assert (result["state_bytes"], result["total_bytes"]) == (5 * state, 4 * 10**9 + 5 * (state + 8192 * 32_768))
    result = planned(MAMBA, "--gpus 2 --search --sweep context")
    assert (result["cache_bytes"], result["state_bytes"]) == (0, 32 * (8192 * 128 * 4 + 3 * 10_240 * 2))


def test_yarn_stretches_the_longest_context(planned):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768}
    config = EXPLICIT | {"max_position_embeddings": 40_960}
    assert [planned(config | {"rope_scaling": each}, "--params 1B")["longest_context"] for each in (None, yarn)] == [
        40_960,
        131_072,
    ]


def test_a_state_that_cannot_be_sized_is_said_to_be_left_out(planned):
    assert "state of 24 linear-attention" in planned(HYBRID)["notes"][0]


@pytest.mark.parametrize(
    "config, field",
    [
        (without(EXPLICIT, "num_hidden_layers"), "num_hidden_layers"),
        (without(EXPLICIT, "head_dim", "hidden_size"), "head_dim"),
        (without(EXPLICIT, "head_dim") | {"model_type": "qwen3"}, "head_dim"),
        (without(EXPLICIT, "num_key_value_heads") | {"model_type": "mistral"}, "num_key_value_heads"),
        (without(LATENT, "qk_rope_head_dim"), "qk_rope_head_dim"),
        (without(SLIDING, "sliding_window"), "sliding_window"),
        (SLIDING | {"num_hidden_layers": 30}, "layer_types"),
        (EXPLICIT | {"n_layer": 12}, "n_layer"),
        (EXPLICIT | {"head_dim": "128"}, "head_dim"),
        (EXPLICIT | {"is_encoder_decoder": True}, "is_encoder_decoder"),
        (EXPLICIT | {"text_config": EXPLICIT | {"head_dim": 64}}, "head_dim"),
        (without(LLAMA4, "model_type"), "no_rope_layers"),
        (LATENT_INDEXED | {"index_topk_freq": 4}, "indexer_types"),
        (COMPRESSED | {"compress_ratios": [4]}, "compress_ratios"),
        (LISTED | {"attn_type_list": [2] * 62}, "attn_type_list"),
        ('{"num_hidden_layers": 3', "config.json cannot be read"),
    ],
)
def test_what_is_missing_or_ambiguous_is_named(planned, config, field):
    planned(config, fails=field)


def test_parameters_come_from_the_checkpoints_header_or_index(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(EXPLICIT | {"dtype": "bfloat16"}))
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": 8000}, "weight_map": {"w": "absent.safetensors"}}))
    assert load_model(tmp_path).params == 4000
    index.unlink()
    header = json.dumps({"w": {"dtype": "BF16", "shape": [30, 100]}, "__metadata__": {}}).encode()
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    assert plan(Setup(load_model(tmp_path))).weight_bytes == 6000
    assert load_model(tmp_path, params=5e9).params == 5 * 10**9


@pytest.mark.parametrize(
    "shape",
    [
        "[-30, -100]",
        "[Infinity]",
        "[NaN]",
        "[1.5]",
        "[[3]]",
        '"30"',
        "[true]",
        str([10**9] * 3),
        "[" * 10**5 + "]" * 10**5,
    ],
    ids=lambda shape: shape[:12],
)
def test_a_bad_shape_in_a_header_gets_one_line(planned, tmp_path, shape):
    header = f'{{"w": {{"dtype": "BF16", "shape": {shape}}}}}'.encode()
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    planned(EXPLICIT, fails="model.safetensors")
