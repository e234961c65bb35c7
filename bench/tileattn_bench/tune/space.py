"""Which configs to try, in what order, and which of them cannot fit."""

import dataclasses
from typing import Any

from triton import next_power_of_2

from tileattn.config import Config
from tileattn.gpu import Gpu
from tileattn.occupancy import MOST_REGISTERS, TENSOR_MEMORY_COLUMNS, WARP_SIZE
from tileattn_bench.workload import KV_DTYPES, Case

GRIDS = {
    "prefill": "block_m=64,128,256,block_n=32,64,128,num_warps=4,8",
    "backward": "block_m=32,64,128,block_n=16,32,64,dq_block_n=32,64,128,num_warps=4,8",
    "decode": "block_n=32,64,128,256,num_warps=2,4,8,programs_per_sm=1,2,3,4",
}
TENSOR_MEMORY_ROWS = 128


def default_grid(case: Case, gpu: Gpu) -> str:
    """As `--config` takes it. The page lookup takes every other stage, and TMA needs sm_90 and no pages."""
    if case.paged:
        return GRIDS[case.kernel] + ",num_stages=3,5,7"
    return GRIDS[case.kernel] + ",num_stages=2,3,4" + ",tma=true,false" * (gpu.arch >= 90)


def candidates(current: Config, grid: list[dict[str, Any]]) -> list[Config]:
    """The current config, which is the one to beat, then the nearest to it, so that a short budget is well spent."""

    def distance(config: Config) -> float:
        pairs = zip(dataclasses.astuple(config), dataclasses.astuple(current), strict=True)
        return sum(1 + abs(new - old) / max(new, old) for new, old in pairs if new != old)

    return sorted(dict.fromkeys([current, *(dataclasses.replace(current, **each) for each in grid)]), key=distance)


def least_shared_bytes(case: Case, config: Config) -> int:
    """The ring of streamed tiles alone."""
    buffers = (config.num_stages - 1) // (2 if case.paged else 1)
    return buffers * 2 * config.block_n * case.dim * KV_DTYPES[case.cache_dtype].itemsize


def why_it_cannot_fit(case: Case, config: Config, gpu: Gpu) -> str | None:
    """From lower bounds, without compiling. What passes may still turn out too large."""
    if least_shared_bytes(case, config) > gpu.shared_bytes:
        return "its tiles exceed shared memory"
    accumulators = 2 if case.kernel == "backward" else 1
    floats = config.block_m * (accumulators * next_power_of_2(case.dim) + config.block_n)
    room = config.num_warps * WARP_SIZE * MOST_REGISTERS
    if gpu.arch // 10 == 10:
        room += TENSOR_MEMORY_ROWS * TENSOR_MEMORY_COLUMNS
    return "its accumulators exceed the registers" if floats > room else None
