"""attn_implementation="tileattn" against eager attention, on transformers' own caches or none."""

import pytest
import torch

from support.hf import assert_same, assert_same_generation, generate, logits, training_step, transformers
from support.tiny_configs import shrunk


def test_forward(pair, family, batch):
    eager, ours = pair(family)
    assert_same(logits(ours, input_ids=batch["input_ids"][:1]), logits(eager, input_ids=batch["input_ids"][:1]))


def test_generation_on_a_padded_batch(pair, family, batch):
    eager, ours = pair(family)
    assert_same_generation(generate(ours, tokens=2, **batch), generate(eager, tokens=2, **batch))


def test_training_step_on_right_padding(pair, family, batch):
    batch = {name: tensor.flip(1) for name, tensor in batch.items()}
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    eager, ours = (training_step(model.train(), **batch, labels=labels) for model in pair(family))
    for model in pair(family):
        model.eval()
    assert_same(ours, eager)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_static_cache(pair, family, batch):
    eager, ours = pair(family)
    cache = transformers.StaticCache(ours.config, max_cache_len=12)
    assert_same_generation(generate(ours, cache, tokens=2, **batch), generate(eager, tokens=2, **batch))


def test_chunked_attention(pair, batch):
    from tileattn.hf import PagedCache

    eager, ours = pair("llama4_text")
    for cache in transformers.DynamicCache(config=ours.config), PagedCache(ours.config):
        assert_same_generation(generate(ours, cache, **batch), generate(eager, **batch))


def test_the_tokens_of_an_image_see_each_other(batch, device):
    from tileattn.hf import PagedCache

    config = shrunk(transformers.Gemma3Config())
    config.vision_config.image_size, config.vision_config.patch_size = 8, 4
    config.mm_tokens_per_image, config.image_token_index = 4, 63
    model = transformers.Gemma3ForConditionalGeneration(config).to(device).eval()
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    batch["input_ids"].clamp_(max=62)[:, 2:6] = 63
    batch |= {"token_type_ids": (batch["input_ids"] == 63).long(), "pixel_values": torch.randn(2, 3, 8, 8).to(device)}
    model.set_attn_implementation("eager")
    expected = generate(model, tokens=2, **batch)
    model.set_attn_implementation("tileattn")
    for cache in None, PagedCache(config):
        assert_same_generation(generate(model, cache, tokens=2, **batch), expected)


def test_position_biases_in_training(pair, batch):
    eager, ours = pair("t5", "AutoModelForSeq2SeqLM")
    assert_same(*(training_step(model, **batch, labels=batch["input_ids"][:, 2:].clone()) for model in (ours, eager)))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_position_biases_in_generation(pair, batch, cache):
    eager, ours = pair("t5", "AutoModelForSeq2SeqLM")
    actual = generate(ours, cache_implementation=cache, disable_compile=True, **batch)
    assert_same_generation(actual, generate(eager, **batch))


def test_dropout_follows_the_seed_and_survives_checkpointing(pair, batch):
    ours, runs = pair("llama", attention_dropout=0.5, num_hidden_layers=1)[1], []
    for seed, training in (0, False), (0, True), (1, True):
        torch.manual_seed(seed)
        runs.append(training_step(ours.train(training), **batch, labels=batch["input_ids"]))
    assert len({run["loss"].item() for run in runs}) == 3
    ours.gradient_checkpointing_enable()
    torch.manual_seed(1)
    assert_same(training_step(ours, **batch, labels=batch["input_ids"]), runs[2])


def test_selected_keys_a_sink_for_each_query_and_narrow_values(device):
    from tileattn.hf.attention import attend

    q, k = torch.randn(2, 1, 2, 5, 32, device=device)
    v, sinks = torch.randn(1, 2, 5, 16, device=device), torch.randn(1, 2, 5, 1, device=device, requires_grad=True)
    indices = torch.tensor([[[0, -1], [0, 4], [1, 2], [0, 2], [4, 4]]], device=device)
    seen = (indices[..., None] == torch.arange(5, device=device)).any(2).tril()
    scores = torch.cat([(q @ k.mT / 32**0.5).masked_fill(~seen, -torch.inf), sinks], 3)
    results = (
        attend(None, q, k, v, None, indices=indices, sinks=sinks)[0],
        (scores.softmax(3)[..., :5] @ v).transpose(1, 2),
    )
    assert_same(*results)
    assert_same(*(torch.autograd.grad(out.sum(), sinks) for out in results))


@pytest.mark.parametrize(
    ("family", "settings"),
    [("bert", {}), ("modernbert", {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2})],
    ids=["bert", "modernbert"],
)
def test_padded_encoders(pair, batch, family, settings):
    eager, ours = pair(family, "AutoModelForMaskedLM", hidden_size=64, **settings)
    real = batch["attention_mask"].bool()
    assert_same(logits(ours, **batch)[real], logits(eager, **batch)[real])


def test_an_encoder_that_builds_no_mask(pair, device):
    eager, ours = pair("clip_vision_model", "AutoModel", hidden_size=64, image_size=8, patch_size=4)
    image = torch.randn(1, 3, 8, 8, device=device)
    assert_same(ours(image).last_hidden_state, eager(image).last_hidden_state)


def test_autocast_is_as_close_to_fp32_as_eager_is(pair, batch, device):
    from tileattn.hf import PagedCache

    eager, ours = pair("llama")
    real = batch["attention_mask"].bool()
    exact = logits(eager, **batch)[real]
    with torch.autocast(device.type, torch.bfloat16):
        runs = logits(eager, **batch), logits(ours, **batch), logits(ours, PagedCache(ours.config), **batch)
    naive, *errors = ((run[real] - exact).norm() for run in runs)
    assert max(errors) < 2 * naive
