"""Triton kernels for flash attention, paged attention and 8-bit KV-cache decode."""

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

if runtime.INTERPRETING:
    from tileattn import interpreter

    interpreter.install()
