"""The `card` block: what it records, what it refuses, and that it leaves the process as it was."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

import tileattn
from tileattn import emulator

pytestmark = pytest.mark.emulator


@triton.jit
def scale_kernel(x, factor, out, count, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < count) * tl.load(factor), i < count)


@pytest.mark.parametrize("arch", emulator.ARCHS)
def test_a_launch_is_recorded_with_its_bytes(card, arch):
    x, factor, out = torch.randn(1000), torch.tensor([3.0]), torch.empty(1000).half()
    scale_kernel[(4,)](x, factor, out, 1000, 256, num_warps=2)
    (launch,) = card.launches
    assert torch.equal(out, (3 * x).half())
    assert (launch.name, launch.grid) == ("scale_kernel", (4, 1, 1)) and f".target {arch}" in launch.ptx
    assert (launch.loaded(x), launch.loaded(out), launch.stored(x), launch.stored(out)) == (4000, 0, 0, 2000)
    assert launch.loaded(factor) == 4 * 2 * 4  # once for each warp
    assert card.loaded() == launch.loaded(x, factor)


def test_blocks_nest_and_survive_an_error(card):
    x = torch.ones(256)
    with pytest.raises(emulator.Fault), emulator.card("sm_80") as inner:
        scale_kernel[(1,)](x, x, torch.empty(256), 256, 256)
        scale_kernel[(2,)](x, x, torch.empty(256), 512, 256)
    scale_kernel[(1,)](x, x, torch.empty(256), 256, 256)
    assert [".target sm_80" in launch.ptx for launch in inner.launches + card.launches] == [True, False]


def test_other_threads_share_the_card_and_cannot_open_their_own(card):
    x = torch.ones(256)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda _: scale_kernel[(1,)](x, x, torch.empty(256), 256, 256), range(4)))
        with pytest.raises(RuntimeError, match="another thread has the emulator on"):
            threads.submit(emulator.card("sm_80").__enter__).result()
    assert len(card.launches) == 4


def test_an_autotuner_that_began_in_the_emulator_times_on_a_card_afterwards(monkeypatch):
    benchmarker = triton.runtime.driver.active.get_benchmarker()
    real_driver = SimpleNamespace(get_benchmarker=lambda: lambda call, quantiles: ["timed"])
    with monkeypatch.context() as patches:
        patches.setattr(triton.runtime.driver, "_active", real_driver)
        assert benchmarker(list, quantiles=(0.5,)) == ["timed"]
    with pytest.raises(emulator.Unsupported, match="nothing can be timed"):
        triton.testing.do_bench(list)


def test_a_config_that_the_card_cannot_hold_is_refused():
    q = torch.zeros(1, 256, 1, 128).half()
    with emulator.card("sm_89"), pytest.raises(ValueError, match="shared memory, and NVIDIA L40S has"):
        tileattn.attention(q, q, q, config=tileattn.PrefillConfig(block_m=16, block_n=64, num_stages=8))


@pytest.mark.parametrize(
    "arguments, words",
    [
        ({"arch": "sm_100"}, "one of sm_80, sm_89, sm_90, got 'sm_100'"),
        ({"arch": 90}, "one of sm_80, sm_89, sm_90, got 90"),
        ({"arch": "sm_90", "sm_count": 0}, "sm_count must be at least 1"),
        ({"arch": "sm_90", "schedule": "random"}, "schedule must be an int"),
    ],
)
def test_bad_arguments(arguments, words):
    with pytest.raises((ValueError, TypeError), match=words), emulator.card(**arguments):
        pass


def python(source, tmp_path, **variables):
    (tmp_path / "script.py").write_text(source)
    environment = os.environ | {"TILEATTN_EMULATE": "", "TRITON_INTERPRET": "0"} | variables
    return subprocess.run([sys.executable, tmp_path / "script.py"], env=environment, capture_output=True, text=True)


BEFORE_AND_AFTER = """
import gc, os, pytest, torch, triton, tileattn
from triton.backends.nvidia import driver

def state():
    libraries = {line.split()[-1] for line in open("/proc/self/maps") if "libcuda.so" in line}
    return dict(os.environ), libraries, triton.runtime.driver._active, driver.PyCUtensorMap, dict(vars(torch.Tensor))

def merge():
    return tileattn.merge_states(torch.ones(2, 5, 16), torch.zeros(2, 5))[0]

has_card, before = torch.cuda.is_available(), state()
with tileattn.emulator.card("sm_90"):
    assert merge().eq(1).all()
gc.collect()
assert (has_card, before) == (torch.cuda.is_available(), state())
with pytest.raises(ValueError, match="must be on a CUDA device"):
    merge()
"""


def test_the_process_is_left_as_it_was(tmp_path):
    run = python(BEFORE_AND_AFTER, tmp_path)
    assert (run.returncode, run.stderr) == (0, "")


STRAY = """
import torch, triton, triton.language as tl, tileattn

@triton.jit
def stray(x):
    tl.store(x + 9, 1)

stray[(1,)](torch.zeros(4))
"""


def test_an_error_quotes_the_source_where_it_is_now(tmp_path):
    """The second run finds the first one's PTX in Triton's cache."""
    for folder in tmp_path / "old", tmp_path / "new":
        folder.mkdir()
        assert f"{folder}/script.py:6: tl.store(x + 9, 1)" in python(STRAY, folder, TILEATTN_EMULATE="sm_90").stderr


@pytest.mark.parametrize(
    "variables, words",
    [
        ({"TRITON_INTERPRET": "1"}, "nothing compiles while TRITON_INTERPRET is set"),
        ({"CC": "no-such-compiler"}, "there is no C compiler"),
        ({"CC": "false"}, "cannot read Python.h"),
        ({"TILEATTN_EMULATE": "90"}, "TILEATTN_EMULATE must be one of sm_80"),
    ],
)
def test_a_process_that_cannot_emulate_says_why(tmp_path, variables, words):
    assert words in python("import tileattn", tmp_path, **{"TILEATTN_EMULATE": "sm_90"} | variables).stderr
