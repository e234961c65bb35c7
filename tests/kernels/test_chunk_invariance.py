"""With `batch_invariant` and one split, a query's bits do not depend on how its sequence is divided into calls."""

import pytest
import torch

import tileattn
import tileattn_ref
from support.judge import assert_same_bits

TOKENS = 300
CASES = {
    "bf16": (torch.bfloat16, torch.bfloat16, {}),
    "window_int8": (torch.bfloat16, torch.int8, {"window": (150, 0)}),
    "fp16_int8": (torch.float16, torch.int8, {"softcap": 20.0}),
}


@pytest.mark.slow
@pytest.mark.compiled
@pytest.mark.parametrize(("dtype", "kv_dtype", "options"), CASES.values(), ids=CASES)
def test_any_chunks_give_the_same_bits(device, dtype, kv_dtype, options):
    with torch.device(device):
        q, k, v = (torch.randn(TOKENS, heads, 64, dtype=dtype) for heads in (2, 1, 1))
        v *= torch.rand(TOKENS, 1, 1).mul(12).exp2().to(dtype) / 64  # token scales that differ widely
        cache = tileattn.PagedKV.allocate(19, 16, 1, 64, dtype=kv_dtype, device=device)
        tileattn.append_kv(cache, k, v, torch.arange(TOKENS))
        table = torch.arange(19)[None]
    options = options | {"batch_invariant": True, "num_splits": 1}

    def in_chunks(*ends):
        starts = torch.tensor([0, *ends], device=device)
        tables = table.repeat(len(ends), 1)
        return tileattn.paged_attention(q, cache, tables, starts[1:].clone(), cu_seqlens_q=starts, **options)

    whole = in_chunks(TOKENS)
    assert_same_bits({"out": in_chunks(1, 37, 200, 203, 299, TOKENS)}, {"out": whole})
    length = torch.tensor([TOKENS], device=device)
    last = tileattn.paged_attention(q[None, -1:], cache, table, length, **options)
    assert_same_bits({"out": last[0]}, {"out": whole[-1:]})

    del options["batch_invariant"], options["num_splits"]
    options |= {"k_scale": cache.k_scale, "v_scale": cache.v_scale}
    exact = tileattn_ref.paged_attention(q[None].double(), cache.k, cache.v, table, length, **options)[0]
    assert (whole - exact).norm() < 2 * torch.finfo(dtype).eps * exact.norm()
