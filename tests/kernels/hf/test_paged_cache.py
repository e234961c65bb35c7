"""PagedCache against eager attention on transformers' own cache."""

import copy

import pytest
import torch

from support.hf import assert_same, assert_same_generation, generate, logits, real_model_folder, transformers
from tileattn.hf import PagedCache
from tileattn_bench.accuracy.formats import FORMATS
from tileattn_bench.accuracy.simulated_cache import SimulatedCache
from tileattn_ref.tolerance import relative_error


def test_generation_on_a_padded_batch_stores_no_padding(pair, family, batch):
    eager, ours = pair(family)
    cache = PagedCache(ours.config, page_size=8)
    assert_same_generation(generate(ours, cache, **batch), generate(eager, **batch))
    assert cache.get_seq_length() == 9 and cache.usage().tokens == 9 + 7


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_padded_second_turn_equals_each_conversation_alone(pair, family, batch, device):
    eager, ours = pair(family)
    cache = PagedCache(ours.config, page_size=4)
    first = generate(ours, cache, tokens=2, **batch).sequences
    reply = torch.tensor([[0, 0, 9], [5, 6, 7]], device=device)
    tokens = torch.cat([first, reply], 1)
    mask = torch.cat([batch["attention_mask"], torch.ones_like(first[:, -2:]), reply != 0], 1)
    second = generate(ours, cache, tokens=2, input_ids=tokens, attention_mask=mask)
    for row in 0, 1:
        alone = generate(eager, tokens=2, input_ids=tokens[row, mask[row] == 1][None])
        assert_same(torch.stack(second.logits)[:, row], torch.cat(alone.logits))


def test_beam_search_shares_pages(pair, batch):
    eager, ours = pair("llama")
    cache = PagedCache(ours.config, page_size=4)
    assert_same_generation(generate(ours, cache, num_beams=2, **batch), generate(eager, num_beams=2, **batch))
    assert cache.usage().shared_pages >= 2


def test_rejected_drafts_are_cropped(pair, device):
    eager, ours = pair("llama")
    prompt = torch.arange(1, 64, device=device).repeat(2)[None, :65]  # every token has a continuation to look up
    drafted = generate(ours, PagedCache(ours.config), input_ids=prompt, prompt_lookup_num_tokens=2)
    assert_same_generation(drafted, generate(eager, input_ids=prompt))


def test_copy_crop_repeat_select_and_reset(pair, batch):
    eager, ours = pair("llama")
    tokens, mask = batch["input_ids"], batch["attention_mask"]
    original = PagedCache(ours.config, page_size=2)
    logits(ours, original, **batch)
    cache = copy.deepcopy(original)
    original.reset()
    assert original.get_seq_length() == original.usage().used_pages == 0

    cache.crop(-2)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0, 2]))
    assert cache.get_seq_length() == 5 and cache.usage().tokens == 3 + 5 + 3
    rows = [1, 0, 1]
    actual = logits(ours, cache, input_ids=tokens[rows, 5:], attention_mask=mask[rows])
    assert_same(actual, logits(eager, **batch)[rows, 5:])


@pytest.mark.parametrize("name", ["int8-rotate-offset", "fp8-scale-1", "e5m2"])
def test_8_bit_pages_equal_the_reference_quantiser(pair, batch, name):
    eager, ours = pair("llama", num_hidden_layers=1)  # so that both quantise the very same K and V
    form, tokens = FORMATS[name], batch["input_ids"][:1]
    paged = PagedCache(
        ours.config, form.dtype, page_size=2, scale=form.scale, rotate=form.rotate, k_offset=form.k_offset
    )
    actual, expected = (
        torch.cat([logits(model, cache, input_ids=chunk) for chunk in tokens.split([6, 1], 1)], 1)
        for model, cache in [(ours, paged), (eager, SimulatedCache(eager.config, form))]
    )
    assert relative_error(actual, expected) < relative_error(expected, logits(eager, input_ids=tokens)) / 5


def test_int8_default_takes_its_offset_from_the_first_real_tokens_and_keeps_it(pair, batch):
    eager, ours = pair("qwen2")
    cache, plain = PagedCache(ours.config, dtype=torch.int8, page_size=1), transformers.DynamicCache()
    generate(ours, cache, **batch)
    generate(eager, plain, tokens=1, **batch)
    first = cache.layers[0].store.pool.caches[0]
    assert first.dtype == torch.int8 and first.rotate and first.k_scale.ndim == 3
    assert_same(first.k_offset, plain.layers[0].keys.transpose(1, 2)[batch["attention_mask"] == 1].mean(0))


def test_a_16_bit_cache_under_an_fp32_model(pair, batch):
    eager, ours = pair("llama")
    real = batch["attention_mask"].bool()
    actual = logits(ours, PagedCache(ours.config, torch.float16), **batch)
    assert 0 < relative_error(actual[real], logits(eager, **batch)[real]) < 0.01


def test_a_real_model_gives_eagers_greedy_tokens(device):
    folder = real_model_folder()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    prompt = transformers.AutoTokenizer.from_pretrained(folder)("The capital of France is", return_tensors="pt")
    inputs = {**prompt.to(device), "tokens": 32 if device.type == "cuda" else 2}
    expected = generate(model.to(device), **inputs)
    model.set_attn_implementation("tileattn")
    actual = generate(model, PagedCache(model.config), **inputs)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert relative_error(torch.cat(actual.logits), torch.cat(expected.logits)) < 1e-4
