"""Refuses what the interpreter would let pass and a GPU would not: stray addresses, and races between programs."""

import contextlib
from typing import NamedTuple

import numpy as np

from tileattn.interpreter.memory import Access, Memory, observed_by


class AccessError(RuntimeError):
    """A kernel reached outside a tensor, or two of its programs raced."""


def check_access() -> contextlib.AbstractContextManager[None]:
    """Raise AccessError from any launch in the block that reaches outside its tensors or has programs that race."""
    return observed_by(AccessCheck())


class AccessCheck:
    def before_access(self, access: Access) -> None:
        view = access.view
        if view is None:
            raise AccessError(f"{access.kind} at {access.starts[0]:#x}, by a pointer that comes from no argument")
        if access.starts[0] % access.width:
            raise AccessError(f"misaligned {access.width}-byte {access.kind} at {_place(access, access.starts[0])}")
        if not view.holds(access.starts, access.lengths).all():
            addresses = access.addresses()  # a run may cross from one row into the next and still be inside
            strays = addresses[~view.holds(addresses, access.width)]
            if strays.size:
                raise AccessError(f"{access.kind} outside the tensor, at {_place(access, strays[0])}")

    def after_launch(self, memory: Memory) -> None:
        stores = [access for access in memory.accesses if access.kind == "store"]
        if not stores or memory.programs == 1:
            return
        written = {access.view for access in stores}
        near = {view for view in memory.views.values() if any(other and view.meets(other) for other in written)}
        loads = [access for access in memory.accesses if access.kind == "load" and access.view in near]
        if race := _find_race(stores, loads):
            store, other, address = race
            raise AccessError(
                f"race in {memory.kernel}: program {store.program} stores and program {other.program} {other.kind}s "
                f"{_place(store, address)}"
            )


def _place(access: Access, address: int) -> str:
    assert access.view
    return f"offset {(address - access.view.start) // access.view.tensor.element_size()} of {access.view}"


class Runs(NamedTuple):
    """The runs of many accesses, by rising address."""

    start: np.ndarray
    end: np.ndarray
    program: np.ndarray
    source: np.ndarray  # which of the accesses

    @classmethod
    def of(cls, accesses: list[Access]) -> "Runs":
        start = np.concatenate([access.starts for access in accesses])
        end = start + np.concatenate([access.lengths for access in accesses])
        source = np.repeat(np.arange(len(accesses)), [access.starts.size for access in accesses])
        program = np.array([access.program for access in accesses])[source]
        order = np.argsort(start)
        return cls(start[order], end[order], program[order], source[order])


def _find_race(stores: list[Access], loads: list[Access]) -> tuple[Access, Access, int] | None:
    """A store, another program's access, and an address that both touch."""
    stored = Runs.of(stores)
    reach = np.maximum.accumulate(stored.end)
    turns = np.concatenate(([0], np.cumsum(stored.program[1:] != stored.program[:-1])))
    for accesses in filter(None, (stores, loads)):
        runs = stored if accesses is stores else Runs.of(accesses)
        # Stored runs first..last take in all that overlap a run: each must be its own program's.
        first, last = np.searchsorted(reach, runs.start, "right"), np.searchsorted(stored.start, runs.end) - 1
        first_in_range = np.minimum(first, last)
        foreign = (stored.program[first_in_range] != runs.program) | (turns[first_in_range] != turns[last])
        for run in np.flatnonzero((first <= last) & foreign):
            overlaps = (stored.start < runs.end[run]) & (stored.end > runs.start[run])
            for rival in np.flatnonzero(overlaps & (stored.program != runs.program[run])):
                address = max(stored.start[rival], runs.start[run])
                return stores[stored.source[rival]], accesses[runs.source[run]], address
    return None
