"""`tileattn profile`: runs one call under torch.profiler, and shows how much memory each operation allocates."""

import argparse
import dataclasses
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from tileattn.files import write_atomically
from tileattn_bench import costs, cuda
from tileattn_bench.bench.peers import PEERS
from tileattn_bench.bench.roofs import bench_device
from tileattn_bench.output import print_json, print_table, progress
from tileattn_bench.peak_memory import record
from tileattn_bench.profile.allocations import OperationMemory, memory_by_operation
from tileattn_bench.units import format_bytes
from tileattn_bench.workload import (
    DTYPES,
    KERNELS,
    Call,
    Case,
    Override,
    Workload,
    add_case_arguments,
    add_variant_argument,
    case_from,
    parse_config,
)

IMPLEMENTATIONS = ("tileattn", "naive", "sdpa")
CPU_SEQ, CPU_HEADS = 512, 8  # small enough for the interpreter
MAX_CPU_BYTES = 2**29  # the limit on the score matrix, and on the inputs, with no GPU
SMALL = 0.01  # Operations that allocate less than this fraction of the peak share one row.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kernel", nargs="?", choices=KERNELS, default="prefill", help="default: %(default)s")
    text = "the implementation to profile (default: %(default)s)"
    parser.add_argument("--impl", choices=IMPLEMENTATIONS, default="tileattn", help=text)
    parser.add_argument("--config", help="tile settings for our kernel, such as block_m=128,num_warps=8")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="save a Chrome trace, for ui.perfetto.dev")
    parser.add_argument("--snapshot", type=Path, metavar="FILE", help="save a CUDA memory snapshot")
    add_variant_argument(parser)
    add_case_arguments(parser)


def run(args: argparse.Namespace) -> int:
    device = bench_device()
    case = _case(args, device)
    try:
        with progress(None, "warming up", 2) as bar:
            call = _call(Workload(case, device), args.impl, parse_config(args.config or "", case.work, args.variant))
            if args.execution.executor != "interpreter":
                call()  # This warm-up compiles the kernels and allocates any lasting workspaces.
            bar.update()
            bar.set_description("profiling")
            profiler = record(call, device)
        if args.snapshot:
            _save(args.snapshot, lambda draft: cuda.save_memory_snapshot(call, draft))
    except torch.OutOfMemoryError:
        raise ValueError(f"{args.impl} ran out of memory at {case}; its scores take {_scores(case)}") from None
    found = memory_by_operation(profiler, device)
    if args.trace:
        _save(args.trace, lambda draft: profiler.export_chrome_trace(str(draft)))

    peak = sum(entry.bytes_at_peak for entry in found)
    if args.json:
        head = {"implementation": args.impl, "case": dataclasses.asdict(case), "device": device.type}
        print_json(head | {"peak_bytes": peak, "operations": [dataclasses.asdict(entry) for entry in found]})
    else:
        notes = [f"Peak: {format_bytes(peak, binary=True)} beyond the inputs. One score matrix is {_scores(case)}."]
        notes += ["The trace's times are the CPU's, not a GPU's."] * bool(args.trace and device.type == "cpu")
        print_table(
            [_row(entry) for entry in _folded(found, SMALL * peak)],
            title=f"{args.impl} on {device.type}, {case}",
            notes=notes,
        )
    return 0


def _case(args: argparse.Namespace, device: torch.device) -> Case:
    if args.config and args.impl != "tileattn":
        raise ValueError(f"--config sets the tiles of our kernels, so it does not go with --impl {args.impl}")
    if device.type == "cuda":
        return case_from(args, args.kernel)
    if args.snapshot:
        raise ValueError("--snapshot records CUDA's allocator, and there is no GPU; --trace works without one")
    heads = args.heads or args.kv_heads or CPU_HEADS
    case = case_from(args, args.kernel, seq=CPU_SEQ, heads=heads, kv_heads=heads)
    inputs = costs.kv_bytes(case.batch * max(case.seq, case.page_size), case.heads, max(case.dims), 2)
    if max(inputs, _score_bytes(case)) > MAX_CPU_BYTES:
        raise ValueError(f"{case} is too large with no GPU; `tileattn plan` gives sizes without running anything")
    return case


def _call(work: Workload, implementation: str, settings: Override) -> Call:
    config = work.config(settings)

    def bind() -> Call:
        if implementation == "sdpa":
            return PEERS["unfused" if work.case.quantised else "sdpa"].bind(work)
        return work.reference() if implementation == "naive" else work.ours(config)

    # For backward, binding runs the forward pass, and what that saves is most of the cost.
    return (lambda: bind()()) if work.case.kernel == "backward" else bind()


def _save(path: Path, write: Callable[[Path], object]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, path.name or "draft")  # torch compresses a trace whose name ends in .gz
        write(draft)
        write_atomically(path, draft.read_bytes())


def _score_bytes(case: Case) -> int:
    return costs.score_bytes(case.batch, case.queries, case.seq, case.heads, DTYPES[case.dtype].itemsize)


def _scores(case: Case) -> str:
    return format_bytes(_score_bytes(case), binary=True)


def _folded(found: list[OperationMemory], least: float) -> list[OperationMemory]:
    small = [entry for entry in found if entry.allocated_bytes < least]
    if len(small) < 2:
        return found
    totals = map(
        sum, zip(*((each.allocations, each.allocated_bytes, each.bytes_at_peak) for each in small), strict=True)
    )
    return [entry for entry in found if entry not in small] + [
        OperationMemory(f"{len(small)} smaller operations", [], *totals)
    ]


def _row(entry: OperationMemory) -> dict[str, object]:
    return {
        "operation": entry.operation,
        "inputs": " ".join(dict.fromkeys(f"({', '.join(map(str, shape))})" for shape in entry.input_shapes)),
        "allocations": entry.allocations,
        "allocated": format_bytes(entry.allocated_bytes, binary=True),
        "held at the peak": format_bytes(entry.bytes_at_peak, binary=True) if entry.bytes_at_peak else None,
    }
