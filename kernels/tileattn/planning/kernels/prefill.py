"""The plain forward kernel for many queries. It takes any problem."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tileattn.config import PrefillConfig
from tileattn.device.triton.prefill import prefill_kernel
from tileattn.planning.arguments import Arguments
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
from tileattn.planning.kernels.summaries import with_tile_lists
from tileattn.planning.sizes import expected_keys, expected_rows, grid_size, l2_section
from tileattn.planning.tma import tile_descriptors
from tileattn.planning.wide import wide_tile
from tileattn.problem import Problem
from tileattn.runtime import Launch
from tileattn.runtime.gpu import Gpu

# By padded head dim, (block_m, block_n, num_warps, num_stages). A page lookup takes stages of its own, and unpacking
# 8 bits takes registers.
DEFAULTS = {
    ("hopper", "dense"): {64: (128, 64, 8, 3), 128: (128, 64, 8, 3), 192: (128, 64, 8, 3), 256: (128, 64, 8, 2)},
    ("hopper", "paged"): {64: (128, 64, 8, 5), 128: (128, 128, 8, 5), 192: (128, 64, 8, 5), 256: (128, 64, 8, 3)},
    ("hopper", "8-bit"): {64: (128, 64, 8, 5), 128: (128, 64, 8, 5), 256: (64, 32, 8, 5)},
    ("ampere", "dense"): {64: (128, 64, 4, 3), 128: (128, 64, 8, 3), 192: (128, 64, 8, 3), 256: (64, 32, 4, 3)},
    ("ampere", "paged"): {64: (128, 64, 4, 5), 128: (128, 64, 8, 5), 192: (128, 64, 8, 5), 256: (64, 32, 8, 5)},
    ("ampere", "8-bit"): {64: (128, 32, 8, 5), 128: (128, 32, 8, 5), 256: (64, 32, 8, 5)},
    ("small", "dense"): {64: (128, 64, 4, 3), 128: (128, 32, 8, 3), 192: (128, 32, 8, 3), 256: (32, 32, 4, 3)},
    ("small", "paged"): {64: (128, 64, 4, 5), 128: (128, 32, 8, 5), 192: (128, 32, 8, 5), 256: (32, 32, 4, 5)},
    ("small", "8-bit"): {64: (128, 32, 8, 5), 128: (128, 32, 8, 5), 256: (32, 32, 4, 5)},
    ("sm_100", "dense"): {64: (128, 64, 4, 3), 128: (128, 128, 8, 3), 256: (128, 64, 8, 2)},
    ("sm_100", "paged"): {64: (128, 64, 4, 5), 128: (128, 64, 8, 5), 256: (128, 32, 8, 5)},
    ("sm_100", "8-bit"): {64: (128, 64, 8, 5), 128: (128, 64, 8, 5), 256: (128, 64, 8, 5)},
    ("sm_120", "dense"): {64: (128, 64, 4, 3), 128: (128, 64, 8, 3), 192: (128, 32, 8, 3), 256: (32, 32, 4, 3)},
    ("sm_120", "paged"): {64: (128, 64, 4, 5), 128: (128, 64, 8, 5), 192: (128, 32, 8, 5), 256: (32, 32, 4, 5)},
    ("sm_120", "8-bit"): {64: (128, 64, 4, 5), 128: (128, 64, 8, 5), 256: (32, 32, 4, 5)},
}
FP32_DEFAULTS = {64: (64, 32, 8, 2), 128: (32, 32, 8, 2), 256: (16, 16, 4, 2)}


class Prefill(Kernel[PrefillConfig]):
    work, config_type = "prefill", PrefillConfig

    def defaults(self, problem: Problem, gpu: Gpu) -> list[PrefillConfig]:
        if padded_dim(problem) == 512:
            return with_fallbacks(_wide_default(problem, gpu))
        storage = "8-bit" if problem.kv.quantised else "paged" if problem.paged else "dense"
        row = FP32_DEFAULTS if problem.fp32 else DEFAULTS[family(problem, gpu), storage]
        block_m, block_n, warps, stages = default_in(row, problem)
        # A batch-invariant call's tiles must not follow the batch.
        if block_m > 64 and not problem.batch_invariant and expected_rows(problem, 64, 128) == 64:
            block_m, warps = 64, 4
        if family(problem, gpu) == "hopper" and problem.kv.k_format != problem.kv.v_format:
            block_n = 32  # with 64 keys, two ways of unpacking spill
        block_n = width_that_fits(problem, gpu, block_m, block_n, stages)
        config = PrefillConfig(block_m=block_m, block_n=block_n, num_warps=warps, num_stages=stages)
        # Elsewhere a second tile of scores spills, costs a resident program, or gains nothing in the cycle model.
        ahead = (family(problem, gpu), storage, padded_dim(problem)) == ("hopper", "dense", 128)
        return with_fallbacks(dataclasses.replace(config, tma=uses_tma(gpu), scores_ahead=ahead))

    def tuning_grid(self, problem: Problem, gpu: Gpu) -> dict[str, Sequence[Any]]:
        tiles: dict[str, Sequence[int]] = {"block_m": (64, 128, 256), "block_n": (32, 64, 128), "num_warps": (4, 8)}
        if padded_dim(problem) == 512:
            tiles |= {"block_m": (32, 64), "block_n": (16, 32, 64)}
        order = {"scores_ahead": (False, True)} if family(problem, gpu) == "hopper" and not problem.paged else {}
        return {**tiles, **pipeline_grid(problem, gpu), **order}

    def launches(self, choice: Choice[PrefillConfig], args: Arguments) -> list[Launch]:
        problem, kv = choice.problem, args.operands.kv
        spec = dataclasses.replace(choice.spec, scores_ahead=choice.config.scores_ahead and not problem.paged)
        tma = tile_descriptors(choice, spec, kv.k_cache, kv.values)
        programs = grid_size(problem, problem.q_size * problem.group, choice.config.block_m)
        section = 1 if problem.packed else l2_section(problem, choice.gpu, expected_keys(problem))
        scoring, lists = with_tile_lists(problem, spec, args)
        values = args.queries, args.kv, *tma, scoring, args.index, *args.sizes, section, problem.max_decode_q_len
        return [*lists, choice.launch(prefill_kernel, programs, values, spec=spec)]


def _wide_default(problem: Problem, gpu: Gpu) -> PrefillConfig:
    tile = wide_tile(problem, gpu, 64)
    return PrefillConfig(**tile.settings(problem), tma=family(problem, gpu) == "hopper")
