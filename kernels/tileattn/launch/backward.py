"""The operator behind the gradients of attention and varlen_attention."""

import math

import torch
from torch import Tensor

from tileattn import runtime
from tileattn.config import BackwardConfig, Choice, unpack
from tileattn.device.backward import Gradients, RowValues, dkdv_kernel, dq_kernel
from tileattn.launch.arguments import SM_REGISTERS, alignment, cdiv, descriptors, rows, view
from tileattn.launch.call import KV, Call, Options, Packing
from tileattn.launch.choice import choose, tiled
from tileattn.runtime import Launch


def results(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return (
        q.new_empty(q.shape),
        k.new_empty(k.shape),
        v.new_empty(v.shape),
        q.new_empty(q.shape[:-1], dtype=torch.float32),
    )


def _row_values(q: Tensor) -> Tensor:
    """(..., tokens, heads, fields) for RowValues, with a head's tokens side by side and aligned for wide loads."""
    *batch, tokens, heads, _ = q.shape
    padded, fields = 16 * cdiv(tokens, 16), len(RowValues._fields)
    strides = (*[fields * heads * padded] * len(batch), 1, fields * padded, padded)
    return torch.empty_strided((*q.shape[:-1], fields), strides, dtype=torch.float32, device=q.device)


def attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
    packing: Packing,
    options: Options,
    config: list[int] | None,
    train_sinks: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """dq, dk, dv, and each row's share of its sink's gradient, which is left unwritten unless `train_sinks`."""
    call = Call(q, rows(out), lse, KV(rows(k), rows(v)), None, packing, options)
    d_out, (dq, dk, dv, d_sinks) = rows(d_out), results(q, k, v)
    saved, large = _row_values(q), q.new_zeros((call.batch + 1) * call.kv_heads, dtype=torch.int32)
    tensors = d_out, d_lse, dq, dk, dv, d_sinks if train_sinks else None, saved
    grads = Gradients._make([*(view(x, call.packed) for x in tensors), saved.stride(-1), large, None])
    call.facts["align"] = math.gcd(call.facts["align"], alignment(grads.d_out))

    def build(choice: Choice) -> list[Launch]:
        assert isinstance(choice.config, BackwardConfig)
        q_rows, longest_q = call.q_size * call.group, packing.max_seqlen_q * call.group
        wgmma = call.gpu.arch == 90 and not call.facts["fp32"] and choice.config.block_m >= 64
        # Left to itself, ptxas halves dq's registers once the recount would spill, and then the inner loop spills too.
        registers = min(SM_REGISTERS // (32 * choice.config.num_warps), 255)
        launches = []
        for kernel, held, streamed, length, block_n in (
            (dq_kernel, q_rows, call.kv[:2], packing.max_seqlen_k, choice.config.dq_block_n),
            (dkdv_kernel, call.k_size, (call.q, d_out), longest_q, choice.config.block_n),
        ):
            S = call.spec(choice.config, block_n, wgmma=wgmma)
            tma = descriptors(streamed, S, call.gpu.arch) if call.may_use_tma(choice.config) else (None, None)
            args = call.queries, call.keys, *tma, grads, call.scoring, call.index, *call.sizes, call.section(length)
            launches.append(tiled(kernel, call.tiles(held, S.block_m), args, S, choice, maxnreg=registers))
        return launches

    runtime.run(choose(call, call.bucket("backward", packing.max_seqlen_q), unpack(config), build), q.device)
    return dq, dk, dv, d_sinks
