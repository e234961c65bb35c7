"""The empty batches of warm-up reach every entry of a tuned table that a real batch could."""

from types import SimpleNamespace

import pytest
import torch

import tileattn
from tileattn import runtime
from tileattn.planning.buckets import bucket_of
from tileattn.runtime import gpu
from tileattn.vllm.batch import Batch
from tileattn.vllm.variants import Variants

REQUESTS, TOKENS = 21, 2048


@pytest.mark.parametrize(("heads", "kv_heads"), [(24, 3), (16, 1)])
def test_no_batch_has_a_bucket_or_a_config_that_warm_up_missed(heads, kv_heads):
    variants = Variants(
        SimpleNamespace(
            scheduler_config=SimpleNamespace(max_num_batched_tokens=TOKENS, max_num_seqs=REQUESTS),
            model_config=SimpleNamespace(attention_chunk_size=None),
            speculative_config=SimpleNamespace(num_speculative_tokens=3, max_num_new_slots_for_drafting=0),
        ),
        paged=True,
    )
    cache = tileattn.PagedKV.allocate(64, 16, kv_heads, 128, dtype=torch.bfloat16, device="meta")

    def batch(requests, longest):
        shapes = (requests + 1,), (requests,), (requests, 256)
        indices = (torch.empty(shape, dtype=torch.int32, device="meta") for shape in shapes)
        return Batch(min(requests * longest, TOKENS), longest, *indices, causal=True)

    def choices(batches):
        with gpu.assume(gpu.ARCHITECTURES[90]), runtime.record() as launches:
            for each in batches:
                q = cache.k.new_empty(each.num_actual_tokens, heads, 128)
                tileattn.paged_attention(q, cache, each.block_table, each.seq_lens, **variants.queries(each))
        return {(bucket_of(each.choice.kernel, each.choice.problem), each.choice.config) for each in launches}

    served = choices(batch(n, longest) for n in range(1, REQUESTS + 1) for longest in (1, 2, 4, 5, 17, 100, TOKENS))
    assert served == choices(variants.empty_batches(batch(1, 1)))
