"""Decode with a vLLM cache without copying it. It is (blocks, kv_heads, block_size, 2 * dim), K beside V.

This is for code of your own. To serve with vLLM, pass it attention_backend="TILEATTN", as in docs/vllm.md.
"""

import torch

import tileattn
import tileattn_ref


def view_vllm(kv_cache, k_scale=None, v_scale=None):
    """Wrap `kv_cache` without copying it. vLLM stores an FP8 cache as uint8, with one scale for K and one for V."""
    if kv_cache.dtype == torch.uint8:
        kv_cache = kv_cache.view(torch.float8_e4m3fn)
    k, v = kv_cache.transpose(1, 2).chunk(2, dim=-1)
    return tileattn.PagedKV(k, v, k_scale=k_scale, v_scale=v_scale)


def main():
    blocks, block_size, heads, kv_heads, dim = 8, 16, 8, 2, 64
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        kv_cache = torch.randn(blocks, kv_heads, block_size, 2 * dim).to(torch.float8_e4m3fn).view(torch.uint8)
        scales = {"k_scale": torch.tensor([0.5]), "v_scale": torch.tensor([2.0])}
        block_table = torch.tensor([[5, 2, 7], [1, 4, 0]], dtype=torch.int32)
        seq_lens = torch.tensor([40, 17], dtype=torch.int32)  # the new token included
        q, k, v = (torch.randn(2, 1, count, dim, dtype=torch.float16) for count in (heads, kv_heads, kv_heads))

    cache = view_vllm(kv_cache, **scales)
    out = tileattn.decode_step(q, k, v, cache, block_table, seq_lens)

    # The second sequence's 17th token is the first of block 4, and it went into vLLM's own tensor.
    written = kv_cache[4, :, 0, :dim].view(torch.float8_e4m3fn).half() * 0.5
    torch.testing.assert_close(written, k[1, 0], rtol=2**-4, atol=2**-10)
    expected = tileattn_ref.paged_attention(q.float(), cache.k, cache.v, block_table, seq_lens, **scales)
    torch.testing.assert_close(out.float(), expected, rtol=0, atol=5e-3)
    print("vLLM's cache: the step matches the reference")


if __name__ == "__main__":
    main()
