"""Takes the first config that fits the card: the caller's, a tuned one, or a default."""

import warnings
from collections.abc import Callable
from typing import Any

from tileattn import runtime
from tileattn.config import Bucket, Choice, Config
from tileattn.device.spec import Spec
from tileattn.launch.call import Call
from tileattn.launch.defaults import default_choices
from tileattn.occupancy import TENSOR_MEMORY_COLUMNS
from tileattn.runtime import Launch
from tileattn.tuned import tuned_choices

_misfits: dict[tuple[Any, ...], str] = {}


def choose(
    call: Call, bucket: Bucket, explicit: Config | None, build: Callable[[Choice], list[Launch]], tuned: bool = True
) -> list[Launch]:
    if explicit:
        choices: tuple[Choice, ...] = (Choice(explicit, "explicit", bucket),)
    else:
        choices = (tuned_choices(bucket, call.gpu) if tuned else ()) + default_choices(bucket, call.gpu)
    for choice in choices:
        launches = build(choice)
        if not (misfit := runtime.executor_for(call.device).compiles and _misfit(call, launches)):
            return launches
        problem = f"the {choice.source} config {choice.config} {misfit}"
        if choice is not choices[-1]:
            warnings.warn(f"{problem}, so it is skipped", stacklevel=2)
    raise ValueError(f"{problem}; use smaller tiles or fewer stages")


def tiled(kernel: Any, programs: int, args: tuple[Any, ...], S: Spec, choice: Choice, **options: Any) -> Launch:
    config = choice.config
    # Fusion is Triton's default, but one that the environment can change.
    options |= {"num_warps": config.num_warps, "num_stages": config.num_stages, "enable_fp_fusion": True}
    return Launch(kernel, programs, args, {"S": S, **options}, choice)


def _misfit(call: Call, launches: list[Launch]) -> str:
    """Why the card cannot run them, if it cannot. Finding out compiles them, which the launch would do anyway."""
    for launch in launches:
        if launch.choice and launch.programs:
            kinds = tuple(map(type, launch.args))  # they show whether TMA is used
            key = launch.kernel.__name__, launch.constants["S"], launch.choice.config, kinds, call.index_dtype, call.gpu
            if (misfit := _misfits.get(key)) is None:
                misfit = _misfits[key] = _measure(call, launch)
            if misfit:
                return misfit
    return ""


def _measure(call: Call, launch: Launch) -> str:
    with runtime.executor_for(call.device).on_device(call.device):
        needs = launch.compile().metadata
    if needs.shared > call.gpu.shared_bytes:
        return f"needs {needs.shared:,} bytes of shared memory, and {call.gpu.name} has {call.gpu.shared_bytes:,}"
    if (needs.tmem_size or 0) > TENSOR_MEMORY_COLUMNS:
        return f"needs {needs.tmem_size} columns of tensor memory, and {call.gpu.name} has {TENSOR_MEMORY_COLUMNS}"
    return ""
