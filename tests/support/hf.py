"""What the tests on transformers share. Importing this skips a test file where transformers is missing."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

from tileattn_bench.accuracy.measure import cache_keyword  # noqa: E402

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def real_model_folder(name=REAL_MODEL):
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(name, allow_patterns=["*.json", "model.safetensors"], ignore_patterns="*/*")
    except OSError as error:
        pytest.skip(f"{name} cannot be fetched: {error}")


def with_cache(model, cache):
    return {} if cache is None else {cache_keyword(model): cache}


@torch.no_grad()
def logits(model, cache=None, **inputs):
    return model(**inputs, **with_cache(model, cache)).logits


def generate(model, cache=None, tokens=3, **inputs):
    settings = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(**inputs, **settings, **with_cache(model, cache), max_new_tokens=tokens)


def in_parts(model, cache, inputs, sizes):
    """Return the logits of the inputs' next positions, fed in passes of these sizes."""
    results = []
    for size in sizes:
        end = int(cache.get_seq_length()) + size
        tokens, mask = inputs["input_ids"][:, end - size : end], inputs["attention_mask"][:, :end]
        results.append(logits(model, cache, input_ids=tokens, attention_mask=mask))
    return torch.cat(results, 1)


def training_step(model, **inputs):
    loss = model(**inputs).loss
    names, weights = zip(*model.named_parameters(), strict=True)
    return {"loss": loss, **dict(zip(names, torch.autograd.grad(loss, weights, materialize_grads=True), strict=True))}


def assert_same(actual, expected):
    """Both sides are fp32, and differ only in the order of their sums."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def assert_same_generation(actual, expected):
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert_same(actual.logits, expected.logits)
