"""The latent decode kernel's shared memory.

A key lies in three pieces: the two halves of its value, and the rest. At 576 channels there is room for only q and two
tiles. So each half has a ring of its own, and is loaded again as soon as its warpgroup has done with it.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tileattn.device.common.spec import Channels, ConstSpec, Spec
from tileattn.device.hopper.decode_jobs import JOB_FIELDS
from tileattn.device.hopper.ring import PANEL, Ring, make_record_ring, make_ring
from tileattn.device.hopper.scales import vector_layout
from tileattn.device.hopper.warpgroup import ROWS

LEFT, RIGHT, REST = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)


class Buffers(NamedTuple):
    jobs: Ring
    q: gl.tuple  # (ROWS, channels) for each piece
    left: Ring  # (block_n, channels)
    right: Ring
    rest: gl.shared_memory_descriptor  # for each stage of `left`, with which it is published and released
    # These two go with `right` in the same way.
    scales: gl.shared_memory_descriptor  # of the keys, if the cache has token scales
    present: gl.shared_memory_descriptor  # 0 for a key that is padding, if the call is sparse
    # What the leader hands to the follower.
    weights: gl.shared_memory_descriptor  # (ROWS, block_n)
    factors: gl.shared_memory_descriptor  # (ROWS,), by which to multiply the accumulator


@gluon.constexpr_function
def piece(spec: Spec, which: int) -> Channels:
    half = spec.v.dim // 2
    dim, block_d = (spec.k.dim - spec.v.dim, PANEL.value) if which == REST.value else (half, half)
    return Channels(start=which * half, dim=dim, block_d=block_d, align=spec.k.align)


@gluon.jit
def allocate_buffers(q_dtype: gl.constexpr, stages: gl.constexpr, spec: ConstSpec) -> Buffers:
    """Codes are unpacked to fp16, which costs the fewest instructions."""
    dtype: gl.constexpr = gl.float16 if spec.k.quantised else q_dtype
    swizzled: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    q, keys = (), ()
    for which in gl.static_range(3):
        q += (gl.allocate_shared_memory(q_dtype, [ROWS, piece(spec, which).block_d], swizzled),)  # type: ignore[assignment]
        keys += (gl.allocate_shared_memory(dtype, [stages, spec.block_n, piece(spec, which).block_d], swizzled),)  # type: ignore[assignment]
    left, right, rest = keys  # type: ignore[misc]
    return Buffers(
        make_record_ring(JOB_FIELDS, 2),
        q,
        make_ring(left, 1),
        make_ring(right, 1),
        rest,
        gl.allocate_shared_memory(gl.float32, [stages, spec.block_n], vector_layout(spec.block_n)),
        gl.allocate_shared_memory(gl.int32, [stages, spec.block_n], vector_layout(spec.block_n)),
        gl.allocate_shared_memory(dtype, [ROWS, spec.block_n], gl.NVMMASharedLayout(2 * spec.block_n, 16)),
        gl.allocate_shared_memory(gl.float32, [ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )
