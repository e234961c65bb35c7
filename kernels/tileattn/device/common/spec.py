"""The compile-time description of a launch. Device code receives it as the constexpr argument `spec`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import triton.language as tl


class _Nested(tl.constexpr):
    """A constant within a constant. Triton 3.6 can pass `spec.k` on to a function only if it is a constexpr."""

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "value"), name)


class _Constant(dict):
    """A dataclass that is also a dict of its fields, because Triton gives compile hooks its constants as JSON."""

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            self[name] = value = value.value if isinstance(value, _Nested) else value
            if isinstance(value, _Constant):
                object.__setattr__(self, name, _Nested(value))


@dataclass(frozen=True, kw_only=True)
class Codec(_Constant):
    """How a kernel reads and writes the codes of an 8-bit format."""

    unpack_ptx: str  # one of the snippets in unpack.py
    largest: float  # the largest finite value
    mantissa_bits: int  # 0 for an integer format
    min_exponent: int  # of a normal number


@dataclass(frozen=True, kw_only=True)
class Channels(_Constant):
    """The last axis of q and k, or that of v and the output."""

    dim: int
    block_d: int  # dim, padded to a power of two
    align: int  # every row's address is a multiple of this many bytes
    codec: Codec | None = None  # None unless the cache is quantised
    token_scales: bool = False  # whether the cache has a scale for each token and head

    @property
    def quantised(self) -> bool:
        return self.codec is not None


@dataclass(frozen=True, kw_only=True)
class Spec(_Constant):
    kv_heads: int
    group: int  # query heads per KV head
    k: Channels  # of q and k
    v: Channels  # of v and the output
    block_m: int  # rows that a program holds
    block_n: int  # rows that stream past them in one step
    fp32: bool = False  # whether q is fp32, so that products do not use the tensor cores
    packed: bool = False  # whether the sequences lie end to end on the token axis
    early_queries: bool = True  # whether queries before position 0 attend; otherwise they are padding
    more_keys: bool = False  # whether a backward pass's output and LSE may cover keys that it is not given
    scores_ahead: bool = False  # whether the inner loop multiplies by the next tile's K before this tile's softmax
    in_key_order: bool = False  # whether every key tile is an edge tile, so that no row's sums depend on other rows

    rotate: bool = False  # whether the cache is Hadamard-rotated
    page_size: int = 0  # 0 unless it is a power of two: the kernel then reads it at run time

    has_left_window: bool = False
    has_right_window: bool = False  # causal is a right window of 0
    has_softcap: bool = False
    has_bias: bool = False
    has_mask_tensor: bool = False  # a TileMask has this or the next
    has_tile_mod: bool = False
    has_tree: bool = False
    has_mask_mod: bool = False  # one that no TileMask has summarised, so that every tile is an edge tile
    has_score_mod: bool = False
    scale_only: bool = False  # whether a score is q·k times a positive number, which the FMA before exp2 can apply

    @property
    def natural_units(self) -> bool:
        """Whether the score hooks work in natural units, and not in log2 units."""
        return self.has_bias or self.has_score_mod

    @property
    def nonlinear(self) -> bool:
        """Whether a hook needs the true scores, so that a term common to all keys cannot wait until after the loop."""
        return self.has_softcap or self.has_score_mod


# Annotations for device code. Triton sees a constexpr, and mypy sees the fields and so catches a misspelt one.
if TYPE_CHECKING:
    ConstSpec = Spec
    ConstChannels = Channels
else:
    ConstSpec = ConstChannels = tl.constexpr


def tiled_name(name: str) -> Callable[[Any], str]:
    """Put the tile size in the kernel name that a profiler shows."""
    return lambda compiled: "{}_{spec.block_m}x{spec.block_n}".format(name, **compiled.constants)
