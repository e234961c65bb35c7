"""Allows for the way a cache stores K and V: q is transformed to match before the loop, and the output after it."""

from typing import NamedTuple

import triton
import triton.language as tl

from tileattn.device.common.quantize import FP16_EXPONENT, row_exponent, scale_to_fp16
from tileattn.device.common.rotations import hadamard
from tileattn.device.common.sequences import Rows, Sequence
from tileattn.device.common.spec import ConstSpec
from tileattn.device.common.unpack import join_parts, split_parts
from tileattn.device.common.views import KVViews, View, at, load_rows
from tileattn.device.triton.keys import load_offset


class Query(NamedTuple):
    """Rows of q, transformed to match the cache: q·k is `gain` times their product with a stored key, plus `shift`."""

    parts: tl.tuple  # split like a KVTile's k
    gain: tl.tensor
    shift: tl.tensor


@triton.jit
def load_query(view: View, kv: KVViews, seq: Sequence, rows: Rows, spec: ConstSpec) -> Query:
    dtype: tl.constexpr = view.ptr.dtype.element_ty
    gain, shift = tl.full([spec.block_m], 1.0, tl.float32), tl.full([spec.block_m], 0.0, tl.float32)
    pieces, size = (), -100 if spec.k.quantised else FP16_EXPONENT
    for i in tl.static_range(len(spec.k_pieces)):
        q = load_rows(at(view, seq.id, rows.token, rows.head), rows.attends, spec.k_pieces[i])
        if kv.k_offset is not None:
            shift += tl.sum(q * load_offset(kv, rows.kv_head + tl.zeros([1], tl.int32), None, spec.k_pieces[i]), 1)
        if spec.rotate:  # no block of the rotation lies in two pieces
            q = hadamard(q.to(tl.float32), spec.k.dim)
        pieces, size = pieces + (q,), row_exponent(q, size)  # type: ignore[assignment]

    parts = ()
    for i in tl.static_range(len(pieces)):
        # Codes unpack to fp16. In an fp16 cache, the rotation may have grown a channel by the root of the dim.
        if (spec.k.quantised and not spec.fp32) or (spec.rotate and dtype == tl.float16):
            q, gain = scale_to_fp16(pieces[i], size)
        else:
            q = pieces[i].to(dtype)
        parts += split_parts(q, spec.k.parts)
    if spec.k.quantised:
        gain *= spec.k.codec.unit  # type: ignore[union-attr]
        if not spec.k.token_scales:
            gain *= tl.load(at(kv.k_scale, 0, 0, rows.kv_head))
    return Query(parts, gain, shift)


@triton.jit
def restore_output(acc: tl.tuple, kv: KVViews, rows: Rows, spec: ConstSpec) -> tl.tensor:
    """Undo what the cache did to V: interleave the parts, apply a fixed scale, and rotate back."""
    out = join_parts(acc)
    if spec.v.quantised:
        out *= spec.v.codec.unit  # type: ignore[union-attr]
        if not spec.v.token_scales:
            out *= tl.load(at(kv.v_scale, 0, 0, rows.kv_head))
    if spec.rotate:
        out = hadamard(out, spec.v.dim)
    return out
