"""The operator behind attention and varlen_attention."""

import torch
from torch import Tensor

from tileattn import runtime
from tileattn.launch import contents
from tileattn.launch.arguments import rows
from tileattn.launch.call import KV, Call, Options, Packing, Plan
from tileattn.launch.forward import forward


def results(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:-1], dtype=torch.float32)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing,
    options: Options,
    config: list[int] | None,
    backward_config: list[int] | None,  # autograd takes it from here
) -> tuple[Tensor, Tensor]:
    if contents.wanted(q):
        contents.check_offsets("cu_seqlens_q", packing.cu_seqlens_q, len(q))
        contents.check_offsets("cu_seqlens_k", packing.cu_seqlens_k, len(k))
    out, lse = results(q)
    call = Call(q, out, lse, KV(rows(k), rows(v)), None, packing, options)
    runtime.run(forward(call, Plan(config)), q.device)
    return out, lse
