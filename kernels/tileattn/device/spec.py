"""What a kernel is compiled for. Device code receives it as `S`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Spec(dict):
    """Also a dict of its fields, because Triton writes a kernel's constants as JSON for any compile hook."""

    kv_heads: int
    group: int  # query heads on each KV head
    dim: int
    block_d: int  # dim, padded to a power of two
    block_m: int  # rows that a program holds
    block_n: int  # rows that stream past them in one step
    align: int  # bytes that the address of every row is a multiple of
    packed: bool = False  # sequences lie end to end on the token axis
    wgmma: bool = False  # backward only: whether products read their operands straight from shared memory
    early_queries: bool = True  # those before position 0 attend; otherwise they are padding

    # The cache
    code: str = ""  # the 8-bit format, as unpack.py names it
    k_token_scales: bool = False
    v_token_scales: bool = False
    rotate: bool = False
    page_size: int = 0  # 0 leaves it to run time

    # The scores
    left: bool = False  # whether the window is bounded on this side
    right: bool = False
    softcap: bool = False
    plain: bool = False  # scores are q·k times a positive number, which can ride in exp2's multiply-add
    fp32: bool = False

    def __post_init__(self) -> None:
        self.update(vars(self))

    @property
    def quantised(self) -> bool:
        return self.code != ""


def tiled_name(name: str) -> Callable[[Any], str]:
    """Puts the tile's size in the name that a profiler shows."""
    return lambda compiled: "{}_{S.block_m}x{S.block_n}".format(name, **compiled.constants)
