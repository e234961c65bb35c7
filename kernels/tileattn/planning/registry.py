"""The kernels that have a config, in order of preference. A problem goes to the first that does not decline it."""

from typing import Any

from tileattn.config import Config
from tileattn.planning.kernel import Kernel
from tileattn.planning.kernels.backward import Backward
from tileattn.planning.kernels.decode import Decode
from tileattn.planning.kernels.hopper_backward import HopperBackward
from tileattn.planning.kernels.hopper_decode import HopperDecode
from tileattn.planning.kernels.hopper_prefill import HopperPrefill
from tileattn.planning.kernels.prefill import Prefill

KERNELS: list[Kernel[Any]] = [
    HopperDecode(),
    Decode(),
    HopperPrefill(),
    Prefill(),
    HopperBackward(),
    Backward(),
]


def kernel_of(config: Config) -> Kernel[Any]:
    return next(kernel for kernel in KERNELS if kernel.config_type is type(config))


def kernel_for(work: str, variant: str) -> Kernel[Any]:
    variants = {kernel.variant: kernel for kernel in KERNELS if kernel.work == work}
    if variant not in variants:
        raise ValueError(f"the {work} kernel has no {variant} variant, only {' and '.join(variants)}")
    return variants[variant]


def config_types() -> dict[str, type[Config]]:
    """Map each kernel's name to its config type."""
    return {kernel.name: kernel.config_type for kernel in KERNELS}
