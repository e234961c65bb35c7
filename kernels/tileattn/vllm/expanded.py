"""Prefill for latent attention, over the K and V that vLLM expands from the latents.

vLLM asks for the new tokens among themselves and for each chunk of the cached context, and merges the results.
"""

from typing import Any

from torch import Tensor
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

import tileattn
from tileattn.vllm.variants import Variants
from tileattn_vllm_plugin import BACKEND


class ExpandedPrefill(MLAPrefillBackend):
    @staticmethod
    def get_name() -> str:
        return BACKEND

    def run_prefill_new_tokens(
        self, q: Tensor, k: Tensor, v: Tensor, return_softmax_lse: bool, out: None = None, output_scale: None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        offsets = self._prefill_metadata.query_start_loc
        result, lse = self._attend(q, k, v, offsets, offsets, causal=True)
        return (result, lse.T.contiguous()) if return_softmax_lse else result

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: None = None
    ) -> tuple[Tensor, Tensor]:
        # The offsets are slices at any address, and Triton would compile anew for one that is not aligned.
        result, lse = self._attend(q, k, v, chunk.query_start_loc.clone(), chunk.cu_seq_lens.clone(), causal=False)
        return result, lse.T.contiguous()

    def warm_up(self, like: Tensor, offsets: Tensor) -> None:
        """`like` gives the type and the device."""
        nope, rope, v_dim = self.qk_nope_head_dim, self.qk_rope_head_dim, self.v_head_dim
        q = like.new_empty(1, self.num_heads, nope + rope)
        v = like.new_empty(1, self.num_heads, nope + v_dim)[..., nope:]

        def attend(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, hint: int) -> None:
            self._attend(q, k, v, offsets, offsets, causal=False)
            if len(k) == len(q):
                self._attend(q, k, v, offsets, offsets, causal=True)

        Variants(self.vllm_config, paged=False).warm_up_dense(attend, q, q, v, offsets, more_keys=True)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, q_offsets: Tensor, k_offsets: Tensor, causal: bool
    ) -> tuple[Tensor, Tensor]:
        """Only long prompts come here, so the hints are constant. So is `return_lse`, which saves a compilation."""
        tokens = self.vllm_config.scheduler_config.max_num_batched_tokens
        keys = tokens if causal else self.vllm_config.model_config.max_model_len
        options = {"causal": causal, "scale": self.scale}
        return tileattn.varlen_attention(q, k, v, q_offsets, k_offsets, tokens, keys, return_lse=True, **options)
