"""Triton kernels for flash attention, paged attention and 8-bit KV-cache decode."""

import contextlib as _contextlib
import importlib as _importlib
import os as _os
from typing import Any as _Any

from tileattn import runtime
from tileattn.cache import PagedKV, append_kv
from tileattn.config import BackwardConfig, DecodeConfig, PrefillConfig
from tileattn.dense import attention, varlen_attention
from tileattn.merge import merge_states
from tileattn.paged import decode_step, paged_attention
from tileattn.pool import OutOfPages, PagePool
from tileattn.rope import Rope

__all__ = [
    "BackwardConfig",
    "DecodeConfig",
    "OutOfPages",
    "PagePool",
    "PagedKV",
    "PrefillConfig",
    "Rope",
    "append_kv",
    "attention",
    "decode_step",
    "merge_states",
    "paged_attention",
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
