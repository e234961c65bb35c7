"""One suite for three executors: the emulator if TILEATTN_EMULATE is set, else a card, else the interpreter."""

import os
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
if os.environ.get("TILEATTN_EMULATE"):
    EXECUTOR = "emulator"
elif torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1":
    EXECUTOR = "cuda"
else:
    EXECUTOR = "interpreter"

# Before anything imports Triton, which reads its setting when a kernel is defined.
if EXECUTOR == "interpreter":
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["TILEATTN_TUNED"] = "off"

# Subprocesses find the packages without an install.
roots = [str(ROOT / name) for name in ("kernels", "reference", "bench", "tests")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*roots, os.environ.get("PYTHONPATH")]))

# Peak memory grows with the thread count, and parallel workers would fight over the cores.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

pytest.register_assert_rewrite("support")

import tileattn  # noqa: E402, F401 - this turns on the emulator or mends the interpreter, also for tests of plain Triton


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a card")
    config.addinivalue_line("markers", "interpreter: needs the interpreter")
    config.addinivalue_line("markers", "long: runs only in scripts/test-long")


def pytest_runtest_setup(item):
    for name in "cuda", "interpreter":
        if name != EXECUTOR and item.get_closest_marker(name):
            pytest.skip(f"runs only on {name}")


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", 0) if EXECUTOR == "cuda" else torch.device("cpu")


@pytest.fixture(autouse=True)
def access_check():
    """A load or store outside the tensors passed in fails the test, and so does a race between two programs."""
    if EXECUTOR != "interpreter":
        yield
        return
    from tileattn.interpreter import check_access

    with check_access():
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
