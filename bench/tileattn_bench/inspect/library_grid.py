"""Compiles one of the library's kernels for each card, shape and config asked for."""

import argparse
import dataclasses
import functools

from tileattn.runtime.gpu import Gpu
from tileattn_bench.inspect import selection
from tileattn_bench.inspect.compiler import Candidate, compile_candidate
from tileattn_bench.inspect.results import COMPILE_SECONDS, Result
from tileattn_bench.inspect.workers import Workers
from tileattn_bench.output import progress
from tileattn_bench.workload import Case, parse_grid
from tileattn_bench.workload.configs import MAX_CONFIGS, config_json


def plan(args: argparse.Namespace, gpus: list[Gpu]) -> list[Result]:
    if args.flops or args.bytes:
        raise ValueError(f"--flops and --bytes describe a kernel of your own; the shape gives those of {args.kernel}")
    cases = selection.selected_cases(args)
    grid = parse_grid(args.config, cases[0].work, args.variant)
    if (count := len(gpus) * len(cases) * len(grid)) > MAX_CONFIGS:
        raise ValueError(f"GPUs, shapes and configs may span at most {MAX_CONFIGS:,} kernels, got {count:,}")
    results = []
    for gpu in gpus:
        for case in cases:
            choice = selection.library_choice(case, gpu, grid[0].variant)
            mark = choice.source  # A default is that of one variant, which the library may not be choosing.
            if grid[0].variant and choice.kernel != selection.library_choice(case, gpu).kernel:
                mark = f"{choice.kernel.variant}'s {mark}"
            for variant, settings in grid:
                config = dataclasses.replace(choice.config, **settings)
                asked = ({"variant": variant} if variant else {}) | dict(settings)
                results.append(Result(case, gpu, config_json(config), asked, mark * (config == choice.config), choice))
    return results


def compile_all(args: argparse.Namespace, results: list[Result]) -> None:
    by_candidate = {_candidate(result): result for result in results}
    with Workers(args.jobs, COMPILE_SECONDS) as workers:
        arriving = workers.map(functools.partial(compile_candidate, modelled=True, explained=True), by_candidate)
        for candidate, outcome in progress(arriving, "compiling", len(results)):
            by_candidate[candidate].outcome = outcome


def source_of(result: Result) -> str:
    """Return where the config comes from: "explicit", or the source of the library's choice."""
    return result.choice.source if result.choice and not result.asked.keys() - {"variant"} else "explicit"


def _candidate(result: Result) -> Candidate:
    assert result.choice and isinstance(result.subject, Case)
    settings = {name: value for name, value in result.asked.items() if name != "variant"}
    return Candidate(result.subject, result.gpu, dataclasses.replace(result.choice.config, **settings), result.dump)
