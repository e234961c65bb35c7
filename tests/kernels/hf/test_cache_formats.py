"""What a PagedCache stores: 4 bits, K and V in two formats, latents, and heads of up to 512 channels."""

import copy

import pytest
import torch

from support.hf import assert_same, assert_same_generation, generate, in_parts, logits, training_step, transformers
from tileattn.hf import PagedCache
from tileattn_ref import dequantize, hadamard, quantize
from tileattn_ref.tolerance import relative_error

pytestmark = pytest.mark.slow
either_capacity = pytest.mark.parametrize("max_cache_len", [None, 12], ids=["growing", "fixed"])
# The published head dims, in a model that is otherwise tiny
PUBLISHED_DIMS = {
    "deepseek_v3": {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    | {"head_dim": 64, "num_hidden_layers": 1, "initializer_range": 0.1},
    "gemma4_text": {"head_dim": 256, "global_head_dim": 512, "num_global_key_value_heads": 1}
    | {"attention_k_eq_v": True, "num_attention_heads": 2},
}


class RoundingCache(transformers.DynamicCache):
    """Holds what `rounding` makes of the K and V that it is given."""

    def __init__(self, rounding):
        super().__init__()
        self.rounding = rounding

    def update(self, k, v, *args, **kwargs):
        return super().update(*self.rounding(k, v), *args, **kwargs)


def rounded(x, dtype, scale=None):
    return x if dtype is None else dequantize(*quantize(x, dtype, scale))


def first_pages(cache):
    store = cache.layers[0].store
    return store.cache if cache.is_compileable else store.pool.caches[0]


@pytest.mark.parametrize(
    ("dtype", "v_dtype", "max_cache_len"), [("int4", None, None), ("int8", "int4", 8), (None, "int4", None)]
)
def test_4_bit_pages_equal_the_reference_quantiser(pair, batch, dtype, v_dtype, max_cache_len):
    eager, ours = pair("mistral", num_hidden_layers=1)  # so that both quantise the very same K and V
    types = {"int8": torch.int8}.get(dtype, dtype), v_dtype or dtype
    simulated = RoundingCache(lambda *kv: [hadamard(rounded(hadamard(x), t)) for x, t in zip(kv, types, strict=True)])
    paged = PagedCache(ours.config, dtype, v_dtype=v_dtype, page_size=2, k_offset=False, max_cache_len=max_cache_len)
    actual, expected = (in_parts(*run, batch, [4, 2, 1])[:, 2:] for run in ((ours, paged), (eager, simulated)))
    assert relative_error(actual, expected) < relative_error(expected, logits(eager, **batch)[:, 2:]) / 20
    assert first_pages(paged).v.shape[3] == 16 // 2


def test_types_by_name_and_their_defaults(pair, batch):
    ours = pair("llama", num_hidden_layers=1)[1]
    for arguments, expected in [
        ({"dtype": "bf16"}, (torch.bfloat16, torch.bfloat16, False, False)),
        ({"dtype": "fp16", "v_dtype": "e5m2"}, (torch.float16, torch.float8_e5m2, True, False)),
        ({"dtype": "fp8", "v_dtype": "int4", "scale": 0.5}, (torch.float8_e4m3fn, torch.uint8, True, True)),
    ]:
        logits(ours, cache := PagedCache(ours.config, **arguments), **batch)
        pages = first_pages(cache)
        assert (pages.k.dtype, pages.v.dtype, pages.rotate, pages.k_offset is not None) == expected
    assert pages.k_scale.tolist() == [0.5] and pages.v_scale.ndim == 3


@pytest.mark.parametrize("family", PUBLISHED_DIMS)
def test_published_head_dims_in_training(pair, batch, family):
    """Gemma 4 does not scale its scores, so in fp32 eager attention is itself too coarse to be the oracle."""
    tokens, models = batch["input_ids"][:1], pair(family, **PUBLISHED_DIMS[family])
    oracle = copy.deepcopy(models[0]).double()
    exact, *steps = (training_step(model, input_ids=tokens, labels=tokens) for model in (oracle, *models))
    eager, ours = (
        max(relative_error(step[name], exact[name]) for name in exact if exact[name].any()) for step in steps
    )
    assert ours <= 3 * eager and ours < 1e-4


@pytest.mark.parametrize("family", PUBLISHED_DIMS)
def test_published_head_dims_in_generation(pair, batch, family):
    eager, ours = pair(family, **PUBLISHED_DIMS[family])
    cache = PagedCache(ours.config)
    assert_same_generation(generate(ours, cache, **batch), generate(eager, **batch))
    shapes = {tuple(pages.k.shape[2:]) for layer in cache.layers for pages in layer.store.pool.caches}
    assert shapes == ({(1, 576)} if family == "deepseek_v3" else {(2, 256), (1, 512)})


@either_capacity
def test_latents_in_later_prompts_and_in_beams(pair, batch, max_cache_len):
    eager, ours = pair("deepseek_v3")
    cache = PagedCache(ours.config, page_size=2, max_cache_len=max_cache_len)
    assert_same(in_parts(ours, cache, batch, [3, 3, 1])[:, 2:], logits(eager, **batch)[:, 2:])
    cache.reset()
    actual = generate(ours, cache, num_beams=2, **batch)
    assert_same_generation(actual, generate(eager, num_beams=2, **batch))
    assert first_pages(cache).is_latent and first_pages(cache).v.data_ptr() == first_pages(cache).k.data_ptr()


@pytest.mark.parametrize("scale", [None, 0.05])
def test_8_bit_latents_equal_the_reference_quantiser(pair, batch, scale):
    eager, ours = pair("deepseek_v3", num_hidden_layers=1)
    fixed = None if scale is None else torch.tensor(scale, device=ours.device)
    simulated = RoundingCache(lambda *parts: rounded(torch.cat(parts, 3), torch.int8, fixed).split([32, 8], 3))
    paged = PagedCache(ours.config, "int8", page_size=2, scale=scale)
    actual, expected = (in_parts(*run, batch, [4, 2, 1])[:, 4:] for run in ((ours, paged), (eager, simulated)))
    assert relative_error(actual, expected) < relative_error(expected, logits(eager, **batch)[:, 4:]) / 5


def test_latents_whose_expansion_is_not_a_plain_linear_layer(pair, batch):
    eager, ours = pair("deepseek_v3", num_hidden_layers=1, rms_norm_eps=1e-5)  # a pair that no other test has
    attention = ours.model.layers[0].self_attn
    attention.kv_b_proj = torch.nn.Sequential(attention.kv_b_proj)
    assert_same(in_parts(ours, PagedCache(ours.config), batch, [6, 1])[:, 6:], logits(eager, **batch)[:, 6:])


def test_a_misused_latent_cache_is_refused_and_spoils_no_other(pair, batch):
    eager, ours = pair("deepseek_v3")
    for arguments in {"dtype": "int4"}, {"v_dtype": "int8"}, {"rotate": True}, {"k_offset": True}:
        with pytest.raises(ValueError, match="latent attention takes no"):
            PagedCache(ours.config, **arguments)
    with pytest.raises(ValueError, match='without attn_implementation="tileattn"'):
        logits(eager, PagedCache(eager.config), **batch)
    assert_same(in_parts(ours, PagedCache(ours.config), batch, [6, 1])[:, 6:], logits(eager, **batch)[:, 6:])


def test_a_pass_that_fails_between_the_cache_and_attention_leaves_no_latent_behind(pair, batch):
    eager, ours = pair("deepseek_v3", num_hidden_layers=1)
    cache, expected = PagedCache(ours.config), logits(eager, **batch)[:, 2:]
    for next_cache in lambda: cache.reset() or cache, lambda: PagedCache(ours.config), transformers.DynamicCache:
        cache.reset()
        with ours.model.layers[0].self_attn.kv_b_proj.register_forward_pre_hook(lambda *_: 1 / 0):
            with pytest.raises(ZeroDivisionError):
                in_parts(ours, cache, batch, [3])
        assert_same(in_parts(ours, next_cache(), batch, [7])[:, 2:], expected)
