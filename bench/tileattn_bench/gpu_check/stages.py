"""The commands of each stage, the most telling stage first."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

Command = list[str]

# What the interpreter can say least about: inline PTX, real tiles on real shapes, exact bytes, graphs.
TELLING = ("test_unpack", "test_on_a_card", "test_launches", "test_append", "test_hazards", "test_decode")
TUNE_SECONDS = {"decode --kv-dtype bf16 fp8 int8": 200, "prefill": 90, "backward": 90}


class Place(NamedTuple):
    folder: Path
    tests: Path
    on_gpu: bool


def _module(name: str, *arguments: object) -> Command:
    return [sys.executable, "-m", name, *map(str, arguments)]


def _pytest(*arguments: object) -> list[Command]:
    return [_module("pytest", "-q", "-n", "auto", "--maxprocesses", 16, "--tb=short", *arguments)]


def _telling(place: Place) -> list[Path]:
    return [place.tests / "kernels" / f"{name}.py" for name in TELLING]


def _other_tests(place: Place) -> list[Command]:
    ignored = (f"--ignore={path}" for path in _telling(place))
    return _pytest(place.tests / "kernels", place.tests / "test_examples.py", *ignored)


def _repeats(place: Place) -> list[Command]:
    return [_module("tileattn_bench.gpu_check.repeats", *([] if place.on_gpu else ["--small"]))]


def _sanitize(tool: str, place: Place) -> list[Command]:
    """Without torch's pooling each tensor is an allocation of its own, whose edges the tool knows. A CPU has ours."""
    small = _module("tileattn_bench.gpu_check.repeats", "--small")
    if not place.on_gpu:
        return [["env", "TILEATTN_CHECK_ACCESS=1", *small]]
    options = ["--tool", tool, "--error-exitcode", "1", "--target-processes", "all"]
    return [["compute-sanitizer", *options, "env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", *small]]


def _targets(part: str, place: Place) -> list[Command]:
    return [_module("tileattn_bench.gpu_check.targets", part, place.folder)]


def _tune(place: Place) -> list[Command]:
    table = place.folder / "tuned.json"
    return [
        _module("tileattn_bench", "tune", *kernel.split(), "--budget", seconds, "--table", table)
        for kernel, seconds in TUNE_SECONDS.items()
    ]


STAGES: dict[str, Callable[[Place], list[Command]]] = {
    "tests": lambda place: _pytest(*_telling(place)),
    "decode-targets": partial(_targets, "decode"),
    "prefill-targets": partial(_targets, "prefill"),
    "repeats": _repeats,
    "memcheck": partial(_sanitize, "memcheck"),
    "racecheck": partial(_sanitize, "racecheck"),
    "other-tests": _other_tests,
    "tune": _tune,
}
