"""Measures a run's rows. An error is recorded in its row, and the run continues."""

import contextlib
import functools
import importlib.util
import itertools
import math
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from tileattn.emulator import EmulatorError
from tileattn.emulator.cards import emulate
from tileattn.runtime import executor_for, record
from tileattn.runtime.gpu import gpu_of
from tileattn.runtime.scratch import repeater
from tileattn_bench import cuda
from tileattn_bench.bench.optional_peers import PeerUnsupported
from tileattn_bench.bench.peers import PEERS, peer_named
from tileattn_bench.bench.results import OURS, Row, Run
from tileattn_bench.errors import describe_error
from tileattn_bench.output import progress
from tileattn_bench.peak_memory import peak_bytes
from tileattn_bench.workload import Call, Case, Check, Override, Workload, cold_l2_copies, format_config

MEMORY_PEERS = ("naive", "sdpa", "unfused")
PEER_SLACK = 4  # times our tolerance, since checking a peer should catch a wrong call and not judge its rounding
MAX_TILES = {"interpreter": 8192, "emulator": 32_768}  # 128 x 128 score tiles; this many take a few minutes

Settings = dict[str, Override]  # for each kernel, the config fields to override


def add_rows(run: Run, cases: dict[str, list[Case]], peers: Sequence[str]) -> None:
    users = [name for name in dict.fromkeys(peers) if name not in PEERS]
    for table, listed in cases.items():
        # A speed table has built-in peers only where they can be timed.
        names = MEMORY_PEERS if table == "memory" else [name for name in PEERS if name != "sdpa" and run.measured]
        for case, name in itertools.product(listed, [OURS, *names, *users]):
            gathers = (table, name) == ("memory", "naive")
            if name == OURS or (name in peers and (gathers or peer_named(name).suits(case))):
                run.rows.append(Row(table=table, case=case, implementation=name, reason="the time ran out"))


def measure(run: Run, device: torch.device, settings: Settings, deadline: float) -> Iterator[None]:
    """Measure the rows, and yield after each case.

    Peers that compile slowly come last, and none of them starts after `deadline`, which is by time.monotonic.
    """
    with progress(None, "measuring", len(run.rows)) as bar:
        for (table, case), rows in itertools.groupby(
            sorted(run.rows, key=_compiles_slowly), lambda row: (row.table, row.case)
        ):
            bar.set_description(f"{table}, {case.kernel} {case.batch}x{case.seq}")
            bench = _CaseBench(case, device, settings.get(case.work, Override()), timed=run.measured is not None)
            for row in rows:
                peer = PEERS.get(row.implementation)
                if peer and not importlib.util.find_spec(peer.module):
                    row.status, row.reason = "not installed", f"no module named {peer.module}"
                elif too_large(case, run.executor):
                    row.reason = f"too large for the {run.executor}"
                elif row.status != "failed" and (not _compiles_slowly(row) or time.monotonic() < deadline):
                    bench.fill(row)
                bar.update()
            del bench  # Free its inputs before the next case allocates.
            yield


def _compiles_slowly(row: Row) -> bool:
    return row.implementation in PEERS and PEERS[row.implementation].compiles


def too_large(case: Case, executor: str) -> bool:
    group = case.heads // case.kv_heads
    tiles = math.ceil(case.queries * group / 128) * sum(
        math.ceil(max(length, case.page_size) / 128) for length in case.seq_lens
    )
    if case.top_k:  # Each token has tiles of its own, and the check still makes all the scores.
        tiles = max(tiles, case.batch * case.queries * math.ceil(group / 128) * math.ceil(case.top_k / 128))
    return case.kv_heads * tiles * max(sum(case.dims) // 512, 1) > MAX_TILES.get(executor, math.inf)


class _CaseBench:
    """The inputs and the reference of one case, made when the first row needs them."""

    def __init__(self, case: Case, device: torch.device, settings: Override, *, timed: bool) -> None:
        self.case, self.device, self.settings, self.timed = case, device, settings, timed
        self.executor = executor_for(device).name

    @functools.cached_property
    def check(self) -> Check:
        return Check(self.copies[0])

    @functools.cached_property
    def copies(self) -> Sequence[Workload]:
        return cold_l2_copies(self.case, self.device)

    def fill(self, row: Row) -> None:
        row.reason = None
        try:
            # Peers log to standard output, and warn at length before they refuse.
            with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
                warnings.simplefilter("ignore" if row.implementation in PEERS else "default")
                self._fill(row)
        except PeerUnsupported as error:
            row.status, row.reason = "unsupported", str(error)
        except torch.OutOfMemoryError:
            row.status = "out of memory"
        except EmulatorError as error:  # Its message has the kernel's lines, so it is kept whole.
            row.status, row.reason = "failed", f"{type(error).__name__}: {' '.join(str(error).split())}"
        except Exception as error:
            row.status, row.reason = "failed", describe_error(error, in_user_code=row.is_users)
        if row.status == "out of memory":
            cuda.release_memory()  # Only here has the exception released its frames, and their tensors.

    def _fill(self, row: Row) -> None:
        work, bind = self.check.workload, self._binder(row)
        if row.table == "memory":
            # For backward the forward pass counts too, since what it saves is most of the cost.
            call = (lambda: bind(work)()) if self.case.kernel == "backward" else bind(work)
            if self.executor == "emulator" and self.case.paged and row.implementation == OURS:
                call()  # As on a GPU, the measured call then hits the launch cache.
            result = self._peak(row, call)
        elif self.timed:
            result = bind(work)()
        else:
            self._trace(row, work, call := bind(work))
            result = self._peak(row, call)  # This is a separate call, since tracing keeps tensors alive.
        error, row.error_limit = self.check(result)
        row.error_limit *= 1 if row.implementation == OURS else PEER_SLACK
        row.error = error if math.isfinite(error) else None
        if error > row.error_limit:
            row.status, row.reason = "wrong", f"off by {error:.3g}, and {row.error_limit:.3g} is allowed"
            row.reason += "; the result has a NaN or an infinity" * (row.error is None)
            return
        if self.timed and row.table != "memory":
            del result
            self._time(row, work, bind)
        row.status = "ok"

    def _binder(self, row: Row) -> Callable[[Workload], Call]:
        if (row.table, row.implementation) == ("memory", "naive"):
            return Workload.reference  # It gathers K and V from the pages, as naive attention would have to.
        if row.implementation != OURS:
            return peer_named(row.implementation).bind
        config = self.check.workload.config(self.settings)
        choice = self.check.workload.choice(config, interpreted=self.executor == "interpreter")
        row.config, row.config_source = format_config(choice.config), choice.source
        return functools.partial(Workload.ours, config=config)

    def _peak(self, row: Row, call: Call) -> Any:
        results = []
        row.peak_bytes = peak_bytes(lambda: results.append(call()), self.device)
        return results[-1]

    def _trace(self, row: Row, work: Workload, call: Call) -> None:
        from tileattn.interpreter import trace

        traffic: Any
        with emulate(gpu_of(self.device)) if self.executor == "emulator" else trace() as traffic:
            result = call()
        if not traffic.launches:  # Only Triton's kernels are counted, and a user's function may have none.
            return
        if self.executor == "emulator":
            row.instructions = sum(launch.instructions for launch in traffic.launches)
        row.moved_bytes = traffic.loaded() + traffic.stored()
        if self.case.kernel == "decode":
            values = () if self.case.latent else (work.cache.v, work.cache.v_scale)
            cache = [x for x in (work.cache.k, work.cache.k_scale, *values) if x is not None]
            index = [work.block_table, work.seq_lens] if work.slots is None else [work.slots]
            own = [*cache, work.q, work.k, work.v, *index, result]
            row.kv_loaded_bytes = traffic.loaded(*cache)
            row.scratch_bytes = row.moved_bytes - traffic.loaded(*own) - traffic.stored(*own)
            row.moved_bytes -= row.scratch_bytes

    def _time(self, row: Row, work: Workload, bind: Callable[[Workload], Call]) -> None:
        row.seconds, row.spread = cuda.time_graph(bind, self.copies)
        if row.implementation == OURS:
            call = bind(work)
            with record() as launches:
                call()
            row.host_seconds = cuda.time_host(call).seconds
            row.launch_seconds = cuda.time_host(repeater(launches)).seconds
