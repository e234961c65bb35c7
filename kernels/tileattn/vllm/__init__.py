"""The vLLM attention backend. vLLM finds it by entry point, so `attention_backend="TILEATTN"` needs no import."""

from tileattn.vllm.k_offsets import save_k_offsets

__all__ = ["save_k_offsets"]
