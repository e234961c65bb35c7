"""A feature that the kernels lack, or a misused cache, gives an error that names it."""

import pytest
import torch

from support.hf import assert_same, logits, transformers
from tileattn.hf import PagedCache
from tileattn.hf.attention import attend


@pytest.mark.parametrize(("name", "value"), [("output_attentions", True), ("block_indices", torch.zeros(2))])
def test_arguments(name, value):
    x = torch.zeros(1, 2, 3, 16)
    with pytest.raises(ValueError, match=f"does not support .*{name}"):
        attend(torch.nn.Identity(), x, x, x, None, **{name: value})


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (torch.ones(1, 1, 3, 3, dtype=torch.int64), "a bool or a float tensor, got torch.int64"),
        (torch.ones(1, 3), "four axes"),
        (torch.ones(1, 1, 3, 4), "attention_mask must broadcast to"),
    ],
)
def test_ready_made_masks(mask, message):
    x = torch.zeros(1, 2, 3, 16)
    with pytest.raises((TypeError, ValueError), match=message):
        attend(torch.nn.Identity(), x, x, x, mask)


def test_features_of_a_forward_pass(pair, batch):
    ours = pair("llama", attention_dropout=0.1)[1]
    with pytest.raises(ValueError, match="output_attentions"):
        ours(**batch, output_attentions=True)
    with pytest.raises(ValueError, match="a PagedCache with dropout"):
        logits(ours.train(), PagedCache(ours.config), **batch)


def test_a_model_with_attention_of_its_own(batch, device):
    config = transformers.BloomConfig(vocab_size=64, hidden_size=32, n_layer=1, n_head=2)
    with pytest.raises(ValueError, match="computes attention in its own code"):
        transformers.AutoModel.from_config(config, attn_implementation="tileattn").to(device)(**batch)


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("qwen3_next", "linear_attention"),
        ("moshi", "whose cache applies its sliding window"),
    ],
)
def test_models_that_cannot_use_pages(family, message):
    with pytest.raises(ValueError, match=message):
        PagedCache(transformers.AutoConfig.for_model(family))


@pytest.mark.parametrize(
    "arguments",
    [
        {"dtype": torch.uint8},
        {"dtype": "int3"},
        {"v_dtype": "fp16"},
        {"v_dtype": 4},
        {"page_size": 0},
        {"max_cache_len": 0},
        {"max_cache_len": 8.0},
        {"scale": 1.0},
        {"k_offset": torch.zeros(2, 16)},
    ],
)
def test_cache_arguments(arguments):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(arguments))} must be"):
        PagedCache(transformers.LlamaConfig(), **arguments)


def test_a_cache_under_another_attention(pair, batch):
    eager = pair("llama")[0]
    with pytest.raises((AttributeError, ValueError), match='without attn_implementation="tileattn"'):
        logits(eager, PagedCache(eager.config), **batch)


def test_reading_a_cache_as_tensors():
    with pytest.raises(ValueError, match="reading the keys or values of a PagedCache"):
        PagedCache(transformers.LlamaConfig()).layers[0].keys[0]


def test_a_misused_cache_keeps_its_tokens(pair, batch):
    eager, ours = pair("llama")
    tokens, mask, cache = batch["input_ids"], batch["attention_mask"], PagedCache(ours.config)
    logits(ours, cache, input_ids=tokens[:, :6], attention_mask=mask[:, :6])
    for inputs, message in [
        ({"input_ids": tokens[:1, 6:]}, "holds 2 sequences, got a batch of 1"),
        ({"input_ids": tokens[:, 6:]}, "must repeat the padding"),
        ({"input_ids": tokens[:, 6:], "attention_mask": mask[:, 6:]}, "7 in all, got 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            logits(ours, cache, **inputs)
    with pytest.raises(ValueError, match="minus the number"):
        cache.crop(3)
    assert_same(logits(ours, cache, input_ids=tokens[:, 6:], attention_mask=mask), logits(eager, **batch)[:, 6:])


def test_an_interrupted_pass_is_not_built_upon(pair, batch):
    ours = pair("llama")[1]
    tokens, cache = batch["input_ids"][:1], PagedCache(ours.config)
    with ours.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        logits(ours, cache, input_ids=tokens)
    with pytest.raises(ValueError, match="layer 1 of this PagedCache missed a forward pass"):
        logits(ours, cache, input_ids=tokens)
