"""Each kernel, with its default config, must be right and then give the same bits again and again."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tileattn_bench import cuda
from tileattn_bench.bench.roofs import bench_device
from tileattn_bench.workload import Case, Check, Workload

REPEATS = 1000
CASES = [
    Case(kernel="prefill", batch=2, seq=2000),
    Case(kernel="backward", batch=2, seq=2000),
    Case(kernel="prefill", batch=2, seq=2000, kv_dtype="int8", lengths="ragged", q_len=150, window=200),
    Case(kernel="decode", batch=16, seq=8000, lengths="ragged"),
    Case(kernel="decode", batch=16, seq=8000, lengths="skewed", kv_dtype="fp8", step=True),
    Case(kernel="decode", batch=16, seq=8000, lengths="ragged", kv_dtype="int8", step=True, rotate=True, q_len=4),
]


def differing_repeats(case: Case, device: torch.device, repeats: int, graph: bool) -> int:
    work = Workload(case, device)

    def call() -> list[Tensor]:
        result = work.ours()()  # bound anew, so that a backward pass and its forward pass share a stream
        return [result] if isinstance(result, Tensor) else list(result)

    first = call()
    verdict = Check(work)(first)
    if not verdict.ok:
        raise ArithmeticError(f"off by {verdict.error:.3g}, and {verdict.limit:.3g} is allowed")
    again: Callable[[], Any] = call
    if graph:
        replay, results = cuda.capture(call)

        def again() -> list[Tensor]:
            for result in results:
                result.fill_(torch.nan)
            replay()
            return results

    return sum(not all(map(torch.equal, again(), first)) for _ in range(repeats))


def main(small: bool) -> int:
    """Small cases run twice and with no graph, which suits a sanitizer or the interpreter."""
    device, failures = bench_device(), 0
    for case in CASES:
        if small:
            case = dataclasses.replace(case, batch=2, seq=300, heads=4, kv_heads=1)
        for graph in (False,) if small else (False, True):
            repeats = 1 if small else REPEATS
            try:
                differing = differing_repeats(case, device, repeats, graph)
                outcome = f"{differing} of {repeats} {'replays' if graph else 'repeats'} differ"
            except Exception as error:
                differing, outcome = 1, f"{type(error).__name__}: {error}"
            failures += differing > 0
            print(f"{case}: {outcome}", flush=True)
    print(f"{failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(small="--small" in sys.argv))
