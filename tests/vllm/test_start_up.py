"""The entry point, and what the backend declines before it serves."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms.interface import DeviceCapability
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention.selector import AttentionSelectorConfig

from support.vllm_engine import engine, tiny_model
from tileattn.vllm.backend import Backend
from tileattn.vllm.k_offsets import KOffsets

LATENT = {"use_mla": True, "head_size": 576}


def test_the_entry_point_registers_its_names_and_imports_no_kernels():
    program = """
import sys, vllm.plugins
from vllm.config.cache import KV_CACHE_DTYPES
vllm.plugins.load_general_plugins()
backend = sys.modules["tileattn_vllm_plugin"].register()  # vLLM may call it again
print(backend.name, KV_CACHE_DTYPES.count("tileattn_k8v4"), "tileattn" in sys.modules)
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert ran.stdout.splitlines()[-1] == "TILEATTN 1 False"


def test_the_command_line_takes_both_names():
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    args = parser.parse_args(["--attention-backend", "TILEATTN", "--kv-cache-dtype", "tileattn_k8v4"])
    assert (args.attention_backend, args.kv_cache_dtype) == ("TILEATTN", "tileattn_k8v4")


@pytest.mark.parametrize(
    ("model", "settings", "reason"),
    [
        ({"head_dim": 36}, {}, "multiple of 8 from 16 to .*, got 36"),
        ({}, {"block_size": 24}, "multiple of 16, got 24"),
        ({}, {"additional_config": {"tileattn_k_offsets": "k"}}, "needs a kv_cache_dtype with per-token scales"),
        (
            {},
            {"additional_config": {"tileattn_k_offsets": "absent"}, "kv_cache_dtype": "int8_per_token_head"},
            "must name a file from save_k_offsets, got 'absent'",
        ),
    ],
    ids=["head_dim", "block_size", "offsets_without_scales", "offsets_absent"],
)
def test_the_engine_does_not_start_and_says_why(tmp_path, model, settings, reason):
    tiny_model(tmp_path, "llama", **model)
    with pytest.raises(ValueError, match=reason), engine(tmp_path, **settings):
        pass


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    tiny_model(folder := tmp_path_factory.mktemp("model"), "llama")
    with engine(folder) as llm:
        return llm.llm_engine.vllm_config


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        ({"device_capability": DeviceCapability(7, 5)}, "compute capability 8.0 or later, got 7.5"),
        ({"kv_cache_dtype": "nvfp4"}, "kv_cache_dtype for this model is one of auto"),
        (LATENT | {"kv_cache_dtype": "int8_per_token_head"}, "is one of auto, float16, bfloat16, fp8, fp8_e4m3"),
        (LATENT | {"has_sliding_window": True}, "sliding window not supported"),
        (LATENT | {"head_size": 640}, "head_size not supported"),
        ({"use_mm_prefix": True}, "--language-model-only"),
        (LATENT | {"use_sparse": True}, "sparse not supported"),
        ({"use_dcp": True}, "DCP not supported"),
        ({"use_pcp": True}, "PCP not supported"),
        ({"use_rswa": True}, "R-SWA not supported"),
    ],
)
def test_layers_that_no_cpu_engine_can_ask_for_are_declined(config, layer, reason):
    usual = AttentionSelectorConfig(128, torch.bfloat16, "auto", None)._asdict()
    usual["device_capability"] = DeviceCapability(8, 0)
    with set_current_vllm_config(config):
        assert not Backend.validate_configuration(**usual) and not Backend.validate_configuration(**usual | LATENT)
        assert reason in "; ".join(Backend.validate_configuration(**usual | layer))


def test_each_worker_takes_the_offsets_of_its_own_heads(tmp_path):
    save_file({"0": (offsets := torch.randn(4, 16)), "1": offsets / 0}, path := tmp_path / "k")
    assert torch.equal(KOffsets(path, 1, 2).of_layer(0, 2, 16), offsets[2:])
    assert torch.equal(KOffsets(path, 5, 8).of_layer(0, 1, 16), offsets[2:3])  # two workers share each head
    wrong = {(2, 4, 16): "no K offset for layer 2", (0, 2, 16): r"\(2, 16\), got \(4, 16\)", (1, 4, 16): "not finite"}
    for layer, reason in wrong.items():
        with pytest.raises(ValueError, match=reason):
            KOffsets(path, 0, 1).of_layer(*layer)
