"""What the model says of one launch: its useful work, its inner loop, and its time where that can be known."""

import math
from dataclasses import dataclass, field, replace

from tileattn.runtime.gpu import KIB, Gpu
from tileattn.runtime.occupancy import WARP_SIZE
from tileattn_bench.costs import Cost
from tileattn_bench.inspect.partitions import bytes_moved
from tileattn_bench.inspect.pipeline import tcgen05_flops
from tileattn_bench.inspect.pipes import warp_flops
from tileattn_bench.inspect.prediction import limits
from tileattn_bench.inspect.prediction.chips import KNOWN, chip_of
from tileattn_bench.inspect.prediction.code import Binary, Pieces, divide
from tileattn_bench.inspect.prediction.demand import Demand, demand_of, even_demand
from tileattn_bench.inspect.prediction.lap import Lap, run_lap
from tileattn_bench.inspect.prediction.timing import time_launch
from tileattn_bench.workload import Case

DOES_NOT_FIT = "it does not fit the card"
MEGA = 1e6


@dataclass(frozen=True)
class KernelPrediction:
    """What the model says of one launch. None of it is a measurement.

    Attributes:
        unit: Of useful work: "1,024 scores", "KiB" of K and V, or for a kernel that is not ours "MFLOP".
        useful: The whole call's useful work, in that unit.
        instructions: The warp instructions of the launch.
        per_unit: Those for each unit of useful work. If the work is not known, those of the inner loop alone.
        modelled_us: The time, or None.
        why_not: Why there is no time, as in "the model has no rules for sm_100".
        limit: One of LIMITS.
        reason: A sentence that explains the limit.
        parts_us: The time, by where it goes.
        lap: One lap of the inner loop.
    """

    unit: str
    useful: float | None = None
    instructions: float | None = None
    per_unit: float | None = None
    modelled_us: float | None = None
    why_not: str | None = None
    limit: str | None = None
    reason: str = ""
    parts_us: dict[str, float] = field(default_factory=dict)
    lap: Lap | None = None


def predict_kernel(binary: Binary, gpu: Gpu, work: Case | Cost | None) -> KernelPrediction:
    """`work` is the case of one of our launches. For another kernel it is the launch's bytes and FLOPs, if known."""
    pieces = divide(binary, has_tiles=binary.launch.choice is not None or not isinstance(work, Case))
    demand, known = _count(binary, pieces, work)
    if not binary.blocks:
        return replace(known, why_not=DOES_NOT_FIT)
    if (chip := chip_of(gpu)) is None:
        missing = f"rates for {gpu.name}" if gpu.arch in KNOWN else f"rules for sm_{gpu.arch}"
        return replace(known, why_not=f"the model has no {missing}")

    programs = min(binary.launch.programs, demand.jobs) if demand else binary.launch.programs
    resident = min(binary.blocks, max(math.ceil(programs / gpu.sm_count), 1))
    if pieces.inner:
        if (lap := run_lap(pieces.inner, resident, chip.rules)) is None:
            return replace(known, why_not="the model has no rules for the matrix instructions or barriers of its loop")
        limit = limits.of_lap(lap, resident * pieces.warps)
        known = replace(known, lap=lap, limit=limit.name, reason=limit.reason)
    if demand is None:
        unknown = "how often its loop runs" if known.lap else "how many bytes it moves"
        return replace(known, why_not=f"the model does not know {unknown}")

    cycles, outer_limit = time_launch(pieces, demand, known.lap, resident, chip)
    parts = {part: float(each / chip.clock * MEGA) for part, each in cycles.items()}
    known = replace(known, modelled_us=sum(parts.values()), parts_us=parts)
    return replace(known, limit=outer_limit.name, reason=outer_limit.reason) if outer_limit else known


def _count(binary: Binary, pieces: Pieces, work: Case | Cost | None) -> tuple[Demand | None, KernelPrediction]:
    """Return what the launch has to do, and the figures that need no knowledge of the card."""
    if isinstance(work, Case):
        demand, (unit, useful) = demand_of(binary.launch, work), _useful(work)
    else:
        lap_flops = sum(partition.warps * sum(map(warp_flops, partition.inner)) for partition in pieces.inner)
        lap_flops = lap_flops or tcgen05_flops(binary.ttgir)
        laps = _laps(pieces, lap_flops, work) if work and pieces.inner else 0
        if work is None or (pieces.inner and not laps):
            per_unit = float(pieces.instructions[0] / lap_flops * MEGA) if lap_flops else None
            return None, KernelPrediction("MFLOP", per_unit=per_unit)
        cached = 2 * work.bytes < laps * pieces.lap_bytes
        demand = even_demand(binary.launch.programs, laps, work.bytes, tile_bytes=pieces.lap_bytes, cached=cached)
        unit, useful = ("MFLOP", work.flops / MEGA) if work.flops else ("KiB", work.bytes / KIB)
    instructions = float(demand.total @ pieces.instructions)
    return demand, KernelPrediction(unit, useful, instructions, instructions / useful if useful else None)


def _laps(pieces: Pieces, lap_flops: int, work: Cost) -> float:
    """Return how often a user's loop runs, or 0 if that is not known. One with no products moves each byte once."""
    if lap_flops:
        return work.flops / lap_flops
    stored = sum(each.warps * WARP_SIZE * bytes_moved(each.inner, ("STG",)) for each in pieces.inner)
    return work.bytes / (pieces.lap_bytes + stored) if pieces.lap_bytes + stored else 0


def _useful(case: Case) -> tuple[str, float]:
    if case.kernel == "decode":
        return "KiB", case.kv_bytes / KIB
    return "1,024 scores", case.heads * case.cost.flops / case.per_token.pair_flops(case.kernel == "backward") / 1024
