"""Edits the PTX of tileattn's kernels on its way into the emulator."""

import contextlib
from unittest import mock

import torch

from support.judge import check
from tileattn import emulator
from tileattn.emulator import driver


def run_edited(arch, case, edit, schedule=0):
    """Checks the case's results, with `edit` applied to the text of each kernel. Gives the launches."""
    assembled = driver.assembled
    with contextlib.ExitStack() as stack:
        card = stack.enter_context(emulator.card(arch, sm_count=1, schedule=schedule))
        stack.enter_context(mock.patch.object(driver, "assembled", lambda ptx: assembled(edit(ptx))))
        check(case, torch.device("cpu"))
    return card.launches
