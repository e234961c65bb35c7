"""What the warp-specialised kernels all need of a problem."""

import dataclasses
from typing import Any

from tileattn.device.common.spec import Spec
from tileattn.planning.kernel import Choice
from tileattn.planning.sizes import channels_of
from tileattn.problem import Problem
from tileattn.runtime.gpu import WIDEST_LOAD, Gpu

MIN_BLOCK_D = 64  # a row of a tile is at least the 128 bytes of the swizzle


def why_not_hopper(problem: Problem, gpu: Gpu) -> str | None:
    if problem.interpreted:
        return "the interpreter cannot run Gluon"
    if gpu.arch != 90:
        return "it needs sm_90"
    if problem.fp32:
        return "it needs fp16 or bf16"
    if problem.kv.k_format != problem.kv.v_format or problem.kv.k_format.bits < 8:
        return "it needs K and V in the same format, of 8 or 16 bits"
    if problem.align < WIDEST_LOAD:
        return f"it needs rows that are aligned to {WIDEST_LOAD} bytes"
    if not problem.kv.fits_tma:
        return "TMA cannot describe a k or v that is empty, or has a stride of 0 or of 2**40 bytes or more"
    return None


def works_per_score(problem: Problem) -> bool:
    """Whether a step loads or draws something for each score, which takes the registers that a wide tile needs."""
    mask_tensor = problem.has_mask and not problem.has_tile_mod
    mods = problem.has_mask_mod or problem.has_score_mod
    return mask_tensor or mods or problem.has_bias or problem.has_dropout or problem.has_tree


def swizzled_spec(choice: Choice[Any]) -> Spec:
    """Return the choice's spec, with small dims padded to MIN_BLOCK_D."""
    channels = channels_of(choice.problem.kv, choice.problem.align, choice.gpu)
    k, v = (dataclasses.replace(each, block_d=max(each.block_d, MIN_BLOCK_D)) for each in channels)
    return dataclasses.replace(choice.spec, k=k, v=v)
