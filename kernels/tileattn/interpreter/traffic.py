"""Counts the bytes that launches load and store."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch

from tileattn.footprint import Footprint
from tileattn.interpreter.memory import Access, Kind, Memory, observed_by


class Trace:
    """Masked lanes cost nothing, and lanes of one access that share an address count once. No cache is modelled.

    A trace keeps the tensors of its launches alive, so that no other tensor takes their addresses.
    """

    def __init__(self) -> None:
        self._memories: list[Memory] = []

    @property
    def launches(self) -> list[str]:
        """The kernels' names, in order."""
        return [memory.kernel for memory in self._memories]

    def loaded(self, *tensors: torch.Tensor) -> int:
        """Bytes loaded from these tensors, or from any if none is given."""
        return sum(self._by_program("load", tensors))

    def stored(self, *tensors: torch.Tensor) -> int:
        """Bytes stored to these tensors, or to any if none is given."""
        return sum(self._by_program("store", tensors))

    def loaded_by_program(self, *tensors: torch.Tensor) -> list[int]:
        """Bytes that each program loaded from these tensors, for every launch that loaded any."""
        return self._by_program("load", tensors)

    def _by_program(self, kind: Kind, tensors: tuple[torch.Tensor, ...]) -> list[int]:
        views = [Footprint(tensor) for tensor in tensors]
        counts: list[int] = []
        for memory in self._memories:
            launch = [0] * memory.programs
            for access in memory.accesses:
                if access.kind in (kind, "atomic"):
                    launch[access.program] += _bytes_within(access, views)
            counts += launch if any(launch) else []
        return counts

    def before_access(self, access: Access) -> None:
        """The launch keeps its accesses, so they are counted when asked for."""

    def after_launch(self, memory: Memory) -> None:
        self._memories.append(memory)


def _bytes_within(access: Access, views: list[Footprint]) -> int:
    near = [view for view in views if access.view is None or view.meets(access.view)]
    if views and not near:
        return 0
    addresses = np.sort(access.addresses())
    addresses = addresses[np.diff(addresses, prepend=-1) != 0]  # np.unique hashes, which is several times slower
    if views:
        addresses = addresses[np.any([view.holds(addresses, access.width) for view in near], axis=0)]
    return addresses.size * access.width


@contextlib.contextmanager
def trace() -> Iterator[Trace]:
    """Count the bytes that the launches in the block move."""
    with observed_by(result := Trace()):
        yield result
