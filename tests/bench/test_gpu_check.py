"""scripts/gpu-check: its schedule and its folder on made-up stages, and the script itself as a user runs it."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from tileattn.runtime.gpu import ARCHITECTURES
from tileattn_bench.bench.results import read_run
from tileattn_bench.gpu_check import folder as folders
from tileattn_bench.gpu_check import options, runner, schedule
from tileattn_bench.gpu_check.folder import Folder
from tileattn_bench.gpu_check.machine import Machine
from tileattn_bench.gpu_check.process_tree import ProcessTree
from tileattn_bench.gpu_check.progress import StepResult
from tileattn_bench.gpu_check.runner import CannotRun
from tileattn_bench.gpu_check.sample_calls import SAMPLES
from tileattn_bench.gpu_check.stages import BUDGET, HEADLINE_SECONDS, STAGES

SCRIPT = Path(__file__).parents[2] / "scripts" / "gpu-check"
RELEASED_FOLDER = Path(__file__).parent / "data" / "gpu-check-first-release"
RELEASED_STAGES = "tests decode-targets prefill-targets repeats memcheck racecheck other-tests tune".split()
CARD, NO_CARD = Machine("cuda", ARCHITECTURES[90], 80 * 2**30), Machine("interpreter", ARCHITECTURES[90])


def stages_of(path):
    return json.loads((path / "summary.json").read_text())["stages"]


@pytest.fixture
def made_up(monkeypatch, tmp_path):
    """Every stage has a headline step and one other, on a clock that only steps move. Each takes 10 seconds."""
    world = SimpleNamespace(now=0.0, ran=[], seconds={}, outcomes={})

    def stage(runner):
        for name in runner.plan(["first", "second"]):
            if name == "first" or not runner.headline_only:
                world.now += world.seconds.get(runner.stage, 10)
                if world.now > runner.deadline:
                    world.now = runner.deadline
                    return
                world.ran.append(f"{runner.stage} {name}")
                if isinstance(outcome := world.outcomes.get(world.ran[-1], "passed"), Exception):
                    raise outcome
                runner.report(name, StepResult(outcome))

    def run(*arguments, budget=10_000, machine=CARD):
        world.ran = []
        args = options.parse([str(tmp_path), *arguments])
        return schedule.check(Folder(tmp_path, machine), args, world.now + budget)

    monkeypatch.setattr(schedule, "pkgutil", SimpleNamespace(resolve_name=lambda name: stage))
    for module in schedule, runner:
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: world.now))
    world.run = run
    return world


def test_the_headlines_fit_one_run_and_the_shares_fit_three():
    assert HEADLINE_SECONDS * sum(stage.has_headline for stage in STAGES.values()) <= BUDGET - 10
    assert sum(stage.share for stage in STAGES.values()) <= 3 * (BUDGET - 10) and 3 * BUDGET < 30 * 60


def test_headlines_come_first_and_later_runs_repeat_nothing(made_up, tmp_path):
    assert made_up.run(budget=35) == options.UNFINISHED
    first = made_up.ran
    assert first == ["smoke first", "decode-targets first", "prefill-targets first"]
    assert stages_of(tmp_path)["smoke"]["result"] == stages_of(tmp_path)["tune"]["result"] == "out of time"
    assert made_up.run() == options.PASSED
    expected = [f"{name} {step}" for name in STAGES if name != "other-tests" for step in ("first", "second")]
    assert sorted(first + made_up.ran) == sorted(expected)
    assert made_up.run() == options.PASSED and not made_up.ran


def test_a_slow_stage_waits_until_the_others_have_had_their_share(made_up):
    made_up.seconds = {"smoke": 1000, "memcheck": 1000}
    assert made_up.run() == options.PASSED
    last = [f"{stage} {step}" for stage in ("tune", "smoke", "memcheck", "vllm") for step in ("first", "second")]
    assert made_up.ran[-8:] == last


def test_it_goes_on_past_failures_and_tries_broken_stages_again(made_up, tmp_path, capsys):
    made_up.outcomes = {
        "smoke first": "failed",
        "emulator first": NameError("a typo"),
        "memcheck first": CannotRun("no tool"),
        "decode-targets second": "missed",
        "prefill-targets first": "not judged",
    }
    assert made_up.run() == options.FAILED
    results = {name: entry["result"] for name, entry in stages_of(tmp_path).items() if entry["result"] != "passed"}
    expected = {"smoke": "failed", "emulator": "failed", "memcheck": "skipped", "decode-targets": "failed"}
    assert results == expected | {"prefill-targets": "not judged"}
    assert "[emulator] failed: NameError: a typo" in capsys.readouterr().out
    assert "| smoke   | first" in (tmp_path / "summary.md").read_text().partition("## Failures")[2]

    made_up.outcomes = {}
    assert made_up.run() == options.FAILED
    assert made_up.ran == ["emulator first", "emulator second", "memcheck first", "memcheck second"]
    made_up.run("--retry")
    assert made_up.ran == ["smoke first"] and stages_of(tmp_path)["smoke"]["result"] == "passed"


def test_named_stages_go_on_until_all_are_finished_and_then_start_afresh(made_up, tmp_path):
    named = "--stage", "tune", "tests"
    assert made_up.run(*named, budget=35) == options.UNFINISHED
    assert made_up.run(*named) == options.PASSED and made_up.ran == ["tests second"]
    assert made_up.run(*named) == options.PASSED and len(made_up.ran) == 4
    assert list(stages_of(tmp_path)) == ["tune", "tests"]


def test_the_released_stages_and_keys_remain(made_up, tmp_path):
    assert made_up.run("--stage", *RELEASED_STAGES) == options.PASSED
    old, new = (json.loads((path / "summary.json").read_text()) for path in (RELEASED_FOLDER, tmp_path))
    assert old.keys() <= new.keys() and list(new["stages"]) == RELEASED_STAGES
    for key, value in old["stages"]["tune"].items():
        assert type(new["stages"]["tune"][key]) is type(value)


def test_a_folder_of_the_first_release_opens_and_loses_nothing(made_up, tmp_path):
    shutil.copytree(RELEASED_FOLDER, tmp_path, dirs_exist_ok=True)
    assert made_up.run(machine=NO_CARD) == options.PASSED
    for name, entry in stages_of(RELEASED_FOLDER).items():
        assert entry.items() <= stages_of(tmp_path)[name].items() and f"{name} first" not in made_up.ran
    assert set(os.listdir(tmp_path)) <= set(folders.FILES)
    log = (tmp_path / "gpu-check.log").read_text()
    assert all(path.read_text() in log for path in RELEASED_FOLDER.iterdir() if not (tmp_path / path.name).exists())
    assert read_run(tmp_path / "decode.json").rows
    assert made_up.run("--stage", "memcheck", machine=NO_CARD) == options.PASSED and len(made_up.ran) == 2


def test_there_is_room_for_a_draft_and_a_stale_one_is_removed(tmp_path):
    assert len(folders.FILES) < 8
    for name in f".summary.json.{'0f' * 16}", ".summary.json.swp":
        (tmp_path / name).touch()
    Folder(tmp_path, CARD)
    assert os.listdir(tmp_path) == [".summary.json.swp"]


def test_results_from_other_source_are_pointed_out(made_up, tmp_path, monkeypatch):
    made_up.run(budget=15)
    assert "differ in kernel source" not in (tmp_path / "summary.md").read_text()
    monkeypatch.setattr(folders, "source_digest", lambda: "edited")
    made_up.run()
    assert "differ in kernel source" in (tmp_path / "summary.md").read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("H100", "H200", "another machine, with NVIDIA H200"),
        ('"stages"', '"other"', "is damaged"),
        ('"seconds": 20', '"seconds": "long"', "is damaged"),
        ('"passed",\n          "detail"', '"fine",\n          "detail"', "got 'fine'"),
        ("{", "[", "is damaged"),
    ],
)
def test_a_folder_that_cannot_go_on_is_refused_untouched(made_up, tmp_path, old, new, message):
    made_up.run("--stage", "smoke")
    summary = tmp_path / "summary.json"
    summary.write_text(text := summary.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        made_up.run()
    assert summary.read_text() == text


def test_a_folder_in_use_and_a_file_are_refused(tmp_path):
    folders.claim(tmp_path / "new")
    with pytest.raises(ValueError, match="another gpu-check"):
        folders.claim(tmp_path / "new")
    with pytest.raises(ValueError, match="not a folder"):
        folders.claim(Path(__file__))


@pytest.mark.parametrize("arguments", ["--budget 0", "--budget -5", "--budget nan", "--budget 9m", "--stage all"])
def test_bad_options_get_one_line(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        options.parse(["folder", *arguments.split()])
    (line,) = capsys.readouterr().err.splitlines()
    assert all(word in line for word in arguments.split())


def marked(tmp_path):
    """An environment that every descendant inherits, and by which `survivors` finds it."""
    return os.environ | {"PYTHON": sys.executable, "TRITON_INTERPRET": "1", "STARTED_BY_TEST": str(tmp_path)}


def survivors(tmp_path, patience=10):
    mark, deadline = f"STARTED_BY_TEST={tmp_path}\0".encode(), time.monotonic() + patience

    def has_mark(path):
        try:
            return mark in path.read_bytes()
        except OSError:
            return False

    while (found := list(filter(has_mark, Path("/proc").glob("[0-9]*/environ")))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return found


@pytest.mark.parametrize(("ending", "status"), [("exit 7", 7), ("sleep 60", None)])
def test_orphans_in_other_sessions_end_with_their_command(tmp_path, ending, status):
    script = f"(setsid bash -c 'trap \"\" TERM; sleep 60 & echo started; wait' &) | head -1; {ending}"
    with ProcessTree(["bash", "-c", script], env=marked(tmp_path), stdout=(tmp_path / "out").open("w")) as tree:
        while not (tmp_path / "out").read_text():
            time.sleep(0.01)
        assert tree.wait(5 if status else 0.1) == status
        assert status or len(survivors(tmp_path, patience=0)) >= 4
    assert not survivors(tmp_path)


@pytest.mark.parametrize(
    "number",
    [signal.SIGKILL, *(pytest.param(each, marks=pytest.mark.long) for each in (signal.SIGINT, signal.SIGTERM))],
)
def test_a_stopped_script_has_printed_and_kept_its_results_and_leaves_no_process(tmp_path, number):
    with subprocess.Popen([SCRIPT, tmp_path], env=marked(tmp_path), stdout=subprocess.PIPE, process_group=0) as script:
        assert any(line.startswith(b"[smoke] passed") for line in script.stdout)
        assert len(survivors(tmp_path, patience=0)) >= 4  # the script, the keeper, the check and a worker
        os.killpg(script.pid, number)
        assert script.wait(10) in (-number, 128 + number)
    assert not survivors(tmp_path)
    assert "passed" in stages_of(tmp_path)["smoke"]["last line"]


def test_the_budget_holds_even_during_imports(tmp_path):
    (tmp_path / "tabulate.py").write_text("import time; time.sleep(60)")
    environment, start = marked(tmp_path) | {"PYTHONPATH": str(tmp_path)}, time.monotonic()
    ended = subprocess.run([SCRIPT, tmp_path / "check", "--budget", "6"], env=environment, capture_output=True)
    assert time.monotonic() - start < 6
    assert ended.returncode == options.UNFINISHED and b"stopped early" in ended.stderr
    assert not survivors(tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("executor", ["interpreter", "emulator"])
def test_the_script_with_no_gpu(tmp_path, executor):
    """Each run starts from a copy of the folder, as on a fresh machine. The project's tests are run by other jobs."""
    environment = {name: value for name, value in marked(tmp_path).items() if name != "TILEATTN_EMULATE"}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": str(int(executor == "interpreter"))}
    names, path = [name for name in STAGES if not name.endswith("tests")], tmp_path / "0"
    for run, budget in enumerate([30, 3000], 1):
        command = [SCRIPT, path, "--budget", str(budget), "--stage", *names]
        ended = subprocess.run(command, env=environment, capture_output=True, text=True)
        path = shutil.copytree(path, tmp_path / str(run))
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert f"ran in the {executor}, which proves nothing about a GPU" in ended.stdout
    expected = dict.fromkeys(names, "passed") | {"decode-targets": "not judged", "prefill-targets": "not judged"}
    expected |= {"tune": "skipped", "variants": "skipped", "vllm": "skipped"}
    expected |= {"emulator": "skipped" if executor == "interpreter" else "passed"}
    assert {name: entry["result"] for name, entry in stages_of(path).items()} == expected
    assert stages_of(path)["smoke"]["steps"].keys() == SAMPLES.keys()
    assert set(os.listdir(path)) <= set(folders.FILES)
