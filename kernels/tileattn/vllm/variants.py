"""Keeps a layer to a few compiled kernels, and lists empty batches that reach them all.

The library chooses kernels and tiles by the hint `max_seqlen_q`, by the number of tokens in a dense call, and through
tuned tables by the number of sequences. A layer gives only a few hints, and tries them all in its first forward pass,
which vLLM runs at start-up. That pass has the real cache and the real strides, for which Triton specialises.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import max_decode_query_len

from tileattn.device.triton.shares import LONG_CONTEXT
from tileattn.runtime import INTERPRETING
from tileattn.vllm.batch import Batch

SHORT_TEXT = 64  # tokens, for which a dense call has smaller tiles


class Variants:
    def __init__(self, vllm_config: Any, paged: bool) -> None:
        scheduler = vllm_config.scheduler_config
        self.max_tokens = scheduler.max_num_batched_tokens
        # Chunked local attention makes several sequences of one request, so only the tokens limit their number.
        chunked = vllm_config.model_config.attention_chunk_size is not None
        self._max_sequences = self.max_tokens if chunked else scheduler.max_num_seqs
        short = (1, max_decode_query_len(vllm_config)) if paged else (SHORT_TEXT,)
        self._hints = sorted({*short, self.max_tokens})
        self._warm: set[Hashable] = set()

    def hint(self, max_query_len: int) -> int:
        """Round up to a decode step, a step of speculative decoding, a short text, or any length."""
        for hint in self._hints:
            if max_query_len <= hint:
                break
        return hint

    def queries(self, batch: Batch) -> dict[str, Any]:
        """Return the keywords that describe a batch's queries to `paged_attention`."""
        return {"cu_seqlens_q": batch.query_start_loc, "max_seqlen_q": self.hint(batch.max_query_len)}

    def needs_warm_up(self, form: Hashable, *inputs: Tensor) -> bool:
        """True once for each form of call. Not during a capture, which would replay the empty batches at every step."""
        form = form, *(x.stride(0) % 16 for x in inputs)  # Triton compiles apart for a stride that is a multiple of 16.
        if form in self._warm or INTERPRETING or (inputs[0].is_cuda and torch.cuda.is_current_stream_capturing()):
            return False
        self._warm.add(form)
        return True

    def empty_batches(self, batch: Batch) -> Iterator[Batch]:
        """Yield batches like this one in which every request is padding."""
        for zeros, hint in self._empty_offsets(batch.query_start_loc):
            lengths, table = zeros[:-1].to(batch.seq_lens.dtype), batch.block_table[:1].expand(len(zeros) - 1, -1)
            yield dataclasses.replace(
                batch, max_query_len=hint, query_start_loc=zeros, seq_lens=lengths, block_table=table
            )

    def warm_up_dense(
        self, attend: Callable[..., object], q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, more_keys: bool = False
    ) -> None:
        """Call `attend(q, k, v, offsets, hint)` on empty sequences, with tensors of these strides and many lengths."""
        for tokens in 1, self.max_tokens:
            for keys in (tokens, tokens + LONG_CONTEXT.value) if more_keys else (tokens,):
                qkv = _resized(q, tokens), _resized(k, keys), _resized(v, keys)
                for zeros, hint in self._empty_offsets(offsets):
                    attend(*qkv, zeros, hint)

    def _empty_offsets(self, like: Tensor) -> Iterator[tuple[Tensor, int]]:
        for power in range((self._max_sequences - 1).bit_length() + 1):
            zeros = like.new_zeros(min(2**power, self._max_sequences) + 1)
            yield from ((zeros, hint) for hint in self._hints)


def _resized(x: Tensor, tokens: int) -> Tensor:
    return x.new_empty_strided((tokens, *x.shape[1:]), x.stride())
