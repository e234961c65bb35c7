"""Measures the rows that the targets need. Each runs alone on the GPU, under a timeout."""

import dataclasses
import importlib.util
import math

import torch

from tileattn_bench import cuda
from tileattn_bench.bench.measure import add_rows, measure
from tileattn_bench.bench.peers import PEERS
from tileattn_bench.bench.results import OURS, Row, Run, read_run
from tileattn_bench.bench.roofs import bench_device, start_run
from tileattn_bench.bench.save import save
from tileattn_bench.gpu_check.compiling import compile_ahead
from tileattn_bench.gpu_check.folder import RUNS
from tileattn_bench.gpu_check.machine import GIB
from tileattn_bench.gpu_check.progress import StepResult
from tileattn_bench.gpu_check.runner import StageRunner
from tileattn_bench.gpu_check.sample_calls import Sample
from tileattn_bench.gpu_check.targets import GROUPS, Target, judge
from tileattn_bench.inspect.workers import Failure, Workers
from tileattn_bench.workload import Case, Workload

ROW_TIMEOUT, PEER_COMPILE_TIMEOUT = 60, 90
PEER_BYTES = 12 * GIB  # for a large cache, and the contiguous copies that a peer reads


def time_targets(runner: StageRunner) -> None:
    groups = GROUPS[runner.stage]()
    targets = {
        name: group.targets if runner.machine.has_card else [_small(target) for target in group.targets]
        for name, group in groups.items()
    }
    names = [name for name in runner.plan(groups) if groups[name].headline or not runner.headline_only]
    if not names:
        return
    path = runner.folder.path / RUNS[runner.stage]
    kept = {key for name in runner.done for key in _peers_by_case(targets.get(name, []))}
    rows = [row for row in read_run(path).rows if (row.table, row.case) in kept] if kept and path.exists() else []

    needed = _peers_by_case([target for name in names for target in targets[name]])
    compile_ahead(runner, (Sample(case) for _, case in needed))
    if runner.machine.has_card:
        _compile_peers(runner, [(peer, case) for (_, case), peers in needed.items() for peer in peers])
    with runner.workers(1, ROW_TIMEOUT) as card:
        for _, roofs in list(card.map(_start, [None])):  # There is no outcome if the deadline comes first.
            if isinstance(roofs, Failure):
                raise RuntimeError(f"cannot measure the roofline: {roofs.reason}")
            broken_peers: dict[str, str] = {}
            for name in names:
                if not (run := _measure_group(card, roofs, targets[name], broken_peers)):
                    return
                rows += run.rows
                save(dataclasses.replace(run, rows=rows), path)
                runner.report(name, outcome(targets[name], run))


def outcome(targets: list[Target], run: Run) -> StepResult:
    verdicts = [judge(target, run) for target in targets]
    for row in run.rows:
        if row.implementation == OURS and row.status in ("wrong", "failed"):
            return StepResult("failed", f"{row.case}: {row.reason}", verdicts)
    found = {verdict.result for verdict in verdicts}
    result = "missed" if "missed" in found else "not judged" if "not judged" in found else "passed"
    if not any(verdict.ratio for verdict in verdicts):
        result = "not judged"
    return StepResult(result, "", verdicts)


def _peers_by_case(targets: list[Target]) -> dict[tuple[str, Case], list[str]]:
    needed: dict[tuple[str, Case], list[str]] = {}
    for target in targets:
        needed.setdefault((target.table, target.baseline or target.case), [])
        needed.setdefault((target.table, target.case), []).extend(target.peers)
    return needed


def _compile_peers(runner: StageRunner, wanted: list[tuple[str, Case]]) -> None:
    """Call each slow peer once, so that it caches its compiled code on disk.

    If that fails, its row reports it later.
    """
    jobs = [job for job in wanted if PEERS[job[0]].compiles and importlib.util.find_spec(PEERS[job[0]].module)]
    if jobs:
        runner.say(f"compiling the peers for {len(jobs)} rows")
        list(runner.map(_call_peer, jobs, runner.machine.processes(PEER_BYTES), PEER_COMPILE_TIMEOUT))


def _measure_group(card: Workers, roofs: Run, targets: list[Target], broken_peers: dict[str, str]) -> Run | None:
    """Measure a group's rows, or return None at the deadline.

    A peer that hangs or crashes is added to `broken_peers`, and is not tried again.
    """
    run = dataclasses.replace(roofs, rows=[])
    for (table, case), peers in _peers_by_case(targets).items():
        add_rows(run, {table: [case]}, peers)
    for index, row in enumerate(run.rows):
        if row.implementation in broken_peers:
            row.reason = f"on an earlier case: {broken_peers[row.implementation]}"
            continue
        if not (outcomes := list(card.map(_measure_row, [dataclasses.replace(run, rows=[row])]))):
            return None
        [(_, measured)] = outcomes
        if isinstance(measured, Failure):
            row.status, row.reason = "failed", measured.reason
            if row.implementation != OURS:
                broken_peers[row.implementation] = measured.reason
        else:
            run.rows[index] = measured
            if measured.status == "failed":
                card.close()  # A fault or a broken graph capture would spoil the rows after it.
    return run


def _small(target: Target) -> Target:
    def shrink(case: Case) -> Case:
        seq, group = max(case.seq // 128, 16), case.heads // case.kv_heads
        top_k = case.top_k and seq // 2
        return dataclasses.replace(case, batch=min(case.batch, 2), seq=seq, heads=group, kv_heads=1, top_k=top_k)

    return target._replace(case=shrink(target.case), baseline=target.baseline and shrink(target.baseline))


# These three run in a worker.


def _start(_: None) -> Run:
    return start_run(bench_device())


def _call_peer(job: tuple[str, Case]) -> None:
    peer, case = job
    PEERS[peer].bind(Workload(case, bench_device()))()
    torch.cuda.synchronize()
    cuda.release_memory()


def _measure_row(run: Run) -> Row:
    list(measure(run, bench_device(), {}, math.inf))
    return run.rows[0]
