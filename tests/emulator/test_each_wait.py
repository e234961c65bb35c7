"""Removes each barrier, wait, commit and fence of tileattn's kernels in turn. It is reported, or there is a reason.

Run with -s to see the counts.
"""

import re
import warnings
from collections import Counter

import pytest

from support.case import BF16, INT8, Case
from support.planting import run_edited
from tileattn import BackwardConfig, PrefillConfig
from tileattn.emulator import EmulatorError

pytestmark = [pytest.mark.emulator, pytest.mark.long]

SYNCHRONISATION = re.compile(
    r"\b(bar\.sync|fence\.proxy|mbarrier\.(?:try_wait|arrive)|wgmma\.fence|(?:wgmma|cp\.async)\.\w+_group)[^;\n]*;"
)
SMALL = {"heads": 1, "kv_heads": 1, "dim": 64, "dtype": BF16, "causal": False, "window": (200, 100)}
TILES = {"block_m": 64, "block_n": 16, "num_stages": 3}
PREFILL = Case("dense", (), **SMALL, config=PrefillConfig(**TILES))
BACKWARD = PREFILL.but(backward=True, backward_config=BackwardConfig(**TILES, dq_block_n=16))
# For each kernel, inputs that go round both of its loops, and that skip one or the other.
DENSE_LENGTHS = [((320, 400),), ((64, 96),), ((16, 7),)]
LARGE_SCORES = BACKWARD.but(lengths=((64, 96),), sizes=(30, 30, 1))  # dq then has a third loop
INPUTS = {
    "prefill_kernel": [PREFILL.but(lengths=lengths) for lengths in DENSE_LENGTHS],
    "dq_kernel": [BACKWARD.but(lengths=lengths) for lengths in DENSE_LENGTHS] + [LARGE_SCORES],
    "dkdv_kernel": [BACKWARD.but(lengths=lengths) for lengths in DENSE_LENGTHS],
    "decode_kernel": [
        Case("paged", ((1, 1500), (1, 70), (1, 256), (1, 900)), **SMALL | {"window": (1100, 0)}, kv_dtype=INT8)
    ],
}


class Removals:
    def __init__(self, arch, kernel):
        self.arch, self.cases = arch, INPUTS[kernel]
        (self.ptx,) = {each.ptx for case in self.cases for each in run_edited(arch, case, str) if kernel in each.name}
        self.places = list(SYNCHRONISATION.finditer(self.ptx))

    def is_reported(self, place, by="nanosleep.u32 0;", schedule=0):
        """A wrong result with no report is a blind spot, and fails the test."""
        stand_in = "mov.pred complete, 1;" if "try_wait" in place[0] and by != "trap;" else by
        edited = self.ptx[: place.start()] + stand_in + self.ptx[place.end() :]
        try:
            with warnings.catch_warnings(action="error", category=RuntimeWarning):
                for case in self.cases:
                    run_edited(self.arch, case, lambda ptx: edited if ptx == self.ptx else ptx, schedule)
        except (EmulatorError, RuntimeWarning):
            return True
        return False

    def reason(self, place):
        if not self.is_reported(place, by="trap;"):
            return "never runs"
        if place[1] == "wgmma.fence":
            return "orders only registers, which ptxas does by itself"
        if place[1] == "bar.sync":
            assert not any(self.is_reported(place, schedule=schedule) for schedule in (1, 2))
            return "a barrier that the others make needless"
        straight_code = re.split(r"\sbra\b", self.ptx[place.end() :])[0]
        if re.search(r"commit_group|wait_group\S*\s+0", place[0]) and place[0] in straight_code:
            return "the same commit or wait follows before the next branch"
        if re.fullmatch(r"cp\.async\.wait_group\s+0;", place[0]):
            return "drains prefetches into buffers that are not used again"
        if place[1] == "fence.proxy":
            return "a proxy fence with no plain store ahead of it"
        return f"unexplained: line {self.ptx.count(chr(10), 0, place.start()) + 1}, {place[0]}"


@pytest.mark.parametrize("kernel", INPUTS)
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_each_removal_is_reported_or_explained(arch, kernel):
    removals = Removals(arch, kernel)
    unreported = [place for place in removals.places if not removals.is_reported(place)]
    reasons = Counter(removals.reason(place) for place in unreported)
    print(f"\n{kernel} on {arch}: {len(removals.places) - len(unreported)} reported, and {dict(reasons)}")
    assert not [reason for reason in reasons if reason.startswith("unexplained")]
