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


def test_fixed_state_is_said_to_be_left_out(planned):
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
