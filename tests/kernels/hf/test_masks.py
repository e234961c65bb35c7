"""Each mask that transformers can build, and ready-made ones: the right result, by the cheapest route."""

import gc
import weakref
from unittest import mock

import pytest
import torch

from support.hf import assert_same, logits, transformers, with_cache
from tileattn import TileMask
from tileattn.hf import PagedCache
from tileattn.hf.attention import attend

masking = transformers.masking_utils
LENGTH = 9
PADDINGS = {
    "unpadded": None,
    "left": torch.tensor([[1] * 9, [0] * 2 + [1] * 7]),
    "right": torch.tensor([[1] * 5 + [0] * 4, [1] * 9]),
}
POSITIONS = torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2, 3], [0, 0, 1, 2, 3, 4, 5, 6, 7]])
BLOCKS = torch.tensor([[-1, 0, 0, 0, -1, -1, 1, 1, -1], [-1] * 7 + [0, 0]])
# A name, the function that builds it, its arguments, and whether the kernels have options for it.
MASKS = {
    "causal": (masking.create_causal_mask, {}, True),
    "window": (masking.create_sliding_window_causal_mask, {}, True),
    "chunks": (masking.create_chunked_causal_mask, {}, True),
    "full": (masking.create_bidirectional_mask, {}, True),
    "two-sided window": (masking.create_bidirectional_sliding_window_mask, {}, True),
    "packed": (masking.create_causal_mask, {"position_ids": POSITIONS}, True),
    "packed window": (masking.create_sliding_window_causal_mask, {"position_ids": POSITIONS}, True),
    "packed chunks": (masking.create_chunked_causal_mask, {"position_ids": POSITIONS}, True),
    "no blocks": (masking.create_sliding_window_causal_mask, {"block_sequence_ids": BLOCKS.clamp(max=-1)}, True),
    "blocks": (masking.create_causal_mask, {"block_sequence_ids": BLOCKS}, False),
    "blocks in a window": (masking.create_sliding_window_causal_mask, {"block_sequence_ids": BLOCKS}, False),
    "a block of far tokens": (masking.create_causal_mask, {"block_sequence_ids": torch.eye(2, 9).long().roll(4, 1)
                                                           + torch.eye(2, 9).long().roll(7, 1) - 1}, False),
    "or": (masking.create_causal_mask, {"or_mask_function": lambda b, h, q, k: k == 4}, False),
    "and": (masking.create_causal_mask, {"and_mask_function": lambda b, h, q, k: (q - k) % 2 == 0}, False),
}  # fmt: skip


def config_for(attention):
    return transformers.LlamaConfig(
        attn_implementation=attention, sliding_window=3, attention_chunk_size=4, num_hidden_layers=1
    )


def masks_of(name, padding, device, length=LENGTH, caches=(None, None)):
    """Return eager attention's mask and ours."""
    create, extra, _ = MASKS[name]
    extra = {key: x.to(device) if torch.is_tensor(x) else x for key, x in extra.items()}
    embeds = torch.zeros(2, length, 0, device=device)
    keyword = "past_key_values" if transformers.__version__.startswith("5.17.") else "cache"
    return [
        create(config_for(attention), embeds, padding, **{keyword: cache}, **extra)
        for attention, cache in zip(("eager", "tileattn"), caches, strict=True)
    ]


def eager_attention(q, k, v, mask):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2)


@pytest.fixture
def qkv(device):
    return torch.randn(2, 2, LENGTH, 16, device=device), *torch.randn(2, 2, 1, LENGTH, 16, device=device)


@pytest.fixture
def summaries():
    with mock.patch("tileattn.hf.mask.TileMask", wraps=TileMask) as spy:
        yield spy


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("name", MASKS)
def test_every_mask(name, padding, qkv, device, summaries):
    padding = PADDINGS[padding]
    real = torch.ones(2, LENGTH, dtype=torch.bool) if padding is None else padding.bool()
    theirs, ours = masks_of(name, padding, device)
    assert_same(attend(None, *qkv, ours)[0][real], eager_attention(*qkv, theirs)[real])
    assert ours.made is None and summaries.call_count == (0 if MASKS[name][2] else 1)
    assert torch.equal(ours.clone(), torch.zeros_like(ours) if theirs is None else theirs)


@pytest.mark.parametrize("paged", [False, True], ids=["dynamic", "paged"])
@pytest.mark.parametrize("name", ["chunks", "blocks in a window", "and"])
def test_masks_on_a_cache(name, paged, qkv, device):
    padding, cache = PADDINGS["left"], PagedCache(config_for("tileattn")) if paged else transformers.DynamicCache()
    outputs = []
    for part in slice(0, 5), slice(5, 6), slice(6, 9):
        mask = masks_of(name, padding[:, : part.stop], device, part.stop - part.start, (cache, cache))[1]
        q, k, v = (x[:, :, part] for x in qkv)
        outputs.append(attend(None, q, *cache.update(k, v, 0), mask)[0])
    expected = eager_attention(*qkv, masks_of(name, padding, device)[0])
    assert_same(torch.cat(outputs, 1)[padding.bool()], expected[padding.bool()])


@pytest.mark.parametrize("name", ["causal", "window", "chunks", "two-sided window"])
def test_a_plain_mask_of_a_million_tokens_is_never_a_matrix(name, device):
    mask = MASKS[name][0](config_for("tileattn"), torch.zeros(1, 10**6, 0, device=device), None, None)
    assert mask.description.pattern is None and mask.made is None


def test_a_rule_is_checked_to_its_last_row(device):
    with mock.patch("tileattn.hf.rules.PAIRS_AT_ONCE", 40):
        assert masks_of("a block of far tokens", None, device)[1].description.pattern is not None
        assert masks_of("packed window", None, device)[1].description.pattern is None


def test_a_window_skips_padding_in_mid_sequence(qkv, device):
    padding = torch.tensor([[1] * 4 + [0] * 2 + [1] * 3] * 2)
    real = padding[0].bool()
    alone = eager_attention(*(x[:, :, real] for x in qkv), masks_of("window", None, device, length=7)[0])
    assert_same(attend(None, *qkv, masks_of("window", padding, device)[1])[0][:, real], alone)


@pytest.mark.parametrize("cross", [False, True], ids=["encoder", "cross-attention"])
def test_positions_divide_a_full_mask_only_in_an_encoder(cross, qkv, device):
    config = transformers.BertConfig(attn_implementation="tileattn", add_cross_attention=cross)
    mask = masking.create_bidirectional_mask(config, torch.zeros(2, LENGTH, 0, device=device), None)
    documents = (POSITIONS == 0).cumsum(1).to(device)
    expected = eager_attention(*qkv, None if cross else documents[:, None, :, None] == documents[:, None, None])
    assert_same(attend(None, *qkv, mask, position_ids=POSITIONS.to(device))[0], expected)


def test_a_mask_that_the_model_edits(qkv, device):
    masks = masks_of("causal", None, device)
    for mask in masks:
        mask[:, :, :, 5] = 0
    assert_same(attend(None, *qkv, masks[1])[0], eager_attention(*qkv, masks[0]))


def test_moving_a_mask_keeps_it_cheap(device):
    mask = masks_of("window", None, device)[1]
    moved = mask.detach().to(torch.bfloat16).contiguous()
    assert moved.description is mask.description and moved.made is None and moved.dtype == torch.bfloat16


@pytest.mark.parametrize("shape", [(2, 2, 9, 9), (1, 1, 9, 9), (2, 1, 1, 9)], ids=str)
def test_an_additive_mask_gets_its_gradient(shape, qkv, device):
    mask = torch.randn(shape, device=device)
    mask[..., 3], mask[..., 6] = torch.finfo(mask.dtype).min, -torch.inf
    mask.requires_grad_()
    results = attend(None, *qkv, mask)[0], eager_attention(*qkv, mask)
    assert_same(*results)
    assert_same(*(torch.autograd.grad(out.square().sum(), mask) for out in results))


def test_rows_that_see_nothing(qkv, device):
    mask = torch.zeros(1, 1, LENGTH, LENGTH, device=device)
    mask[:, :, 1], mask[:, :, 2] = torch.finfo(mask.dtype).min, -torch.inf
    out = attend(None, *qkv, mask)[0]
    assert_same(out[:, 1], qkv[2].mean(2).expand(-1, 2, -1))
    assert not out[:, 2].any() and not attend(None, *qkv, mask == 0)[0][:, 1:3].any()


@pytest.mark.parametrize("heads", [1, 2])
def test_one_query_reads_no_key_past_the_last_that_its_mask_shows(heads, qkv, device):
    q, k, v = qkv[0][:, :, :1], *qkv[1:]
    mask = torch.randn(2, heads, 1, LENGTH, device=device)
    mask[0, ..., [0, 3, 6, 7, 8]] = mask[1] = torch.finfo(mask.dtype).min  # The second row gets the mean of all values.
    expected = eager_attention(q, k, v, mask)
    k[0, :, 6:] = v[0, :, 6:] = torch.nan
    assert_same(attend(None, q, k, v, mask)[0], expected)
    assert_same(
        attend(None, q, k, v, mask > -100)[0][0], eager_attention(q, k[:, :, :6], v[:, :, :6], mask[..., :6] > -100)[0]
    )


@pytest.mark.parametrize("additive", [False, True], ids=["bool", "float"])
def test_a_ready_made_mask_is_summarised_once_in_each_pass(additive, pair, batch, device, summaries):
    eager, ours = pair("llama")
    mask = torch.zeros(2, 1, 7, 7, dtype=torch.float32 if additive else torch.bool, device=device)
    for passes in 1, 2:
        seen = (torch.rand(mask.shape, device=device) < 0.5) | torch.eye(7, dtype=torch.bool, device=device)
        added = torch.where(seen, 0, torch.finfo(torch.float32).min)
        mask.data.copy_(added if additive else seen)  # as a graph's replay would, with no new version
        actual = logits(ours, input_ids=batch["input_ids"], attention_mask=mask)
        assert_same(actual, logits(eager, input_ids=batch["input_ids"], attention_mask=added))
        assert summaries.call_count == passes
    mask = weakref.ref(mask)
    gc.collect()
    assert mask() is None


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_ready_made_mask_that_changes_between_layers(mode, qkv, device):
    with mode():
        mask, layers = torch.ones(1, 1, LENGTH, LENGTH, device=device), [torch.nn.Identity(), torch.nn.Identity()]
        attend(layers[0], *qkv, mask.mul_(-torch.inf))
        assert_same(attend(layers[1], *qkv, mask.zero_())[0], eager_attention(*qkv, None))


def test_a_tree_of_drafts_on_a_padded_paged_cache(pair, batch, device):
    drafts = torch.randint(1, 64, (2, 3), device=device)
    tree = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 0, 1]], device=device).expand(2, 3, 3)
    seen = torch.cat([batch["attention_mask"][:, None].expand(2, 3, 7), tree], 2)[:, None].bool()
    added = torch.randn(2, 4, 3, 10, device=device).masked_fill(~seen, torch.finfo(torch.float32).min)
    eager, ours = pair("llama")
    results = []
    for model, cache in (eager, transformers.DynamicCache()), (ours, PagedCache(ours.config)):
        logits(model, cache, **batch)
        results.append(logits(model, cache, input_ids=drafts, attention_mask=added))
    assert_same(*results)
    with pytest.raises(ValueError, match="must repeat the padding"):
        ours(drafts, attention_mask=seen.new_ones(2, 1, 3, 13), **with_cache(ours, cache))
