"""Runs the PTX that Triton compiles on CPU tensors, and reports stray addresses, races and deadlocks."""

from tileattn.emulator.cards import ARCHS, card
from tileattn.emulator.errors import Deadlock, EmulatorError, Fault, Hazard, Unsupported
from tileattn.emulator.toolchain import unavailable

__all__ = ["ARCHS", "Deadlock", "EmulatorError", "Fault", "Hazard", "Unsupported", "card", "unavailable"]
