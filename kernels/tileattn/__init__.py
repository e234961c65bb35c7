"""Triton kernels for flash attention, paged attention and quantised KV-cache decode."""

import contextlib as _contextlib
import importlib as _importlib
import os as _os
import sys as _sys
from typing import Any as _Any

from tileattn import runtime
from tileattn.api import cache, dense, merge, paged, pool, rope
from tileattn.api.cache import PagedKV, append_kv
from tileattn.api.dense import attention, varlen_attention
from tileattn.api.merge import merge_states
from tileattn.api.paged import decode_step, paged_attention
from tileattn.api.pool import OutOfPages, PagePool
from tileattn.api.rope import Rope
from tileattn.api.sdpa import scaled_dot_product_attention
from tileattn.api.sparse import sparse_attention
from tileattn.api.tile_mask import TileMask
from tileattn.config import BackwardConfig, DecodeConfig, PrefillConfig
from tileattn.planning.kernels.hopper_backward import HopperBackwardConfig
from tileattn.planning.kernels.hopper_decode import HopperDecodeConfig
from tileattn.planning.kernels.hopper_prefill import HopperPrefillConfig

# Released pickles and imports name these modules without the "api", and torch.load's allow-list goes by that name.
for _class in PagedKV, PagePool, OutOfPages, pool.Usage, Rope:
    _class.__module__ = _class.__module__.replace(".api", "")
_sys.modules.update({each.__name__.replace(".api", ""): each for each in (cache, dense, merge, paged, pool, rope)})

__all__ = [
    "BackwardConfig",
    "DecodeConfig",
    "HopperBackwardConfig",
    "HopperDecodeConfig",
    "HopperPrefillConfig",
    "OutOfPages",
    "PagePool",
    "PagedKV",
    "PrefillConfig",
    "Rope",
    "TileMask",
    "append_kv",
    "attention",
    "decode_step",
    "merge_states",
    "paged_attention",
    "scaled_dot_product_attention",
    "sparse_attention",
    "varlen_attention",
]


def __getattr__(name: str) -> _Any:
    """`tileattn.emulator` is imported when it is first named."""
    if name == "emulator":
        return _importlib.import_module("tileattn.emulator")
    raise AttributeError(f"module 'tileattn' has no attribute {name!r}")


if _arch := _os.environ.get("TILEATTN_EMULATE"):
    from tileattn import emulator

    if _arch not in emulator.ARCHS:
        raise ValueError(f"TILEATTN_EMULATE must be one of {', '.join(emulator.ARCHS)}, got {_arch!r}")
    _whole_process = _contextlib.ExitStack()
    _whole_process.enter_context(emulator.card(_arch))
elif runtime.INTERPRETING:
    from tileattn import interpreter

    interpreter.install()
