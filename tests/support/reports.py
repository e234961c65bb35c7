"""Checks that the emulator reports a fault by its right name, and at the right line."""

import contextlib
import re

import pytest


@contextlib.contextmanager
def reported(error, words, *lines):
    """Each of `lines` is a piece of the kernel's source that the message must quote, after its file and line number."""
    with pytest.raises(error, match=words) as raised:
        yield
    for line in lines:
        place = re.search(rf"(?m)^ +(\S+):(\d+): .*{re.escape(line)}", str(raised.value))
        assert place, str(raised.value)
        with open(place[1]) as source:
            assert line in source.readlines()[int(place[2]) - 1]
