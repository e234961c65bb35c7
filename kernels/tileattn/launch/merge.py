"""The operator behind merge_states."""

import torch
from torch import Tensor

from tileattn import runtime
from tileattn.device.merge import States, merge_kernel
from tileattn.device.views import View
from tileattn.launch.arguments import alignment, cdiv, power_of_two, rows, spec
from tileattn.runtime import Launch

TILE_ELEMENTS = 2048


def results(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    return outs.new_empty(outs.shape[1:]), lses.new_empty(lses.shape[1:], dtype=torch.float32)


def merge_states(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = results(outs, lses)
    count, length, dim = len(outs), lse.numel(), out.shape[-1]
    outs, lses = rows(outs.reshape(count, length, dim)), lses.reshape(count, length)
    states = States(View(outs, outs.stride(0), outs.stride(1), 0), View(lses, lses.stride(0), lses.stride(1), 0))
    result = States(View(out, 0, dim, 0), View(lse, 0, 1, 0))
    tile = {"block_d": power_of_two(dim), "block_m": TILE_ELEMENTS // power_of_two(dim), "block_n": 1}
    S = spec(kv_heads=1, group=1, dim=dim, align=alignment(states.outs, result.outs), **tile)
    constants = {"S": S, "enable_fp_fusion": True}
    runtime.run([Launch(merge_kernel, cdiv(length, S.block_m), (states, result, count, length), constants)], out.device)
    return out, lse
