"""The target stages of scripts/gpu-check as they run on a card, with made-up rows in place of measurements."""

import dataclasses
import math
import re
from pathlib import Path

import pytest

from tileattn.runtime.gpu import ARCHITECTURES
from tileattn_bench.bench.results import OURS, Roofs, Run, read_run
from tileattn_bench.gpu_check import targets, timing
from tileattn_bench.gpu_check.folder import Folder
from tileattn_bench.gpu_check.machine import Machine
from tileattn_bench.gpu_check.progress import StageProgress
from tileattn_bench.gpu_check.runner import StageRunner
from tileattn_bench.inspect.workers import Failure

BANDWIDTH = 1e12
WORKING = {"sdpa-flash": 1.2, "sdpa-cudnn": 0.95, "flex": 2.0}  # their time over ours


class MadeUpCard:
    """Stands in for Workers. Our decode reaches 85% of the bandwidth, and whatever else we run takes a millisecond."""

    def __init__(self, path):
        self.path, self.peers, self.faults = path, dict(WORKING), {}
        self.rows, self.compiled, self.restarts, self.rows_left = [], [], 0, math.inf

    def run(self, stage, headline_only=False):
        folder = Folder(self.path, Machine("cuda", ARCHITECTURES[90], 80 * 2**30))
        folder.stages.setdefault(stage, StageProgress())
        runner = StageRunner(stage, folder, math.inf, Path(), headline_only)
        runner.workers = lambda count, timeout: self
        runner.map = lambda function, jobs, count, timeout: self.compiled.extend(jobs) or []
        timing.time_targets(runner)
        return folder.stages[stage]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def close(self):
        self.restarts += 1

    def map(self, function, jobs):
        (job,) = jobs
        if function is timing._start:
            roofs = Roofs(bandwidth=BANDWIDTH, tflops=100.0)
            yield job, Run(gpu="Example GPU", versions={}, card=None, datasheet=None, measured=roofs)
        elif self.rows_left:
            self.rows_left -= 1
            yield job, self._measure(*job.rows)

    def _measure(self, row):
        self.rows.append(row)
        name, case = row.implementation, row.case
        if fault := self.faults.get(name):
            return fault if isinstance(fault, Failure) else dataclasses.replace(row, status=fault, reason="made up")
        if name != OURS and name not in self.peers:
            return dataclasses.replace(row, status="not installed")
        seconds = case.cost.bytes / BANDWIDTH / 0.85 if case.kernel == "decode" else 1e-3 / (0.8 if case.paged else 1)
        figures = {"host_seconds": 2e-5, "launch_seconds": 1e-5, "peak_bytes": row.analytic_bytes}
        return dataclasses.replace(row, status="ok", seconds=seconds * self.peers.get(name, 1), **figures)


@pytest.fixture
def card(tmp_path):
    return MadeUpCard(tmp_path)


def verdicts(*stages):
    return [verdict for stage in stages for step in stage.steps.values() for verdict in step.verdicts]


def test_the_headlines_judge_every_target_that_the_manual_states(card):
    found = verdicts(card.run("decode-targets", headline_only=True), card.run("prefill-targets", headline_only=True))
    assert {(each.target, each.goal, each.ratio and round(each.ratio, 2), each.result) for each in found} == {
        ("share of the copy bandwidth", 0.92, 0.85, "missed"),
        ("share of the copy bandwidth", 0.8, 0.85, "met"),
        ("share of the copy bandwidth", 0.85, 0.85, "met"),
        ("speed over flash-mla", None, None, "no goal"),
        ("speed over the 16-bit kernel", None, 1.98, "no goal"),
        ("speed over the fastest peer", 1, 0.95, "missed"),
        ("speed over the 16-bit kernel", 1.8, 1.94, "met"),
        ("host time over the bare launches", 1.5, 2, "missed"),
        ("peak memory over the output and LSE", 1, 1, "met"),
        ("peak memory over a shorter context's", 1, 1, "met"),
        ("speed over sdpa-cudnn", 1, 0.95, "missed"),
        ("speed over flash-attn-3", 0.95, None, "not judged"),
        ("speed over sdpa-flash", None, 1.2, "no goal"),
        ("speed over the dense forward", 0.9, 0.8, "missed"),
        ("speed over the dense forward", 0.75, 0.8, "met"),
        ("speed over sdpa-flash", 1.3, 1.2, "missed"),
        ("speed over sdpa-cudnn", 0.9, 0.95, "met"),
    }
    manual = (Path(__file__).parents[2] / "docs" / "benchmarks.md").read_text().partition("## Targets")[2]
    stated = {float(number) / (100 if unit == "%" else 1) for number, unit in re.findall(r"([\d.]+)([%×])", manual)}
    assert {each.goal for each in found} - {None} == stated - {1.94}


def test_the_large_caches_are_large():
    listed = [target for group in targets.decode_groups().values() for target in group.targets]
    large = [target.case for target in listed if target.goal == 0.92]
    assert len(large) > len(targets.OTHER_SHAPES) and all(case.kv_bytes >= targets.LARGE_CACHE for case in large)


@pytest.mark.parametrize("fault", ["wrong", "failed", "unsupported", Failure("no answer in 60 s")], ids=str)
def test_a_target_with_no_working_peer_is_not_judged(card, fault):
    card.faults = dict.fromkeys(WORKING, fault)
    decode, prefill = card.run("decode-targets"), card.run("prefill-targets")
    against_peers = [each for each in verdicts(decode, prefill) if re.search("peer|sdpa|flash", each.target)]
    assert {each.result for each in against_peers} == {"not judged", "no goal"}
    assert all(each.note.startswith("no peer works") for each in against_peers)
    assert prefill.steps["backward"].result == "not judged"
    tries = sum(row.implementation == "flex" for row in card.rows)  # A peer that hangs gets one in each stage.
    assert (tries == 2) == isinstance(fault, Failure) and bool(card.restarts) == (fault == "failed")


@pytest.mark.parametrize("fault", ["wrong", Failure("no answer in 60 s")], ids=str)
def test_a_fault_of_ours_fails_its_step_and_gives_no_ratio(card, fault):
    card.faults = {OURS: fault}
    stage = card.run("prefill-targets")
    assert stage.finished and {step.result for step in stage.steps.values()} == {"failed"}
    assert {each.ratio for each in verdicts(stage)} == {None}


def test_a_later_run_measures_only_what_is_left_and_keeps_the_rows(card, tmp_path):
    card.rows_left = 12
    assert card.run("decode-targets").row("")["last line"] == "1 missed, 16 waiting"
    first = read_run(tmp_path / "decode.json").rows
    card.rows, card.rows_left = [], math.inf
    assert card.run("decode-targets").finished
    rows = read_run(tmp_path / "decode.json").rows
    assert rows[: len(first)] == first and len(rows) == len(first) + len(card.rows)
    assert len({(row.table, row.case, row.implementation) for row in rows}) == len(rows)


def test_our_kernels_and_flex_are_compiled_ahead(card):
    card.run("decode-targets", headline_only=True)
    flex = {row.case for row in card.rows if row.implementation == "flex"}
    assert flex and flex == {job[1] for job in card.compiled if job[0] == "flex"}
    assert {job.sample.case.kv_dtype for job in card.compiled if len(job) == 3} == {None, "fp8", "int8"}
