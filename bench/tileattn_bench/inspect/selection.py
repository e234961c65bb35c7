"""The options that inspect and tune share, and the cases and configs that they select."""

import argparse
import itertools
import math
from collections.abc import Sequence
from typing import Any

from tileattn.planning.kernel import Choice
from tileattn.runtime.gpu import ARCHITECTURES, Gpu, assume
from tileattn_bench.cards import DEFAULT_CARD, add_gpu_argument
from tileattn_bench.inspect.workers import CORES
from tileattn_bench.units import UnitError, parse_count
from tileattn_bench.workload import KERNELS, Case, Workload, add_case_arguments, add_variant_argument
from tileattn_bench.workload.options import given_fields, with_given

LISTS = ("batch", "seq", "q_len", "dim", "v_dim", "top_k", "dtype", "kv_dtype", "v_dtype", "page_size", "layout")
SHAPES: dict[str, dict[str, Any]] = {
    "prefill": {"batch": 2, "seq": 8192},
    "backward": {"batch": 2, "seq": 8192},
    "decode": {"batch": 32, "seq": 8192},
}
DEFAULT_GPU = DEFAULT_CARD.gpu
ARCH_NAMES = ", ".join(f"sm_{arch}" for arch in ARCHITECTURES)
MAX_CASES = 1000


def add_selection_arguments(parser: argparse.ArgumentParser, without_config: str, **kernel: Any) -> None:
    """`kernel` has keywords for the first argument, which names one."""
    parser.add_argument("kernel", choices=kernel.pop("choices", KERNELS), **kernel)
    parser.add_argument(
        "--config",
        default="",
        metavar="SETTINGS",
        help=f"config fields to override; several values make a grid, as in block_n=64,128,num_warps=8 "
        f"(default: {without_config})",
    )
    add_variant_argument(parser)
    text = "number of compiler processes (default: %(default)s)"
    parser.add_argument("--jobs", type=parse_count, default=min(CORES, 16), metavar="N", help=text)
    add_case_arguments(parser, several=LISTS)


def add_gpu_arguments(parser: argparse.ArgumentParser, purpose: str, nargs: str | None = None) -> None:
    """Add --gpu, and --arch, which stands for the usual card of an architecture."""
    group = parser.add_mutually_exclusive_group()
    add_gpu_argument(group, f"{purpose} (default: {DEFAULT_CARD.name})", nargs=nargs)
    text = f"in place of --gpu, the usual card of an architecture: {ARCH_NAMES}"
    group.add_argument("--arch", type=parse_arch, nargs=nargs, help=text)


def named_gpus(args: argparse.Namespace) -> list[Gpu]:
    """Return the GPUs that --gpu or --arch names, which may be none."""
    given = args.gpu or args.arch or []
    listed = given if isinstance(given, list) else [given]
    return [card.gpu for card in listed] if args.gpu else listed


def parse_arch(text: str) -> Gpu:
    for arch, gpu in ARCHITECTURES.items():
        if text.lower() in (f"{arch}", f"sm{arch}", f"sm_{arch}", f"sm_{arch}a"):
            return gpu
    raise UnitError(f"expected one of {ARCH_NAMES}, got {text!r}")


def selected_cases(args: argparse.Namespace) -> list[Case]:
    """Return a case for every combination of the values given."""
    axes = {name: values if name in LISTS else [values] for name, values in given_fields(args).items()}
    if (count := math.prod(map(len, axes.values()))) > MAX_CASES:
        raise ValueError(f"the shape options may span at most {MAX_CASES:,} shapes, got {count:,}")
    fields = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    return list(dict.fromkeys(Case(kernel=args.kernel, **with_given(SHAPES[args.kernel], each)) for each in fields))


def library_choice(case: Case, gpu: Gpu, variant: str | None = None) -> Choice[Any]:
    with assume(gpu):
        choice = Workload(case, "meta").choice(variant=variant)
    if choice.kernel.work != case.work:
        raise ValueError(
            f"with q_len {case.queries}, the library runs the {choice.kernel.work} kernel and not {case.kernel}; "
            f"name that kernel with --kv-dtype {case.cache_dtype} --q-len {case.queries}, or change --q-len"
        )
    return choice


def differing(rows: Sequence[dict[str, Any]]) -> list[str]:
    """Return the keys whose value is not the same in every row."""
    return [key for key in dict.fromkeys(itertools.chain(*rows)) if len({row.get(key) for row in rows}) > 1]
