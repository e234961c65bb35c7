"""How a consumer allows for the way a cache stores K and V: `rotate`, `k_offset` and fixed scales.

Each is applied to q before an item's first tile, or undone after its last, and costs nothing in between.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from tileattn.device.common.quantize import (
    FP16_EXPONENT,
    SMALLEST_NORMAL,
    bits,
    exponent,
    power_of_two,
    row_exponent,
)
from tileattn.device.common.scores import LN2, Scoring, score_units
from tileattn.device.common.sequences import Rows
from tileattn.device.common.spec import ConstSpec
from tileattn.device.common.views import KVViews, at
from tileattn.device.hopper.codes import code_unit
from tileattn.device.hopper.producer import Rings
from tileattn.device.hopper.scales import MIN_EXPONENT, V_UNIT, per_tile
from tileattn.device.hopper.warpgroup import as_rows_of, mma_layout, per_row, sync_partition


@gluon.jit
def match_query(buffers: gl.tuple, dtype: gl.constexpr, kv: KVViews, rows: Rows, spec: ConstSpec) -> tuple:
    """Transform q's pieces in place to match the cache and K's `dtype`. Return them, and each row's gain and shift.

    The true q·k is the gain times the product with a stored key and its token scale, plus the shift.
    """
    shift = gl.zeros_like(rows.head, dtype=gl.float32)
    gain = gl.full_like(shift, 1.0)
    if kv.k_offset is not None:
        for i in gl.static_range(len(buffers)):
            q = load_piece(buffers[i])
            channel = spec.k_pieces[i].start + gl.arange(0, q.shape[1], gl.SliceLayout(0, q.type.layout))
            offset = gl.load(at(kv.k_offset, 0, 0, rows.kv_head) + channel, channel < spec.k.dim, 0.0)
            shift += as_rows_of(gl.sum(q * offset[None, :], 1), rows.head)
    if spec.rotate or buffers[0].dtype != dtype:
        if dtype == gl.float16:  # bf16 has a wider range, and a rotation grows a channel by up to the root of the dim
            largest = gl.full_like(rows.head, MIN_EXPONENT if spec.k.quantised else FP16_EXPONENT)
            for i in gl.static_range(len(buffers)):
                largest = gl.maximum(
                    largest, as_rows_of(row_exponent(rotated(buffers[i], spec), MIN_EXPONENT), largest)
                )
            gain = power_of_two(largest - FP16_EXPONENT)
        matched = ()
        for i in gl.static_range(len(buffers)):
            q = rotated(buffers[i], spec)
            if dtype == gl.float16:
                q *= per_row(power_of_two(FP16_EXPONENT - largest), q)
            matched += (buffers[i]._reinterpret(dtype, buffers[i].shape, buffers[i].layout),)  # type: ignore[assignment]
            matched[i].store(q.to(dtype))
        buffers = matched
        fence_async_shared()
        sync_partition()
    if spec.k.quantised and not spec.k.token_scales:
        gain *= gl.load(at(kv.k_scale, 0, 0, rows.kv_head))
    return buffers, gain, shift


@gluon.jit
def rotated(buffer: gl.shared_memory_descriptor, spec: ConstSpec) -> gl.tensor:
    """The rotation's blocks divide the dim, so none straddles two pieces."""
    q = load_piece(buffer)
    if spec.rotate:
        q = hadamard(q, spec.k.dim)
    return q


@gluon.jit
def load_piece(buffer: gl.shared_memory_descriptor) -> gl.tensor:
    return buffer.load(mma_layout(buffer.shape[1])).to(gl.float32)


@gluon.jit
def row_units(gain: gl.tensor, scoring: Scoring, spec: ConstSpec) -> tuple:
    """Return `score_units` for each row. With `scale_only` they take in the gain, which hooks need applied first."""
    unit, natural = score_units(scoring, spec)
    if not spec.scale_only:
        gain = gl.full_like(gain, 1.0)
    elif spec.k.token_scales:  # the unit's mantissa is in the scales, which leaves a power of two
        gain = gl.maximum(gain * power_of_two(exponent(unit)), SMALLEST_NORMAL)
        unit, natural = 1.0, LN2
    return gain * unit, gain * natural


@gluon.jit
def restore_output(
    out: gl.tensor, kv: KVViews, head: gl.tensor, rings: Rings, count: gl.tensor, spec: ConstSpec
) -> gl.tensor:
    """Bring the output from the unit of the unpacked V to the caller's, and rotate it back. `count` is the last V's."""
    if spec.v.quantised:
        unit = per_tile(rings, count, V_UNIT, spec) if spec.v.token_scales else gl.load(at(kv.v_scale, 0, 0, head))
        out *= unit * code_unit(spec.v.codec, rings.v.buffers.dtype)
    if spec.rotate:
        out = hadamard(out, spec.v.dim)
    return out


@gluon.jit
def hadamard(x: gl.tensor, dim: gl.constexpr) -> gl.tensor:
    """The transform of rotations.py, for an accumulator. Most of its pairs lie in one thread, and need no gather."""
    block: gl.constexpr = dim & -dim
    channel = gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]
    for stage in gl.static_range(8):
        if 2**stage < block:
            pairs = bits(x).reshape([x.shape[0], x.shape[1] // 2 ** (stage + 1), 2, 2**stage])
            other = (gl.xor_sum(pairs, 2, keep_dims=True) ^ pairs).to(gl.float32, bitcast=True).reshape(x.shape)
            other = gl.convert_layout(other, x.type.layout, assert_trivial=True)
            x = gl.where((channel & 2**stage) == 0, x + other, other - x)
    return x * block**-0.5
