"""The host's way to a kernel, which the interpreter never takes: Triton's launcher, tensor maps and replays."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from triton.backends import nvidia

HERE, BACKEND = Path(__file__).parent, Path(nvidia.__file__).parent


@pytest.mark.interpreter
def test_the_driver_receives_what_the_kernels_take(tmp_path):
    if not shutil.which("cc") or not Path(sysconfig.get_path("include"), "Python.h").exists():
        pytest.skip("Triton's launcher needs a C compiler and Python's headers")
    used = set(re.findall(r"\bcu[A-Z]\w+", (BACKEND / "driver.c").read_text() + (BACKEND / "driver.py").read_text()))
    names = used | {f"{name}_v2" for name in used}
    (tmp_path / "rest.c").write_text("".join(f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in names))
    build = ["cc", "-shared", "-fPIC", f"-I{BACKEND / 'include'}", "-o", "libcuda.so.1", HERE / "stub_cuda.c", "rest.c"]
    subprocess.run(build, cwd=tmp_path, check=True)

    stub = {name: str(tmp_path) for name in ("LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH")}
    stub["LD_LIBRARY_PATH"] += os.pathsep + os.environ.get("LD_LIBRARY_PATH", "")
    command, environment = [sys.executable, HERE / "stub_launches.py"], os.environ | stub | {"TRITON_INTERPRET": "0"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.stdout.strip() == "checked", run.stderr
