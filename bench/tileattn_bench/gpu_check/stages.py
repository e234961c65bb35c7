"""The stages, the most informative first, and the time that each may take."""

from typing import NamedTuple

BUDGET = 540  # seconds per run
HEADLINE_SECONDS = 175  # for the headline steps of one stage, so that the first run reaches those of every stage


class Stage(NamedTuple):
    function: (
        str  # "module:function", given a StageRunner. Not imported, since importing torch counts against the budget.
    )
    share: int  # Seconds over all runs. A stage that needs more waits until the others have used their shares.
    has_headline: bool = False
    by_default: bool = True


STAGES = {
    "smoke": Stage("repeats:smoke", 175, has_headline=True),
    "emulator": Stage("emulation:compare_all", 80),
    "memcheck": Stage("sanitizers:sanitize", 90),
    "racecheck": Stage("sanitizers:sanitize", 120),
    "repeats": Stage("repeats:repeat", 60),
    "tests": Stage("pytest_stage:run_tests", 240),
    "decode-targets": Stage("timing:time_targets", 280, has_headline=True),
    "prefill-targets": Stage("timing:time_targets", 200, has_headline=True),
    "variants": Stage("variants:compare_variants", 45),
    "tune": Stage("tuning:tune", 300),
    "vllm": Stage("vllm_stage:compare_backends", 0),  # Each engine takes a minute or more, so it waits for spare time.
    "other-tests": Stage("pytest_stage:run_tests", 0, by_default=False),  # These compile several hundred kernels.
}
