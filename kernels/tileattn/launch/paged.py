"""The launches of append_kv, paged_attention and decode_step. None runs until every check has passed."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileattn.device.append import Tokens, append_kernel
from tileattn.device.keys import Keys
from tileattn.device.rotations import Rotary
from tileattn.device.sequences import Index
from tileattn.device.views import View
from tileattn.gpu import gpu_of
from tileattn.launch import contents
from tileattn.launch.arguments import alignment, cdiv, power_of_two, rows, spec, view
from tileattn.launch.call import KV, Call, Options, Packing, Paging, Plan, keys_of
from tileattn.launch.forward import forward
from tileattn.launch.overflow import check_range
from tileattn.launch.replay import scratch
from tileattn.runtime import Launch

APPEND_HEADS = 8  # of one program


class Turn(NamedTuple):
    """A Rope, or Nones."""

    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    positions: Tensor | None


def append_kv(kv: KV, k: Tensor, v: Tensor, slots: Tensor) -> list[Launch]:
    if contents.wanted(k):
        contents.check_slots(slots, kv)
        check_range(kv, k, v, slots >= 0, turned=False)
    keys, facts = keys_of(kv, gpu_of(k.device), paged=True)
    new = Tokens(view(rows(k), True), view(rows(v), True), slots.contiguous(), view(None), view(None))
    index, sizes = Index(None, None, None, None), (1, len(k), 0, 0)
    return [_append(new, keys, index, sizes, facts | {"group": 1}, Turn(None, None, False, None))]


def paged_attention(
    q: Tensor, out: Tensor, lse: Tensor | None, kv: KV, paging: Paging, packing: Packing, options: Options, plan: Plan
) -> list[Launch]:
    if contents.wanted(q):
        contents.check_reads(q, kv, paging, packing.cu_seqlens_q, options.left)
    return forward(Call(q, out, lse, kv, paging, packing, options), plan)


def decode_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    turn: Turn,
    out: Tensor,
    lse: Tensor | None,
    kv: KV,
    paging: Paging,
    packing: Packing,
    options: Options,
    plan: Plan,
) -> list[Launch]:
    if contents.wanted(q):
        contents.check_reads(q, kv, paging, None, options.left)
        contents.check_step(q.shape[1], kv, paging, turn.cos, turn.positions)
        real = torch.arange(q.shape[1], 0, -1, device=q.device) <= paging.seq_lens[:, None]
        check_range(kv, k, v, real, turned=turn.cos is not None)
    turned = None if turn.cos is None else scratch(q.shape, q.dtype, q.device)
    call = Call(q if turned is None else turned, out, lse, kv, paging, packing, options)
    new = Tokens(view(rows(k)), view(rows(v)), None, view(None if turned is None else rows(q)), view(turned))
    return [_append(new, call.keys, call.index, call.sizes, call.facts, turn), *forward(call, plan)]


def _append(new: Tokens, keys: Keys, index: Index, sizes: tuple[int, ...], facts: dict[str, Any], turn: Turn) -> Launch:
    block_m = min(power_of_two(facts["kv_heads"]), APPEND_HEADS)
    views, blocks = [new.k, new.v, keys.k, keys.v], 2 * cdiv(facts["kv_heads"], block_m)
    rope, pairs = None, 0
    if turn.cos is not None and turn.sin is not None:
        cos, sin = (View(x, 0, *x.stride()) for x in (turn.cos, turn.sin))
        positions: Any = None if turn.positions is None else View(turn.positions, *turn.positions.stride(), 0)  # type: ignore[call-arg]
        rope, pairs = Rotary(cos, sin, positions, len(turn.cos)), turn.cos.shape[1]
        views.append(new.q)
        blocks += cdiv(facts["kv_heads"] * facts["group"], block_m)
    S = spec(**facts | {"align": alignment(*views)}, block_m=block_m, block_n=1)
    constants = {
        "pairs": pairs,
        "interleaved": turn.interleaved,
        "S": S,
        "num_warps": min(cdiv(block_m * S.block_d, 256), 4),  # 16 bytes a thread
        "enable_fp_fusion": False,  # a fused multiply-add would round otherwise than the reference
    }
    return Launch(append_kernel, sizes[0] * sizes[1] * blocks, (new, keys, rope, index, *sizes), constants)
