"""What the planner needs to know about a model."""

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

MAX_PARAMS = 10**15


def whole_number(name: str, value: Any, most: int, least: int = 1) -> int:
    """Return `value` as an int, or raise ValueError. A float with no fraction, such as 8e9, is accepted."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most or value % 1:
        raise ValueError(f"{name} must be a whole number from {least} to {most:,}, got {value!r:.60}")
    return int(value)


@dataclass(frozen=True, kw_only=True)
class Stack:
    """A group of layers whose caches have the same shape. A layer with several caches is in several stacks."""

    layers: int = 1
    kv_heads: int = 1
    dim: int
    v_dim: int = 0  # 0 for a latent, which serves as both K and V, and for an index key
    rotary_dim: int = 0  # the channels of a latent that only K has
    index: bool = False  # whether these are the keys by which sparse attention selects tokens
    window: int | None = None  # tokens that a query sees, its own included
    chunked: bool = False  # whether the window starts afresh at each multiple of its size
    stride: int = 1  # tokens that are compressed into one entry
    selected: int | None = None  # entries that sparse attention reads for a query
    buffer_bytes: int = 0  # what a layer's compressor holds for one sequence, until its next entry is complete

    @property
    def latent(self) -> bool:
        return not self.v_dim and not self.index

    def heads_on_gpu(self, gpus: int) -> int:
        """Return the KV heads of all the layers on the fullest GPU. A head is never split, and may be replicated."""
        return self.layers * -(-self.kv_heads // gpus)

    def __str__(self) -> str:
        dims = self.dim if self.dim == self.v_dim else f"{self.dim} (K) and {self.v_dim} (V)"
        single = f"{'an index key' if self.index else 'a latent'} of {self.dim}"
        text = f"{self.layers} layers with " + (f"{self.kv_heads} KV heads of dim {dims}" if self.v_dim else single)
        text += f" per {self.stride} tokens" if self.stride > 1 else ""
        text += f", top {self.selected:,}" if self.selected else ""
        return text + (f", {'chunks of' if self.chunked else 'window'} {self.window:,}" if self.window else "")


class Role(enum.Enum):
    """What decides whether a weight is quantised, and whether a decode step reads it."""

    LINEAR = enum.auto()
    EXPERT = enum.auto()  # read only when a token is routed to it
    KEPT = enum.auto()  # kept in 16 bits: the output head, routers and norms
    IDLE = enum.auto()  # kept in 16 bits, and not read: lookup tables and the vision tower


class Weight(NamedTuple):
    name: str  # as in the checkpoint
    params: int
    role: Role = Role.LINEAR


class Share(NamedTuple):
    """The fraction of a model's parameters that has one role and ships in one precision."""

    role: Role
    shipped_bits: float  # per parameter, with its scales
    fraction: float


@dataclass(frozen=True, kw_only=True)
class Model:
    name: str
    stacks: tuple[Stack, ...]
    state_bytes: int = 0  # what the recurrent layers hold for one sequence
    heads: int | None = None
    params: int | None = None
    active_params: int | None = None  # the parameters that one token uses
    shares: tuple[Share, ...] = ()
    uncounted: str | None = None  # why the config gives no parameter count
    shipped: str | None = None  # the name of the checkpoint's quantisation
    unsized: str | None = None  # why that quantisation cannot be sized
    experts: int = 1  # per layer
    active_experts: int | None = None
    max_context: int | None = None
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for stack in self.stacks:
            if self.heads and self.heads % stack.kv_heads:
                raise ValueError(
                    "num_attention_heads (--heads) must be a multiple of num_key_value_heads (--kv-heads), "
                    f"got {self.heads} and {stack.kv_heads}"
                )
        if self.params and self.active_params and self.active_params > self.params:
            raise ValueError(f"active_params must be at most params, got {self.active_params:,} and {self.params:,}")

    def fraction(self, role: Role) -> float:
        return sum(share.fraction for share in self.shares if share.role is role)

    def params_read(self, batch: int) -> float | None:
        """Return the expected number of parameters that one decode step reads.

        With uniform routing, each further token of the batch reads the same fraction of the experts that are still
        unread.
        """
        if not self.params or (self.experts > 1 and not self.active_params):
            return None
        most = self.params * (1 - self.fraction(Role.IDLE))
        active = min(self.active_params or most, most)
        share = min(self.active_experts / self.experts, 1) if self.active_experts else active / most
        return most - (most - active) * (1 - share) ** (batch - 1)

    def splits_evenly(self, gpus: int) -> bool:
        """Return whether tensor parallelism can give every GPU the same number of heads."""
        shared = all(stack.kv_heads % gpus == 0 or gpus % stack.kv_heads == 0 for stack in self.stacks)
        return shared and (self.heads or 0) % gpus == 0
