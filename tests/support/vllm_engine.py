"""Starts real vLLM engines on tiny random models, and holds their results against transformers'."""

import contextlib
import gc

import tokenizers
import torch
import transformers
import vllm
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.v1.attention.selector import _cached_get_attn_backend

import support.vllm_on_cpu  # noqa: F401
from tileattn.runtime import INTERPRETING

VOCABULARY = 64
ENGINE = {
    "attention_backend": "TILEATTN",
    "worker_cls": "support.vllm_on_cpu.Worker",
    "dtype": "float32",
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},  # vLLM's other layers in plain PyTorch
    "block_size": 16,
    "max_model_len": 128,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 24,  # so that prompts are cut into chunks, which share steps with decodes
    "kv_cache_memory_bytes": 4 << 20,
}
TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,  # large, so that attention is far from uniform and every option shows
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
WINDOWED = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
# For Gemma 4: its last two layers read the caches of the first two, whose head dims differ.
SHARED_KV = WINDOWED | {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": 2 * WINDOWED["layer_types"],
    "global_head_dim": 64,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 16,
}
# For DeepSeek V3, with no experts. vLLM takes latent keys of 320, 512 or 576 channels.
LATENT = {"kv_lora_rank": 256, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32, "q_lora_rank": 32}
LATENT |= {"head_dim": None, "num_key_value_heads": 4, "first_k_dense_replace": 2, "initializer_range": 0.1}
LONG = {"max_model_len": 320, "max_num_batched_tokens": 160}  # an engine whose chunks are long enough to be expanded


def prompt(length, seed=0):
    return torch.randint(3, VOCABULARY, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


# The last starts with two pages of the one before.
PROMPTS = [prompt(5, 1), prompt(45, 2), prompt(45, 2)[:35] + prompt(4, 3)]


def tiny_model(folder, model_type, auto=transformers.AutoModelForCausalLM, **settings):
    """Save a random model in `folder`, and return it with eager attention. A setting of None drops the default."""
    torch.manual_seed(0)
    settings = {name: value for name, value in (TINY | settings).items() if value is not None}
    model = auto.from_config(transformers.AutoConfig.for_model(model_type, **settings), attn_implementation="eager")
    model.save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(token): token for token in range(VOCABULARY)}, unk_token="0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)
    return model.eval()


@contextlib.contextmanager
def engine(folder, **settings):
    architecture = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    # vLLM would import the class in a process of its own, just to look at it.
    vllm.ModelRegistry.register_model(architecture, vllm.ModelRegistry._try_load_model_cls(architecture))
    gc.collect()  # An engine that failed to start tears down the process groups when it is collected.
    gc.freeze()  # vLLM collects ten times as it starts, and would walk every imported module each time.
    llm = None
    try:
        llm = vllm.LLM(str(folder), **{"max_logprobs": -1} | ENGINE | settings)
        if not INTERPRETING:
            gc.unfreeze()  # vLLM froze its tensors too, and the emulator looks them up by their addresses.
        yield llm
    finally:
        if llm:
            llm.llm_engine.engine_core.shutdown()
        del llm
        cleanup_dist_env_and_memory()
        _cached_get_attn_backend.cache_clear()


def model_runner(llm):
    return llm.llm_engine.model_executor.driver_worker.model_runner


def layers(llm):
    return list(llm.llm_engine.vllm_config.compilation_config.static_forward_context.values())


def generate(llm, prompts=PROMPTS, tokens=4):
    sampling = vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=-1, detokenize=False)
    return llm.generate([{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False)


def logprobs(results):
    """Return (generated tokens of all requests, vocabulary)."""
    steps = [step for result in results for step in result.outputs[0].logprobs]
    return torch.tensor([[step[token].logprob for token in range(VOCABULARY)] for step in steps])


@torch.no_grad()
def expected_logprobs(model, results, cache=lambda: None):
    """Return transformers' for the same tokens."""
    rows = []
    for result in results:
        new = list(result.outputs[0].token_ids)
        tokens = torch.tensor([result.prompt_token_ids + new[:-1]])
        rows.append(model(tokens, past_key_values=cache()).logits[0, -len(new) :])
    return torch.cat(rows).float().log_softmax(-1)


def assert_matches(model, results):
    """Both sides are fp32, and differ only in the order of their sums."""
    expected = expected_logprobs(model, results)
    torch.testing.assert_close(logprobs(results), expected, rtol=1e-4, atol=1e-4)
    assert [token for result in results for token in result.outputs[0].token_ids] == expected.argmax(-1).tolist()
