"""Peers from other packages, which are measured if they are installed. Each reads the same paged cache as we do."""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from tileattn_bench.workload import Call, Case, Workload

FLASHINFER_WORKSPACE_BYTES = 128 * 2**20
VLLM_SEGMENTS, VLLM_FULL_GRID = 16, 128  # as its Triton backend sets them
USUAL_DIM = 256
USUAL = f"one dim of at most {USUAL_DIM} for q, k and v"
ONE_FORMAT = "one dim for q, k and v, and one format of 8 bits or more"
FLASH_MLA_DIMS, FLASH_MLA_PAGE = (576, 512), 64


class PeerUnsupported(ValueError):
    """The peer has no way to run this case."""


def require(condition: bool, what: str) -> None:
    if not condition:
        raise PeerUnsupported(f"needs {what}")


def is_usual(case: Case) -> bool:
    return not case.v_dim and case.dim <= USUAL_DIM


def flash_attn_2(work: Workload) -> Call:
    require(not work.case.paged or work.case.page_size % 256 == 0, "pages of a multiple of 256 tokens")
    require(is_usual(work.case), USUAL)
    return _flash_attn(work, import_module("flash_attn"), "block_table")


def flash_attn_3(work: Workload) -> Call:
    require(work.case.dim <= USUAL_DIM, f"a dim of at most {USUAL_DIM}")
    return _flash_attn(work, import_module("flash_attn_interface"), "page_table")


def _flash_attn(work: Workload, module: Any, table_keyword: str) -> Call:
    case = work.case
    options = {"causal": case.causal, "window_size": case.reach, "softcap": case.softcap}
    if not case.paged:
        return work.bind(functools.partial(module.flash_attn_func, **options), work.q, work.k, work.v)
    paging = {"cache_seqlens": work.seq_lens, table_keyword: work.block_table}
    return functools.partial(module.flash_attn_with_kvcache, work.q, work.cache.k, work.cache.v, **paging, **options)


def flashinfer(work: Workload) -> Call:
    case, cache = work.case, work.cache
    require(case.queries == 1, "one query token")
    require(_one_format(case), ONE_FORMAT)
    require(not case.quantised or _fp8_by_tensor(case), "16 bits, or FP8 with --scales tensor")
    pages = -(-work.seq_lens // case.page_size)
    used = torch.arange(work.block_table.shape[1], device=work.device) < pages[:, None]
    # "NHD" only names the axes. FlashInfer reads the strides from the tensors.
    wrapper = import_module("flashinfer").BatchDecodeWithPagedKVCacheWrapper(
        _workspace(work.device), "NHD", use_tensor_cores=case.heads > case.kv_heads
    )
    wrapper.plan(
        torch.nn.functional.pad(pages.cumsum(0), (1, 0)).int(), work.block_table[used],
        (work.seq_lens - 1) % case.page_size + 1, case.heads, case.kv_heads, case.dim, case.page_size,
        window_left=case.reach[0], logits_soft_cap=case.softcap,
        q_data_type=work.q.dtype, kv_data_type=cache.dtype,
    )  # fmt: skip
    scales = {name: getattr(cache, name).item() for name in ("k_scale", "v_scale") if case.quantised}
    q = work.q[:, 0]
    return lambda: wrapper.run(q, (cache.k, cache.v), **scales)[:, None]


def flash_mla(work: Workload) -> Call:
    """Its 8-bit cache has a layout of its own, and so cannot be ours."""
    case, cache, module = work.case, work.cache, import_module("flash_mla")
    require(case.dims == FLASH_MLA_DIMS and cache.dtype.itemsize == 2, "dim 576 with v_dim 512, in 16 bits")
    require(not case.window and not case.softcap, "no window and no softcap")
    scale = case.options["scale"]
    if case.top_k:
        require(hasattr(module, "flash_mla_sparse_fwd"), "a release with sparse attention")
        return work.bind_sparse(
            lambda q, kv, slots: module.flash_mla_sparse_fwd(q, kv, slots[:, None], scale)[0], cache.k.flatten(0, 1)
        )
    require(case.page_size == FLASH_MLA_PAGE, f"pages of {FLASH_MLA_PAGE} tokens")
    schedule = module.get_mla_metadata(work.seq_lens, case.queries * case.heads, 1)
    arguments = work.q, cache.k, work.block_table, work.seq_lens, cache.v_dim, *schedule
    return lambda: module.flash_mla_with_kvcache(*arguments, softmax_scale=scale, causal=case.causal)[0]


def _one_format(case: Case) -> bool:
    return not case.v_dim and not case.v_dtype and case.cache_dtype != "int4"


def _fp8_by_tensor(case: Case) -> bool:
    return case.scales == "tensor" and case.cache_dtype != "int8"


@functools.cache
def _workspace(device: torch.device) -> Tensor:
    return torch.zeros(FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8, device=device)


def vllm(work: Workload) -> Call:
    case, cache = work.case, work.cache
    require(_one_format(case), ONE_FORMAT)
    token_scales = case.has_token_scales(case.formats[0])
    require(not case.quantised or token_scales or _fp8_by_tensor(case), "per-token scales, or per-tensor FP8")
    module = import_module("vllm.v1.attention.ops.triton_unified_attention")
    keywords: dict[str, Any] = dict.fromkeys(("q_descale", "k_descale", "v_descale"))
    if token_scales:
        mode = module.KVQuantMode["INT8_PER_TOKEN_HEAD" if case.cache_dtype == "int8" else "FP8_PER_TOKEN_HEAD"]
        keywords |= {"kv_quant_mode": mode, "k_scale_cache": cache.k_scale, "v_scale_cache": cache.v_scale}
    elif case.quantised:
        mode = module.KVQuantMode.FP8_PER_TENSOR
        keywords |= {"kv_quant_mode": mode, "k_descale": cache.k_scale, "v_descale": cache.v_scale}
    q, out = work.q.flatten(0, 1), torch.empty_like(work.q)
    if case.kernel == "decode":  # Given this scratch, vLLM splits the keys of a small batch.
        scratch = functools.partial(torch.empty, len(q), case.heads, VLLM_SEGMENTS, device=work.device)
        keywords |= {
            "seq_threshold_3D": VLLM_FULL_GRID // case.kv_heads,
            "num_par_softmax_segments": VLLM_SEGMENTS,
            "softmax_segm_output": scratch(1 << (case.dim - 1).bit_length()),
            "softmax_segm_max": scratch(),
            "softmax_segm_expsum": scratch(),
        }
    attend: Callable[[], None] = functools.partial(
        module.unified_attention, q=q, k=cache.k, v=cache.v, out=out.flatten(0, 1),
        cu_seqlens_q=torch.arange(case.batch + 1, dtype=torch.int32, device=work.device) * case.queries,
        max_seqlen_q=case.queries, seqused_k=work.seq_lens, max_seqlen_k=case.seq, block_table=work.block_table,
        softmax_scale=case.dim**-0.5, causal=case.causal, window_size=case.reach, softcap=case.softcap,
        **keywords,
    )  # fmt: skip

    def call() -> Tensor:
        attend()
        return out

    return call
