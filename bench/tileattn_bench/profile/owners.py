"""Which operation made each allocation of a profile."""

from dataclasses import dataclass
from typing import Any

import torch

from tileattn_bench.peak import allocations

# They allocate for whichever operation calls them.
ALLOCATORS = ("aten::empty", "aten::new_empty", "aten::resize_")
BACKWARD_PREFIX = "autograd::engine::evaluate_function: "


@dataclass
class Owner:
    """An operation on inputs of one shape."""

    operation: str
    input_shapes: list[list[int]]
    allocations: int = 0
    allocated_bytes: int = 0
    bytes_at_peak: int = 0


def owners(profiler: Any, device: torch.device) -> list[Owner]:
    """In the order of their first allocation. Their `bytes_at_peak` add up to the peak."""
    found: dict[str, Owner] = {}

    def owner_of(event: Any) -> Owner:
        owner = _describe(event)
        return found.setdefault(str(owner), owner)

    peak, at_peak = 0, []
    for event, live in allocations(profiler, device):
        owner = owner_of(event)
        owner.allocations += 1
        owner.allocated_bytes += event.extra_fields.alloc_size
        if (held := sum(each.extra_fields.alloc_size for each in live.values())) > peak:
            peak, at_peak = held, list(live.values())
    for event in at_peak:
        owner_of(event).bytes_at_peak += event.extra_fields.alloc_size
    return list(found.values())


def _describe(event: Any) -> Owner:
    """The operation that was called, and the innermost one of its own that asked for the memory."""
    calls = []  # innermost first
    while event := event.parent:
        calls.append(event)
    if not calls:
        return Owner("outside any operation", [])
    inner = next((call for call in calls if not call.name.startswith(ALLOCATORS)), calls[-1])
    names = dict.fromkeys(call.name.removeprefix(BACKWARD_PREFIX).removeprefix("aten::") for call in (calls[-1], inner))
    inputs = getattr(inner.extra_fields, "inputs", [])
    return Owner(" > ".join(names), [each.sizes for each in inputs if getattr(each, "sizes", None)])
