"""Every causal family of transformers, tiny and random, against eager attention."""

from functools import lru_cache
from unittest import mock

import pytest
import torch

from support.hf import generate, logits, transformers
from support.tiny_configs import OVERRIDES, shrunk
from tileattn.hf import PagedCache
from tileattn.hf.attention import attend
from tileattn_ref.tolerance import relative_error

pytestmark = pytest.mark.long
CLASSES = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

OLD = transformers.__version__.startswith("5.17.")
OWN_ATTENTION = set("big_bird bloom gpt_neox_japanese megatron-bert mpt mvp rembert roformer trocr xglm".split())
OWN_ATTENTION |= {"codegen"} if OLD else set()
OWN_TABLE = {"git", "gpt_neo"} | ({"falcon", "gptj"} if OLD else set())
NEVER_ASK = set("cpmant falcon_mamba mamba mamba2 openai-gpt prophetnet reformer rwkv xlm xlnet xlstm".split())
# The first needs timm, and is gemma3n_text with towers. The others are draft heads, which take no tokens.
NOT_RUN = {"gemma3n", "gemma4_assistant", "gemma4_unified_assistant"}
FAMILIES = sorted(CLASSES.keys() - OWN_ATTENTION - OWN_TABLE - NEVER_ASK - NOT_RUN)
# They build their masks before, or without, handing position_ids to attention.
NO_POSITIONS = set("ctrl doge fuyu gpt_bigcode llama4 llama4_text persimmon whisper".split())
if OLD:
    NO_POSITIONS |= set("axk2 cohere_compass_text deepseek_v32 glm_moe_dsa hy_v4 ministral3".split())

# The families whose published heads are wider than 256 keep that width.
WIDE = {
    "deepseek_v4": {"head_dim": 512, "index_head_dim": 128},
    "gemma4_text": {"head_dim": 256, "global_head_dim": 512},
    "gemma4_unified_text": {"head_dim": 256, "global_head_dim": 512},
    "zamba": {"attention_head_dim": 464},
}
SIZES = OVERRIDES | {name: OVERRIDES.get(name, {}) | dims for name, dims in WIDE.items()}

TOKENS = torch.randint(3, 64, (2, 9), generator=torch.Generator().manual_seed(0))
LEFT_PADDED = torch.tensor([[1] * 9, [0] * 2 + [1] * 7])


@lru_cache(maxsize=2)
def build(family, attention, device):
    torch.manual_seed(0)
    kind = getattr(transformers, CLASSES[family])
    model = kind._from_config(shrunk(kind.config_class(), SIZES), attn_implementation=attention, dtype=torch.float32)
    with torch.no_grad():  # Some weights start as zeros, which would hide attention.
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.05)
    return model.to(device).eval()


def train(model):
    mask = LEFT_PADDED.flip(1).to(model.device)
    out = model(input_ids=TOKENS.to(model.device), attention_mask=mask).logits[mask.bool()]
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(out.square().mean(), weights, materialize_grads=True)
    return out.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def decode(model, cache=None):
    inputs = {"input_ids": TOKENS.to(model.device), "attention_mask": LEFT_PADDED.to(model.device)}
    if model.config.model_type.startswith("musicgen"):  # Its generate is that of a model with an encoder.
        return logits(model, cache, **inputs)[:, -1]
    # Some families suppress tokens, with logits of -inf.
    return torch.stack(
        generate(model, cache, tokens=2, eos_token_id=None, disable_compile=True, **inputs).logits
    ).nan_to_num(neginf=0)


def leaks(model, **settings):
    """Whether the second document's logits depend on the first document."""
    tokens = torch.cat([TOKENS[:, :3], TOKENS[:1, 3:].expand(2, -1)], 1).to(model.device)
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5]] * 2, device=model.device)
    return relative_error(*logits(model, input_ids=tokens, position_ids=positions, **settings)[:, 3:]) > 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_equals_eager_attention(family, device):
    eager, ours = (build(family, attention, device) for attention in ("eager", "tileattn"))
    spy = mock.Mock(wraps=attend)
    with mock.patch.dict(transformers.AttentionInterface._global_mapping, tileattn=spy):
        trained = train(ours)
    assert spy.called
    for actual, expected in zip(trained, train(eager), strict=True):
        assert relative_error(actual, expected) < 1e-4

    expected = decode(eager)
    assert relative_error(decode(ours), expected) < 1e-4
    # transformers 5.17 cannot build Llama 4's mask for any cache of fixed size.
    for max_cache_len in [None] if OLD and family.startswith("llama4") else [None, 12]:
        try:
            assert relative_error(decode(ours, PagedCache(ours.config, max_cache_len=max_cache_len)), expected) < 1e-4
        except (ValueError, AttributeError) as error:
            assert "tileattn does not support" in str(error)

    # Where eager attention leaks with no cache, the model mixes tokens in code of its own.
    if not leaks(eager, use_cache=False):
        assert not leaks(ours, **{"use_cache": False} if family in NO_POSITIONS else {})


@pytest.mark.parametrize("family", sorted(OWN_ATTENTION))
def test_a_family_with_its_own_attention_is_refused(family, device):
    with pytest.raises(ValueError, match="computes attention in its own code"):
        train(build(family, "tileattn", device))


def test_block_sparse_layers_are_refused(device):
    config = shrunk(transformers.AutoConfig.for_model("minimax_m3_vl_text"))
    config.layer_types = ["minimax_m3_sparse" if OLD else "indexed_attention"] * 2
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="tileattn")
    with pytest.raises(ValueError, match="block-sparse attention"):
        train(model.to(device))


@pytest.mark.parametrize("family", sorted(OWN_TABLE))
def test_transformers_refuses_a_family_with_its_own_table_of_attention_classes(family, device):
    with pytest.raises(KeyError, match="tileattn"):
        build(family, "tileattn", device)


@pytest.mark.parametrize("family", sorted(NEVER_ASK))
def test_a_family_that_never_asks_for_attention_is_unchanged(family, device):
    inputs = {"input_ids": TOKENS.to(device), "attention_mask": LEFT_PADDED.to(device)}
    assert torch.equal(*(logits(build(family, attention, device), **inputs) for attention in ("eager", "tileattn")))


def test_the_docs_name_every_exception(pytestconfig):
    page = (pytestconfig.rootpath / "docs" / "serving.md").read_text()
    assert not [
        name for name in OWN_ATTENTION | OWN_TABLE | NEVER_ASK | NOT_RUN | NO_POSITIONS if f"`{name}`" not in page
    ]
