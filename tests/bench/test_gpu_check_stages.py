"""What the stages of scripts/gpu-check catch, on planted faults and on stand-ins for the card's tools."""

import importlib
import math
import os
import pkgutil
import sys
import time
from pathlib import Path

import pytest
import torch
import triton

import tileattn.device
from bench.worker_jobs import act_on_sample
from tileattn.runtime.gpu import ARCHITECTURES
from tileattn_bench.gpu_check import (
    compiling,
    emulation,
    pytest_stage,
    repeats,
    run_samples,
    sanitizers,
    timing,
)
from tileattn_bench.gpu_check.folder import Folder
from tileattn_bench.gpu_check.machine import GIB, Machine
from tileattn_bench.gpu_check.progress import StageProgress
from tileattn_bench.gpu_check.runner import CannotRun, StageRunner
from tileattn_bench.gpu_check.sample_calls import FAMILIES, SAMPLES, Sample, cache_tensors, checked, copied_to, results
from tileattn_bench.gpu_check.stages import STAGES
from tileattn_bench.gpu_check.targets import prefill_groups
from tileattn_bench.workload import Case, Workload

H100 = ARCHITECTURES[90]
CARD, NO_CARD = Machine("cuda", H100, 4 * GIB), Machine("interpreter", H100)
TINY = Sample(Case(seq=16, heads=1, kv_heads=1))


@pytest.fixture
def runner_of(tmp_path):
    def make(stage, machine=CARD, seconds=math.inf):
        folder = Folder(tmp_path, machine)
        folder.stages.setdefault(stage, StageProgress())
        return StageRunner(stage, folder, time.monotonic() + seconds, tmp_path / "tests")

    return make


def outcomes(runner):
    return {name.rpartition(":")[2]: (step.result, step.detail) for name, step in runner.progress.steps.items()}


def test_every_stage_names_a_function():
    assert all(callable(pkgutil.resolve_name(f"tileattn_bench.gpu_check.{each.function}")) for each in STAGES.values())


def test_the_samples_launch_every_kernel_and_each_is_compiled_once():
    modules = (module.name for module in pkgutil.walk_packages(tileattn.device.__path__, "tileattn.device."))
    kernels = {name for module in modules for name in vars(importlib.import_module(module)) if name.endswith("_kernel")}
    kernels.remove("keep_pattern_kernel")  # A sample must repeat its bits, so dropout is left to the `tests` stage.
    kernels.remove("rotary_kernel")  # So is the drop-in's rotary embedding, since a sample's result is attention.
    for chosen in list(SAMPLES.values()), [sample.small() for sample in SAMPLES.values()]:
        jobs = compiling.compilations(chosen * 2, H100)
        assert {compiling.launches(job.sample, H100)[job.launch].kernel.__name__ for job in jobs} == kernels
        assert jobs == compiling.compilations(chosen, H100)


def test_the_samples_run_the_plain_and_the_hopper_kernels_on_dense_and_on_paged_keys():
    choices = [launch.choice for each in SAMPLES.values() for launch in compiling.launches(each.small(), H100)]
    found = {(choice.kernel.name, choice.problem.paged) for choice in choices if choice}
    forward = {(name, paged) for name in ("prefill", "hopper_prefill") for paged in (False, True)}
    assert found >= forward | {("backward", False), ("hopper_backward", False)}


@pytest.mark.parametrize(
    "name",
    [
        "decode_step, fp8",
        "decode, e5m2, dim 64",
        "mixed batch, fp8",
        "merge_states",
        "decode_step, int8 K, int4 V",
        "latent decode_step, fp8",
        "sparse decode, latent",
    ],
)
def test_a_copy_of_the_inputs_gives_the_right_result_and_shares_nothing(device, name):
    work = SAMPLES[name].small().on("cpu")
    twin, before = copied_to(work, device), {name: x.clone() for name, x in cache_tensors(work).items()}
    assert checked(work, results(twin)).ok
    emulation.require_same_bytes(cache_tensors(work), before)
    if work.case.step:
        with pytest.raises(ArithmeticError, match="bytes of the cache's k differ"):
            emulation.require_same_bytes(cache_tensors(twin), before)


@pytest.mark.parametrize(
    ("factors", "message"), [([2], "off by"), ([1, 1, 1.01, 1], "1 of 3 calls"), ([1, math.nan, 1, 1], "1 of 3 calls")]
)
def test_a_wrong_or_changing_result_is_noticed(monkeypatch, factors, message):
    ours, factors = Workload.ours, iter(factors)
    monkeypatch.setattr(Workload, "ours", lambda work: lambda: ours(work)() * next(factors))
    with pytest.raises(ArithmeticError, match=message):
        repeats.check_repeats(TINY, 3)


@pytest.mark.parametrize("refills", [True, False])
def test_a_graph_must_refill_its_outputs(monkeypatch, refills):
    def capture(call):
        outputs = call()
        return lambda: refills and outputs[0].copy_(call()[0]), outputs

    monkeypatch.setattr(repeats.cuda, "capture", capture)
    if refills:
        assert "2 graph replays" in repeats.check_repeats(TINY, 2, graph=True)
    else:
        with pytest.raises(ArithmeticError, match="2 of 2 graph replays"):
            repeats.check_repeats(TINY, 2, graph=True)


def test_the_card_must_be_near_the_emulator():
    expected = torch.tensor([1.0, 2.0, 3.0, 4.0])
    near, far, nan = (expected + torch.tensor([0, 0, 0, step]) for step in (0.25, 1, math.nan))
    assert emulation.closeness([near], [expected], [0.5]).startswith("75.00% of the values are equal")
    for found in far, nan:
        with pytest.raises(ArithmeticError, match="of the tolerance"):
            emulation.closeness([expected, found], [expected, expected], [2, 0.5])


def test_a_card_that_the_emulator_does_not_know_is_skipped(runner_of, monkeypatch):
    monkeypatch.setattr(emulation.emulator, "unavailable", lambda: None)
    with pytest.raises(CannotRun, match="sm_100"):
        emulation.compare_all(runner_of("emulator", CARD._replace(gpu=ARCHITECTURES[100])))


def test_a_hang_a_fault_or_a_crash_costs_one_case(runner_of, monkeypatch):
    monkeypatch.setattr(run_samples, "compile_ahead", lambda runner, chosen: None)
    monkeypatch.setattr(run_samples, "TIMEOUT", 3)
    run_samples.run_each(runner := runner_of("smoke"), act_on_sample, small=False)
    assert {name: detail for name, (result, detail) in outcomes(runner).items() if result != "passed"} == {
        "decode, e5m2, dim 64": "no answer in 3 s",
        "decode_step, int8, rotated": "RuntimeError: CUDA error: an illegal memory access",
        "forward, dim 256, softcap": "the process died: Aborted",
    }


@pytest.fixture
def sanitizer(tmp_path, monkeypatch):
    """Installs a shell script as compute-sanitizer. Its last argument is the family."""
    monkeypatch.setattr(sanitizers, "compile_ahead", lambda runner, chosen: None)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))

    def install(body):
        (tmp_path / "bin").mkdir()
        (tmp_path / "bin" / "compute-sanitizer").write_text(f"#!/bin/bash\nPATH=/usr/bin:/bin\n{body}\n")
        (tmp_path / "bin" / "compute-sanitizer").chmod(0o755)

    return install


def test_the_sanitizer_is_given_our_kernels_and_only_its_clean_summary_passes(
    runner_of, sanitizer, monkeypatch, capsys
):
    sanitizer("""echo "pooling off: $PYTORCH_NO_CUDA_MEMORY_CACHING"; case "${@: -1}" in
        decode) echo "4 calls gave right results"; echo "========= ERROR SUMMARY: 0 errors" ;;
        forward) echo "========= ERROR SUMMARY: 2 errors"; exit 1 ;;
        backward) echo "detached" ;;
        "paged prefill") sleep 60 ;;
        *) echo "3 calls gave right results"; echo "========= ERROR SUMMARY: 0 errors" ;;
    esac""")
    monkeypatch.setattr(sanitizers, "TIMEOUT", 2)
    sanitizers.sanitize(runner := runner_of("racecheck"))
    assert outcomes(runner) == {
        "decode": ("passed", "ERROR SUMMARY: 0 errors"),
        "forward": ("failed", "exit status 1: ERROR SUMMARY: 2 errors"),
        "backward": ("failed", "compute-sanitizer gave no clean summary: detached"),
        "paged prefill": ("failed", "timed out after 2 s"),
        **dict.fromkeys(list(FAMILIES)[4:], ("passed", "ERROR SUMMARY: 0 errors")),
    }
    log = capsys.readouterr().err
    names = "dkdv", "dq", "hopper_backward", "hopper_prefill", "prepare_backward", "round_dq"
    kernels = " ".join(f"--kernel-name kns={name}_kernel" for name in names)
    assert f"{kernels} {sys.executable} -m tileattn_bench.gpu_check.sanitizers backward\npooling off: 1" in log
    assert log.count("--tool racecheck") == len(FAMILIES)


@pytest.mark.parametrize(
    ("calls", "summary", "result"),
    [
        (sanitizers.FINISHED, "RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)", "passed"),
        (sanitizers.FINISHED, "RACECHECK SUMMARY: 2 hazards displayed (0 errors, 2 warnings)", "failed"),
        ("Segmentation fault", "ERROR SUMMARY: 0 errors", "failed"),
    ],
)
def test_the_sanitizers_exit_status_alone_is_no_pass(runner_of, sanitizer, calls, summary, result):
    sanitizer(f"echo '{calls}'; echo '========= {summary}'")
    sanitizers.sanitize(runner := runner_of("racecheck"))
    assert runner.progress.result == result


def test_a_sanitizer_that_is_missing_or_refuses_the_card_is_skipped(runner_of, sanitizer):
    with pytest.raises(CannotRun, match="not installed"):
        sanitizers.sanitize(runner_of("memcheck"))
    sanitizer("echo '========= Error: Device not supported. Please refer to the manual'; exit 1")
    with pytest.raises(CannotRun, match="Device not supported"):
        sanitizers.sanitize(runner_of("memcheck"))


def test_a_command_that_the_deadline_cuts_short_stays_waiting(runner_of, sanitizer):
    sanitizer("sleep 60")
    sanitizers.sanitize(runner := runner_of("memcheck", seconds=1))
    assert set(outcomes(runner).values()) == {("waiting", "")}


def test_inductor_leaves_the_children_their_ptxas(monkeypatch):
    from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path

    monkeypatch.setenv("TRITON_PTXAS_PATH", "")
    del os.environ["TRITON_PTXAS_PATH"]
    before = triton.knobs.nvidia.ptxas.path
    for name, value in CARD.environment().items():
        monkeypatch.setenv(name, value)
    _set_triton_ptxas_path()
    assert triton.knobs.nvidia.ptxas.path == before


@pytest.mark.interpreter
def test_targets_with_no_gpu_are_measured_and_not_judged(runner_of, tmp_path, monkeypatch):
    monkeypatch.setitem(timing.GROUPS, "prefill-targets", lambda: dict(list(prefill_groups().items())[:2]))
    timing.time_targets(runner := runner_of("prefill-targets", NO_CARD))
    assert runner.progress.result == "not judged" and runner.progress.finished
    rows = timing.read_run(tmp_path / "prefill.json").rows
    assert len(rows) == 5 and {(row.status, row.seconds) for row in rows} == {("ok", None)}


PLANTED_TESTS = """
import os, time, pytest, torch

@pytest.fixture
def bad_teardown():
    yield
    raise OSError("in teardown")

@pytest.mark.pairwise
def test_passes(): pass
@pytest.mark.cuda
def test_fails(): raise ValueError("planted")
@pytest.mark.cuda
def test_skips(): pytest.skip()
@pytest.mark.cuda
def test_fails_late(bad_teardown): pass

def test_hangs(): time.sleep(600)
def test_faults():
    def synchronize(): raise RuntimeError("CUDA error")
    torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, synchronize
    synchronize()
def test_faults_unnoticed():
    def synchronize(): raise RuntimeError("CUDA error")
    torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, synchronize
def test_after_the_fault(): assert not torch.cuda.is_initialized()
"""
PLANTED_HOPPER_TESTS = """
import pytest

@pytest.fixture
def device(): pass

def test_on_the_card(device): pass
def test_only_in_the_emulator(): pass
"""


@pytest.fixture
def planted_tests(tmp_path, monkeypatch):
    monkeypatch.setattr(Machine, "processes", lambda machine, bytes_each: 1)
    Path(tmp_path, "tests", "kernels").mkdir(parents=True)
    Path(tmp_path, "tests", "kernels", "test_planted.py").write_text(PLANTED_TESTS)


def test_each_priority_test_is_a_step_and_none_runs_twice(runner_of, planted_tests):
    runner = runner_of("tests", NO_CARD)
    (runner.tests / "kernels" / "test_hopper_planted.py").write_text(PLANTED_HOPPER_TESTS)
    runner.report("tests/kernels/test_planted.py::test_skips", pytest_stage.StepResult("passed", "in an earlier run"))
    pytest_stage.run_tests(runner)
    assert outcomes(runner) == {
        "test_on_the_card": ("passed", ""),
        "test_passes": ("passed", ""),
        "test_fails": ("failed", "ValueError: planted"),
        "test_skips": ("passed", "in an earlier run"),
        "test_fails_late": ("failed", "OSError: in teardown"),
    }


def test_no_test_passes_on_the_cpu_in_place_of_the_card(runner_of, planted_tests, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    pytest_stage.run_tests(runner := runner_of("tests", CARD))
    assert set(outcomes(runner).values()) == {("failed", "RuntimeError: this test's process finds no card")}


@pytest.mark.long
def test_a_test_that_hangs_or_faults_or_cannot_be_imported_costs_one_step(runner_of, planted_tests, monkeypatch):
    monkeypatch.setattr(pytest_stage, "TIMEOUT", 3)
    runner = runner_of("other-tests", NO_CARD)
    (runner.tests / "kernels" / "test_broken.py").write_text("import no_such_module")
    pytest_stage.run_tests(runner)
    assert outcomes(runner) == {
        "tests/kernels/test_broken.py": ("failed", "ModuleNotFoundError: No module named 'no_such_module'"),
        "test_hangs": ("failed", "its process died, or took over 3 s"),
        "test_faults": ("failed", "RuntimeError: CUDA error"),
        "test_faults_unnoticed": ("failed", "its process died, or took over 3 s"),
        "test_after_the_fault": ("passed", ""),
    }
