"""Runs the stages one after another, whatever fails, and keeps one summary."""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import torch

from tileattn import files
from tileattn_bench.cli import Parser
from tileattn_bench.gpu_check.stages import STAGES, Command, Place
from tileattn_bench.output import format_table, print_table

KIND = "GPU check"
STAGE_SECONDS, GRACE_SECONDS = 460, 15  # under eight minutes together


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="gpu-check", description="Everything that needs a card. Each stage ends within eight minutes.")
    parser.add_argument("folder", type=Path, help="for the summary, the logs and the results")
    parser.add_argument("--stage", nargs="+", choices=STAGES, default=list(STAGES), help="default: all")
    parser.add_argument("--tests", type=Path, default=Path("tests"), help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    place, record = Place(args.folder.resolve(), args.tests.resolve(), gpu is not None), args.folder / "summary.json"
    try:
        args.folder.mkdir(parents=True, exist_ok=True)
        earlier = files.read_document(record, KIND) if record.exists() else {"gpu": gpu, "stages": {}}
        if earlier["gpu"] != gpu or not isinstance(earlier.get("stages"), dict):
            raise ValueError(f"{record} is damaged, or is of another machine; name another folder")
    except (ValueError, OSError) as error:
        parser.error(str(error))

    results = earlier["stages"]  # so that stages run one at a time add up to one summary
    for name in args.stage:
        print(f"{name}...", file=sys.stderr)
        results[name] = run_stage(name, STAGES[name](place), place)
        files.write_document(record, files.document(KIND, gpu, stages=results))
        table = format_table(list(results.values()), markdown=True)
        files.write_atomically(args.folder / "summary.md", f"# GPU check: {gpu or 'no GPU'}\n\n{table}\n")
    notes = [] if gpu else ["There is no GPU here: the stages ran in the interpreter, and prove nothing about a card."]
    print_table(list(results.values()), notes=[*notes, f"Logs and results are in {args.folder}."])
    return int(any(results[name]["result"] not in ("passed", "skipped") for name in args.stage))


def run_stage(name: str, commands: list[Command], place: Place) -> dict[str, Any]:
    if missing := next((command[0] for command in commands if not shutil.which(command[0])), None):
        return {"stage": name, "result": "skipped", "seconds": 0, "last line": f"{missing} is not installed"}
    start, path = time.monotonic(), place.folder / f"{name}.log"
    environment = os.environ | ({} if place.on_gpu else {"TRITON_INTERPRET": "1"})
    with path.open("w") as log:
        outcomes = [_run(command, log, environment, start + STAGE_SECONDS) for command in commands]
    lines = path.read_text(errors="replace").strip().splitlines() or [""]
    result = next((outcome for outcome in outcomes if outcome != "passed"), "passed")
    return {"stage": name, "result": result, "seconds": round(time.monotonic() - start), "last line": lines[-1][:100]}


def _run(command: Command, log: IO[str], environment: dict[str, str], deadline: float) -> str:
    if time.monotonic() > deadline:
        return "out of time"
    process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, start_new_session=True)
    try:
        return "failed" if process.wait(deadline - time.monotonic()) else "passed"
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # pytest then reports what it has
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return "out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


if __name__ == "__main__":
    sys.exit(main())
