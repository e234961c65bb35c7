"""Inside pytest: picks a stage's tests, tells each outcome as a line of JSON, and ends a worker that is stuck.

xdist blames a worker's death on the test that it was running, and starts another for the rest.
"""

import faulthandler
import json
import os
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest
import torch

# What a CPU can say least about, beside the marked tests: inline PTX, CUDA graphs and torch.compile.
TELLING_MARKERS = ("cuda", "pairwise", "compiled")
TELLING_FILES = ("test_unpack.py", "test_launches.py", "test_torch_compile.py")

ORDERS = json.loads(Path(os.environ["TILEATTN_GPU_CHECK_ORDERS"]).read_text())


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Worker() if hasattr(config, "workerinput") else _Controller())


class _Worker:
    def __init__(self) -> None:
        self._log = os.dup(2)  # pytest captures descriptor 2 while a test runs.

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        # This imports Triton, so it must come after conftest.py has chosen the executor.
        from tileattn_bench.inspect.cache_keys import settle_cache_keys

        settle_cache_keys()
        done = set(ORDERS["done"])
        items[:] = [item for item in items if _is_telling(item) == ORDERS["telling"] and item.nodeid not in done]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        if ORDERS["card"] and not torch.cuda.is_available():  # conftest.py has then chosen the interpreter.
            raise RuntimeError("this test's process finds no card")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        faulthandler.dump_traceback_later(ORDERS["timeout"], exit=True, file=self._log)
        outcome = yield
        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        except RuntimeError as error:  # After a fault on the card, every later test of this process would fail.
            os.write(self._log, f"{item.nodeid} left a fault on the card: {error}\n".encode())
            os._exit(1)
        faulthandler.cancel_dump_traceback_later()
        return outcome


class _Controller:
    def __init__(self) -> None:
        self._planned = False
        self._reports: dict[str, pytest.TestReport] = {}  # of tests that have passed or skipped so far

    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        if not self._planned:
            _tell(tests=ids)
            self._planned = True

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            _tell_outcome(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            _tell_outcome(report)
        elif report.when != "teardown":
            self._reports[report.nodeid] = report
        elif report.nodeid in self._reports:
            _tell_outcome(self._reports.pop(report.nodeid))


def _is_telling(item: pytest.Item) -> bool:
    return item.path.name in TELLING_FILES or any(map(item.get_closest_marker, TELLING_MARKERS))


def _tell_outcome(report: pytest.TestReport | pytest.CollectReport) -> None:
    text = report.longreprtext if report.failed else ""
    errors = [line[1:].strip() for line in text.splitlines() if line.startswith("E ")]
    if errors:
        detail = errors[0]
    else:
        detail = f"its process died, or took over {ORDERS['timeout']:g} s" if "crashed" in text else text
    _tell(
        test=report.nodeid, result=report.outcome, detail=" ".join(detail.split())[:300], traceback=text and f"{text}\n"
    )


def _tell(**event: Any) -> None:
    with open(ORDERS["events"], "a") as events:
        print(json.dumps(event), file=events)
