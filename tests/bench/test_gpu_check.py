"""scripts/gpu-check, as far as a CPU can take it."""

import sys
from pathlib import Path

import pytest
import torch

from tileattn_bench.bench.results import OURS, Roofs, Row, Run
from tileattn_bench.gpu_check import __main__ as gpu_check
from tileattn_bench.gpu_check import repeats, targets
from tileattn_bench.gpu_check.stages import STAGES, Place
from tileattn_bench.workload import Case, Workload


def python(source):
    return lambda place: [[sys.executable, "-c", source]]


def test_it_goes_on_past_failing_stages_and_keeps_one_summary(tmp_path, monkeypatch):
    stages = {
        "fails": python("exit('broken')"),
        "hangs": python("import time; time.sleep(60)"),
        "absent": lambda place: [["no-such-tool"]],
        "passes": python("print('fine')"),
    }
    monkeypatch.setattr(gpu_check, "STAGES", stages)
    assert gpu_check.main([str(tmp_path), "--stage", "fails", "absent", "passes"]) == 1
    monkeypatch.setattr(gpu_check, "STAGE_SECONDS", 0.5)
    assert gpu_check.main([str(tmp_path), "--stage", "hangs"]) == 1
    rows = [line.split("|")[1:3] for line in (tmp_path / "summary.md").read_text().splitlines()[4:]]
    assert [result.strip() for _, result in rows] == ["failed", "skipped", "passed", "out of time"]
    assert "broken" in (tmp_path / "fails.log").read_text()


@pytest.mark.interpreter
@pytest.mark.parametrize("stage", ["repeats", "decode-targets", "prefill-targets", "tune"])
def test_stages_in_the_interpreter(tmp_path, capsys, stage):
    assert gpu_check.main([str(tmp_path), "--stage", stage]) == 0, (tmp_path / f"{stage}.log").read_text()
    assert "no GPU here" in capsys.readouterr().out


def test_the_test_stages_name_files_that_exist(tmp_path):
    place = Place(tmp_path, Path(__file__).parents[1], on_gpu=True)
    paths = [word for stage in ("tests", "other-tests") for word in STAGES[stage](place)[0] if word.endswith(".py")]
    assert paths and all(Path(path.removeprefix("--ignore=")).exists() for path in paths)


def test_a_result_that_changes_is_noticed(device, monkeypatch):
    ours, factors = Workload.ours, iter([1, 1, 1.01, 1])
    monkeypatch.setattr(Workload, "ours", lambda work: lambda: ours(work)() * next(factors))
    assert repeats.differing_repeats(Case(seq=16, heads=1, kv_heads=1), torch.device(device), 3, graph=False) == 1


def test_every_target_is_judged():
    """On made-up rows, in which everything takes a millisecond and a kilobyte."""
    run = Run(gpu="Example GPU", versions={}, card=None, datasheet=None, measured=Roofs(bandwidth=1e12, tflops=100.0))
    figures = {"status": "ok", "seconds": 1e-3, "host_seconds": 2e-3, "launch_seconds": 1e-3, "peak_bytes": 1000}
    for table, cases in targets.cases_on_a_card().items():
        names = OURS, "sdpa-flash", "sdpa-cudnn"
        run.rows += [Row(table=table, case=case, implementation=name, **figures) for case in cases for name in names]
    found = list(targets.verdicts(run))
    assert {(each.target, each.goal, each.met) for each in found} == {
        ("share of copy bandwidth", 0.92, True),
        ("share of copy bandwidth", 0.8, False),
        ("speed over the fastest peer", 1, True),
        ("speed over 16-bit", 1.8, False),
        ("host time over bare launches", 1.5, False),
        ("speed over sdpa-flash", 1.3, False),
        ("speed over sdpa-cudnn", 0.8, True),
        ("speed over sdpa-flash", 1.1, False),
        ("peak over output and LSE", 1, True),
        ("peak over a shorter context's", 1, True),
    }
    assert sum(each.target == "speed over 16-bit" for each in found) == 2 * (2 * len(targets.SHAPES) + 1)
