"""Edits the PTX of kernels on its way into the emulator."""

from unittest import mock

import torch

from support.judge import check
from tileattn import emulator
from tileattn.emulator import driver


def edited(edit):
    """A context in which `edit` is applied to the text of each kernel that runs."""
    assembled = driver.assembled
    return mock.patch.object(driver, "assembled", lambda ptx: assembled(edit(ptx)))


def run_edited(arch, case, edit, schedule=0):
    """Checks the case's results, and gives its launches."""
    with emulator.card(arch, sm_count=1, schedule=schedule) as card, edited(edit):
        check(case, torch.device("cpu"))
    return card.launches
