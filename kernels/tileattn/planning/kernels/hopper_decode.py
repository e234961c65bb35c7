"""The warp-specialised decode kernel for a latent cache, on sm_90."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from tileattn.config import Config, setting
from tileattn.device.hopper.decode import hopper_decode_kernel
from tileattn.device.hopper.decode_jobs import SPLIT_FIELDS
from tileattn.device.hopper.decode_merge import FEW, merge_splits_kernel
from tileattn.device.hopper.ring import PANEL
from tileattn.device.hopper.warpgroup import ROWS
from tileattn.planning.arguments import Arguments
from tileattn.planning.hopper import why_not_hopper
from tileattn.planning.kernel import Choice, Kernel
from tileattn.planning.kernels.decode import partial_results, take_sequences, why_not_decode
from tileattn.planning.sizes import cdiv, expected_rows, is_scale_only
from tileattn.problem import Problem
from tileattn.runtime import Launch
from tileattn.runtime.gpu import Gpu
from tileattn.runtime.scratch import scratch

V_DIMS = (128, 256, 512)
TEAM_ROWS = (64, 128, 192, 256)
LAUNCH_REGISTERS = 168  # of each thread. decode.py then moves them to where they are needed.


@dataclasses.dataclass(frozen=True, kw_only=True)
class HopperDecodeConfig(Config):
    """The tiles of the warp-specialised decode kernel for a latent cache on sm_90.

    Attributes:
        block_m: Query rows that read the same keys at the same time. Each 64 of them have an SM.
        block_n: Keys that stream past those rows in one step.
        num_stages: Buffers for the keys. With 576 channels there is room for 128 keys in all.
    """

    block_m: int = setting(64, TEAM_ROWS)
    block_n: int = setting(64, (32, 64))
    num_stages: int = setting(2, range(2, 9))


class HopperDecode(Kernel[HopperDecodeConfig]):
    work, variant, config_type = "decode", "hopper", HopperDecodeConfig

    def why_unable(self, problem: Problem, gpu: Gpu) -> str | None:
        kv = problem.kv
        if not kv.latent:
            return "it needs a latent cache"
        if reason := why_not_hopper(problem, gpu):
            return reason
        if kv.v_dim not in V_DIMS or not 0 < kv.qk_dim - kv.v_dim <= PANEL.value:
            return f"it needs values of 128, 256 or 512 channels, and keys of up to {PANEL.value} more"
        if problem.batch_invariant or problem.num_splits:
            return "it cuts the keys only where the SMs' shares end, so it takes neither batch_invariant nor num_splits"
        return None

    def why_slower(self, problem: Problem, gpu: Gpu) -> str | None:
        if expected_rows(problem, 32, 64) == 32:
            return "with at most 32 query rows, half of each product or more would be padding"
        return why_not_decode(problem, gpu)

    def defaults(self, problem: Problem, gpu: Gpu) -> list[HopperDecodeConfig]:
        """A program idles on a sequence that has no rows for it, so a ragged batch is taken to have single queries."""
        programs = cdiv(problem.group * (1 if problem.packed else problem.q_size), ROWS.value)
        return [HopperDecodeConfig(block_m=max(rows for rows in TEAM_ROWS if programs * ROWS.value % rows == 0))]

    def tuning_grid(self, problem: Problem, gpu: Gpu) -> dict[str, Sequence[Any]]:
        return {"block_m": TEAM_ROWS}

    def launches(self, choice: Choice[HopperDecodeConfig], args: Arguments) -> list[Launch]:
        problem, config, gpu = choice.problem, choice.config, choice.gpu
        if not args.operands.q.numel():
            return []
        spec = choice.spec
        if spec.k.quantised:  # unlike the plain kernel, this one applies the scales before the softmax's unit
            spec = dataclasses.replace(spec, scale_only=is_scale_only(problem))
        team = config.block_m // ROWS.value
        teams = max(gpu.sm_count // team, 1)
        index, taken, routing = take_sequences(problem, gpu, args)
        first_splits = scratch((teams, SPLIT_FIELDS.value), torch.int32, args.device)
        results = partial_results(2 * teams, choice, args.device), first_splits
        kv = args.kv._replace(v=None, v_scale=None)  # type: ignore[arg-type]
        values = args.queries, kv, args.scoring, *results, taken, index, *args.sizes, *routing
        options = {"spec": spec, "num_warps": 4, "launch_pdl": True}
        attend = choice.launch(
            hopper_decode_kernel, teams * team, values, stages=config.num_stages, maxnreg=LAUNCH_REGISTERS, **options
        )
        merging = args.queries, *results, index, *args.sizes
        return [attend, Launch(merge_splits_kernel, teams * config.block_m // FEW.value, merging, options)]
