"""VLLM_BATCH_INVARIANT: a token's attention has the same bits whatever shares its steps and wherever they cut it."""

import pytest
import torch
import transformers

from support.vllm_engine import LATENT, engine, generate, layers, prompt, tiny_model


@pytest.fixture(autouse=True)
def invariant(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    # This would replace PyTorch's matmuls for the rest of the process, with kernels that need a GPU.
    monkeypatch.setattr("vllm.model_executor.determinism.batch_invariant.init_batch_invariance", lambda: None)
    monkeypatch.setenv("VLLM_USE_BREAKABLE_CUDAGRAPH", "0")  # or vLLM sets it, also for the tests that follow


def make_exact(model, folder):
    """With one weight in each row, a matmul gives the same bits in any order."""
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            rows, columns = module.weight.shape
            module.weight.data = torch.eye(columns)[torch.randint(columns, (rows,))]
    model.save_pretrained(folder)


def outputs_of(layer):
    """Return a list that gains each token's attention output."""
    rows, name = [], "forward" if hasattr(layer.impl, "forward") else "forward_mqa"
    forward = getattr(layer.impl, name)

    def noting(*args, **kwargs):
        result = forward(*args, **kwargs)
        rows.extend(map(tuple, (result if name == "forward" else result[0]).flatten(1).tolist()))
        return result

    setattr(layer.impl, name, noting)
    return rows


@pytest.mark.parametrize(
    ("model_type", "settings"), [("llama", {}), pytest.param("deepseek_v3", LATENT, marks=pytest.mark.slow)]
)
def test_a_decoder(tmp_path, steps, model_type, settings):
    make_exact(tiny_model(tmp_path, model_type, num_hidden_layers=1, **settings), tmp_path)
    with engine(tmp_path, enable_prefix_caching=False, max_model_len=256, max_num_batched_tokens=136) as llm:
        rows = outputs_of(layers(llm)[0])
        [alone] = generate(llm, [prompt(140)])
        first, cuts = set(rows), len(steps)
        rows.clear()
        # What was decoded is now part of the prompt.
        generate(llm, [prompt(7, 1), prompt(140) + list(alone.outputs[0].token_ids), prompt(30, 2)])
    assert len(first) == 143 and first <= set(rows)
    assert steps[0] == [(136, 136)] and (129, 129) in steps[cuts]


@pytest.mark.slow
def test_an_encoder(tmp_path):
    make_exact(tiny_model(tmp_path, "bert", transformers.AutoModel, num_hidden_layers=1, head_dim=None), tmp_path)
    with engine(tmp_path, runner="pooling", max_num_batched_tokens=128) as llm:
        rows = outputs_of(layers(llm)[0])
        llm.embed({"prompt_token_ids": prompt(40)})
        first = set(rows)
        rows.clear()
        llm.embed([{"prompt_token_ids": tokens} for tokens in (prompt(75, 1), prompt(40))])
    assert len(first) == 40 and first <= set(rows)
