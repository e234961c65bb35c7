"""Tile configs of the three kernels."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

_TILE_SIZES = (16, 32, 64, 128, 256)
_ACCEPTED = {
    "block_m": _TILE_SIZES,
    "block_n": _TILE_SIZES,
    "num_warps": (1, 2, 4, 8, 16),
    "num_stages": range(1, 13),
    "programs_per_sm": range(1, 33),
    "num_splits": range(1025),
    "tma": (False, True),
}


def check_setting(name: str, value: object) -> None:
    accepted = _ACCEPTED[name]
    if type(value) is not type(accepted[0]) or value not in accepted:
        wanted = f"an int from {accepted[0]} to {accepted[-1]}" if isinstance(accepted, range) else f"one of {accepted}"
        raise ValueError(f"{name} must be {wanted}, got {value!r}")


class _Checked:
    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            check_setting(field.name, getattr(self, field.name))


@dataclass(frozen=True, kw_only=True)
class PrefillConfig(_Checked):
    """A program holds `block_m` query rows and streams keys past them, `block_n` at a time."""

    block_m: int = 64
    block_n: int = 64
    num_warps: int = 4
    num_stages: int = 2
    tma: bool = True  # where the card and the tensors allow it


@dataclass(frozen=True, kw_only=True)
class BackwardConfig(_Checked):
    """A program holds `block_m` queries (for dq) or keys (for dk and dv) and streams the others, `block_n` at a time."""

    block_m: int = 64
    block_n: int = 32
    num_warps: int = 4
    num_stages: int = 2
    tma: bool = True


@dataclass(frozen=True, kw_only=True)
class DecodeConfig(_Checked):
    """With `num_splits` 0, the batch's tiles are shared evenly among `programs_per_sm` programs on each SM."""

    block_m: int = 16
    block_n: int = 64
    num_warps: int = 4
    num_stages: int = 5  # the page lookup takes stages of its own: 5 double-buffers K and V
    programs_per_sm: int = 2
    num_splits: int = 0


Config = PrefillConfig | BackwardConfig | DecodeConfig
CONFIG_TYPES: dict[str, type[Config]] = {"prefill": PrefillConfig, "backward": BackwardConfig, "decode": DecodeConfig}


class Bucket(NamedTuple):
    """The calls that share one config. The last three fields are rounded up to powers of two."""

    kernel: str  # a key of CONFIG_TYPES
    dtype: str  # as in "bfloat16"
    kv_dtype: str
    head_dim: int
    paged: bool
    causal: bool
    rows: int  # query tokens times the heads that share a KV head
    keys: int
    streams: int  # batch times KV heads


class Choice(NamedTuple):
    config: Config
    source: str  # "explicit", "tuned" (the user's table), "shipped" or "default"
    bucket: Bucket
