"""Tile configs of the three kernels."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

_TILE_SIZES = (16, 32, 64, 128, 256)
_ACCEPTED = {
    "block_m": _TILE_SIZES,
    "block_n": _TILE_SIZES,
    "dq_block_n": _TILE_SIZES,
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
    """A program holds `block_m` queries (for dq) or keys (for dk, dv) and streams the others past them."""

    block_m: int = 64
    block_n: int = 32  # queries
    dq_block_n: int = 32  # keys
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
_TYPES = list(CONFIG_TYPES.values())
_FIELDS = {kind: [field.name for field in dataclasses.fields(kind)] for kind in _TYPES}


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


def pack(name: str, config: Any, *accepted: type[Config]) -> list[int] | None:
    """Operators take plain values, so a config travels as the number of its type and then its fields."""
    if config is None:
        return None
    if type(config) not in accepted:
        wanted = " or ".join(kind.__name__ for kind in accepted)
        raise TypeError(f"{name} must be a {wanted}, or None, got {type(config).__name__}")
    return [_TYPES.index(type(config)), *(int(getattr(config, field)) for field in _FIELDS[type(config)])]


def unpack(packed: list[int] | None) -> Any:
    return packed and _unpack(*packed)


@functools.cache
def _unpack(number: int, *values: int) -> Config:
    kind: Any = _TYPES[number]
    return kind(**{name: type(_ACCEPTED[name][0])(value) for name, value in zip(_FIELDS[kind], values, strict=True)})
