"""On a cache of fixed size, `generate` compiles its decode step to one graph, which reads nothing on the host."""

import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code

from support.hf import assert_same, assert_same_generation, generate, logits, transformers, with_cache
from tileattn.hf import PagedCache

pytestmark = pytest.mark.slow
CACHES = {
    "static": lambda model: {"cache_implementation": "static"},
    "paged": lambda model: {"cache": PagedCache(model.config, page_size=4, max_cache_len=16)},
}


@pytest.fixture
def graphs():
    torch._dynamo.reset()
    return []


def compiling(graphs=None, **settings):
    """Return the argument that makes `generate` compile on any device. `graphs` receives what Dynamo traces."""

    def record(graph, inputs):
        graphs.append(graph)
        return graph.forward

    settings = settings if graphs is None else {"backend": record, "mode": None} | settings
    config = transformers.CompileConfig(**{"fullgraph": True} | settings)
    config._compile_all_devices = True
    return {"compile_config": config}


def assert_one_graph_that_waits_for_nothing(graphs):
    (graph,) = graphs
    assert "tileattn.paged_attention" in graph.code
    assert not re.findall(r"\.(?:item|tolist|cpu|nonzero)\(|_local_scalar_dense", graph.code)


@pytest.mark.parametrize(
    ("family", "cache"),
    [
        ("llama", "static"),
        ("t5", "static"),
        ("llama", "paged"),
        ("gemma4_text", "paged"),
        ("bart", "paged"),
        ("deepseek_v3", "paged"),
    ],
)
def test_every_decode_step_runs_one_graph(pair, batch, graphs, family, cache):
    eager, ours = pair(family)
    actual = generate(ours, tokens=4, **batch, **CACHES[cache](ours), **compiling(graphs))
    assert_same_generation(actual, generate(eager, tokens=4, **batch))
    assert_one_graph_that_waits_for_nothing(graphs)


def test_a_step_writes_only_to_tensors_whose_addresses_are_marked_as_fixed(pair, batch, graphs):
    """Otherwise torch.compile would use no CUDA graph."""
    ours = pair("llama", num_hidden_layers=1)[1]
    generate(ours, PagedCache(ours.config, "int8", v_dtype="int4", max_cache_len=16), **batch, **compiling(graphs))
    assert_one_graph_that_waits_for_nothing(graphs)
    inputs = [node for node in graphs[0].graph.find_nodes(op="placeholder") if "store" in node.name]
    assert len(inputs) == 7  # K, V, their scales, the K offset, the block table and the lengths
    assert all(node.meta["tensor_dict"]["_dynamo_static_input_type"] for node in inputs)


@pytest.mark.long
def test_a_static_window_takes_no_more_graphs_than_with_eager_attention(pair, batch, graphs):
    """transformers counts that layer's tokens in a Python integer, which Dynamo first takes for a constant."""
    runs, counts = [], []
    for model in pair("gemma2", sliding_window=10):
        torch._dynamo.reset()
        runs.append(generate(model, tokens=6, **batch, **CACHES["static"](model), **compiling(graphs)))
        counts.append(len(graphs) - sum(counts))
    assert_same_generation(*runs)
    assert counts[1] <= counts[0]


@pytest.mark.parametrize("kind", [transformers.StaticCache, PagedCache], ids=["static", "paged"])
def test_a_step_that_builds_its_own_mask_serves_the_next_prompt_too(pair, batch, graphs, kind):
    eager, ours = pair("llama")
    tokens, cache = batch["input_ids"][:1], kind(ours.config, max_cache_len=8)
    step = torch.compile(ours, **compiling(graphs)["compile_config"].to_dict())
    for prompt in 5, 4:
        cache.reset()
        logits(ours, cache, input_ids=tokens[:, :prompt])
        with torch.no_grad():
            actual = [step(tokens[:, [i]], **with_cache(ours, cache)).logits for i in (prompt, prompt + 1)]
        assert_same(torch.cat(actual, 1), logits(eager, input_ids=tokens)[:, prompt : prompt + 2])
    assert_one_graph_that_waits_for_nothing(graphs)


@pytest.mark.long
def test_inductor_writes_8_bit_pages_in_place(pair, batch, graphs):
    ours = pair("llama", num_hidden_layers=1)[1]
    caches = [PagedCache(ours.config, torch.int8, max_cache_len=16) for _ in range(2)]
    actual, (code,) = run_and_get_code(generate, ours, caches[0], **batch, **compiling())
    assert_same_generation(actual, generate(ours, caches[1], **batch, disable_compile=True))
    assert "tileattn.append_kv" in code and not re.findall(r"empty_strided\w*\(.*torch\.int8", code)


@pytest.mark.long
@pytest.mark.parametrize("cache", CACHES)
def test_a_prompt_in_compiled_chunks(pair, batch, graphs, cache):
    eager, ours = pair("llama", num_hidden_layers=1)
    settings = CACHES[cache](ours) | compiling(graphs, fullgraph=False)
    assert_same_generation(generate(ours, **batch, **settings, prefill_chunk_size=4), generate(eager, **batch))


@pytest.mark.parametrize("kind", [transformers.StaticCache, PagedCache], ids=["static", "paged"])
def test_the_mask_of_a_step_is_built_without_reading_the_device(pair, batch, kind):
    """`generate` builds it outside the graph. A tensor on the meta device has no values to read."""
    ours = pair("gemma2")[1]
    cache = kind(ours.config, max_cache_len=12)
    logits(ours, cache, **batch)
    embeds, padding = torch.empty(2, 1, 0, device="meta"), torch.ones(2, 8, device="meta")
    masks = transformers.masking_utils.create_masks_for_generate(ours.config, embeds, padding, cache)
    assert [type(mask) for mask in masks.values()] == [torch.Tensor] * 2


@pytest.mark.cuda
@pytest.mark.parametrize("cache", CACHES)
def test_generate_captures_cuda_graphs_by_itself(pair, batch, graphs, cache):
    eager, ours = pair("llama")
    counters = torch._dynamo.utils.counters
    counters.clear()
    actual = generate(ours, tokens=8, **batch, **CACHES[cache](ours))
    assert_same_generation(actual, generate(eager, tokens=8, **batch))
    assert counters["stats"]["unique_graphs"] == 1 and not counters["inductor"]["cudagraph_skips"]
