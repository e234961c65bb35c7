"""Runs the project's tests, with each test as a step."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tileattn_bench.gpu_check.machine import GIB
from tileattn_bench.gpu_check.process_tree import ProcessTree
from tileattn_bench.gpu_check.progress import Step
from tileattn_bench.gpu_check.turn import CannotRun, Ended, Turn, log_output

PLUGIN = "tileattn_bench.gpu_check.pytest_plugin"
TIMEOUT = 150  # for one test, with its compilations
BYTES_EACH = 4 * GIB
POLL_SECONDS = 0.2


def run_tests(turn: Turn) -> None:
    paths = [path for path in (turn.tests / "kernels", turn.tests / "test_examples.py") if path.exists()]
    if not paths:
        raise CannotRun(f"there are no tests in {turn.tests}")
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as output:
        orders, events = Path(scratch, "orders.json"), Path(scratch, "events")
        wanted = {"telling": turn.stage == "tests", "done": list(turn.done), "timeout": TIMEOUT, "events": str(events)}
        orders.write_text(json.dumps(wanted | {"card": turn.machine.has_card}))
        events.touch()
        command = [
            *(sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-p", PLUGIN),
            *("-n", turn.machine.processes(BYTES_EACH), "--maxschedchunk", 1, "--max-worker-restart", 1000),
            *(f"--rootdir={turn.tests.parent}", *paths),
        ]
        environment = os.environ | {"TILEATTN_GPU_CHECK_ORDERS": str(orders)}
        with ProcessTree(command, stdout=output, stderr=subprocess.STDOUT, env=environment, cwd=scratch) as pytest:
            status = _follow(turn, pytest, events)
        ended = Ended(status, log_output(command, output))
    if status is not None and not turn.progress.finished:
        raise RuntimeError(f"pytest ended early: {ended.last_line}")


def _follow(turn: Turn, pytest: ProcessTree, events: Path) -> int | None:
    """Report the plugin's events as they arrive, and return pytest's exit status, or None at the deadline."""
    status, seen = None, 0
    while status is None and turn.seconds_left > 0:
        status = pytest.wait(POLL_SECONDS)
        lines = events.read_text().split("\n")[:-1]  # The last may be half written.
        for event in map(json.loads, lines[seen:]):
            if "tests" in event:
                turn.plan(event["tests"])
            elif _is_news(event["result"], turn.done.get(event["test"])):
                print(event["traceback"], end="", file=sys.stderr)
                turn.report(event["test"], Step(event["result"], event["detail"]))
        seen = len(lines)
    return status


def _is_news(result: str, known: Step | None) -> bool:
    """A test's first failure stands. It may follow a pass, since a card reports a fault only when it is waited for."""
    return known is None or (result == "failed" and known.result != "failed")
