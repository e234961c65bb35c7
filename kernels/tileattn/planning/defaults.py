"""What the plain kernels' default configs have in common. They are large tiles that do not spill. None was timed."""

import dataclasses
from collections.abc import Mapping
from typing import TypeVar

from tileattn.planning.kernel import C
from tileattn.planning.sizes import power_of_two
from tileattn.problem import Problem
from tileattn.runtime.gpu import KIB, Gpu

T = TypeVar("T")
SPARE_BYTES = 8 * KIB  # of shared memory, for barriers, row statistics and changes of layout


def family(problem: Problem, gpu: Gpu) -> str:
    """Return which row of a table of defaults applies."""
    if problem.fp32:  # true fp32 products do not use the tensor cores
        return "fp32"
    by_generation = {9: "hopper", 10: "sm_100", 12: "sm_120"}
    return by_generation.get(gpu.arch // 10, "small" if gpu.shared_bytes < 128 * KIB else "ampere")


def uses_tma(gpu: Gpu) -> bool:
    """For sm_120, Triton 3.6's TMA loads compile to function calls, with stores to the stack in the inner loop."""
    return gpu.arch // 10 != 12


def padded_dim(problem: Problem) -> int:
    """Return which column applies: 64, 128, 256 or 512. A latent key's last channels do not count."""
    return min(power_of_two(max(problem.kv.qk_dim, problem.kv.v_dim, 64)), 512)


def default_in(row: Mapping[int, T], problem: Problem) -> T:
    """Return a table's entry for the head dims. Column 192 is for a q·k dim of 136 to 192, with a v dim up to 128."""
    if 192 in row and 128 < problem.kv.qk_dim <= 192 and problem.kv.v_dim <= 128:
        return row[192]
    return row[padded_dim(problem)]


def bytes_per_score(problem: Problem) -> int:
    """Return what a step loads for each score. Triton buffers it in shared memory, as it does K and V."""
    return (problem.bias_dtype.itemsize if problem.bias_dtype else 0) + (problem.has_mask and not problem.has_tile_mod)


def width_that_fits(problem: Problem, gpu: Gpu, block_m: int, block_n: int, stages: int) -> int:
    """Halve a dense call's `block_n` until there is room for the tiles of its mask and bias too."""
    if not (per_score := bytes_per_score(problem)):
        return block_n
    row, buffers = padded_dim(problem) * problem.dtype.itemsize, max(stages - 1, 1)
    held = block_m * row * (2 if problem.backward else 1)
    tile_buffers = stages if family(problem, gpu) in ("hopper", "sm_100") else buffers  # their products read in place
    per_column = tile_buffers * 2 * row + buffers * block_m * per_score
    while block_n > 16 and held + block_n * per_column + SPARE_BYTES > gpu.shared_bytes:
        block_n //= 2
    return block_n


def with_fallbacks(config: C) -> list[C]:
    """Add smaller configs, for a card or a mix of options that the first does not fit."""
    widths = {name: max(size // 2, 16) for name, size in vars(config).items() if name.endswith("block_n")}
    narrower = dataclasses.replace(config, **widths)
    smallest = {"block_m": 16, "block_n": 16, "num_stages": 1}
    return list(dict.fromkeys([config, narrower, type(config)(**smallest)]))


def pipeline_grid(problem: Problem, gpu: Gpu) -> dict[str, tuple[int, ...]]:
    """Return the stages and loads to tune. A page lookup takes every other stage, and TMA needs sm_90 and no pages."""
    if problem.paged:
        return {"num_stages": (3, 5, 7)}
    return {"num_stages": (2, 3, 4), "tma": (True, False)} if gpu.arch >= 90 else {"num_stages": (2, 3, 4)}
