"""The peers: the implementations that ours is compared with. Each binds a workload to a call, like `Workload.ours`."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import tileattn_ref
from tileattn_bench.bench import optional_peers
from tileattn_bench.bench.optional_peers import USUAL, is_usual, require
from tileattn_bench.bench.user_peer import bind_function
from tileattn_bench.user_function import load_function
from tileattn_bench.workload import Call, Case, Workload

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # on (batch, heads, seq, dim)


def naive(work: Workload) -> Call:
    require(work.case.lengths == "even", "even lengths")
    options = work.dense_options()

    def attend(*qkv: Tensor) -> Tensor:
        return tileattn_ref.attention(*(x.transpose(1, 2) for x in qkv), **options).transpose(1, 2)

    return _bind(work, attend)


def sdpa(work: Workload, backend: SDPBackend | None = None) -> Call:
    return _bind(work, _sdpa(work, backend))


def unfused(work: Workload) -> Call:
    """Dequantise the whole cache, then attend."""
    attend, cache = _sdpa(work, None), work.cache
    k_scale, v_scale = (
        None if scale is None else _contiguous(work, scale.expand(cache.k.shape[:3])[..., None]).to(work.q.dtype)
        for scale in (cache.k_scale, cache.v_scale)
    )

    def restored(x: Tensor, scale: Tensor | None) -> Tensor:
        return x if scale is None else tileattn_ref.dequantize(x, None, scale.dtype).mul_(scale)

    return _bind(work, lambda q, k, v: attend(q, restored(k, k_scale), restored(v, v_scale)), raw=True)


def flex(work: Workload) -> Call:
    require(work.case.lengths != "skewed", "every sequence padded to the longest")
    return _bind(work, _flex(work.case, work.device))


def _sdpa(work: Workload, backend: SDPBackend | None) -> Attend:
    case = work.case
    require(case.lengths == "even", "even lengths")
    require(not case.window and not case.softcap, "no window and no softcap")
    require(backend != SDPBackend.FLASH_ATTENTION or is_usual(case), USUAL)
    mask: dict[str, Any] = {"is_causal": case.causal and case.queries == case.seq}
    if work.pattern:
        require(backend != SDPBackend.FLASH_ATTENTION, "no mask and no bias")
        (whole,) = work.pattern.written_out().values()
        mask = {"attn_mask": whole.tril(case.seq - case.queries) if case.causal else whole[None]}
    elif case.causal and 1 < case.queries < case.seq:
        from torch.nn.attention.bias import causal_lower_right  # slow to import

        mask = {"attn_mask": causal_lower_right(case.queries, case.seq)}

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with contextlib.nullcontext() if backend is None else sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v, enable_gqa=case.heads != case.kv_heads, **mask)

    return attend


@functools.lru_cache(maxsize=1)  # All copies of a case's inputs share one compilation and one mask.
def _flex(case: Case, device: torch.device) -> Attend:
    from torch._functorch import config
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    lengths, even = torch.tensor(case.seq_lens, device=device), case.lengths == "even"
    seq, queries, causal, window, softcap = case.seq, case.queries, case.causal, case.window, case.softcap
    pattern = case.pattern_on(device)
    hides = pattern if pattern and not pattern.has_bias else None
    adds = pattern if pattern and pattern.has_bias else None

    def visible(b: Tensor, h: Tensor, query: Tensor, key: Tensor) -> Tensor:
        length = seq if even else lengths[b]
        position = query + length - queries
        if window:
            return (key <= position) & (key > position - window)
        seen = key <= position if causal else key < length
        return seen & hides.sees(query, key) if hides else seen

    def modified(score: Tensor, b: Tensor, h: Tensor, query: Tensor, key: Tensor) -> Tensor:
        score = softcap * torch.tanh(score / softcap) if softcap else score
        return score + adds.bias(h, query, key) if adds else score

    masked = hides or window or not even or (causal and queries > 1)
    mask = create_block_mask(visible, None if even else case.batch, None, queries, seq, device) if masked else None
    config.donated_buffer = False  # a backward pass is replayed, so it must not overwrite what forward saved
    torch.compiler.reset()  # Otherwise the ninth shape would exceed the limit on recompilations.
    compiled: Any = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    return functools.partial(
        compiled, score_mod=modified if softcap or adds else None, block_mask=mask, enable_gqa=True
    )


def _bind(work: Workload, attend: Attend, *, raw: bool = False) -> Call:
    """Bind `attend` to views of the dense inputs, or to a contiguous copy of the paged cache."""
    case = work.case
    require(not (case.step or case.rotate) and (raw or not case.quantised), "a 16-bit cache, no rotation and no append")
    require(not case.top_k, "no top_k")
    kv = [_contiguous(work, x).transpose(1, 2) for x in (work.cache.k, work.cache.v)] if case.paged else []
    return work.bind(
        lambda *qkv: attend(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2), work.q, *kv or (work.k, work.v)
    )


def _contiguous(work: Workload, pages: Tensor) -> Tensor:
    """Gather `pages` into (batch, kv_heads, seq, dim), with short sequences padded."""
    return pages[work.block_table.long()].flatten(1, 2)[:, : work.case.seq].transpose(1, 2).contiguous()


def _plain(case: Case) -> bool:
    """A latent cache is left to FlashMLA, since the others would read it twice, or copy it for every head."""
    return not (case.step or case.rotate or case.latent or case.top_k)


def _latent(case: Case) -> bool:
    return case.latent and not (case.step or case.pattern or case.quantised)


def _unquantised(case: Case) -> bool:
    return _plain(case) and not case.quantised


def _paged(case: Case) -> bool:
    return _plain(case) and case.paged and not case.pattern


def _no_pattern(case: Case) -> bool:
    return _unquantised(case) and not case.pattern


class Peer(NamedTuple):
    bind: Callable[[Workload], Call]
    suits: Callable[[Case], bool] = _unquantised  # whether this peer gets a row for the case
    module: str = "torch"
    compiles: bool = False  # whether it compiles so slowly that it runs after everything else


PEERS = {
    "naive": Peer(naive),
    "sdpa": Peer(sdpa),  # whichever backend torch picks
    "sdpa-flash": Peer(functools.partial(sdpa, backend=SDPBackend.FLASH_ATTENTION)),
    "sdpa-cudnn": Peer(functools.partial(sdpa, backend=SDPBackend.CUDNN_ATTENTION)),
    "flex": Peer(flex, compiles=True),
    "unfused": Peer(unfused, lambda case: _plain(case) and case.quantised),
    "flash-attn-2": Peer(optional_peers.flash_attn_2, _no_pattern, "flash_attn"),
    "flash-attn-3": Peer(optional_peers.flash_attn_3, _no_pattern, "flash_attn_interface"),
    "flashinfer": Peer(optional_peers.flashinfer, _paged, "flashinfer", True),
    "vllm": Peer(optional_peers.vllm, _paged, "vllm", True),
    "flash-mla": Peer(optional_peers.flash_mla, _latent, "flash_mla"),
}


def peer_named(name: str) -> Peer:
    """Return one of PEERS, or the user's function that `name` gives as MODULE:FUNCTION."""
    return PEERS.get(name) or Peer(functools.partial(bind_function, load_function(name)), lambda case: not case.step)
