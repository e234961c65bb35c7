"""One layer of ordinary attention: a decoder's through the cache, or an encoder's without one."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.attention.backend import AttentionImpl, AttentionType

import tileattn
from tileattn.vllm import k_offsets
from tileattn.vllm.batch import Batch
from tileattn.vllm.formats import CrossKV, has_token_scales, view_cache
from tileattn.vllm.invariance import dense_keywords, paged_keywords
from tileattn.vllm.variants import Variants
from tileattn.vllm.views import KeptView


class Attention(AttentionImpl, KeptView):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads, self.head_size, self.num_kv_heads = num_heads, head_size, num_kv_heads
        self.scale, self.kv_cache_dtype, self.attn_type, self.sinks = float(scale), kv_cache_dtype, attn_type, sinks
        self._softcap, self._reach = logits_soft_cap or 0.0, -1 if sliding_window is None else sliding_window - 1
        self._slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32, device="cpu")
        self._paged = attn_type in (AttentionType.DECODER, AttentionType.ENCODER_DECODER)

        config = get_current_vllm_config()
        self._layers = config.compilation_config.static_forward_context
        self._variants = Variants(config, self._paged)
        self._invariance = (paged_keywords if self._paged else dense_keywords)(envs.VLLM_BATCH_INVARIANT)
        self._k_offsets = None
        if has_token_scales(kv_cache_dtype) and attn_type == AttentionType.DECODER:
            if path := k_offsets.named_by(config):
                self._k_offsets = k_offsets.KOffsets(path, get_tp_group().rank_in_group, get_tp_group().world_size)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self._paged:
            tokens = min(len(slot_mapping), len(key))  # Either may be padded for a CUDA graph.
            tileattn.append_kv(self.view_of(kv_cache, layer), key[:tokens], value[:tokens], slot_mapping[:tokens])

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Batch | None,
        output: Tensor,
        output_scale: None = None,  # vLLM passes these two only to a backend that offers to quantise its output
        output_block_scale: None = None,
    ) -> Tensor:
        """q and the output are (tokens, heads, dim). A decoder's k and v are already in the cache."""
        if (batch := attn_metadata) is None:  # vLLM is measuring memory, and has no cache yet.
            return output.zero_()
        if self._slopes is not None:
            self._slopes = self._slopes.to(query.device)
        tokens = batch.num_actual_tokens
        q, out = query[:tokens], output[:tokens]
        if self._paged:
            cache = self.view_of(kv_cache, layer)
            if self._variants.needs_warm_up((cache.num_pages, batch.causal), q):
                for empty in self._variants.empty_batches(batch):
                    self._attend_paged(q, cache, empty, out)
            self._attend_paged(q, cache, batch, out)
        else:
            k, v = key[:tokens], value[:tokens]
            if self._variants.needs_warm_up(None, q, k, v):
                self._variants.warm_up_dense(self._attend_dense, q, k, v, batch.query_start_loc)
            out.copy_(self._attend_dense(q, k, v, batch.query_start_loc, batch.max_query_len))
        return output

    def _attend_paged(self, q: Tensor, cache: tileattn.PagedKV, batch: Batch, out: Tensor) -> None:
        options = self._options(batch.causal) | self._variants.queries(batch)
        tileattn.paged_attention(q, cache, batch.block_table, batch.seq_lens, out=out, **options)

    def _attend_dense(self, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, max_len: int) -> Tensor:
        hint = self._variants.hint(max_len)
        return tileattn.varlen_attention(q, k, v, offsets, offsets, hint, hint, **self._options(causal=False))

    def _options(self, causal: bool) -> dict[str, Any]:
        """Without `causal`, vLLM's window reaches equally far to both sides."""
        scores = {"scale": self.scale, "softcap": self._softcap, "alibi_slopes": self._slopes, "sinks": self.sinks}
        return {"causal": causal, "window": (self._reach, 0 if causal else self._reach), **scores, **self._invariance}

    def view_of(self, kv_cache: Tensor, layer: Any) -> tileattn.PagedKV:
        return self.kept_view(kv_cache, lambda: self._new_view(kv_cache, layer))

    def _new_view(self, kv_cache: Tensor, layer: Any) -> tileattn.PagedKV:
        # A layer that shares another's cache must read it with the scales and the offset that it was written with.
        while layer.kv_sharing_target_layer_name:
            layer = self._layers[layer.kv_sharing_target_layer_name]
        if not isinstance(layer.impl, Attention) and has_token_scales(layer.kv_cache_dtype):
            raise ValueError(
                f"TILEATTN cannot share the {layer.kv_cache_dtype} cache of {layer.layer_name}, which "
                f"{layer.attn_backend.get_name()} writes in its own layout; give both layers the same backend"
            )
        k_offset = None
        if has_token_scales(layer.kv_cache_dtype) and layer.impl._k_offsets and not layer.is_draft_layer:
            number = extract_layer_index(layer.layer_name)
            k_offset = layer.impl._k_offsets.of_layer(number, self.num_kv_heads, self.head_size).to(kv_cache.device)
        kind = CrossKV if self.attn_type == AttentionType.ENCODER_DECODER else tileattn.PagedKV
        return view_cache(kv_cache, layer, k_offset, kind)
