"""Every test here has an emulated H100 of its own, or the card that it asks for by parametrising `arch`."""

import pytest

import tileattn


@pytest.fixture
def arch():
    return "sm_90"


@pytest.fixture(autouse=True)
def card(arch):
    if reason := tileattn.emulator.unavailable():
        pytest.skip(reason)
    with tileattn.emulator.card(arch, sm_count=2) as card:
        yield card
