"""Runs launches, or records them for the tools that compile and time kernels."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton

from tileattn.config import Choice

INTERPRETING: bool = triton.knobs.runtime.interpret


class Launch(NamedTuple):
    kernel: Any  # a @triton.jit function
    programs: int  # every grid has one axis, since only the first may pass 65,535
    args: tuple[Any, ...]
    constants: dict[str, Any]  # constexpr arguments and compiler options
    choice: Choice | None = None  # None for the small kernels that have no config

    def __call__(self) -> None:
        self.kernel[(self.programs,)](*self.args, **self.constants)

    def compile(self) -> Any:
        return self.kernel.warmup(*self.args, grid=(self.programs,), **self.constants)


_recordings: list[list[Launch]] = []
_thread = threading.local()


@contextlib.contextmanager
def record() -> Iterator[list[Launch]]:
    """Collect the launches that public calls make. Those on meta tensors are collected and not run."""
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def is_recording() -> bool:
    return bool(_recordings)


def compiles(device: torch.device) -> bool:
    return not INTERPRETING and device.type != "meta"


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton compiles for and launches on the current device, wherever the tensors are."""
    elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
    return torch.cuda.device(device) if elsewhere else contextlib.nullcontext()


def _bind_context(device: torch.device) -> None:
    """Building a TMA descriptor needs a CUDA context, which a new thread, such as autograd's, gets from a kernel."""
    if device.type == "cuda" and not hasattr(_thread, "has_context"):
        torch.zeros(1, device=device)
        _thread.has_context = True


def run(launches: list[Launch], device: torch.device) -> None:
    launches = [launch for launch in launches if launch.programs]
    for recording in _recordings:
        recording += launches
    if device.type != "meta":
        with on_device(device):
            _bind_context(device)
            for launch in launches:
                launch()
