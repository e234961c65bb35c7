"""Serves random models with vLLM: checks the backend under CUDA graphs, and times it beside vLLM's own backends."""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

from tileattn_bench.gpu_check.machine import GIB
from tileattn_bench.gpu_check.progress import StepResult
from tileattn_bench.gpu_check.runner import CannotRun, StageRunner
from tileattn_bench.gpu_check.verdicts import TargetVerdict

TIMEOUT = 300  # for one engine
OURS, TRITON = "TILEATTN", "TRITON_ATTN"
ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
ENVIRONMENT |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}  # The engine then compiles in the process that watches for it.

LONG = 32768  # tokens, which take 1 GiB in 16 bits
# A quarter of Llama 8B's layers and of its vocabulary, which leaves attention its share of a step.
MODEL = {"num_hidden_layers": 8, "vocab_size": 32064, "hidden_size": 4096, "intermediate_size": 14336}
MODEL |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": LONG + 1024}


class Unfinished(Exception):
    """The deadline came first."""


class EngineFailed(Exception):
    """Its message is the engine's last line."""


def compare_backends(runner: StageRunner) -> None:
    if not runner.machine.has_card:
        raise CannotRun("only a GPU gives a time; scripts/test-vllm checks the backend without one")
    try:
        metadata.version("vllm")
    except metadata.PackageNotFoundError:
        raise CannotRun("vLLM is not installed") from None
    for name in runner.plan(STEPS):
        try:
            runner.report(name, STEPS[name](runner))
        except EngineFailed as error:
            runner.report(name, StepResult("failed", str(error)))
        except Unfinished:
            return


def _check_graphs(runner: StageRunner) -> StepResult:
    settings = {"attention_backend": OURS, "dtype": "float16", "max_num_seqs": 8, "max_num_batched_tokens": 512}
    error = _run(runner, ["accuracy", [700, 3, 40, 1, 300, 17, 2500], settings], VLLM_GPU_SYNC_CHECK="error")
    return StepResult("passed", f"error {error:.2g}, with no compilation and no wait for the GPU in a step")


def _time_16_bits(runner: StageRunner) -> StepResult:
    cases = {"1 x 1k": (1, 1024), "64 x 1k": (64, 1024)} | _long_case(runner)
    ours = _rates(runner, cases, OURS)
    return _judged(_compare(runner, cases, "16 bits", ours, TRITON, dict.fromkeys(ours, 1.0)))


def _time_8_bits(runner: StageRunner) -> StepResult:
    cases = _long_case(runner)
    ours = _rates(runner, cases, OURS, "int8_per_token_head")
    return _judged(_compare(runner, cases, "INT8", ours, TRITON, {f"decode, {name}": 1.5 for name in cases}))


def _time_default(runner: StageRunner) -> StepResult:
    cases = {"64 x 1k": (64, 1024)} | _long_case(runner)
    return _judged(_compare(runner, cases, "16 bits", _rates(runner, cases, OURS), None, {}))


# Both sides of a ratio are measured in one step, and so in one run. Two engines leave that step within a run's budget.
STEPS: dict[str, Callable[[StageRunner], StepResult]] = {
    "CUDA graphs": _check_graphs,
    "16 bits": _time_16_bits,
    "8 bits": _time_8_bits,
    "vLLM's default": _time_default,
}


def _long_case(runner: StageRunner) -> dict[str, tuple[int, int]]:
    """The 16-bit cache takes up to 45% of the card."""
    requests = max(min(int(0.45 * runner.machine.memory / GIB), 32), 1)
    return {f"{requests} x 32k": (requests, LONG)}


def _rates(runner: StageRunner, cases: Any, backend: str | None, kv_cache_dtype: str = "auto") -> dict[str, float]:
    settings = {"attention_backend": backend, "kv_cache_dtype": kv_cache_dtype, "dtype": "bfloat16", "max_num_seqs": 64}
    return _run(runner, ["rates", MODEL, cases, settings])


def _compare(
    runner: StageRunner, cases: Any, kind: str, ours: dict[str, float], peer: str | None, goals: dict[str, float]
) -> list[TargetVerdict]:
    """The peer always has a 16-bit cache. None is the backend that vLLM chooses by itself."""
    target = f"vLLM's tokens per second with {kind}, over {peer or 'its default'} in 16 bits"
    try:
        theirs = _rates(runner, cases, peer)
    except EngineFailed as error:
        return [TargetVerdict(target, name, None, goals.get(name), note=str(error)) for name in ours]
    notes = {name: f"{ours[name]:,.0f} against {theirs[name]:,.0f}" for name in ours}
    return [TargetVerdict(target, name, ours[name] / theirs[name], goals.get(name), note=notes[name]) for name in ours]


def _judged(verdicts: list[TargetVerdict]) -> StepResult:
    if any(verdict.ratio is None for verdict in verdicts):
        return StepResult("not judged", verdicts=verdicts)
    return StepResult("missed" if any(each.result == "missed" for each in verdicts) else "passed", verdicts=verdicts)


def _run(runner: StageRunner, request: list[Any], **variables: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "request.json")).write_text(json.dumps(request))
        command = [sys.executable, "-m", "tileattn_bench.gpu_check.vllm_engine", path]
        if (ran := runner.run(command, TIMEOUT, env=os.environ | ENVIRONMENT | variables)) is None:
            raise Unfinished
        if ran.status != 0:
            # vLLM logs its shutdown after a traceback.
            errors = [line for line in ran.output.splitlines() if "Error: " in line]
            reason = (
                f"no result in {TIMEOUT} s" if ran.status is None else errors[-1][:300] if errors else ran.last_line
            )
            raise EngineFailed(f"{request[-1]['attention_backend'] or 'the default backend'}: {reason}")
        return json.loads(path.read_text())
