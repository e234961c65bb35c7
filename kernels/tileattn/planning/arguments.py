"""A call's tensors in the form that device code takes: pointers with strides."""

from typing import Any

import torch
from torch import Tensor

from tileattn.device.common.coordinates import ScoreView
from tileattn.device.common.dropout import Dropout
from tileattn.device.common.mods import Mod
from tileattn.device.common.rotations import RopeTables
from tileattn.device.common.scores import ABSENT, Scoring
from tileattn.device.common.sequences import IndexTensors
from tileattn.device.common.views import KVViews, QueryViews, View
from tileattn.mods import Mods, unpack
from tileattn.operands import KV, Operands
from tileattn.problem import KVLayout, Problem

MAX_RATE = 1 - 2**-24  # the largest fp32 below 1


class Arguments:
    """The kernel arguments that all the launches of a call share."""

    def __init__(self, problem: Problem, operands: Operands) -> None:
        self.operands, self.device = operands, operands.q.device
        self.queries = QueryViews(*(view(x, problem.packed) for x in (operands.q, operands.out, operands.lse)))
        self.kv = kv_views(operands.kv, problem.kv)

        window = problem.left_window or 0, problem.right_window or 0
        per_head = per_head_view(operands.options.alibi_slopes), per_head_view(operands.options.sinks)
        masking = operands.masking
        self.scoring = Scoring(problem.scale, problem.softcap, *window, *per_head)._replace(
            bias=score_view(masking.bias),
            mask=score_view(masking.mask),
            tree=tree_view(operands.tree_mask),
            dropout=dropout_view(masking.dropout, masking.seed),
            **mod_views(operands.mods, masking.summary, problem.paged),
        )

        cu_q, cu_k = (None if cu is None else cu.contiguous() for cu in operands.lengths[:2])
        if operands.table is None:
            self.index, table_stride = IndexTensors(cu_q, cu_k, None, None), 0
        else:
            table, seq_lens = unit_stride(operands.table), operands.paging and operands.paging.seq_lens.contiguous()
            self.index = IndexTensors(cu_q, None, seq_lens, table, left_padding=cu_k)
            table_stride = table.stride(0)
        self.sizes = problem.batch, problem.q_size, problem.k_size, table_stride  # as sequences.SIZES names them
        self.new_tokens: tuple[Any, Any] = None, None  # of a decode step, with their rotary tables


def unit_stride(x: Tensor) -> Tensor:
    """Copy a tensor whose last stride is not 1. The kernels take any other strides."""
    return x if x.stride(-1) == 1 else x.contiguous()


def view(x: Tensor | None, packed: bool = False) -> Any:
    """Return the View of a tensor whose axes start (batch, token, head), or if packed (token, head)."""
    if x is None:
        return None
    strides = x.stride()
    return View(x, 0, strides[0], strides[1]) if packed else View(x, strides[0], strides[1], strides[2])


def per_head_view(x: Tensor | None) -> Any:
    """Return the View of a tensor of shape (heads,) or (batch, heads)."""
    return None if x is None else View(x, x.stride(0) if x.ndim == 2 else 0, 0, x.stride(-1))


def score_view(x: Tensor | None) -> Any:
    """Return the ScoreView of a tensor that broadcasts to (batch, heads, q_len, k_len)."""
    if x is None:
        return None
    strides: Any = [stride if size != 1 and stride else None for size, stride in zip(x.shape, x.stride(), strict=True)]
    batch, head, query, key = strides
    return ScoreView(x.view(torch.uint8) if x.dtype == torch.bool else x, batch or 0, head, query, key, x.shape[3])


def tree_view(tree: Tensor | None) -> Any:
    """Return the ScoreView of a `tree_mask`, whose queries lie along q's token axis."""
    if tree is None:
        return None
    *batch, tokens, drafts = tree.stride()
    return ScoreView(tree.view(torch.uint8), batch[0] if batch else 0, ABSENT, tokens, drafts, tree.shape[-1])


def dropout_view(rate: float, seed: Tensor | None) -> Any:
    return None if seed is None else Dropout(seed, min(float(rate), MAX_RATE), 1 / (1 - rate) if rate < 1 else 0.0)


def mod_views(mods: Mods, summary: Tensor | None, paged: bool) -> dict[str, Any]:
    """Map each role, which is a field of Scoring, to its Mod."""
    views = {role: Mod(*mod, paged=1 if paged else None) for role, mod in unpack(mods).items()}
    if summary is not None and "tile_mod" in views:  # it must give the mask that was summarised
        per_batch, per_head = (1 if size > 1 else None for size in summary.shape[:2])
        views["tile_mod"] = views["tile_mod"]._replace(per_batch=per_batch, per_head=per_head)
    return views


def rope_tables(cos: Tensor, sin: Tensor, positions: Tensor | None) -> RopeTables:
    rows = view(None if positions is None else positions[..., None])
    return RopeTables(View(cos, 0, *cos.stride()), View(sin, 0, *sin.stride()), rows, len(cos))


def kv_views(kv: KV, layout: KVLayout) -> KVViews:
    k, v = kv.k_cache.view(layout.k_format.kernel_dtype), kv.values.view(layout.v_format.kernel_dtype)
    k_scale = _scale_view(kv.k_token_scales, kv.k_fixed_scale)
    scales = k_scale, k_scale if layout.latent else _scale_view(kv.v_token_scales, kv.v_fixed_scale)
    offset: Any = None if kv.k_offset is None else View(kv.k_offset.contiguous(), 0, 0, layout.qk_dim)
    pages = len(k) if layout.page_size else 0
    return KVViews(view(k, k.ndim == 3), view(v, v.ndim == 3), *scales, offset, pages, layout.page_size)


def _scale_view(token_scales: Tensor | None, fixed: Tensor | None) -> Any:
    return view(token_scales) if fixed is None else View(fixed, 0, 0, fixed.stride(0) if fixed.numel() > 1 else 0)
