"""The stage `vllm` of scripts/gpu-check, with made-up rates. tests/vllm runs its engines."""

import json
import math

import pytest

from tileattn.runtime.gpu import ARCHITECTURES
from tileattn_bench.gpu_check import vllm_stage
from tileattn_bench.gpu_check.folder import Folder
from tileattn_bench.gpu_check.machine import GIB, Machine
from tileattn_bench.gpu_check.progress import StageProgress
from tileattn_bench.gpu_check.runner import CannotRun, CommandResult, StageRunner

CARD = Machine("cuda", ARCHITECTURES[90], 24 * GIB)
RATES = {("TILEATTN", "auto"): 110, ("TILEATTN", "int8_per_token_head"): 160, ("TRITON_ATTN", "auto"): 100}
RATES[None, "auto"] = 220
CRASH = CommandResult(1, "ValueError: no such kernel\n[shutdown] complete")


def runner_on(machine, path):
    folder = Folder(path, machine)
    folder.stages["vllm"] = StageProgress()
    return StageRunner("vllm", folder, math.inf, path)


@pytest.fixture
def steps_with(tmp_path, monkeypatch):
    """An engine's entry in `changes` is its rate, or else what `StageRunner.run` returns for it."""

    def compare(changes):
        def run(command, timeout, env):
            function, *_, cases, settings = json.loads(command[-1].read_text())
            rate = (RATES | changes)[settings["attention_backend"], settings.get("kv_cache_dtype", "auto")]
            if not isinstance(rate, int):
                return rate
            rates = {f"{phase}, {case}": rate for case in cases for phase in ("prefill", "decode")}
            command[-1].write_text(json.dumps(rates if function == "rates" else 0.001))
            return CommandResult(0, "")

        monkeypatch.setattr(runner := runner_on(CARD, tmp_path), "run", run)
        monkeypatch.setattr(vllm_stage.metadata, "version", lambda name: "0.36.0")
        vllm_stage.compare_backends(runner)
        return runner.progress.steps

    return compare


def test_the_goals_are_against_triton_in_16_bits(steps_with):
    steps = steps_with({})
    assert {step.result for step in steps.values()} == {"passed"}
    assert [(each.ratio, each.goal) for each in steps["16 bits"].verdicts] == [(1.1, 1)] * 6
    found = [(each.case, each.ratio, each.goal) for each in steps["8 bits"].verdicts]
    assert found == [("prefill, 10 x 32k", 1.6, None), ("decode, 10 x 32k", 1.6, 1.5)]
    assert {(each.ratio, each.goal) for each in steps["vLLM's default"].verdicts} == {(0.5, None)}


@pytest.mark.parametrize(
    ("changes", "results"),
    [
        ({("TRITON_ATTN", "auto"): 108}, ["passed", "passed", "missed", "passed"]),
        ({("TRITON_ATTN", "auto"): 111}, ["passed", "missed", "missed", "passed"]),
        ({("TRITON_ATTN", "auto"): CRASH}, ["passed", "not judged", "not judged", "passed"]),
        ({("TILEATTN", "int8_per_token_head"): CRASH}, ["passed", "passed", "failed", "passed"]),
        ({("TILEATTN", "int8_per_token_head"): None}, ["passed", "passed", "waiting", "waiting"]),
    ],
    ids=["8_bits_too_slow", "both_too_slow", "the_peer_fails", "ours_fails", "out_of_time"],
)
def test_each_outcome(steps_with, changes, results):
    steps = steps_with(changes)
    assert [step.result for step in steps.values()] == results
    assert "failed" not in results or steps["8 bits"].detail == "TILEATTN: ValueError: no such kernel"


def test_it_needs_a_card_and_vllm(tmp_path, monkeypatch):
    with pytest.raises(CannotRun, match="only a GPU"):
        vllm_stage.compare_backends(runner_on(CARD._replace(executor="emulator"), tmp_path))
    monkeypatch.setattr("sys.path", [])
    with pytest.raises(CannotRun, match="vLLM is not installed"):
        vllm_stage.compare_backends(runner_on(CARD, tmp_path))
