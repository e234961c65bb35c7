"""Which Python the scripts choose, and what they install. Packages are made-up metadata, and pip is a stand-in."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = [requirement for extra in PROJECT["optional-dependencies"].values() for requirement in extra]
OLDEST = {name: version for name, _, version in (each.partition(">=") for each in PROJECT["dependencies"] + EXTRAS)}

# Runs check_python.py among the made-up packages, makes a .venv that is a copy of itself, and prints anything else.
STAND_IN = """#!/bin/bash
case "$1 $2" in
    *check_python.py*) PYTHONPATH={packages} exec {python} -S "$@" ;;
    "-m venv") mkdir -p "$3/bin" && cp "$0" "$3/bin/python" ;;
    "-m pip") echo "$0 $*"; exit ${{PIP_STATUS:-0}} ;;
    *) echo "$0 $*" ;;
esac
"""


def run_script(clone, script, versions, status=0, **environment):
    """Run the script in a copy of the project, with a python3 that has these versions and otherwise the oldest."""
    shutil.copytree(ROOT / "scripts", clone / "scripts")
    for name in "pyproject.toml", "constraints.txt":
        shutil.copy(ROOT / name, clone)
    for name, version in ({name: oldest or "1.0" for name, oldest in OLDEST.items()} | versions).items():
        if version:
            (info := clone / "packages" / f"{name.replace('-', '_')}-{version}.dist-info").mkdir(parents=True)
            (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (clone / "python3").write_text(STAND_IN.format(packages=clone / "packages", python=sys.executable))
    (clone / "python3").chmod(0o755)
    environment |= {"PATH": f"{clone}:/usr/bin:/bin", "TILEATTN_EMULATE": "sm_90"}
    ran = subprocess.run([clone / "scripts" / script], env=environment, capture_output=True, text=True)
    assert ran.returncode == status, ran.stderr
    return ran


@pytest.mark.parametrize(
    ("script", "versions"),
    [
        ("test", {}),
        ("test", {"transformers": None, "matplotlib": None, "ruff": None, "mypy": None}),
        ("bench", {"transformers": "99.0.0", "matplotlib": None, "pytest": None}),
    ],
)
def test_a_python_with_tested_versions_is_used_as_it_is(tmp_path, script, versions):
    ran = run_script(tmp_path, script, versions)
    assert ran.stdout.startswith(f"{tmp_path}/python3 -m") and not ran.stderr and not (tmp_path / ".venv").exists()


@pytest.mark.parametrize(
    ("script", "versions", "reason"),
    [
        ("bench", {"triton": "3.100.0+git1234"}, "triton 3.100.0+git1234 is newer than"),
        ("test", {"torch": "9.0.0"}, "torch 9.0.0 is newer than"),
        ("test", {"transformers": "99.0.0.dev0"}, "transformers 99.0.0.dev0 is newer than"),
        ("test", {"transformers": "4.57.6"}, "transformers 4.57.6 is older than"),
        ("bench", {"platformdirs": None}, "platformdirs is not installed"),
        ("gpu-check", {"hypothesis": None}, "hypothesis is not installed"),
    ],
)
def test_any_other_python_gives_way_to_the_pinned_versions(tmp_path, script, versions, reason):
    ran = run_script(tmp_path, script, versions)
    installs = [line for line in ran.stderr.splitlines() if "pip install --quiet" in line]
    assert reason in ran.stderr and ran.stdout.startswith(f"{tmp_path}/.venv/bin/python -m")
    assert installs and all(f"--constraint {tmp_path}/constraints.txt" in line for line in installs)


def test_gpu_check_with_no_network_gives_the_remedy_before_it_tries_pip_and_after(tmp_path):
    ran = run_script(tmp_path, "gpu-check", {"platformdirs": None, "pytest-xdist": None}, status=2, PIP_STATUS="1")
    before, _, after = ran.stderr.partition("setuptools")
    remedy = "python3 -m pip install --no-index --find-links wheels platformdirs pytest-xdist'"
    assert remedy in before and remedy in after.splitlines()[-1] and not ran.stdout


def test_a_python_that_is_named_may_have_newer_versions(tmp_path):
    ran = run_script(tmp_path, "test", {"triton": "3.100.0"}, PYTHON="python3")
    assert ran.stdout.startswith(f"{tmp_path}/python3 -m") and "triton 3.100.0 is newer" in ran.stderr


def test_every_dependency_is_pinned_and_ci_also_runs_the_oldest_that_is_allowed():
    pinned = re.findall(r"^([\w-]+)==", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    for name, oldest in OLDEST.items():
        assert name.replace("_", "-") in pinned
        script = "scripts/test-vllm" if name == "vllm" else ".ci/run"  # its oldest is left to the script's long form
        assert not oldest or f" {name}=={oldest}.0 " in (ROOT / script).read_text()
