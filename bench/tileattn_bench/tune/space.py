"""Which configs to try, in what order, and which of them cannot fit."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from triton import next_power_of_2

from tileattn.config import Config
from tileattn.planning.buckets import Bucket, bucket_of
from tileattn.planning.kernel import PLAIN
from tileattn.planning.nearest import TunedConfigs
from tileattn.planning.registry import kernel_of
from tileattn.planning.select import choices
from tileattn.runtime.gpu import Gpu
from tileattn.runtime.occupancy import MAX_REGISTERS, TENSOR_MEMORY_COLUMNS, WARP_SIZE
from tileattn_bench.inspect.selection import library_choice
from tileattn_bench.tune.trial import Trial
from tileattn_bench.workload import Case, Override
from tileattn_bench.workload.configs import combinations

TENSOR_MEMORY_ROWS = 128


class Space(NamedTuple):
    case: Case
    configs: list[Config]  # all for one kernel, and its current config first
    rivals: list[Config]  # the config that the library runs now, if that is another kernel's


def spaces(cases: list[Case], overrides: list[Override], gpu: Gpu, tuned: TunedConfigs) -> dict[Bucket, Space]:
    """Return what to try for each bucket, on its first case. `tuned` has the entries that a winner must beat."""
    found: dict[Bucket, Space] = {}
    variant, given = overrides[0].variant, [each.settings for each in overrides if each.settings]
    for case in cases:
        choice = library_choice(case, gpu, variant)
        problem = choice.problem
        # With no variant named, an old entry for one kernel must not keep a better kernel from being tried.
        default = next(choices(problem, gpu, [choice.kernel] if variant else [], TunedConfigs({})))
        kernel = default.kernel
        if not (bucket := bucket_of(kernel, problem)):
            raise ValueError(f"a tuned table has no bucket for {case}")
        if bucket in found:
            print(f"skipped, since an earlier shape has its bucket: {case}", file=sys.stderr)
            continue
        current, running = (next(choices(problem, gpu, among, tuned)) for among in ([kernel], []))
        grid = given or [dataclasses.asdict(default.config), *combinations(kernel.tuning_grid(problem, gpu))]
        found[bucket] = Space(case, candidates(current.config, grid), [running.config] * (running.kernel != kernel))
    return found


def candidates(current: Config, grid: Sequence[Mapping[str, Any]]) -> list[Config]:
    """Return the current config, then the others in order of their distance from it, to spend a short budget well."""

    def distance(config: Config) -> float:
        pairs = zip(dataclasses.astuple(config), dataclasses.astuple(current), strict=True)
        return sum(1 + abs(new - old) / max(new, old) for new, old in pairs if new != old)

    return sorted(dict.fromkeys([current, *(dataclasses.replace(current, **each) for each in grid)]), key=distance)


def pruned(trials: list[Trial], case: Case, gpu: Gpu) -> list[Trial]:
    for trial in trials[1:]:  # the current config is compiled whatever the bounds say
        trial.dropped = trial.dropped or why_it_cannot_fit(case, trial.config, gpu)
    return trials


def min_shared_bytes(case: Case, config: Any) -> int:
    """Return the shared memory of the pipeline's K and V buffers alone, which is a lower bound."""
    buffers = (config.num_stages - 1) // (2 if case.paged else 1)
    return buffers * config.block_n * case.row_bytes


def why_it_cannot_fit(case: Case, config: Any, gpu: Gpu) -> str | None:
    """Return why lower bounds rule the config out, without compiling. One that passes may still be too large."""
    if kernel_of(config).variant != PLAIN:  # These bounds hold only for Triton's own pipeliner.
        return None
    if min_shared_bytes(case, config) > gpu.shared_bytes:
        return "its tiles exceed shared memory"
    dk = case.dim if case.kernel == "backward" else 0
    floats = config.block_m * (dk + next_power_of_2(case.dims[1]) + config.block_n)
    room = config.num_warps * WARP_SIZE * MAX_REGISTERS
    if gpu.arch // 10 == 10:
        room += TENSOR_MEMORY_ROWS * TENSOR_MEMORY_COLUMNS
    return "its accumulators exceed the registers" if floats > room else None
