"""Picks the subcommand, and turns its failure into one line."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

# Each is a module with add_arguments(parser) and run(args) -> exit status, imported only when asked for.
COMMANDS = {
    "bench": "memory, bandwidth and prefill tables against the roofline and the peers",
    "inspect": "compile a kernel for a named architecture and show what it costs; needs no GPU",
    "tune": "time tile configs on this GPU and keep the winners",
    "plan": "whether a model, a context and a batch fit, and how fast decode can be",
    "profile": "which operations allocate what",
}
RUNS_KERNELS = ("bench", "profile")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def interpret_without_gpu() -> None:
    """Must run before Triton is imported, which is when it reads the variable."""
    import torch

    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = Parser(prog="tileattn")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        if argv[:1] == [name]:
            if name in RUNS_KERNELS:
                interpret_without_gpu()
            module = importlib.import_module(f"tileattn_bench.{name}.command")
            module.add_arguments(command)
    args = parser.parse_args(argv)
    try:
        return module.run(args)
    except (ValueError, TypeError, OSError, ImportError) as error:
        print(f"tileattn {args.command}: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"tileattn {args.command}: interrupted", file=sys.stderr)
        return 130
