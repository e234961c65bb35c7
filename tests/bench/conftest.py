import json
import os
import subprocess
import sys

import pytest

from tileattn_bench.cli import main


@pytest.fixture
def command(capsys):
    """Runs `tileattn` with these words. Gives its output, parsed if it is JSON, or checks its one line of failure."""

    def run(words, *more, fails=None):
        arguments = [*words.split(), *map(str, more)]
        try:
            status = main(arguments)
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        if fails:
            assert status and fails in err.splitlines()[-1] and "Traceback" not in err
            return out
        assert status == 0, err
        return json.loads(out) if "--json" in arguments else out

    return run


@pytest.fixture
def fresh_bench():
    """Runs `tileattn bench` in a new process with no GPU, since one that interprets cannot emulate."""

    def run(words, *more, status=0, **variables):
        unset = dict.fromkeys(["TRITON_INTERPRET", "TILEATTN_EMULATE", "CUDA_VISIBLE_DEVICES"], "")
        arguments = [sys.executable, "-m", "tileattn_bench", "bench", *words.split(), *more]
        process = subprocess.run(arguments, env=os.environ | unset | variables, capture_output=True, text=True)
        assert process.returncode == status, process.stderr
        return process

    return run
