"""Decode over one long context whose tokens are dealt out among ranks. Only outputs and LSEs cross between them.

The scale, softcap, sinks (on one rank) and every cache format hold across shards. A window and ALiBi do not: they
need a key's position in the whole context, and a rank knows only its place in the shard.
"""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import tileattn
import tileattn_ref
from tileattn_ref.tolerance import QUANTISATION_BOUND, relative_error

RANKS, PROMPT, STEPS = 2, 200, 2
HEADS, KV_HEADS, DIM, PAGE_SIZE, SOFTCAP = 8, 2, 64, 16, 30.0


def gather(x):
    """Every rank's x, stacked."""
    sent = x.contiguous() if dist.get_backend() == "nccl" else x.cpu().contiguous()
    parts = [torch.empty_like(sent) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, sent)
    return torch.stack(parts).to(x.device)


def sharded_step(q, k, v, position, pool, sinks):
    """Every rank holds the same q, k and v. One of them stores the token, and all of them attend."""
    rank, (cache,) = dist.get_rank(), pool.caches
    options = {"softcap": SOFTCAP, "sinks": sinks if rank == 0 else None, "return_lse": True}
    if position % dist.get_world_size() == rank:
        pool.grow({0: 1})
        out, lse = tileattn.decode_step(q, k, v, cache, pool.block_table, pool.seq_lens, **options)
    else:
        out, lse = tileattn.paged_attention(q, cache, pool.block_table, pool.seq_lens, **options)
    return tileattn.merge_states(gather(out), gather(lse))


def worker(rank, meeting_file):
    cards = torch.cuda.device_count()
    device = torch.device("cuda", rank % cards) if cards else torch.device("cpu")
    if cards:
        torch.cuda.set_device(device)
    backend = "nccl" if cards >= RANKS else "gloo"  # NCCL needs a card for each rank
    dist.init_process_group(backend, init_method=meeting_file, rank=rank, world_size=RANKS)

    torch.manual_seed(0)  # stands for a model that every rank runs alike
    length = PROMPT + STEPS
    q, k, v = (torch.randn(1, length, heads, DIM).to(device, torch.float16) for heads in (HEADS, KV_HEADS, KV_HEADS))
    sinks = torch.linspace(3, 6, HEADS, device=device)

    own_k, own_v = k[0, rank:PROMPT:RANKS], v[0, rank:PROMPT:RANKS]
    form = {"dtype": torch.int8, "rotate": True, "k_offset": own_k.float().mean(0)}  # each rank may have its own
    cache = tileattn.PagedKV.allocate(length // RANKS // PAGE_SIZE + 1, PAGE_SIZE, KV_HEADS, DIM, device=device, **form)
    pool = tileattn.PagePool([cache], max_seqs=1, max_seq_len=length)
    tileattn.append_kv(cache, own_k, own_v, pool.grow({0: len(own_k)}))

    for position in range(PROMPT, length):
        new, seen = slice(position, position + 1), slice(position + 1)
        out, lse = sharded_step(q[:, new], k[:, new], v[:, new], position, pool, sinks)
        whole = q[:, new].float(), k[:, seen].float(), v[:, seen].float()
        expected, expected_lse = tileattn_ref.attention(*whole, softcap=SOFTCAP, sinks=sinks, return_lse=True)
        error = relative_error(out, expected)
        assert error < QUANTISATION_BOUND[torch.int8] and (lse - expected_lse).abs().max() < 0.01
        if rank == 0:
            print(f"position {position} on {RANKS} {backend} ranks: {error:.2%} from unsharded, unquantised attention")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(worker, (Path(folder, "meeting").as_uri(),), nprocs=RANKS)
