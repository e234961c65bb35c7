"""Launches again what an earlier call with the same shapes launched, with only the addresses changed.

A decode step can take less time on the GPU than working out its launches takes on the host.
"""

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tileattn import runtime
from tileattn.gpu import gpu_of
from tileattn.launch.arguments import WIDEST_LOAD, cdiv
from tileattn.runtime import Launch

MOST_SCRIPTS = 1024
SCRATCH_ALIGNMENT = 256


def scratch(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Memory that a call's launches pass among themselves, and that a replay therefore allocates anew."""
    tensor: Any = torch.empty(shape, dtype=dtype, device=device)
    tensor.is_scratch = True
    return tensor


class _Pointer:
    """All that a compiled kernel asks of a tensor, and the layout against which the emulator checks addresses."""

    data_ptr: Callable[[], int]

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.itemsize, self._strides = tensor.shape, tensor.itemsize, tensor.stride()

    def stride(self) -> tuple[int, ...]:
        return self._strides


class _Script:
    def __init__(self, launches: list[Launch], addresses: list[int]) -> None:
        self.complete = True  # unless an input was copied on the way, which a replay would not do
        self._inputs: dict[int, tuple[_Pointer, int]] = {}  # with its place among the call's tensors
        self._scratch: dict[int, tuple[_Pointer, int]] = {}  # with its offset
        self._scratch_bytes = 0
        self._steps = []
        for launch in (launch for launch in launches if launch.programs):
            constants = (launch.constants[name] for name in launch.kernel.arg_names[len(launch.args) :])
            args = *self._detached(launch.args, addresses), *constants
            self._steps.append((launch.compile()[launch.programs, 1, 1], args))

    def _detached(self, value: Any, addresses: list[int]) -> Any:
        if isinstance(value, tuple):
            return tuple(self._detached(item, addresses) for item in value)
        if not isinstance(value, Tensor):
            return value
        if hasattr(value, "is_scratch"):
            if id(value) not in self._scratch:
                self._scratch[id(value)] = _Pointer(value), self._scratch_bytes
                self._scratch_bytes += SCRATCH_ALIGNMENT * cdiv(value.nbytes, SCRATCH_ALIGNMENT)
            return self._scratch[id(value)][0]
        if value.data_ptr() in addresses:
            return self._inputs.setdefault(id(value), (_Pointer(value), addresses.index(value.data_ptr())))[0]
        self.complete = False

    def run(self, addresses: list[int], device: torch.device) -> None:
        for pointer, place in self._inputs.values():
            pointer.data_ptr = addresses[place].__index__
        if self._scratch:
            memory = torch.empty(self._scratch_bytes, dtype=torch.uint8, device=device)
            start = memory.data_ptr()
            for pointer, offset in self._scratch.values():
                pointer.data_ptr = (start + offset).__index__
        for kernel, args in self._steps:
            kernel(*args)


def replayed(launches_of: Callable[..., list[Launch]]) -> Callable[..., None]:
    """For an operator whose launches follow from its plain arguments and the layout of its tensors."""
    scripts: dict[tuple[Any, ...], _Script] = {}

    def run(*args: Any) -> None:
        device = args[0].device
        executor = runtime.executor_for(device)
        if not executor.caches_launches or executor.checks_indices(device):
            return runtime.run(launches_of(*args), device)
        addresses: list[int] = []
        facts: list[Any] = [threading.get_ident(), device, gpu_of(device), os.environ.get("TILEATTN_TUNED")]
        for x in args:
            if isinstance(x, Tensor):
                addresses.append(address := x.data_ptr())
                facts += x.shape, x.stride(), x.dtype, address % WIDEST_LOAD, addresses.index(address)
            else:
                facts.append(tuple(x) if type(x) is list else x)
        with executor.on_device(device):
            if (script := scripts.get(key := tuple(facts))) and script.complete:
                return script.run(addresses, device)
            runtime.run(launches := launches_of(*args), device)
            if not script:
                if len(scripts) >= MOST_SCRIPTS:
                    scripts.clear()
                scripts[key] = _Script(launches, addresses)

    return run
