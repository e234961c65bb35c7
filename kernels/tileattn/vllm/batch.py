"""What a step's layers are told about the batch. The kernels divide the work on the device, so there is no plan."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata


@dataclass
class Batch:
    """The tensors are the model runner's own buffers, which a CUDA graph reads anew at each replay.

    The names are those of vLLM's backends, since its wrappers and drafters read some of them.
    """

    num_actual_tokens: int  # in a full CUDA graph, with the padding
    max_query_len: int
    query_start_loc: Tensor  # a padding request has no queries
    seq_lens: Tensor
    block_table: Tensor
    causal: bool


class BatchBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Batch:
        common = common_attn_metadata
        return Batch(
            num_actual_tokens=common.num_actual_tokens,
            max_query_len=common.max_query_len,
            query_start_loc=common.query_start_loc[: common.num_reqs + 1],
            seq_lens=common.seq_lens,
            block_table=common.block_table_tensor,
            causal=common.causal,
        )

    def update_draft_decode_metadata(self, metadata: Batch) -> None:
        """A Batch has no copy that a drafter's step could leave stale."""
