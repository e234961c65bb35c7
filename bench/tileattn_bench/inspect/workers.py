"""Runs jobs in other processes. The compiler can abort or hang, and a CUDA fault spoils its process for good."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, Self, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")

# Workers fork from a server that has done the slow imports and has never touched CUDA, so a new one is cheap.
_CONTEXT = multiprocessing.get_context("forkserver")
_PRELOAD = ["tileattn_bench.inspect.compiler"]
CORES = len(os.sched_getaffinity(0))


class Failure(NamedTuple):
    reason: str  # one line


class Workers:
    """Up to `count` processes, never interpreting, each replaced once a job has failed in it."""

    def __init__(self, count: int, timeout: float) -> None:
        self._count, self._timeout = min(count, CORES), timeout
        self._processes: dict[Connection, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for pipe in list(self._processes):
            self._stop(pipe)

    def map(self, function: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[tuple[Job, Result | Failure]]:
        """Gives outcomes as they arrive. A job is drawn from `jobs` only when a worker is free for it."""
        jobs = iter(jobs)
        busy: dict[Connection, tuple[Job, float]] = {}
        while True:
            for job in itertools.islice(jobs, self._count - len(busy)):
                pipe = next((pipe for pipe in self._processes if pipe not in busy), None) or self._start()
                with contextlib.suppress(ConnectionError):  # a dead worker shows when its answer is read
                    pipe.send((function, job))
                busy[pipe] = job, time.monotonic() + self._timeout
            if not busy:
                return
            oldest = next(iter(busy))
            ready = wait(list(busy), max(busy[oldest][1] - time.monotonic(), 0))
            pipe = next((pipe for pipe in busy if pipe in ready), oldest)
            yield busy.pop(pipe)[0], self._outcome(pipe)

    def _outcome(self, pipe: Connection) -> Any:
        try:
            outcome = pipe.recv() if pipe.poll() else Failure(f"no answer in {self._timeout:g} s")
        except (EOFError, ConnectionError):
            self._processes[pipe].join()
            status = self._processes[pipe].exitcode
            outcome = Failure(f"the process died: {signal.strsignal(-status) if status < 0 else f'status {status}'}")
        if isinstance(outcome, Failure):
            self._stop(pipe)
        return outcome

    def _start(self) -> Connection:
        ours, theirs = _CONTEXT.Pipe()
        process = _CONTEXT.Process(target=_serve, args=(theirs,), daemon=True)
        _CONTEXT.set_forkserver_preload(_PRELOAD)
        interpret = os.environ.pop("TRITON_INTERPRET", None)  # the first start hands the server our environment
        try:
            process.start()
        finally:
            if interpret is not None:
                os.environ["TRITON_INTERPRET"] = interpret
        theirs.close()
        self._processes[ours] = process
        return ours

    def _stop(self, pipe: Connection) -> None:
        process = self._processes.pop(pipe)
        process.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its ptxas too
        process.join()
        pipe.close()


def _serve(pipe: Connection) -> None:
    os.setsid()  # Ctrl-C reaches the parent alone, which then stops its workers
    os.dup2(2, 1)  # what the compiler prints must not end up in JSON
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            function, job = pipe.recv()
            try:
                outcome = function(job)
            except Exception as error:
                outcome = Failure(_describe(error))
            pipe.send(outcome)


def _describe(error: BaseException) -> str:
    """The root cause. Triton wraps it in one error for each device function on the way, and the last has the line."""
    chain = [error]
    while chain[-1].__cause__:
        chain.append(chain[-1].__cause__)
    message = getattr(chain[-1], "error_message", None) or str(chain[-1])
    reason = f"{type(chain[-1]).__name__}: {' '.join(message.split())[:300]}"
    for each in reversed(chain):
        source, line = getattr(each, "src", None), getattr(getattr(each, "node", None), "lineno", None)
        if source and line:
            return f"{reason} (in {source.partition('(')[0].split()[-1]}, at `{source.splitlines()[line - 1].strip()}`)"
    return reason
