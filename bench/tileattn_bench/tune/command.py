"""Tune each shape asked for, and write the winners to the table that the library reads. With no GPU, only rank."""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from tileattn import files
from tileattn.planning import tables
from tileattn.planning.buckets import Bucket
from tileattn.planning.nearest import TunedConfigs
from tileattn.runtime.gpu import Gpu, gpu_of
from tileattn_bench import plotting
from tileattn_bench.cards import card_named
from tileattn_bench.inspect import selection
from tileattn_bench.inspect.workers import Workers
from tileattn_bench.output import print_json
from tileattn_bench.tune import heat_map, report, space
from tileattn_bench.tune.progress import Progress
from tileattn_bench.tune.search import JOB_SECONDS, NoWinner, Search
from tileattn_bench.tune.trial import Trial, by_time
from tileattn_bench.units import UnitError
from tileattn_bench.workload import Case, Override, parse_grid

KIND = files.Kind("tuning", format=1)
MAX_PANELS = 8

Errors = dict[Bucket, str]  # of the shapes with no winner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selection.add_selection_arguments(parser, without_config="a broad grid")
    text = "time limit for all shapes together (default: 300)"
    parser.add_argument("--budget", type=_seconds, default=300, metavar="SECONDS", help=text)
    text = "the tuned table to update (default: the one that the library reads)"
    parser.add_argument("--table", type=Path, metavar="FILE", help=text)
    parser.add_argument("--plot", type=plotting.plot_path, metavar="FILE", help="also draw the heat map")
    parser.add_argument("--fresh", action="store_true", help="do not resume an unfinished run")
    selection.add_gpu_arguments(parser, "the GPU to assume if there is none")


def run(args: argparse.Namespace) -> int:
    cases = selection.selected_cases(args)
    grid = parse_grid(args.config, cases[0].work, args.variant)  # bad input is refused before any file is touched
    if args.plot and len(cases) > MAX_PANELS:
        raise ValueError(f"--plot draws at most {MAX_PANELS} shapes, got {len(cases)}")
    gpu, named = _card(), next(iter(selection.named_gpus(args)), None)
    if gpu and args.arch and args.arch.arch != gpu.arch:
        raise ValueError(f"--arch is sm_{args.arch.arch} and this {gpu.name} is sm_{gpu.arch}; leave --arch out")
    if gpu and args.gpu and args.gpu != card_named(gpu.name):
        raise ValueError(f"--gpu is {args.gpu.name}, but tune times the GPU here, which is {gpu.name}; leave --gpu out")
    errors = _tune(args, cases, grid, gpu) if gpu else _rank(args, cases, grid, named or selection.DEFAULT_GPU)
    if errors:
        raise ValueError("; ".join(errors.values()))
    return 0


def _card() -> Gpu | None:
    return gpu_of(torch.device("cuda", 0)) if torch.cuda.is_available() else None


def _rank(args: argparse.Namespace, cases: list[Case], grid: list[Override], gpu: Gpu) -> Errors:
    searches = {
        bucket: Search(each.case, gpu, space.pruned(list(map(Trial, each.configs)), each.case, gpu))
        for bucket, each in space.spaces(cases, grid, gpu, tables.tables_in_force(gpu)).items()
    }
    errors = _in_turn(args, searches, lambda bucket, *means: searches[bucket].model(*means))
    notes = ["No GPU here, so the ranking is a model's: nothing was timed and no table was written."]
    if any(trial.waiting and not trial.compiled for search in searches.values() for trial in search.trials):
        notes.append("The budget ran out. The same command gets further, since Triton keeps what it has compiled.")
    _show(args, None, searches, notes)
    return errors


def _tune(args: argparse.Namespace, cases: list[Case], grid: list[Override], gpu: Gpu) -> Errors:
    table = args.table or tables.user_table(gpu.name)
    kept = tables.configs_to_keep(table, gpu.name)
    progress = Progress(table, gpu.name, fresh=args.fresh)
    if not table.exists():  # so that a path that cannot be written fails now
        tables.update_table(table, gpu.name, {})
    tuned, searches = TunedConfigs({**tables.tables_in_force(gpu).tables, "tuned": kept}), {}
    for bucket, (case, configs, rivals) in space.spaces(cases, grid, gpu, tuned).items():
        trials = space.pruned(progress.trials(case, configs), case, gpu)
        searches[bucket] = Search(case, gpu, trials, progress.save, *progress.trials(case, rivals))

    def search_and_save(bucket: Bucket, compilers: Workers, budget: float) -> None:
        if winner := searches[bucket].run(compilers, budget):
            tables.update_table(table, gpu.name, {bucket: winner})

    errors = _in_turn(args, searches, search_and_save)
    sound = [search for bucket, search in searches.items() if bucket not in errors]
    decided = sum(bool(by_time(search.everyone)) for search in sound)
    notes = [f"Winners for {decided} of {len(searches)} shapes are in {table}."]
    if table != tables.user_table(gpu.name):
        notes.append(f"Set TILEATTN_TUNED={table} to use them.")
    if any(trial.waiting for search in sound for trial in search.everyone):
        notes.append("The budget ran out. The same command resumes the search.")
    else:
        progress.forget(search.case for search in searches.values())
    _show(args, gpu.name, searches, notes)
    return errors


def _in_turn(
    args: argparse.Namespace, searches: dict[Bucket, Search], work: Callable[[Bucket, Workers, float], None]
) -> Errors:
    """Call `work` for each bucket, with the compilers and an even share of the seconds that are left."""
    errors = {}
    deadline = time.monotonic() + args.budget
    with Workers(args.jobs, JOB_SECONDS) as compilers:
        for done, (bucket, search) in enumerate(searches.items()):
            count = sum(trial.waiting for trial in search.everyone)
            print(f"[{done + 1}/{len(searches)}] {count} to try for {search.case}", file=sys.stderr)
            try:
                work(bucket, compilers, (deadline - time.monotonic()) / (len(searches) - done))
            except NoWinner as error:
                errors[bucket] = f"{search.case}: {error}"
            if time.monotonic() > deadline:
                break
    return errors


def _show(args: argparse.Namespace, gpu_name: str | None, searches: dict[Bucket, Search], notes: list[str]) -> None:
    if args.json:
        print_json(files.document(KIND, gpu_name, results=[report.as_json(*item) for item in searches.items()]))
    else:
        for search in searches.values():
            report.show(search)
    print(*notes, file=sys.stderr if args.json else sys.stdout)
    if args.plot:
        heat_map.draw(list(searches.values()), args.plot)


def _seconds(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or not float(text):
        raise UnitError(f"expected a positive number of seconds, got {text!r}")
    return float(text)
