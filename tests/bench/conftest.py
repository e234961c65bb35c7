import json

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
