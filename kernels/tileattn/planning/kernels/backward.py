"""The plain backward kernels. They take any problem."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tileattn.config import BackwardConfig
from tileattn.device.common.gradients import GradientViews, RowStats
from tileattn.device.triton.backward import dkdv_kernel, dq_kernel
from tileattn.planning.arguments import Arguments, view
from tileattn.planning.defaults import (
    default_in,
    family,
    padded_dim,
    pipeline_grid,
    uses_tma,
    width_that_fits,
    with_fallbacks,
)
from tileattn.planning.kernel import Choice, Kernel
from tileattn.planning.kernels.bias_gradient import bias_gradient
from tileattn.planning.kernels.summaries import with_tile_lists
from tileattn.planning.sizes import cdiv, grid_size, l2_section, spec_of, uses_wgmma
from tileattn.planning.tma import tile_descriptors
from tileattn.problem import Problem
from tileattn.runtime import Launch
from tileattn.runtime.gpu import Gpu
from tileattn.runtime.occupancy import register_limit
from tileattn.runtime.scratch import scratch

# By padded head dim, (block_m, block_n, dq_block_n, num_warps, num_stages). dq has one accumulator, dk and dv have two.
# fmt: off
DEFAULTS = {
    "hopper": {64: (128, 64, 64, 8, 3), 128: (128, 32, 64, 8, 3), 192: (64, 16, 32, 4, 3), 256: (64, 16, 32, 8, 3),
               512: (32, 16, 16, 8, 2)},
    "ampere": {64: (128, 32, 64, 8, 3), 128: (128, 32, 32, 8, 3), 192: (128, 16, 32, 8, 3), 256: (64, 32, 32, 8, 3),
               512: (32, 16, 16, 8, 2)},
    "small": {64: (128, 32, 64, 8, 3), 128: (64, 32, 32, 4, 3), 192: (64, 16, 16, 4, 3), 256: (32, 16, 16, 4, 3),
              512: (16, 16, 16, 4, 2)},
    "sm_100": {64: (128, 64, 128, 8, 3), 128: (128, 64, 128, 8, 2), 256: (64, 32, 64, 8, 2), 512: (32, 16, 16, 8, 2)},
    "sm_120": {64: (128, 32, 32, 8, 3), 128: (64, 32, 32, 4, 3), 192: (64, 16, 16, 4, 3), 256: (32, 16, 16, 4, 3),
               512: (16, 16, 16, 4, 2)},
    "fp32": {64: (32, 32, 32, 8, 2), 128: (32, 16, 16, 8, 1), 256: (16, 16, 16, 8, 1), 512: (16, 16, 16, 8, 1)},
}
# fmt: on


class Backward(Kernel[BackwardConfig]):
    work, config_type = "backward", BackwardConfig

    def defaults(self, problem: Problem, gpu: Gpu) -> list[BackwardConfig]:
        block_m, block_n, dq_block_n, warps, stages = default_in(DEFAULTS[family(problem, gpu)], problem)
        block_n, dq_block_n = (width_that_fits(problem, gpu, block_m, width, stages) for width in (block_n, dq_block_n))
        tiles = {"block_m": block_m, "block_n": block_n, "dq_block_n": dq_block_n}
        tma = uses_tma(gpu) and padded_dim(problem) < 512  # there the addresses of its swizzle would spill
        return with_fallbacks(BackwardConfig(**tiles, num_warps=warps, num_stages=stages, tma=tma))

    def tuning_grid(self, problem: Problem, gpu: Gpu) -> dict[str, Sequence[Any]]:
        tiles = {"block_m": (32, 64, 128), "block_n": (16, 32, 64), "dq_block_n": (32, 64, 128)}
        return {**tiles, "num_warps": (4, 8), **pipeline_grid(problem, gpu)}

    def launches(self, choice: Choice[BackwardConfig], args: Arguments) -> list[Launch]:
        problem, gpu, config, operands = choice.problem, choice.gpu, choice.config, args.operands
        assert operands.gradients is not None
        stats = _row_stats(operands.q)
        large = scratch([(problem.batch + 1) * problem.kv.kv_heads], torch.int32, args.device, zeroed=True)
        views = [view(x, problem.packed) for x in (*operands.gradients[:-1], stats)]
        grads = GradientViews._make([*views, stats.stride(-1), large, None])
        q_rows = problem.q_size * problem.group

        def launch(
            function: Any, held: int, streamed: tuple[Tensor, Tensor], length: int, block_n: int, **constants: Any
        ) -> list[Launch]:
            """A program holds a tile of the `held` rows, and two tensors of `length` rows stream past it."""
            spec = spec_of(problem, gpu, config.block_m, block_n)
            tma, section = tile_descriptors(choice, spec, *streamed), l2_section(problem, gpu, length)
            scoring, lists = with_tile_lists(problem, spec, args, holds_keys=function is dkdv_kernel)
            values = args.queries, args.kv, *tma, grads, scoring, args.index, *args.sizes, section
            # Left to itself, ptxas halves dq's registers once recompute_stats would spill, and the inner loop spills.
            constants |= {"spec": spec, "maxnreg": register_limit(config.num_warps)}
            return [*lists, choice.launch(function, grid_size(problem, held, config.block_m), values, **constants)]

        wgmma = uses_wgmma(problem, gpu, config.block_m)
        keys, queries = (operands.kv.k_cache, operands.kv.values), (operands.q, operands.gradients.d_out)
        return [
            *launch(dq_kernel, q_rows, keys, problem.k_size, config.dq_block_n),
            *launch(dkdv_kernel, problem.k_size, queries, q_rows, config.block_n, wgmma=wgmma),
            *bias_gradient(choice, args, grads),
        ]


def _row_stats(q: Tensor) -> Tensor:
    """Return (..., tokens, heads, fields) for RowStats, with a head's tokens adjacent and aligned for wide loads."""
    *batch, tokens, heads, _ = q.shape
    stats = scratch([*batch, heads, len(RowStats._fields), 16 * cdiv(tokens, 16)], torch.float32, q.device)
    return stats[..., :tokens].movedim(-1, -3)
