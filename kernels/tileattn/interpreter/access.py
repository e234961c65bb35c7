"""Refuses what the interpreter would let pass and a GPU would not: stray addresses, and races between programs."""

import contextlib

from tileattn.interpreter.memory import Access, Memory, observed_by
from tileattn.interpreter.races import find_race

VERBS = {"load": "loads", "store": "stores", "atomic": "atomically updates"}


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
        written = {access.view for access in memory.accesses if access.kind != "load"}
        if not written or memory.programs == 1:
            return
        near = {view for view in memory.views.values() if any(other and view.meets(other) for other in written)}
        if race := find_race([access for access in memory.accesses if access.view in near]):
            raise AccessError(
                f"race in {memory.kernel}: program {race.earlier_program} {VERBS[race.earlier_kind]} and program "
                f"{race.later.program} {VERBS[race.later.kind]} {_place(race.later, race.address)}, with no release "
                "and acquire between them"
            )


def _place(access: Access, address: int) -> str:
    assert access.view
    return f"offset {(address - access.view.start) // access.view.tensor.element_size()} of {access.view}"
