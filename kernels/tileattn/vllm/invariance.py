"""The keywords that `VLLM_BATCH_INVARIANT=1` adds to a call."""

from typing import Any

from tileattn import PrefillConfig


def paged_keywords(invariant: bool) -> dict[str, Any]:
    """The other requests also decide where the scheduler cuts a prompt. With one split that changes no bit either."""
    return {"batch_invariant": True, "num_splits": 1} if invariant else {}


def dense_keywords(invariant: bool) -> dict[str, Any]:
    """An encoder's input is never cut, so one config for every batch is enough. This one fits the smallest card."""
    return {"config": PrefillConfig(block_m=32, block_n=32, num_warps=4, num_stages=2)} if invariant else {}
