"""`tileattn bench`: the memory, bandwidth, prefill and backward tables."""

import argparse
import contextlib
import sys
import time
from pathlib import Path

from tileattn.runtime.gpu import Gpu, gpu_of
from tileattn_bench.accuracy import command as accuracy
from tileattn_bench.bench import compare, compiling, roofs
from tileattn_bench.bench.measure import Settings, add_rows, measure
from tileattn_bench.bench.peers import PEERS, peer_named
from tileattn_bench.bench.plots import plot
from tileattn_bench.bench.results import TABLES, Run, read_run
from tileattn_bench.bench.save import check_writable, result_path, save
from tileattn_bench.bench.suites import choose_cases
from tileattn_bench.bench.tables import print_run
from tileattn_bench.cards import add_gpu_argument
from tileattn_bench.executor import add_executor_argument, running
from tileattn_bench.output import print_json
from tileattn_bench.plotting import plot_path
from tileattn_bench.units import parse_count
from tileattn_bench.user_function import FORMS, names_function
from tileattn_bench.workload import add_case_arguments, add_variant_argument, parse_config
from tileattn_bench.workload.options import given_fields

BUDGET = 130  # seconds; with start-up and one last compilation, the run stays under three minutes
MEASURING = ("table", "config", "variant", "peers", "gpu", "budget", "executor")
LISTS = ("batch", "seq", "dim", "v_dim", "top_k", "kv_dtype", "v_dtype", "page_size", "lengths", "pattern")
SUBCOMMANDS = {
    "compare": (compare, "show what changed between two saved runs"),
    "accuracy": (accuracy, "measure how much accuracy each cache format costs a real model"),
}


class _PeerChoices(list[str]):
    def __contains__(self, name: object) -> bool:
        return name in PEERS or names_function(str(name))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--table", nargs="+", choices=TABLES, help="the tables to measure (default: all)")
    add("--config", metavar="NAME=VALUE,...", help="override these config fields in each kernel that has them")
    add_variant_argument(parser)
    text = (
        f"what to compare with: {', '.join(PEERS)}, or your own {FORMS} (default: those named; give no name for none)"
    )
    add("--peers", nargs="*", choices=_PeerChoices([*PEERS, FORMS]), metavar="NAME", help=text)
    add_gpu_argument(parser, "the GPU whose datasheet is used and, with no GPU, whose configs and limits apply")
    add_executor_argument(parser)
    text = f"start no peer that compiles slowly after this many seconds (default: {BUDGET})"
    add("--budget", type=parse_count, metavar="SECONDS", help=text)
    add("--save", nargs="+", type=result_path, default=[], metavar="FILE", help="save the run as .json, .md or .csv")
    add("--plot", type=plot_path, metavar="FILE", help="plot peak memory and the roofline to .png, .svg or .pdf")
    add("--load", type=Path, metavar="FILE", help="show, save or plot a run saved as JSON, and measure nothing")
    add_case_arguments(parser, several=LISTS)
    commands = parser.add_subparsers(dest="subcommand", title="subcommands")
    for name, (module, summary) in SUBCOMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print the result as JSON")
        module.add_arguments(command)


def run(args: argparse.Namespace) -> int:
    if args.subcommand:
        return SUBCOMMANDS[args.subcommand][0].run(args)
    for path in filter(None, [*args.save, args.plot]):
        check_writable(path)
    given = [name for name in MEASURING if getattr(args, name, None) is not None] + list(given_fields(args))
    if args.load and given:
        raise ValueError(f"--load shows a run as it was saved, so it takes no --{given[0].replace('_', '-')}")
    result = read_run(args.load) if args.load else _measure(args)
    try:
        if args.json:
            print_json(result.as_document())
        else:
            print_run(result)
    finally:  # A pipe that closes early, as to `head`, must not cost the run.
        for path in args.save:
            save(result, path)
    if args.plot:
        plot(result, args.plot)
    if not args.load and (complaint := _complaint(result, args.peers or [])):
        raise ValueError(complaint)
    return 0


def _complaint(result: Run, peers: list[str]) -> str | None:
    """Return why the run is a failure: a wrong or failed row, or a function of the user's that nothing checked."""
    if failures := result.failures():
        first, others = failures[0], f" ({len(failures)} failures in all)" * (len(failures) > 1)
        return f"{first.implementation} failed on {first.case}: {first.reason}{others}"
    for name in filter(names_function, peers):
        rows = [row for row in result.rows if row.implementation == name]
        if not any(row.status == "ok" for row in rows):
            reasons = dict.fromkeys(row.reason or row.status for row in rows) or ["it is not called for --step"]
            return f"{name} ran on no case: {'; '.join(reasons)}"
    return None


def _measure(args: argparse.Namespace) -> Run:
    deadline, executor = time.monotonic() + (args.budget or BUDGET), args.execution.executor
    tables = [table for table in TABLES if table in (args.table or TABLES)]
    cases = choose_cases(tables, given_fields(args), on_gpu=executor == "cuda", emulated=executor == "emulator")
    settings = _settings(args.config, args.variant, [case.work for listed in cases.values() for case in listed])
    peers = list(PEERS) if args.peers is None else args.peers
    with running(args.execution, args.gpu):
        with contextlib.redirect_stdout(sys.stderr):  # The user's modules may print as they are imported.
            for name in peers:
                peer_named(name)
        device = roofs.bench_device()
        result = roofs.start_run(device, args.gpu)
        result.fallback = args.execution.fallback
        add_rows(result, cases, peers)
        _compile(result, gpu_of(device), settings, args)
        for _ in measure(result, device, settings, deadline):
            pass
    return result


def _compile(result: Run, gpu: Gpu, settings: Settings, args: argparse.Namespace) -> None:
    """Compile ahead as far as the run needs. Only JSON keeps the compiled costs, so other runs do not read them."""
    executor, saved = args.execution.executor, any(path.suffix.lower() == ".json" for path in args.save)
    if executor == "interpreter":
        if saved or (args.gpu and args.config):  # The defaults are known to fit.
            compiling.record_costs(result, gpu, settings, judge=bool(args.gpu))
    elif saved or args.json:
        compiling.record_costs(result, gpu, settings, judge=False)
    else:
        compiling.compile_ahead(result, gpu, settings)


def _settings(text: str | None, variant: str | None, kernels: list[str]) -> Settings:
    settings, errors = {}, []
    for kernel in dict.fromkeys(kernels):
        try:
            settings[kernel] = parse_config(text or "", kernel, variant)
        except ValueError as error:
            errors.append(str(error))
    if not settings:
        raise ValueError("; ".join(dict.fromkeys(errors)))
    return settings
