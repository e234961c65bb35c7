"""vLLM's entry point. Every vLLM process runs it, so it only registers two names, and imports nothing of tileattn."""

from typing import Any

import torch

BACKEND = "TILEATTN"
K8V4 = "tileattn_k8v4"  # the kv_cache_dtype for INT8 K with 4-bit V


def register() -> Any:
    """Return the backend's member of vLLM's enum, or None for a vLLM that is too old. That one must still start."""
    try:
        from vllm.config.cache import register_kv_cache_dtype
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
        from vllm.v1.kv_cache_interface import KVQuantMode
    except ImportError:
        return None

    class Bytes:
        name = K8V4

        def torch_dtype(self) -> torch.dtype:
            return torch.uint8

        def quant_mode(self) -> KVQuantMode:
            return KVQuantMode.CUSTOM

    if BACKEND not in AttentionBackendEnum.__members__:
        register_kv_cache_dtype(K8V4)(Bytes)
        register_backend(BACKEND, "tileattn.vllm.backend.Backend")
        # A spawned worker unpickles its config before it loads plugins, so unpickling the member must register it.
        AttentionBackendEnum[BACKEND].__reduce_ex__ = lambda protocol: (register, ())
    return AttentionBackendEnum[BACKEND]
