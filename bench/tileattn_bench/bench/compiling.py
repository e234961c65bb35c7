"""Compiles a run's kernels on all cores before it is measured, and reads their costs from the binaries."""

import contextlib
from typing import Any

import triton

from tileattn.runtime import Launch, record
from tileattn.runtime.gpu import Gpu, assume
from tileattn_bench.bench.measure import Settings, too_large
from tileattn_bench.bench.results import OURS, Run
from tileattn_bench.inspect.cache_keys import settle_cache_keys
from tileattn_bench.inspect.compiler import Candidate, KernelReport, TargetOnlyDriver, compile_candidate
from tileattn_bench.inspect.summary import summarise
from tileattn_bench.inspect.workers import CORES, Failure, Workers
from tileattn_bench.output import progress
from tileattn_bench.workload import Case, Override, Workload

COMPILE_SECONDS = 600


def compile_ahead(run: Run, gpu: Gpu, settings: Settings) -> None:
    """Fill Triton's cache. Errors are ignored here, since the row that needs the kernel will report them."""
    candidates = _candidates(run, gpu, settings)
    if CORES > 1 and len(candidates) > 1:
        with Workers(CORES, COMPILE_SECONDS) as workers:
            _compile_all(workers, candidates)


def record_costs(run: Run, gpu: Gpu, settings: Settings, *, judge: bool) -> None:
    """Give each of our rows its compiled costs.

    With `judge`, a row that does not compile or fit fails. The interpreter needs that, as it would run the row anyway.
    """
    candidates = _candidates(run, gpu, settings)
    with Workers(CORES, COMPILE_SECONDS) as workers:
        binaries = _compile_all(workers, candidates)
        # Many cases share their binaries, and disassembling one takes about a second.
        distinct = {hashes: candidates[case] for case, hashes in binaries.items() if not isinstance(hashes, Failure)}
        reports = dict(progress(workers.map(compile_candidate, distinct.values()), "disassembling", len(distinct)))
    for row in run.rows:
        if row.implementation == OURS and (hashes := binaries.get(row.case)):
            outcome = hashes if isinstance(hashes, Failure) else reports[distinct[hashes]]
            row.compiled = None if isinstance(outcome, Failure) else summarise(outcome)
            if judge and (reason := _why_unable(outcome, gpu)):
                row.status, row.reason = "failed", reason


def _candidates(run: Run, gpu: Gpu, settings: Settings) -> dict[Case, Candidate]:
    """Return what to compile for each case. Cases that probably share an earlier one's binaries come last."""
    first: dict[str, Candidate] = {}
    every = []
    for case in dict.fromkeys(row.case for row in run.rows if not too_large(row.case, run.executor)):
        work = Workload(case, "meta")
        with contextlib.suppress(ValueError):  # The row reports it.
            config: Any = work.config(settings.get(case.work, Override()))  # None is the library's choice
            if run.executor == "interpreter":  # A compiling process might otherwise choose a Gluon kernel.
                config = work.choice(config, interpreted=True).config
            every.append(candidate := Candidate(case, gpu, config))
            first.setdefault(repr([(each.kernel, each.constants) for each in _launches(candidate)]), candidate)
    return {candidate.case: candidate for candidate in [*first.values(), *every]}


def _compile_all(workers: Workers, candidates: dict[Case, Candidate]) -> dict[Case, tuple[str, ...] | Failure]:
    settle_cache_keys()
    outcomes = progress(workers.map(_compile, candidates.values()), "compiling", len(candidates))
    return {candidate.case: outcome for candidate, outcome in outcomes}


def _launches(candidate: Candidate) -> list[Launch]:
    """Return the launches without running them. For backward, they include the forward pass's."""
    with assume(candidate.gpu), record() as launches:
        Workload(candidate.case, "meta").ours(candidate.config)()
    return launches


def _compile(candidate: Candidate) -> tuple[str, ...]:
    """Return the hashes of the binaries. This runs in a worker."""
    triton.runtime.driver.set_active(TargetOnlyDriver(candidate.gpu.arch))
    return tuple(launch.compile().hash for launch in _launches(candidate))


def _why_unable(outcome: list[KernelReport] | Failure, gpu: Gpu) -> str | None:
    if isinstance(outcome, Failure):
        return outcome.reason
    for kernel in outcome:
        if kernel.shared_bytes > gpu.shared_bytes:
            needs = f"{kernel.shared_bytes:,} bytes of shared memory"
            return f"the config needs {needs}, and {gpu.name} has {gpu.shared_bytes:,}"
        if not kernel.blocks_per_sm:
            return f"the config needs more {kernel.limited_by} than an SM of {gpu.name} has"
    return None
