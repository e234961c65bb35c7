"""`tileattn plan`."""

import argparse
from pathlib import Path
from typing import Any

from tileattn_bench.cards import CARDS, DEFAULT_CARD, Card, add_gpu_argument
from tileattn_bench.output import print_json
from tileattn_bench.plan import report
from tileattn_bench.plan.budget import plan
from tileattn_bench.plan.plots import plot
from tileattn_bench.plan.presets import DEFAULT_PRESET, PRESETS
from tileattn_bench.plan.setup import CHOICES, Setup
from tileattn_bench.plan.sources import load_model
from tileattn_bench.plan.sweeps import AXES, compare, search, sweep
from tileattn_bench.plotting import plot_path
from tileattn_bench.units import format_bytes, parse_bandwidth, parse_bytes, parse_count, parse_params

DIMENSIONS = {"layers": "number of layers", "heads": "query heads", "kv_heads": "KV heads", "dim": "head dimension"}
PARAMS = {
    "params": "parameters, such as 8B or 8e9, in place of the count from the config",
    "active_params": "parameters that one token uses, in a mixture of experts",
}
SERVING = {
    "context": "tokens per sequence; 8k is 8192",
    "batch": "number of sequences",
    "gpus": "number of GPUs, in tensor parallel",
    "page_size": "tokens per page",
    "weight_dtype": "dtype of the weights; unless this is given, a quantised checkpoint is planned as shipped",
    "kv_dtype": "dtype of the cache",
    "v_dtype": "dtype of the cache's V (default: that of its K)",
    "scales": "whether an 8-bit cache has a scale per token, head or tensor",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(group: Any, name: str, text: str, **how: Any) -> None:
        group.add_argument(f"--{name.replace('_', '-')}", help=text, **how)

    group = parser.add_argument_group("model", "The dimensions override those of --model, or describe a model alone.")
    add(group, "model", f"a config.json, its folder, a Hugging Face name or a preset: {', '.join(PRESETS)}")
    for name, text in (DIMENSIONS | PARAMS).items():
        add(group, name, text, type=parse_params if name in PARAMS else parse_count, metavar="N")

    group = parser.add_argument_group("GPU")
    add_gpu_argument(group, f"the GPU to plan for (default: {DEFAULT_CARD.name})")
    add(group, "capacity", "memory of one GPU, such as 80GB or 24GiB", type=parse_bytes, metavar="SIZE")
    add(group, "bandwidth", "memory bandwidth of one GPU, such as 3.35TB/s", type=parse_bandwidth, metavar="RATE")
    add(group, "benchmark", "a JSON run of `tileattn bench`, for its measured bandwidth", type=Path, metavar="FILE")

    group = parser.add_argument_group("serving")
    for name, text in SERVING.items():
        how = {"choices": CHOICES[name]} if name in CHOICES else {"type": parse_count, "metavar": "N"}
        default = getattr(Setup, name)
        add(group, name, text + " (default: %(default)s)" * (default is not None), default=default, **how)
    text = f"memory set aside on each GPU for activations (default: {format_bytes(Setup.reserve)})"
    add(group, "reserve", text, default=Setup.reserve, type=parse_bytes, metavar="SIZE")

    group = parser.add_argument_group("extra output")
    add(group, "sweep", "double the context or the batch until it no longer fits", choices=AXES)
    add(group, "compare", "show multi-head, grouped-query and quantised caches side by side", action="store_true")
    add(group, "search", "find the fewest GPUs that fit, for each precision", action="store_true")
    add(group, "plot", "plot memory and throughput to .png, .svg or .pdf", type=plot_path, metavar="FILE")


def run(args: argparse.Namespace) -> int:
    given = {name: getattr(args, name) for name in DIMENSIONS | PARAMS if getattr(args, name) is not None}
    model = load_model(DEFAULT_PRESET if args.model is None and not given else args.model, **given)
    card, measured = _hardware(args)
    serving = {name: getattr(args, name) for name in (*SERVING, "reserve")}
    setup = Setup(model, card=card, measured_bandwidth=measured, **serving)

    result = plan(setup)
    swept = sweep(setup, args.sweep) if args.sweep else []
    compared = compare(setup) if args.compare else {}
    found = search(setup) if args.search else []
    if args.plot:
        plot(args.plot, compared or {f"{setup.cache_name} cache": result}, args.sweep or "context")

    if args.json:
        more = {
            "sweep": [report.as_json(each) for each in swept],
            "compare": {name: report.as_json(each) for name, each in compared.items()},
            "search": [report.as_json(each) for each in found],
        }
        print_json(report.as_json(result) | {name: value for name, value in more.items() if getattr(args, name)})
        return 0
    report.print_plan(result)
    if args.sweep:
        report.print_sweep(swept, args.sweep)
    if args.compare:
        report.print_comparison(compared)
    if args.search:
        report.print_search(found, setup)
    return 0


def _hardware(args: argparse.Namespace) -> tuple[Card, float | None]:
    """Return the GPU model, and the bandwidth that a benchmark measured on it, if one was given."""
    card, measured = args.gpu, None
    sizes = {name: getattr(args, name) for name in ("capacity", "bandwidth") if getattr(args, name) is not None}
    if args.benchmark:
        from tileattn_bench.bench.results import read_run  # imports torch

        saved = read_run(args.benchmark)
        if not saved.gpu or not saved.measured:
            raise ValueError(f"{args.benchmark} has no measured bandwidth: that takes a run on a GPU")
        if card and card.name != saved.card:
            raise ValueError(f"{args.benchmark} was measured on {saved.gpu}, but --gpu is {card.name}")
        card, measured = CARDS.get(saved.card or ""), saved.measured.bandwidth
        if not card and "capacity" not in sizes:
            raise ValueError(f"{args.benchmark} was measured on {saved.gpu}, whose size is not known; give --capacity")
        card = card or Card(saved.gpu, args.capacity, measured)
    if card or not sizes:
        return (card or DEFAULT_CARD)._replace(**sizes), measured
    if len(sizes) == 1:
        raise ValueError("--capacity and --bandwidth describe a GPU together; give both, or give --gpu as well")
    return Card("GPU", **sizes), None
