"""The warp-specialised forward kernel for many queries, on sm_90."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from tileattn.config import Config, setting
from tileattn.device.hopper.forward import hopper_prefill_kernel
from tileattn.planning.arguments import Arguments
from tileattn.planning.defaults import padded_dim
from tileattn.planning.hopper import MIN_BLOCK_D, swizzled_spec, why_not_hopper, works_per_score
from tileattn.planning.kernel import Choice, Kernel
from tileattn.planning.kernels.summaries import with_tile_lists
from tileattn.planning.sizes import L2_SHARE, expected_rows, grid_size, is_scale_only, power_of_two, token_bytes
from tileattn.planning.tma import page_descriptor, swizzled_descriptor
from tileattn.problem import Problem
from tileattn.runtime import Launch
from tileattn.runtime.gpu import Gpu
from tileattn.runtime.scratch import scratch

# By (block_m, whether the cache has 8 bits): the registers of each thread at launch, which forward.py then moves to the
# consumers, and those that a consumer has for its scores, weights and accumulator, after all else.
LAUNCH_REGISTERS = {(128, False): 168, (192, False): 128, (128, True): 128}
TILE_REGISTERS = {(128, False): 200, (192, False): 128, (128, True): 176, (192, True): 0}

# A tile is whole pages, or lies within one. The producer could not keep up with the copies of still smaller pages.
SMALL_PAGES = (16, 32, 64)

# A third consumer pays where its taller items are still many: in a sequence, and on each SM.
TALL_MIN_ROWS = 4096
TALL_MIN_ITEMS_PER_SM = 6


@dataclasses.dataclass(frozen=True, kw_only=True)
class HopperPrefillConfig(Config):
    """The tiles of the warp-specialised forward kernel for sm_90.

    Attributes:
        block_m: Query rows that a program holds at a time: 64 for each of its two or three consumer warpgroups.
        block_n: Keys that stream past those rows in one step.
        num_stages: Buffers in each of the rings for K and V.
    """

    block_m: int = setting(128, (128, 192))
    block_n: int = setting(128, (32, 64, 128))
    num_stages: int = setting(2, range(2, 9))


class HopperPrefill(Kernel[HopperPrefillConfig]):
    work, variant, config_type = "prefill", "hopper", HopperPrefillConfig

    def why_unable(self, problem: Problem, gpu: Gpu) -> str | None:
        if reason := why_not_hopper(problem, gpu):
            return reason
        if problem.kv.latent or problem.sparse:
            return "it takes no latent cache and no list of slots"
        if padded_dim(problem) > 256:
            return "it needs head dims of at most 256"
        if problem.kv.page_size % 128 and problem.kv.page_size not in SMALL_PAGES:
            return "it needs pages of 16, 32 or 64 tokens, or of a multiple of 128"
        if problem.kv.left_padded:
            return "it needs each sequence's keys to start at a page's first slot"
        if problem.kv.k_format.quantised and padded_dim(problem) > 128:
            return "with an 8-bit cache it needs a head dim of at most 128"  # for lack of registers and shared memory
        if isinstance(config := problem.config, HopperPrefillConfig) and not _fits_registers(problem, config):
            return f"tiles of {config.block_m} by {config.block_n} exceed the registers at dim {problem.kv.v_dim}"
        return None

    def why_slower(self, problem: Problem, gpu: Gpu) -> str | None:
        # A batch-invariant call's kernel must not follow the batch.
        if not problem.batch_invariant and expected_rows(problem, 64, 128) == 64:
            return "with at most 64 query rows per KV head, one of its two consumers would idle"
        if problem.chunk_invariant and problem.kv.v_token_scales and problem.dtype == torch.float16:
            return "in fp16 it rounds a row's weights by the V scales that other rows see"
        if max(problem.kv.qk_dim, problem.kv.v_dim) <= MIN_BLOCK_D // 2:
            return f"it pads the head dim to {MIN_BLOCK_D}, which at 32 or less costs all that it gains"
        return None

    def defaults(self, problem: Problem, gpu: Gpu) -> list[HopperPrefillConfig]:
        if not _has_room_for_128_keys(problem) or works_per_score(problem):
            return [HopperPrefillConfig(block_n=64)]
        # At dim 64 the softmax takes longer than the products, so two consumers cannot keep the tensor cores busy.
        return [
            HopperPrefillConfig(block_m=192 if padded_dim(problem) == 64 and _suits_tall_items(problem, gpu) else 128)
        ]

    def tuning_grid(self, problem: Problem, gpu: Gpu) -> dict[str, Sequence[Any]]:
        dim = padded_dim(problem)
        block_m = (128, 192) if dim == 64 and not problem.kv.k_format.quantised else (128,)
        block_n = (64, 128) if _has_room_for_128_keys(problem) else (32, 64)
        return {"block_m": block_m, "block_n": block_n, "num_stages": (2, 3, 4)}

    def launches(self, choice: Choice[HopperPrefillConfig], args: Arguments) -> list[Launch]:
        problem, config, gpu = choice.problem, choice.config, choice.gpu
        spec = swizzled_spec(choice)
        if spec.k.token_scales:  # unlike the plain kernel, this one applies them before the softmax's unit
            spec = dataclasses.replace(spec, scale_only=is_scale_only(problem))
        describe = page_descriptor if problem.paged else swizzled_descriptor
        k = describe(args.kv.k.ptr, config.block_n, MIN_BLOCK_D if spec.k_split else spec.k.block_d)
        v = describe(args.kv.v.ptr, config.block_n, spec.v.block_d)
        # Triton would specialise on numbers that the kernel does not use.
        pages = args.kv.pages if spec.k.token_scales or spec.v.token_scales else 0
        kv = args.kv._replace(k=None, v=None, pages=pages)  # type: ignore[arg-type]
        tickets = scratch((1,), torch.int32, args.device, zeroed=True)
        schedule = tickets, int(L2_SHARE * gpu.l2_bytes) // token_bytes(problem.kv), problem.max_decode_q_len
        programs = min(grid_size(problem, problem.q_size * problem.group, config.block_m), gpu.sm_count)
        scoring, lists = with_tile_lists(problem, spec, args)
        values = args.queries, kv, k, v, scoring, args.index, *args.sizes, *schedule
        registers = LAUNCH_REGISTERS[config.block_m, spec.k.quantised]
        options = {"stages": config.num_stages, "num_warps": 4, "maxnreg": registers}
        return [*lists, choice.launch(hopper_prefill_kernel, programs, values, spec=spec, **options)]


def _has_room_for_128_keys(problem: Problem) -> bool:
    """Shared memory bounds the channels of q and k, and the registers those of v."""
    return problem.kv.qk_dim <= 192 and problem.kv.v_dim <= 128


def _fits_registers(problem: Problem, config: HopperPrefillConfig) -> bool:
    """Two threads share a row's fp32 scores and accumulator, and four its 16-bit weights."""
    block_d = max(power_of_two(problem.kv.v_dim), MIN_BLOCK_D)
    needed = (config.block_n + block_d) // 2 + config.block_n // 4
    return needed <= TILE_REGISTERS[config.block_m, problem.kv.k_format.quantised]


def _suits_tall_items(problem: Problem, gpu: Gpu) -> bool:
    if problem.paged:
        return False  # a third consumer leaves the producer too few registers to look up pages
    if problem.batch_invariant or problem.softcap or problem.has_alibi or problem.left_window is not None:
        return False  # the bits would follow the batch; the hooks would spill; the window's edges would be wider
    if problem.has_mask:
        return False  # so would a mask's
    many = grid_size(problem, problem.q_size * problem.group, 192) >= TALL_MIN_ITEMS_PER_SM * gpu.sm_count
    return many and expected_rows(problem, TALL_MIN_ROWS // 2, TALL_MIN_ROWS) == TALL_MIN_ROWS
