"""Fills Triton's cache on disk from all cores, so that the card does not wait for the compiler."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import triton

from tileattn.gpu import Gpu, assume
from tileattn.runtime import Launch, record
from tileattn_bench.gpu_check.calls import Sample, results
from tileattn_bench.gpu_check.turn import Turn
from tileattn_bench.inspect.compiler import TargetOnlyDriver
from tileattn_bench.inspect.workers import Failure

TIMEOUT = 120


class Compilation(NamedTuple):
    sample: Sample
    gpu: Gpu
    launch: int  # its place among the sample's launches


def launches(sample: Sample, gpu: Gpu) -> list[Launch]:
    """Return what the call launches on `gpu`, with the forward pass of a backward call. Nothing runs."""
    with assume(gpu), record() as found:
        results(sample.on("meta"))
    return found


def compilations(samples: Iterable[Sample], gpu: Gpu) -> list[Compilation]:
    """Return one for each distinct kernel. The tiled kernels come first, since they take the longest."""
    tiled: dict[Hashable, Compilation] = {}
    plain: dict[Hashable, Compilation] = {}
    for sample in samples:
        for place, launch in enumerate(launches(sample, gpu)):
            key = launch.kernel.__name__, repr(launch.constants), tuple(map(_specialisation, launch.args))
            (tiled if launch.choice else plain).setdefault(key, Compilation(sample, gpu, place))
    return [*tiled.values(), *plain.values()]


def compile_ahead(turn: Turn, samples: Iterable[Sample]) -> None:
    """A kernel that fails here is only noted, since the step that launches it fails too."""
    if turn.machine.executor == "interpreter" or not (jobs := compilations(samples, turn.machine.gpu)):
        return
    turn.say(f"compiling {len(jobs)} kernels, or finding them in Triton's cache")
    for job, outcome in turn.map(_compile, jobs, turn.machine.processes(), TIMEOUT):
        if isinstance(outcome, Failure):
            turn.say(f"cannot compile {job.sample}: {outcome.reason}")


def _compile(job: Compilation) -> None:
    launch = launches(job.sample, job.gpu)[job.launch]
    triton.runtime.driver.set_active(TargetOnlyDriver(job.gpu.arch))
    launch.compile()


def _specialisation(value: Any, nested: bool = False) -> Hashable:
    """Return what Triton compiles a kernel for. Our kernels exempt their plain integers, but not those in tuples."""
    if isinstance(value, tuple):
        return tuple(_specialisation(item, nested=True) for item in value)
    if nested and isinstance(value, int):
        return value == 1, value % 16 == 0, value < 2**31
    return type(value).__name__, getattr(value, "dtype", None)
