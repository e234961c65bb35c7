"""The forward kernel for few queries, which also does the whole of a decode step."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from tileattn.config import DecodeConfig
from tileattn.device.common.views import View
from tileattn.device.triton.append import APPEND_COUNTERS
from tileattn.device.triton.decode import decode_kernel
from tileattn.device.triton.merge import States
from tileattn.device.triton.shares import MIN_SPLIT
from tileattn.device.triton.splits import fan_in
from tileattn.planning.arguments import Arguments
from tileattn.planning.defaults import bytes_per_score, family, padded_dim, with_fallbacks
from tileattn.planning.division import MAX_ROWS, all_short, all_turns, max_turn_len
from tileattn.planning.kernel import Choice, Kernel
from tileattn.planning.kernels.append import step_spec
from tileattn.planning.kernels.summaries import with_tile_lists
from tileattn.planning.sizes import cdiv, channels_of, expected_rows, grid_size, power_of_two
from tileattn.planning.wide import wide_tile
from tileattn.problem import Problem
from tileattn.runtime import INTERPRETING, Launch
from tileattn.runtime.counters import counters
from tileattn.runtime.gpu import KIB, Gpu
from tileattn.runtime.occupancy import RESERVED_SHARED, register_limit
from tileattn.runtime.scratch import scratch

INVARIANT_SPLITS = 16


class Decode(Kernel[DecodeConfig]):
    work, config_type = "decode", DecodeConfig

    def why_slower(self, problem: Problem, gpu: Gpu) -> str | None:
        return why_not_decode(problem, gpu)

    def defaults(self, problem: Problem, gpu: Gpu) -> list[DecodeConfig]:
        """Two buffers of up to 32 KiB of K and V for each program, and as many programs on an SM as then fit."""
        card, dim = family(problem, gpu), padded_dim(problem)
        if dim == 512:
            return with_fallbacks(_wide_default(problem, gpu))
        # A 4-bit tile takes the registers of an 8-bit one, and so gets its shape.
        row_bytes = dim * (problem.kv.k_format.dtype.itemsize + problem.kv.v_format.dtype.itemsize)
        tallest = 16 if problem.fp32 else min(MAX_ROWS, 8192 // dim)
        block_m = _rows(problem, 16, tallest)
        has_room = card == "hopper" or (card == "sm_100" and not problem.kv.quantised)  # for 64 x 64 scores
        widest = 32 if problem.fp32 else 128 if block_m < 64 else 64 if has_room else 32
        block_n = min(max((16 if card in ("small", "sm_120") else 32) * KIB // row_bytes, 16), widest)
        warps = 4
        v = channels_of(problem.kv, problem.align, gpu)[1]
        if v.quantised and not problem.fp32 and v.block_d // v.parts <= block_m < 64:
            warps = block_m // 16  # Where V's parts are no wider than the tile is tall, Triton gives each warp 16 rows.
            block_n = 64
        if problem.sparse:  # Triton does not load a longer list of slots ahead, and gives K and V four buffers instead.
            block_n = min(block_n, 64)
        shared_bytes = 2 * block_n * (row_bytes + 8) + 2 * block_m * (dim + block_n) + 2 * KIB
        shared_bytes += 2 * block_m * block_n * bytes_per_score(problem)
        many_addresses = problem.sparse and block_n * row_bytes > 16 * KIB  # Each listed slot has its own.
        many_registers = block_m > 16 or dim == 256 or problem.fp32 or many_addresses or warps < 4
        programs = _programs_per_sm(gpu, warps, shared_bytes, many_registers)
        tiles = {"block_m": block_m, "block_n": block_n, "num_warps": warps, "num_stages": 5 if problem.paged else 3}
        return with_fallbacks(DecodeConfig(**tiles, programs_per_sm=programs))

    def tuning_grid(self, problem: Problem, gpu: Gpu) -> dict[str, Sequence[Any]]:
        if padded_dim(problem) == 512:
            warps = sorted({4, 8, _wide_default(problem, gpu).num_warps})
            return {"block_n": (16, 32, 64), "num_warps": warps, "programs_per_sm": (1, 2), "num_stages": (3, 5, 7)}
        tiles = {"block_n": (32, 64, 128, 256), "num_warps": (2, 4, 8)}
        return {**tiles, "programs_per_sm": (1, 2, 3, 4), "num_stages": (3, 5, 7)}

    def launches(self, choice: Choice[DecodeConfig], args: Arguments) -> list[Launch]:
        problem, config, gpu = choice.problem, choice.config, choice.gpu
        if not args.operands.q.numel():
            return []
        alone = problem.part == "all"
        index, taken, routing = take_sequences(problem, gpu, args)

        programs, splits = gpu.sm_count * config.programs_per_sm, fixed_splits(problem, config)
        slots, nodes, nodes_per_item = 2 * programs, programs, 0  # as shares.next_split hands them out
        items = grid_size(problem, problem.q_size * problem.group, config.block_m)
        if splits:
            programs = min(programs, items * splits)
            places = min(2 * programs, items) if splits > 1 else 0
            nodes_per_item = cdiv(2 * splits, fan_in(config.block_m, choice.spec.v.block_d))
            slots, nodes = places * splits, places * nodes_per_item
        shared = (
            partial_results(slots, choice, args.device),
            counters(APPEND_COUNTERS.value + nodes, args.device),
            taken,
        )

        appends, dependent = alone and problem.appends, gpu.arch >= 90 and not INTERPRETING
        scoring, lists = with_tile_lists(problem, choice.spec, args)
        values = args.queries, args.kv, scoring, *(args.new_tokens if appends else (None, None)), *shared
        launch = choice.launch(
            decode_kernel,
            programs,
            (*values, index, *args.sizes, *routing, splits or None, items, nodes_per_item),
            spec=dataclasses.replace(choice.spec, merging_warps=min(config.num_warps, 4)),
            append_spec=step_spec(problem, gpu, args, config.num_warps) if appends else None,
            dependent_launch=dependent,
            launch_pdl=dependent,
            maxnreg=_registers(problem, gpu, config),
        )
        return [*lists, launch]


def why_not_decode(problem: Problem, gpu: Gpu) -> str | None:
    if problem.part != "all":
        return None if problem.part == "short" else "it has already taken the short sequences of the batch"
    if (problem.paged and all_short(problem)) or all_turns(problem, gpu):
        return None
    return "it is for few queries on a paged cache, or for a context too long for the queries to fill the SMs"


def take_sequences(problem: Problem, gpu: Gpu, args: Arguments) -> tuple[Any, Any, tuple[int, ...]]:
    """Return the kernel's index tensors, `taken`, and the arguments of shares.route. Later launches skip the taken."""
    alone = problem.part == "all"
    # A ragged batch gets `taken` even with no prefill kernel to read it, which saves a compilation.
    taken = scratch((problem.batch + 1,), torch.int32, args.device) if problem.packed or not alone else None
    index = args.index._replace(taken=None)
    if alone:
        return index, taken, (problem.q_size, 0, 0)
    args.index = index._replace(taken=taken)
    sm_count = 0 if problem.batch_invariant else gpu.sm_count
    return index, taken, (problem.max_decode_q_len, max_turn_len(problem, gpu), sm_count)


def _wide_default(problem: Problem, gpu: Gpu) -> DecodeConfig:
    tile = wide_tile(problem, gpu, _rows(problem, 16, MAX_ROWS), decodes=True)
    programs = _programs_per_sm(gpu, tile.warps, tile.shared_bytes, many_registers=True)
    return DecodeConfig(**tile.settings(problem), programs_per_sm=programs)


def _programs_per_sm(gpu: Gpu, warps: int, shared_bytes: int, many_registers: bool) -> int:
    """An SM has registers for 8 warps at 255 a thread, or for 12 at 168."""
    by_registers = (8 if many_registers else 12) // warps
    return max(min(by_registers, (gpu.shared_bytes + RESERVED_SHARED) // shared_bytes), 1)


def _rows(problem: Problem, least: int, most: int) -> int:
    """A batch-invariant call's tiles must not follow the batch, so they are sized for one query."""
    if problem.batch_invariant:
        return min(max(power_of_two(problem.group), least), most)
    return expected_rows(problem, least, most)


def _registers(problem: Problem, gpu: Gpu, config: DecodeConfig) -> int:
    """Even shares end together only if all the programs of an SM are on it at once."""
    registers = max(register_limit(config.num_warps * config.programs_per_sm), 64)
    if gpu.arch == 90 and problem.kv.quantised and config.block_m == 32:
        return min(registers, 248)  # given all 255, ptxas schedules this loop more greedily and spills in it
    return registers


def fixed_splits(problem: Problem, config: DecodeConfig) -> int:
    """Return the splits of each item, or 0 to share the work evenly. Those that no length could fill are left out."""
    splits = problem.num_splits or config.num_splits or INVARIANT_SPLITS * problem.batch_invariant
    return min(splits, cdiv(cdiv(problem.k_size, config.block_n) + 1, MIN_SPLIT.value))


def partial_results(slots: int, choice: Choice[Any], device: torch.device) -> States:
    """Every stride is a multiple of 16, so that Triton compiles one kernel for all batches."""
    problem, block_m = choice.problem, choice.config.block_m
    rows, dim = min(2 * cdiv(problem.q_size * problem.group, 2), block_m), problem.kv.v_dim
    outs = View(scratch((slots, rows, dim), torch.float32, device), rows * dim, dim, 0)
    lses = View(scratch((slots, block_m, 2), torch.float32, device), 2 * block_m, 2, 0)
    return States(outs, lses, 1)
