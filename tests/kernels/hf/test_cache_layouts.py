"""A PagedCache with a fixed capacity, with sliding windows, with an encoder, and with layers that share K and V."""

import copy
import pickle

import pytest
import torch

from support.hf import assert_same, assert_same_generation, generate, in_parts, logits, transformers
from tileattn.hf import PagedCache

pytestmark = pytest.mark.slow
either_capacity = pytest.mark.parametrize("max_cache_len", [None, 100], ids=["growing", "fixed"])


@pytest.fixture
def long_batch(device):
    mask = torch.tensor([[1] * 96, [0] * 3 + [1] * 93], device=device)
    return {"input_ids": torch.randint(1, 64, (2, 96), device=device) * mask, "attention_mask": mask}


@pytest.fixture
def windowed(pair):
    return pair("mistral", num_hidden_layers=1)


def test_chunked_attention_with_a_fixed_capacity(pair, batch):
    eager, ours = pair("llama4_text")
    actual = in_parts(ours, PagedCache(ours.config, max_cache_len=8), batch, [3, 1, 2, 1])
    assert_same(actual[:, 2:], logits(eager, **batch)[:, 2:])


def test_generation_with_a_fixed_capacity(pair, batch):
    eager, ours = pair("gpt_oss")
    cache = PagedCache(ours.config, page_size=4, max_cache_len=9)
    assert cache.is_compileable and cache.get_max_length() == 9
    assert_same_generation(generate(ours, cache, **batch, disable_compile=True), generate(eager, **batch))
    assert cache.get_seq_length() == 9 and cache.usage() == (6, 0, 0, 18, 6)


def test_a_full_cache_refuses_more_and_keeps_its_tokens(pair, batch):
    eager, ours = pair("llama", num_hidden_layers=1)
    cache = PagedCache(ours.config, max_cache_len=5)
    in_parts(ours, cache, batch, [4])
    with pytest.raises(ValueError, match="would hold 7 positions, but its max_cache_len is 5"):
        in_parts(ours, cache, batch, [3])
    with pytest.raises(ValueError, match="holds 2 sequences, got a batch of 1"):
        logits(ours, cache, input_ids=batch["input_ids"][:1, 4:5])
    assert_same(in_parts(ours, cache, batch, [1]), logits(eager, **batch)[:, 4:5])
    if ours.device.type == "cpu":  # On a GPU this is an assertion on the device, which ends the process's use of it.
        with pytest.raises(RuntimeError, match="full: its max_cache_len is 5"):
            in_parts(ours, cache, batch, [1])
        assert cache.get_seq_length() == 5


def test_a_fixed_cache_is_copied_reordered_and_used_again(pair, batch):
    ours = pair("llama", num_hidden_layers=1)[1]
    cache, fresh = (PagedCache(ours.config, torch.int8, page_size=2, max_cache_len=8) for _ in range(2))
    with torch.inference_mode():
        logits(ours, cache, input_ids=batch["input_ids"].flip(1))
    pages = cache.layers[0].store.cache
    cache.reset()
    expected = in_parts(ours, fresh, batch, [6, 1])[:, 6:]
    in_parts(ours, cache, batch, [6])
    cache.reorder_cache(torch.tensor([1, 0]))
    assert cache.layers[0].store.cache is pages and torch.equal(pages.k_offset, fresh.layers[0].store.cache.k_offset)
    cache = pickle.loads(pickle.dumps(copy.deepcopy(cache)))
    cache.batch_repeat_interleave(2)
    rows = [1, 1, 0, 0]
    assert_same(in_parts(ours, cache, {name: x[rows] for name, x in batch.items()}, [1]), expected[rows])


@either_capacity
def test_a_window_holds_few_pages(windowed, long_batch, max_cache_len):
    eager, ours = windowed
    cache = PagedCache(ours.config, page_size=2, max_cache_len=max_cache_len)
    actual = in_parts(ours, cache, long_batch, [2, 82, 1, 1, 5, 1, 1, 1])
    assert_same(actual[:, 3:], logits(eager, **long_batch)[:, 3:94])
    usage = cache.usage()
    assert usage.used_pages + usage.free_pages <= (2 * (4 + 64) / 2 if max_cache_len else 16)  # of 94 for every token


def test_only_the_layers_with_a_window_free_pages(pair, batch):
    eager, ours = pair("gemma2")
    cache = PagedCache(ours.config, page_size=1)
    assert_same_generation(generate(ours, cache, num_beams=2, **batch), generate(eager, num_beams=2, **batch))
    assert cache.usage(0).tokens == 4 * 4 and cache.usage(1).tokens == cache.usage().tokens == 2 * (9 + 7)


@either_capacity
def test_cropping_a_window(windowed, long_batch, max_cache_len):
    eager, ours = windowed
    cache = PagedCache(ours.config, page_size=2, max_cache_len=max_cache_len)
    expected = logits(eager, **long_batch)
    in_parts(ours, cache, long_batch, [80, 10])
    cache.crop(-10)  # The last pass can be dropped.
    if max_cache_len:
        with pytest.raises(ValueError, match="cropping 60 positions needs keys that have left the sliding window"):
            cache.crop(-60)
    assert_same(in_parts(ours, cache, long_batch, [1]), expected[:, 80:81])

    cache.activate_past_recording()
    in_parts(ours, cache, long_batch, [5, 1, 1])
    cache.crop(-6)
    assert_same(in_parts(ours, cache, long_batch, [2]), expected[:, 82:84])
    cache.crop(-84)
    assert_same(in_parts(ours, cache, long_batch, [5])[:, 3:], expected[:, 3:5])


@pytest.mark.parametrize("dtype", [None, "int4"])
def test_a_cache_that_grows_can_be_cropped_to_any_length(windowed, long_batch, dtype):
    ours, rows = windowed[1], [1, 0, 1]
    cache, fresh = (PagedCache(ours.config, dtype, page_size=2) for _ in range(2))
    in_parts(ours, cache, long_batch, [10, 11, 1, 1, 9, 1])
    in_parts(ours, fresh, long_batch, [10])
    assert cache.usage().tokens < 2 * 10
    for each in cache, fresh:
        each.batch_select_indices(torch.tensor(rows))
    cache = pickle.loads(pickle.dumps(cache))
    cache.crop(-23)
    chosen = {name: x[rows] for name, x in long_batch.items()}
    assert_same(in_parts(ours, cache, chosen, [2, 1]), in_parts(ours, fresh, chosen, [2, 1]))


def test_a_mask_may_look_past_the_window(windowed, batch, device):
    eager, ours = windowed
    tokens, cache = batch["input_ids"][:1], PagedCache(ours.config, page_size=1)
    causal = torch.full((7, 7), -torch.inf, device=device).triu(1)[None, None]
    logits(ours, cache, input_ids=tokens[:, :6], attention_mask=causal[:, :, :6, :6])
    last = {"input_ids": tokens[:, 6:], "attention_mask": causal[:, :, 6:]}
    assert_same(logits(ours, cache, **last), logits(eager, input_ids=tokens, attention_mask=causal)[:, 6:])
    cache.reset()
    for part in tokens[:, :5], tokens[:, 5:6]:
        logits(ours, cache, input_ids=part)
    assert cache.usage().tokens < 6
    mixed = causal.masked_fill(torch.ones_like(causal, dtype=torch.bool).tril(-4), -torch.inf)  # the model's window,
    mixed[:, :, 6] = 0  # and then a query that sees every key
    assert_same(logits(ours, cache, **last), logits(eager, input_ids=tokens, attention_mask=mixed)[:, 6:])


@either_capacity
def test_rejected_drafts_are_cropped_from_a_window(windowed, device, max_cache_len):
    eager, ours = windowed
    prompt = torch.arange(1, 64, device=device).repeat(2)[None, :65]  # every token has a continuation to look up
    cache = PagedCache(ours.config, page_size=2, max_cache_len=max_cache_len)
    drafted = generate(ours, cache, tokens=4, input_ids=prompt, prompt_lookup_num_tokens=2)
    assert_same_generation(drafted, generate(eager, tokens=4, input_ids=prompt))


@either_capacity
@pytest.mark.parametrize("family", ["t5", "bart"])
def test_an_encoder_decoder_model(pair, batch, family, max_cache_len):
    eager, ours = pair(family)
    cache = PagedCache(ours.config, page_size=2, max_cache_len=max_cache_len)
    assert isinstance(cache, PagedCache) and isinstance(cache, transformers.EncoderDecoderCache)
    for inputs in batch | {"num_beams": 2}, {"input_ids": batch["input_ids"][:1, :4]}:
        cache.reset()
        actual = generate(ours, copy.deepcopy(cache), **inputs, disable_compile=True)
        assert_same_generation(actual, generate(eager, **inputs))


def test_a_paged_cache_within_transformers_own_encoder_decoder_cache(pair, batch):
    eager, ours = pair("bart")
    paged = PagedCache(ours.config)
    cache = transformers.EncoderDecoderCache(paged, transformers.DynamicCache())
    assert_same_generation(generate(ours, cache, tokens=2, **batch), generate(eager, tokens=2, **batch))
    assert paged.usage().tokens == 4


@either_capacity
@pytest.mark.parametrize("family", ["gemma3n_text", "gemma4_text"])
def test_layers_that_share_k_and_v_store_them_once(pair, batch, family, max_cache_len):
    eager, ours = pair(family)
    cache = PagedCache(ours.config, page_size=2, max_cache_len=max_cache_len)
    assert_same_generation(generate(ours, cache, **batch, disable_compile=True), generate(eager, **batch))
    assert [int(cache.get_seq_length(layer)) for layer in range(4)] == [9, 9, 0, 0]


@pytest.mark.parametrize("logits_to_keep", [0, 6])
def test_layers_that_share_k_and_v_keep_packed_documents_apart(pair, batch, logits_to_keep):
    eager, ours = pair("gemma4_text")
    tokens = batch["input_ids"][:1]
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3]], device=tokens.device)
    actual = logits(ours, input_ids=tokens, position_ids=positions, logits_to_keep=logits_to_keep)
    assert_same(actual[:, -4:], logits(eager, input_ids=tokens[:, 3:]))
