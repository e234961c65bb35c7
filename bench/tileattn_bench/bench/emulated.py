"""What a run in the emulator needs: its kernels compiled on every core, and a count of what they do."""

import contextlib
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from tileattn.gpu import Gpu, gpu_of
from tileattn.runtime import Launch, record
from tileattn_bench.inspect.cache_keys import settle_cache_keys
from tileattn_bench.inspect.workers import CORES, Workers
from tileattn_bench.workload import Case, Workload

COMPILE_SECONDS = 600


class Job(NamedTuple):
    """One launch to compile. A launch cannot be pickled, so the worker plans the case again."""

    gpu: Gpu
    case: Case
    settings: dict[str, Any]
    place: int  # among the case's launches


def card_like(gpu: Gpu) -> contextlib.AbstractContextManager[Any]:
    """Emulate `gpu` with a fresh list of launches."""
    from tileattn import emulator

    return emulator.card(f"sm_{gpu.arch}", sm_count=gpu.sm_count)


def compile_ahead(cases: list[Case], settings: dict[str, dict[str, Any]]) -> None:
    """Fill Triton's cache. Whatever fails here fails again in its row, which reports it."""
    settle_cache_keys()
    gpu = gpu_of(torch.device("cpu"))
    distinct: dict[str, Job] = {}
    jobs = []
    for case in cases:
        own = settings.get(case.kernel, {})
        with contextlib.suppress(ValueError):
            for place, launch in enumerate(_launches(case, own)):
                jobs.append(job := Job(gpu, case, own, place))
                distinct.setdefault(repr((launch.kernel, launch.constants)), job)
    # Launches with the same constants mostly share a binary, so they go last, when it is in the cache.
    jobs.sort(key=lambda job: job not in distinct.values())
    if CORES > 1 and len(distinct) > 1:
        with Workers(len(distinct), COMPILE_SECONDS) as workers:
            for _ in tqdm(workers.map(_compile, jobs), "compiling", len(jobs), leave=False, unit="launch"):
                pass


def _launches(case: Case, settings: dict[str, Any]) -> list[Launch]:
    """For backward, those of the forward pass too."""
    work = Workload(case, "meta")
    config = work.config(settings)
    with record() as launches:
        work.ours(config)()
    return launches


def _compile(job: Job) -> None:
    with card_like(job.gpu):
        _launches(job.case, job.settings)[job.place].compile()
