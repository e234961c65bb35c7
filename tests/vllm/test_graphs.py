"""What CUDA graphs need. The launches of vLLM's own capture batch are recorded, and replayed on a padded batch."""

import pytest
import torch
from vllm.forward_context import set_forward_context
from vllm.v1.worker.gpu.cudagraph_utils import prepare_inputs_to_capture
from vllm.v1.worker.utils import clear_layer_kv_caches

import tileattn_ref
from support.vllm_engine import engine, layers, model_runner, tiny_model
from tileattn import runtime
from tileattn.runtime.scratch import repeater

REQUESTS = 4
# The graph's tokens and its longest query, then the (queries, keys) of the requests that replay it.
GRAPHS = {
    "decode": (4, 1, [(1, 70), (1, 3), (1, 17)]),
    "speculative": (12, 3, [(3, 70), (2, 33)]),
    "mixed": (24, None, [(1, 70), (18, 40)]),
}


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    tiny_model(folder := tmp_path_factory.mktemp("model"), "llama")
    with engine(folder) as llm:
        yield llm


@pytest.mark.parametrize(("tokens", "max_query_len", "lengths"), GRAPHS.values(), ids=GRAPHS)
@torch.inference_mode()
def test_captured_launches_serve_another_batch_with_padding(llm, tokens, max_query_len, lengths):
    runner, layer = model_runner(llm), layers(llm)[0]
    parts = runner.model_state, runner.input_buffers, runner.block_tables, runner.attn_groups, runner.kv_cache_config
    metadata, slots = prepare_inputs_to_capture(REQUESTS, tokens, *parts, True, max_query_len)
    q, k, v = torch.randn(tokens, 8, 32).split([4, 2, 2], 1)
    with set_forward_context(metadata, runner.vllm_config, slot_mapping=slots), runtime.record() as launches:
        out = layer(q, k, v).view(q.shape)

    q_lens, k_lens = torch.tensor(lengths + [(0, 0)] * (REQUESTS - len(lengths))).T
    starts, real = torch.cat([torch.zeros(1), q_lens.cumsum(0)]).int(), int(q_lens.sum())
    table = runner.block_tables.input_block_tables[0][:REQUESTS]
    table[: len(lengths)] = 1 + torch.randperm(len(lengths) * table.shape[1]).view(len(lengths), -1)
    new = [tileattn_ref.cache.slots_of(table[i], torch.arange(n - m, n), 16) for i, (m, n) in enumerate(lengths)]
    runner.block_tables.slot_mappings[0, :real] = torch.cat(new)
    runner.input_buffers.query_start_loc[: REQUESTS + 1], runner.input_buffers.seq_lens[:REQUESTS] = starts, k_lens
    layer.kv_cache.normal_()[0] = torch.nan  # the page that padding points at
    q[real:] = k[real:] = v[real:] = out[:] = torch.nan
    stores = layer.kv_cache.clone().transpose(1, 2).chunk(2, -1)
    repeater(launches)()

    tileattn_ref.append_kv(*stores, k[:real], v[:real], torch.cat(new))
    torch.testing.assert_close(layer.kv_cache.transpose(1, 2), torch.cat(stores, -1), rtol=0, atol=0, equal_nan=True)
    expected = tileattn_ref.paged_attention(q[:real], *stores, table, k_lens, cu_seqlens_q=starts)
    torch.testing.assert_close(out[:real], expected)
    assert not out[real:].any()


def test_the_view_outlives_the_final_sizing_of_the_cache_but_not_its_release(llm):
    layer = layers(llm)[1]
    view = layer.impl.view_of(layer.kv_cache, layer)
    assert view.k.data_ptr() == layer.kv_cache.data_ptr()
    assert layer.impl.view_of(layer.kv_cache[:-3], layer) is view
    assert layer.impl.view_of(layer.kv_cache.clone(), layer) is not view
    clear_layer_kv_caches([layer])
    assert layer.impl._kv_view_cache is None
