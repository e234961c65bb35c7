"""A typed description of one attention call, with no tensors in it. Kernels, configs and grids are chosen from it."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from tileattn.config import SPLITS, Config, check_setting, unpack
from tileattn.formats import FORMATS, CacheFormat, dim_of
from tileattn.mods import unpack as unpack_mods
from tileattn.operands import KV, Operands, Options
from tileattn.runtime import executor_for
from tileattn.runtime.gpu import INTERPRETER, WIDEST_LOAD, gpu_of
from tileattn.runtime.hints import Hint

MAX_TOKENS = 2**30  # of one sequence: a position plus a window then fits 32 bits
MAX_SCALE = 2.0**127  # the kernels multiply it by log2(e)
MAX_TMA_STRIDE = 2**40  # bytes
MAX_FLOAT = torch.finfo(torch.float32).max
# Past these, the factors on either side of the tanh would leave fp32's range.
MIN_SOFTCAP = 2.0**-40  # every weight is already the same
MAX_SOFTCAP = 2.0**64  # changes no score below 2**52


@dataclass(frozen=True, kw_only=True)
class KVLayout:
    """How K and V are stored."""

    k_format: CacheFormat
    v_format: CacheFormat
    kv_heads: int
    qk_dim: int
    v_dim: int
    page_size: int  # 0 for dense tensors
    k_token_scales: bool
    v_token_scales: bool
    rotate: bool
    has_k_offset: bool
    fits_tma: bool  # whether TMA can describe both, given that their rows are aligned
    left_padded: bool = False  # whether a paged sequence's keys may start after position 0
    latent: bool = False  # whether V is the first `v_dim` channels of K

    @property
    def quantised(self) -> bool:
        """Whether K or V is."""
        return self.k_format.quantised or self.v_format.quantised


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Give a new option a default that means "off". Tuned tables then apply only to the calls that leave it off."""

    backward: bool
    dtype: torch.dtype  # of q
    kv: KVLayout
    group: int  # query heads per KV head
    align: int  # every row of q, k, v and the output has an address that is a multiple of this many bytes
    queries_fit_tma: bool = True  # in a backward pass, whether TMA can describe q and the output's gradient
    interpreted: bool  # whether Triton's interpreter will run the kernels

    batch: int
    packed: bool  # whether the sequences lie end to end on the token axis
    q_size: int  # the length of q's token axis
    k_size: int  # that of k's, or the tokens that a row of the block table can hold, or top_k
    max_seqlen_q: Hint
    max_seqlen_k: Hint
    early_queries: bool  # whether queries before position 0 attend; otherwise they are padding

    scale: float
    causal: bool = False
    left_window: int | None = None  # None is unbounded
    right_window: int | None = None  # None if it is unbounded or the call is causal
    softcap: float = 0.0
    has_alibi: bool = False
    has_sinks: bool = False
    trains_sinks: bool = False
    has_mask: bool = False  # a tensor or a TileMask
    has_tile_mod: bool = False  # whether that TileMask was made from a mod
    bias_dtype: torch.dtype | None = None
    trains_bias: bool = False
    has_dropout: bool = False
    has_mask_mod: bool = False
    has_score_mod: bool = False
    has_tree: bool = False  # which takes the place of `causal` and of the right window
    sparse: bool = False  # whether each sequence is one token, whose keys are a list of slots
    appends: bool = False  # whether new tokens are stored in the cache first
    more_keys: bool = False  # whether a backward pass's output and LSE may cover keys that it is not given

    config: Config | None = None  # the caller's
    num_splits: int = 0
    batch_invariant: bool = False
    deterministic: bool = True

    # Planning may divide a ragged batch in two: the sequences of up to `max_decode_q_len` queries, and the longer ones.
    part: Literal["all", "short", "long"] = "all"
    max_decode_q_len: int = 0

    @property
    def paged(self) -> bool:
        return self.kv.page_size > 0

    @property
    def fp32(self) -> bool:
        return self.dtype == torch.float32

    @property
    def has_bias(self) -> bool:
        return self.bias_dtype is not None

    @property
    def chunk_invariant(self) -> bool:
        """Whether a query's bits must not depend even on the other queries of its own sequence."""
        return self.batch_invariant and self.num_splits == 1

    @property
    def streams(self) -> int:
        """The number of (sequence, KV head) pairs. Each is one stream of keys."""
        return self.batch * self.kv.kv_heads


def describe(operands: Operands) -> Problem:
    """Raise ValueError for a number that is out of range. Under torch.compile its value is not known before now."""
    q, out, _, kv, lengths, options, tuning, paging, step, gradients, masking, packed_mods, tree_mask, *_ = operands
    _check_ranges(options)
    mods = unpack_mods(packed_mods)
    if gradients and "score_mod" in mods and "score_mod_grad" not in mods:
        raise ValueError("a backward pass through a score_mod needs its derivative, as score_mod_grad")
    check_setting("num_splits", tuning.num_splits, SPLITS)
    table = operands.table
    layout = layout_of(kv, table is not None, left_padded=paging is not None and lengths.cu_seqlens_k is not None)
    k_size = kv.k_cache.shape[-3] if table is None else table.shape[1] * (layout.page_size if paging else 1)
    # A window as wide as the longest sequence hides nothing, and its end fits 32 bits.
    left, right = (None if side < 0 else min(side, MAX_TOKENS - 1) for side in (options.left, options.right))
    causal, right = (options.causal or right == 0, right) if tree_mask is None else (False, None)
    return Problem(
        backward=gradients is not None,
        dtype=q.dtype,
        kv=layout,
        group=q.shape[-2] // layout.kv_heads,
        align=alignment(q, out, kv.k_cache, kv.values, *[gradients.d_out] if gradients else []),
        queries_fit_tma=gradients is None or (fits_tma(q) and fits_tma(gradients.d_out)),
        interpreted=executor_for(q.device).name == "interpreter" or gpu_of(q.device) == INTERPRETER,
        batch=len(q) if lengths.cu_seqlens_q is None else len(lengths.cu_seqlens_q) - 1,
        packed=q.ndim == 3,
        q_size=q.shape[-3],
        k_size=k_size if table is None else min(k_size, MAX_TOKENS),
        max_seqlen_q=lengths.max_seqlen_q,
        max_seqlen_k=lengths.max_seqlen_k,
        early_queries=kv.early_queries or operands.slots is not None,
        scale=layout.qk_dim**-0.5 if options.scale is None else float(options.scale),
        causal=causal,
        left_window=left,
        right_window=None if causal else right,
        softcap=max(float(options.softcap), MIN_SOFTCAP) if 0 < options.softcap < MAX_SOFTCAP else 0.0,
        has_alibi=options.alibi_slopes is not None,
        has_sinks=options.sinks is not None,
        trains_sinks=gradients is not None and gradients.d_sinks is not None,
        has_mask=masking.summary is not None,
        has_tile_mod="tile_mod" in mods,
        bias_dtype=None if masking.bias is None else masking.bias.dtype,
        trains_bias=gradients is not None and gradients.d_bias is not None,
        has_dropout=masking.seed is not None,
        has_mask_mod="mask_mod" in mods,
        has_score_mod="score_mod" in mods,
        has_tree=tree_mask is not None,
        sparse=operands.slots is not None,
        appends=step is not None,
        more_keys=operands.more_keys,
        config=unpack(tuning.backward_config if gradients else tuning.config),
        num_splits=tuning.num_splits,
        batch_invariant=tuning.batch_invariant,
        deterministic=tuning.deterministic,
    )


def layout_of(kv: KV, paged: bool, left_padded: bool = False) -> KVLayout:
    k, v, latent = kv.k_cache, kv.values, kv.v_cache is None
    return KVLayout(
        k_format=FORMATS[k.dtype],
        v_format=FORMATS[v.dtype],
        kv_heads=k.shape[-2],
        qk_dim=dim_of(k),
        v_dim=kv.v_dim,
        page_size=k.shape[1] if paged else 0,
        k_token_scales=kv.k_token_scales is not None,
        v_token_scales=(kv.k_token_scales if latent else kv.v_token_scales) is not None,
        rotate=kv.rotate,
        has_k_offset=kv.k_offset is not None,
        fits_tma=fits_tma(k) and fits_tma(v),
        left_padded=left_padded,
        latent=latent,
    )


def alignment(*tensors: Tensor) -> int:
    """Return the alignment of every row, in bytes. Triton itself notices only strides that are multiples of 16."""
    align = WIDEST_LOAD
    for x in tensors:
        align = math.gcd(align, x.data_ptr(), math.gcd(*x.stride()[:-1]) * x.itemsize)
    return align


def fits_tma(x: Tensor) -> bool:
    strides = [stride for size, stride in zip(x.shape[:-1], x.stride()[:-1], strict=True) if size > 1]
    return x.numel() > 0 and all(0 < stride * x.itemsize < MAX_TMA_STRIDE for stride in strides)


def _check_ranges(options: Options) -> None:
    for name, side in ("left", options.left), ("right", options.right):
        if side < -1:
            raise ValueError(f"window's {name} must be at least -1, got {side}")
    if options.scale is not None and not abs(options.scale) <= MAX_SCALE:
        rule = "at most 2**127 in size" if abs(options.scale) <= MAX_FLOAT else "finite"
        raise ValueError(f"scale must be {rule}, got {options.scale}")
    if not 0 <= options.softcap <= MAX_FLOAT:
        raise ValueError(f"softcap must be finite and not negative, got {options.softcap}")
