"""The warp-specialised backward kernel for sm_90, with the passes before and after it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from tileattn.config import SPLITS, Config, setting
from tileattn.device.common.gradients import GradientViews, RowStats
from tileattn.device.hopper.backward import hopper_backward_kernel
from tileattn.device.hopper.backward_epilogue import KeyGradients
from tileattn.device.hopper.backward_passes import prepare_backward_kernel, round_dq_kernel
from tileattn.operands import Gradients
from tileattn.planning.arguments import Arguments, view
from tileattn.planning.defaults import padded_dim
from tileattn.planning.head_splits import divide_work, divisors
from tileattn.planning.hopper import MIN_BLOCK_D, swizzled_spec, why_not_hopper, works_per_score
from tileattn.planning.kernel import Choice, Kernel
from tileattn.planning.kernels.bias_gradient import bias_gradient
from tileattn.planning.kernels.summaries import with_tile_lists
from tileattn.planning.sizes import cdiv, grid_size, spec_of
from tileattn.planning.tma import ragged_descriptor, swizzled_descriptor
from tileattn.problem import MAX_TOKENS, Problem
from tileattn.runtime import Launch
from tileattn.runtime.gpu import Gpu
from tileattn.runtime.scratch import scratch

LAUNCH_REGISTERS = 168  # The 8 consumer warps then grow to 240, as the other 4 shrink to 24.
PREPARE_TILE = 64, 32  # rows, and keys in a step when it recomputes their statistics
ROUND_BLOCK = 512  # groups of 8 channels


@dataclass(frozen=True, kw_only=True)
class HopperBackwardConfig(Config):
    """The tiles of the warp-specialised backward kernel for sm_90.

    Attributes:
        block_m: Keys that a program holds, 64 for each of its two warpgroups.
        block_n: Queries that stream past them in one step. 128 needs head dims of at most 64.
        num_stages: Buffers for q, and as many for the output's gradient.
        head_splits: If not 0, the query heads of a KV head are split among this many programs, or among the next
            smaller number that divides them. 0 chooses by the problem's size.
    """

    block_m: int = setting(128, (128,))
    block_n: int = setting(64, (64, 128))
    num_stages: int = setting(2, range(1, 5))
    head_splits: int = setting(0, SPLITS)


class HopperBackward(Kernel[HopperBackwardConfig]):
    work, variant, config_type = "backward", "hopper", HopperBackwardConfig

    def why_unable(self, problem: Problem, gpu: Gpu) -> str | None:
        if reason := why_not_hopper(problem, gpu):
            return reason
        if padded_dim(problem) > 128:
            return "with a head dim above 128 its tiles exceed shared memory"
        if not (problem.queries_fit_tma and problem.q_size <= MAX_TOKENS):
            return "TMA cannot describe a q or an output gradient that is empty, broadcast or longer than 2**30 tokens"
        if isinstance(problem.config, HopperBackwardConfig) and problem.config.block_n not in _query_tiles(problem):
            return "a block_n of 128 exceeds the registers with a head dim above 64"
        return None

    def why_slower(self, problem: Problem, gpu: Gpu) -> str | None:
        if min(problem.kv.qk_dim, problem.kv.v_dim) <= MIN_BLOCK_D // 2:
            return f"it pads every head dim to at least {MIN_BLOCK_D}"
        if problem.trains_sinks and padded_dim(problem) == 64:
            return "the sinks' gradient takes it another pass over the keys"
        return None

    def defaults(self, problem: Problem, gpu: Gpu) -> list[HopperBackwardConfig]:
        # These take the registers that a wide tile needs.
        has_options = problem.softcap or problem.has_alibi or problem.has_mask or works_per_score(problem)
        return [HopperBackwardConfig(block_n=64 if has_options else _query_tiles(problem)[-1])]

    def tuning_grid(self, problem: Problem, gpu: Gpu) -> dict[str, Sequence[Any]]:
        stages = (2, 3) if padded_dim(problem) == 64 else (2,)
        return {"block_n": _query_tiles(problem), "num_stages": stages, "head_splits": (0, *divisors(problem.group))}

    def launches(self, choice: Choice[HopperBackwardConfig], args: Arguments) -> list[Launch]:
        problem, gradients = choice.problem, args.operands.gradients
        assert gradients is not None
        stats = _row_stats(problem, choice.config.block_n, args.device)
        dq_sum = scratch(gradients.dq.shape, torch.float32, args.device)
        large = scratch([(problem.batch + 1) * problem.kv.kv_heads], torch.int32, args.device, zeroed=True)
        saved = view(stats.movedim(3, 1)[0] if problem.packed else stats.movedim(3, 1), problem.packed)
        grads = GradientViews._make(
            [*(view(x, problem.packed) for x in gradients[:-1]), saved, stats.stride(2), large, None]
        )

        spec = spec_of(problem, choice.gpu, *PREPARE_TILE)
        scoring, lists = with_tile_lists(problem, spec, args)
        prepare = Launch(
            prepare_backward_kernel,
            grid_size(problem, problem.q_size * problem.group, PREPARE_TILE[0]),
            (args.queries, args.kv, grads, view(dq_sum, problem.packed), scoring, args.index, *args.sizes),
            {"tile": choice.config.block_n, "spec": spec, "enable_fp_fusion": True},
        )
        groups = dq_sum.numel() // 8
        values = dq_sum, gradients.dq, problem.scale, groups
        finish = Launch(round_dq_kernel, cdiv(groups, ROUND_BLOCK), values, {"block": ROUND_BLOCK})
        main = _main_launches(choice, args, gradients, stats, dq_sum, large)
        return [*lists, prepare, *main, finish, *bias_gradient(choice, args, grads)]


def _main_launches(
    choice: Choice[HopperBackwardConfig],
    args: Arguments,
    gradients: Gradients,
    stats: Tensor,
    dq_sum: Tensor,
    large: Tensor,
) -> list[Launch]:
    problem, config, operands, spec = choice.problem, choice.config, args.operands, swizzled_spec(choice)
    division = divide_work(problem, choice.gpu, config, config.head_splits)
    programs = division.places * division.pairs * division.splits
    counters = scratch([1 + 2 * programs], torch.int32, args.device, zeroed=True)

    describe = ragged_descriptor if problem.packed else swizzled_descriptor
    descriptors = (
        describe(operands.q, config.block_n, spec.k.block_d),
        describe(operands.kv.k_cache, config.block_m, spec.k.block_d),
        describe(operands.kv.values, config.block_m, spec.v.block_d),
        describe(gradients.d_out, config.block_n, spec.v.block_d),
        TensorDescriptor.from_tensor(stats.flatten(0, 2), [1, config.block_n], NVMMASharedLayout(0, 32, rank=2)),
        describe(dq_sum, config.block_n, spec.k.block_d),
    )
    # One split passes nothing on. A single token then keeps the arguments of one kind, which saves a compilation.
    results = gradients.dk, gradients.dv
    leading = gradients.dk.shape[:-2] if division.splits > 1 else [1] * (gradients.dk.ndim - 2)
    sums = [scratch([*leading, *x.shape[-2:]], torch.float32, args.device) for x in results]
    grads = KeyGradients._make([*(view(x, problem.packed) for x in (*results, *sums)), None])

    scoring, lists = with_tile_lists(problem, spec, args, holds_keys=True, merged=True)
    values = *descriptors, grads, large, counters, scoring, args.index, *args.sizes, *division
    options = {"stages": config.num_stages, "num_warps": 8, "maxnreg": LAUNCH_REGISTERS}
    return [*lists, choice.launch(hopper_backward_kernel, programs, values, spec=spec, **options)]


def _query_tiles(problem: Problem) -> tuple[int, ...]:
    """Return the values of block_n whose scores fit in the registers that dk and dv leave."""
    return (64, 128) if padded_dim(problem) == 64 else (64,)


def _row_stats(problem: Problem, tile: int, device: torch.device) -> Tensor:
    """Return (batch, heads, fields, tokens), with room for each sequence to fill whole tiles."""
    heads = problem.kv.kv_heads * problem.group
    batch, tiles = problem.batch, cdiv(problem.q_size, tile)
    if problem.packed:
        batch, tiles = 1, problem.q_size // tile + problem.batch + 1
    return scratch([batch, heads, len(RowStats._fields), tiles * tile], torch.float32, device)
