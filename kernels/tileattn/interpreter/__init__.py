"""Triton's interpreter, mended from outside to compute what a GPU computes, with an access check and a byte counter."""

import os

import triton

from tileattn.interpreter import launch, memory
from tileattn.interpreter.access import AccessCheck, AccessError, check_access
from tileattn.interpreter.spin import SpinError
from tileattn.interpreter.traffic import Trace, trace

__all__ = ["AccessError", "SpinError", "Trace", "check_access", "install", "trace"]

KNOWN_TRITONS = ("3.6", "3.7", "3.8", "3.9")


def install() -> None:
    """Take over every interpreted launch of this process. Importing tileattn under TRITON_INTERPRET=1 calls this."""
    if ".".join(triton.__version__.split(".")[:2]) not in KNOWN_TRITONS:
        raise RuntimeError(
            f"TRITON_INTERPRET=1 needs Triton {KNOWN_TRITONS[0]} to {KNOWN_TRITONS[-1]}, whose interpreter tileattn "
            f"knows how to mend, got {triton.__version__}"
        )
    launch.take_over()
    if os.environ.get("TILEATTN_CHECK_ACCESS") == "1":
        memory.observers.append(AccessCheck())
