"""Naive PyTorch versions of every tileattn operation, on plain tensors.

They compute in the dtype of `q`, so float64 queries give an oracle. "LSE" is the log-sum-exp of a query's scores.
"""

from tileattn_ref.cache import append_kv
from tileattn_ref.dense import attention, varlen_attention
from tileattn_ref.merge import merge_states
from tileattn_ref.mods import TileMask
from tileattn_ref.paged import decode_step, paged_attention
from tileattn_ref.quantizer import dequantize, quantize
from tileattn_ref.rotations import apply_rope, hadamard
from tileattn_ref.sparse import sparse_attention

__all__ = [
    "TileMask",
    "append_kv",
    "apply_rope",
    "attention",
    "decode_step",
    "dequantize",
    "hadamard",
    "merge_states",
    "paged_attention",
    "quantize",
    "sparse_attention",
    "varlen_attention",
]
