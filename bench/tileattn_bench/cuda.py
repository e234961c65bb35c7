"""All that only a GPU can run: timing, graph capture and memory statistics."""

import functools
import gc
import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

T = TypeVar("T")

REPLAY_SECONDS = 2e-3  # a graph this long hides the cost of launching it
MOST_CALLS = 512  # in one graph
FEWEST_SAMPLES, MOST_SAMPLES = 5, 200


class Timing(NamedTuple):
    seconds: float  # the median
    spread: float  # from the 10th to the 90th percentile, as a share of the median

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Timing":
        deciles, median = statistics.quantiles(samples, n=10, method="inclusive"), statistics.median(samples)
        return cls(median, (deciles[-1] - deciles[0]) / median)


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """Kept, since cuBLAS holds a workspace for every stream it has seen."""
    return torch.cuda.Stream(device)


def capture(call: Callable[[], T]) -> tuple[Callable[[], None], T]:
    """A function that replays `call` as a CUDA graph, and the result that each replay refills. Warm `call` up first."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=_capture_stream(torch.cuda.current_device())):
        result = call()
    return graph.replay, result


def time_graph(bind: Callable[[T], Callable[[], object]], inputs: Sequence[T], budget: float = 0.1) -> Timing:
    """Time of one call, from about `budget` seconds of graph replays that rotate through `inputs`.

    `bind` makes the call for one input. It runs here, on the capture stream, because autograd sends a backward pass
    to the stream of its forward pass.
    """
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
        calls = [bind(each) for each in inputs]

        def run(rounds: int = 1) -> None:
            for call in calls * rounds:
                call()

        run()  # compiles
        replay, _ = capture(run)
        (once,) = _replay_seconds(replay, 1)
        rounds = max(1, min(math.ceil(REPLAY_SECONDS / once), MOST_CALLS // len(calls)))
        if rounds > 1:
            del replay  # with its memory
            replay, _ = capture(functools.partial(run, rounds))
        samples = _replay_seconds(replay, min(max(int(budget / (once * rounds)), FEWEST_SAMPLES), MOST_SAMPLES))
    return Timing.of([seconds / (rounds * len(calls)) for seconds in samples])


def _replay_seconds(replay: Callable[[], None], count: int) -> list[float]:
    """Replays are queued back to back behind an untimed one, so the GPU never waits for the host."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    for mark in marks:
        replay()
        mark.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(marks)]


def time_host(call: Callable[[], object], calls: int = 10, samples: int = 7) -> Timing:
    """Host time of an eager call. Few are queued at once, so that the launch queue never fills and blocks."""
    call()
    seconds = []
    for _ in range(samples):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        seconds.append((time.perf_counter() - start) / calls)
    torch.cuda.synchronize()
    return Timing.of(seconds)


def peak_bytes(fn: Callable[[], object], device: torch.device) -> int:
    """In bytes requested, which leaves out the allocator's rounding. A first call sets up lasting workspaces."""
    fn()
    before = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
    torch.cuda.reset_peak_memory_stats(device)
    fn()
    torch.cuda.synchronize(device)
    return torch.cuda.memory_stats(device)["requested_bytes.all.peak"] - before


def release_memory() -> None:
    """After running out, so that the next measurement starts clean."""
    gc.collect()
    torch.cuda.empty_cache()


def save_memory_snapshot(fn: Callable[[], object], path: Path) -> None:
    """For the viewer at pytorch.org/memory_viz."""
    torch.cuda.memory._record_memory_history()
    try:
        fn()
        torch.cuda.memory._dump_snapshot(str(path))
    finally:
        torch.cuda.memory._record_memory_history(enabled=None)
