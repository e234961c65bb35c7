"""The scenario that a plan is made for."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from tileattn_bench.cards import DEFAULT_CARD, Card
from tileattn_bench.plan.model import Model, whole_number
from tileattn_bench.plan.precision import SHIPPED, WEIGHT_BITS
from tileattn_bench.units import LARGEST

KV_BITS = {"fp32": 32, "bf16": 16, "fp16": 16, "fp8": 8, "e5m2": 8, "int8": 8, "int4": 4}
CHOICES = {
    "weight_dtype": (*WEIGHT_BITS, SHIPPED),
    "kv_dtype": tuple(KV_BITS),
    "v_dtype": tuple(KV_BITS),
    "scales": ("token", "head", "tensor"),
}
LIMITS = {"context": 2**32, "batch": 2**32, "gpus": 2**12, "page_size": 2**24}


class _Default(str):
    """A value that can be told apart from the same one given by the user."""


@dataclass(frozen=True)
class Setup:
    """A serving scenario to plan.

    Attributes:
        model: The result of `load_model`.
        context: Tokens per sequence.
        batch: The number of sequences.
        card: The GPU model, from `find_card` or `Card`.
        gpus: The number of GPUs, in tensor parallel.
        weight_dtype: "fp32", "bf16", "fp16", "fp8", "int8", "fp4", "int4" or "shipped". If it is not given, a
            quantised checkpoint is planned as shipped and any other in bf16.
        kv_dtype: "fp32", "bf16", "fp16", "fp8", "e5m2", "int8" or "int4". A latent cache needs at least 8 bits.
        v_dtype: V's format, if it differs from K's. A latent cache has none.
        scales: An 8-bit cache has one scale per "token", "head" or "tensor". Only per-token scales are counted, which
            int4 always has.
        page_size: Tokens per page.
        reserve: The bytes set aside on each GPU for activations and the CUDA context.
        measured_bandwidth: A measured bandwidth in bytes per second, for a second bound on the speed.
    """

    model: Model
    _: dataclasses.KW_ONLY
    context: int = 8192
    batch: int = 1
    card: Card = DEFAULT_CARD
    gpus: int = 1
    weight_dtype: str = _Default("bf16")
    kv_dtype: str = "bf16"
    v_dtype: str | None = None
    scales: str = "token"
    page_size: int = 16
    reserve: int = 2 * 10**9
    measured_bandwidth: float | None = None

    def __post_init__(self) -> None:
        for name, kind, maker in (("model", Model, "load_model"), ("card", Card, "find_card or Card")):
            if not isinstance(getattr(self, name), kind):
                raise TypeError(f"{name} must come from {maker}, got {getattr(self, name)!r}")
        for name, accepted in CHOICES.items():
            if getattr(self, name) not in (*accepted, *[None] * (name == "v_dtype")):
                raise ValueError(f"{name} must be one of {', '.join(accepted)}, got {getattr(self, name)!r}")
        if any(stack.latent for stack in self.model.stacks) and (self.cache_name not in KV_BITS or self.bits[0] < 8):
            raise ValueError(f"a latent cache has one format, of at least 8 bits, got {self.cache_name}")
        if isinstance(self.weight_dtype, _Default) and self.model.shipped:
            object.__setattr__(self, "weight_dtype", SHIPPED)
        if self.weight_dtype == SHIPPED and self.model.unsized and self.model.params:
            raise ValueError(f"{self.model.name}: {self.model.unsized}; give --weight-dtype")
        for name, most in (LIMITS | {"reserve": LARGEST}).items():
            object.__setattr__(self, name, whole_number(name, getattr(self, name), most, least=int(name != "reserve")))
        sizes = {"capacity": self.card.capacity, "bandwidth": self.card.bandwidth}
        for name, value in (sizes | {"measured_bandwidth": self.measured_bandwidth}).items():
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be positive, got {value!r}")

    @property
    def bits(self) -> tuple[int, int]:
        """Those of a stored value of K, and of V."""
        return KV_BITS[self.kv_dtype], KV_BITS[self.v_dtype or self.kv_dtype]

    @property
    def cache_name(self) -> str:
        """As in "int8", or "int8/int4" if V's format differs."""
        return self.kv_dtype + f"/{self.v_dtype}" * (self.v_dtype not in (None, self.kv_dtype))

    def at(self, axis: str, value: Any) -> "Setup":
        """Return a copy in which the field `axis` is `value`."""
        return dataclasses.replace(self, **{axis: value})
