"""What vLLM asks at start-up: which layers the backend takes, why not, and how large a page is."""

import dataclasses
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend
from vllm.v1.attention.backend import AttentionBackend, AttentionType, MultipleOf
from vllm.v1.kv_cache_interface import KVCacheLayout, MLAAttentionSpec, get_kv_quant_mode

from tileattn.api.checks import check_head_dim
from tileattn.vllm import k_offsets
from tileattn.vllm.attention import Attention
from tileattn.vllm.batch import BatchBuilder
from tileattn.vllm.formats import QUANTISED, UNQUANTISED, has_token_scales
from tileattn.vllm.latent import LatentAttention, LatentBuilder
from tileattn_vllm_plugin import BACKEND


# vLLM asks a backend for its classes without saying for which layer. These two let one name serve both kinds.
class AnyAttention(Attention):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return LatentAttention(*args, **kwargs) if "kv_lora_rank" in kwargs else super().__new__(cls)


class AnyBuilder(BatchBuilder):
    def __new__(cls, spec: Any, *args: Any) -> Any:
        return LatentBuilder(spec, *args) if isinstance(spec, MLAAttentionSpec) else super().__new__(cls)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        builder = LatentBuilder if isinstance(kv_cache_spec, MLAAttentionSpec) else BatchBuilder
        return builder.get_cudagraph_support(vllm_config, kv_cache_spec)


class Backend(AttentionBackend):
    supported_dtypes = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes = [*UNQUANTISED, *QUANTISED]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return BACKEND

    @staticmethod
    def get_impl_cls() -> type[Attention]:
        return AnyAttention

    @staticmethod
    def get_builder_cls() -> type[BatchBuilder]:
        return AnyBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """Any layout works. In the first, which vLLM prefers, a program reads a head's page as one run of memory."""
        return KVCacheLayout.LBHNC, *(layout for layout in KVCacheLayout if layout != KVCacheLayout.LBHNC)

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        """Make room for per-token scales. vLLM sizes its pages, and a hybrid model's blocks, by the result."""
        for name, stored in QUANTISED.items():
            if stored.token_scales and get_kv_quant_mode(name) == spec.kv_quant_mode:
                row_bytes = stored.bytes_with_scales(spec.head_size, spec.head_size_v)
                return dataclasses.replace(spec, state_content_bytes=row_bytes)
        return spec

    @classmethod
    def validate_configuration(cls, **layer: Any) -> list[str]:
        checks = LatentChecks if layer["use_mla"] else Backend
        return super(Backend, checks).validate_configuration(**layer)

    @classmethod
    def _yes(cls) -> bool:
        return True

    supports_sink = supports_sliding_window = supports_non_causal = _yes
    supports_batch_invariance = supports_per_head_quant_scales = _yes

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in tuple(AttentionType)

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return not (_why_not_head_dim(head_size) or _why_not_head_dim(head_size_v))

    @classmethod
    def supports_combination(
        cls,
        head_size: int,
        dtype: torch.dtype,
        kv_cache_dtype: str | None,
        block_size: int | None,
        use_mla: bool,
        has_sink: bool,
        use_sparse: bool,
        use_mm_prefix: bool,
        device_capability: Any,
    ) -> str | None:
        """vLLM's own checks say only what is "not supported". These also say what would be."""
        config = get_current_vllm_config()
        if device_capability is not None and device_capability.major < 8:
            return f"tileattn needs compute capability 8.0 or later, got {device_capability.as_version_str()}"
        if not cls.supports_kv_cache_dtype(kv_cache_dtype):
            return f"tileattn's kv_cache_dtype for this model is one of {', '.join(cls.supported_kv_cache_dtypes)}"
        if not cls.supports_block_size(block_size):
            return f"tileattn's block_size is a multiple of 16, got {block_size}"
        if use_mm_prefix:
            return "tileattn serves this model only for text, with --language-model-only"
        if config.model_config.is_diffusion:
            return "tileattn cannot mix causal and bidirectional requests in one batch, as a diffusion model does"
        if k_offsets.named_by(config) and not has_token_scales(config.cache_config.cache_dtype):
            return f"{k_offsets.SETTING} needs a kv_cache_dtype with per-token scales, such as int8_per_token_head"
        if use_mla and config.attention_config.use_prefill_query_quantization:
            return "tileattn takes no FP8 queries, which use_prefill_query_quantization asks for"
        return None if use_mla else _why_not_head_dim(head_size)


class LatentChecks(Backend):
    """What differs for a layer of latent attention. Its prefill reads the cache with vLLM's own kernel."""

    supported_kv_cache_dtypes = [*UNQUANTISED, "fp8", "fp8_e4m3"]
    is_mla, get_supported_head_sizes = MLACommonBackend.is_mla, MLACommonBackend.get_supported_head_sizes

    @classmethod
    def _no(cls) -> bool:
        return False

    supports_sink = supports_sliding_window = supports_non_causal = _no


def _why_not_head_dim(dim: int) -> str | None:
    try:
        check_head_dim("tileattn", dim)
    except ValueError as error:
        return str(error)
    return None
