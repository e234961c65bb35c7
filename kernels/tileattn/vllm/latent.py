"""Latent attention, on vLLM's scaffolding for it.

Requests with few queries attend to the latent cache itself, with the up-projections folded into q and the output. For a
longer prompt vLLM expands the latents into each head's K and V, which takes under a third of the arithmetic per score.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport

import tileattn
from tileattn.vllm.batch import Batch
from tileattn.vllm.expanded import ExpandedPrefill
from tileattn.vllm.formats import UNQUANTISED
from tileattn.vllm.invariance import paged_keywords
from tileattn.vllm.variants import Variants
from tileattn.vllm.views import KeptView

# At DeepSeek's sizes, expanding a cached token costs what it then saves on 170 queries.
MAX_FOLDED_QUERIES = 128


@dataclass
class LatentDecode(MLACommonDecodeMetadata):
    batch: Batch


class LatentBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    reorder_batch_threshold = MAX_FOLDED_QUERIES

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        if envs.VLLM_BATCH_INVARIANT:  # The two forms round differently, so every query takes the same one.
            self.reorder_batch_threshold = vllm_config.scheduler_config.max_num_batched_tokens
        if prefill := vllm_config.compilation_config.static_forward_context[layer_names[0]].impl.prefill:
            self._prefill_backend = prefill.clone()

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        query_start_loc_device: Tensor,
        num_decode_tokens: int,
        max_query_len: int,
        **_: Any,
    ) -> LatentDecode:
        table, lengths = block_table_tensor, seq_lens_device
        batch = Batch(num_decode_tokens, max_query_len, query_start_loc_device, lengths, table, causal=True)
        return LatentDecode(block_table=table, seq_lens=lengths, dcp_tot_seq_lens=None, batch=batch)


class LatentAttention(MLACommonImpl, KeptView):
    supports_pcp = False

    def __init__(self, **layer: Any) -> None:
        super().__init__(**layer)
        self.supports_quant_query_input = False
        config = get_current_vllm_config()
        self._variants, self._invariance = Variants(config, paged=True), paged_keywords(envs.VLLM_BATCH_INVARIANT)
        self.prefill = None
        if config.attention_config.mla_prefill_backend is None and not envs.VLLM_BATCH_INVARIANT:
            dims = self.kv_lora_rank, self.qk_nope_head_dim, self.qk_rope_head_dim, self.v_head_dim
            self.prefill = ExpandedPrefill(self.num_heads, self.scale, *dims, config)

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        """vLLM would ask its own choice of prefill backend whether that can quantise the output, and then call ours."""
        return False

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        """The latents are (tokens, kv_lora_rank), and their rotary parts (tokens, 1, rope_dim)."""
        if kv_cache.numel():  # vLLM has no cache yet while it measures memory.
            tokens = min(len(slot_mapping), len(k_pe))  # Either may be padded for a CUDA graph.
            keys = torch.cat([kv_c_normed[:tokens, None], k_pe[:tokens]], -1)
            tileattn.append_kv(self.view_of(kv_cache, k_scale), keys, None, slot_mapping[:tokens])

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        """q is (tokens, heads, dim), or its latent and its rotary part. The output is (tokens, heads, kv_lora_rank)."""
        q, batch = torch.cat(q, -1) if isinstance(q, tuple) else q, attn_metadata.decode.batch
        cache = self.view_of(kv_c_and_k_pe_cache, layer._k_scale)
        attend = functools.partial(self._attend, q, cache)
        if self._variants.needs_warm_up(cache.num_pages, q):
            for empty in self._variants.empty_batches(batch):
                attend(empty)
            if self.prefill:  # vLLM's start-up may have no prompt that is long enough to reach it.
                self.prefill.warm_up(q, batch.query_start_loc)
        return attend(batch), None

    def _attend(self, q: Tensor, cache: tileattn.PagedKV, batch: Batch) -> Tensor:
        options = {"scale": self.scale, **self._variants.queries(batch), **self._invariance}
        return tileattn.paged_attention(q, cache, batch.block_table, batch.seq_lens, **options)

    def view_of(self, kv_cache: Tensor, scale: Tensor) -> tileattn.PagedKV:
        """vLLM's tensor is (pages, page_size, dim)."""

        def make() -> tileattn.PagedKV:
            rows = kv_cache[:, :, None]
            if self.kv_cache_dtype in UNQUANTISED:
                return tileattn.PagedKV.latent(rows, self.kv_lora_rank)
            return tileattn.PagedKV.latent(rows.view(torch.float8_e4m3fn), self.kv_lora_rank, kv_scale=scale)

        return self.kept_view(kv_cache, make)
