"""The compile-time description of a launch. Device code receives it as the constexpr argument `spec`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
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
            elif isinstance(value, tuple):
                object.__setattr__(self, name, tuple(map(_Nested, value)))


@dataclass(frozen=True, kw_only=True)
class Codec(_Constant):
    """How a kernel reads and writes the codes of a quantised format."""

    unpack_ptx: str  # one of the snippets in unpack.py
    largest: float  # the largest finite value
    mantissa_bits: int  # 0 for an integer format
    min_exponent: int  # of a normal number
    bits: int = 8
    unit: float = 1.0  # the snippet gives each value divided by this


@dataclass(frozen=True, kw_only=True)
class Channels(_Constant):
    """The last axis of q and k, or that of v and the output."""

    dim: int
    block_d: int  # dim, padded to a power of two
    align: int  # every row's address is a multiple of this many bytes
    codec: Codec | None = None  # None unless the cache is quantised
    token_scales: bool = False  # whether the cache has a scale for each token and head
    start: int = 0  # the first channel, if these are only a piece of the row

    @property
    def quantised(self) -> bool:
        return self.codec is not None

    @property
    def parts(self) -> int:
        """The tensors into which a tile of the cache is unpacked: one for each code of a 16-bit word."""
        return 16 // self.codec.bits if self.codec else 1

    def piece(self, start: int, end: int) -> "Channels":
        """A matrix product is at least 16 channels deep, and each part has its own."""
        block_d = max(1 << (end - start - 1).bit_length(), 16 * self.parts)
        align = math.gcd(self.align, 2 * start // self.parts)
        return replace(self, start=start, dim=end - start, block_d=block_d, align=align)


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
    keys_first: bool = False  # whether scores are computed as k·qᵀ
    scores_ahead: bool = False  # whether the inner loop multiplies by the next tile's K before this tile's softmax
    in_key_order: bool = False  # whether every key tile is an edge tile, so that no row's sums depend on other rows
    merging_warps: int = 4  # a decode program's warps, up to 4: with fewer, its merge loads fewer splits at once

    rotate: bool = False  # whether the cache is Hadamard-rotated
    page_size: int = 0  # 0 unless it is a power of two: the kernel then reads it at run time
    latent: bool = False  # whether V is the first piece of K
    sparse: bool = False  # whether the block table lists slots, and not pages

    # A tile's width is a power of two. So that 192 costs 128 + 64 and not 256, q and k may travel in two pieces.
    k_split: int = 0  # the channel at which the second piece starts, or 0
    k_pieces: tuple[Channels, ...] = field(init=False)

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

    def __post_init__(self) -> None:
        k = self.k.value if isinstance(self.k, _Nested) else self.k
        pieces = (k.piece(0, self.k_split), k.piece(self.k_split, k.dim)) if self.k_split else (k,)
        object.__setattr__(self, "k_pieces", pieces)
        super().__post_init__()

    @property
    def wide(self) -> bool:
        """Whether a head dim is above 256."""
        return max(self.k.block_d, self.v.block_d) > 256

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
