"""attn_implementation="tileattn" against eager attention, on transformers' own caches or none."""

import pytest
import torch

from support.hf import assert_same, assert_same_generation, generate, logits, transformers


def test_forward(pair, family, batch):
    eager, ours = pair(family)
    assert_same(logits(ours, input_ids=batch["input_ids"][:1]), logits(eager, input_ids=batch["input_ids"][:1]))


def test_generation_on_a_padded_batch(pair, family, batch):
    eager, ours = pair(family)
    assert_same_generation(generate(ours, tokens=2, **batch), generate(eager, tokens=2, **batch))


def test_training_step_on_right_padding(pair, family, batch):
    batch = {name: tensor.flip(1) for name, tensor in batch.items()}
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    results = []
    for model in pair(family):
        loss = model.train()(**batch, labels=labels).loss
        names, weights = zip(*model.eval().named_parameters(), strict=True)
        results.append({"loss": loss, **dict(zip(names, torch.autograd.grad(loss, weights), strict=True))})
    assert_same(results[1], results[0])


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_static_cache(pair, family, batch):
    eager, ours = pair(family)
    cache = transformers.StaticCache(ours.config, max_cache_len=12)
    assert_same_generation(generate(ours, cache, tokens=2, **batch), generate(eager, tokens=2, **batch))


@pytest.mark.parametrize("boundaries", [False, True], ids=["position_ids", "cu_seq_lens"])
def test_packed_sequences_do_not_see_each_other(pair, device, boundaries):
    eager, ours = pair("mistral")
    texts = [torch.randint(1, 64, (length,)) for length in (6, 3)]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=boundaries)
    packed = collate([{"input_ids": text.tolist()} for text in texts])
    packed = {name: x.to(device) if torch.is_tensor(x) else x for name, x in packed.items()}
    alone = [logits(eager, input_ids=text[None].to(device)) for text in texts]
    assert_same(logits(ours, **packed, use_cache=boundaries), torch.cat(alone, 1))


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
