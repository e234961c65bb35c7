"""Stores new tokens in the cache: rotary embedding, offset, rotation and quantisation in one pass.

The append has a kernel of its own. In a decode step, the decode kernel's programs do it before they attend.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import triton
import triton.language as tl

from tileattn.device.common.quantize import encode, encode_int4, fitting_scale
from tileattn.device.common.rotations import RopeTables, hadamard, rotary_embedding
from tileattn.device.common.sequences import SIZES, Batch, IndexTensors, page_and_slot, sequence
from tileattn.device.common.spec import ConstChannels, Spec
from tileattn.device.common.views import EndMarker, KVViews, View, at, load_rows, row_elements, store_rows
from tileattn.device.triton.keys import load_offset

TICKETS, FINISHED, APPEND_COUNTERS = (tl.constexpr(place) for place in range(3))  # in the decode kernel's counters


@dataclass(frozen=True, kw_only=True)
class AppendSpec(Spec):
    """`block_m` counts the heads in a block of K or V, and the alignments cover the new tokens too."""

    block_q: int  # heads in a block of q
    pairs: int  # of channels that the rotary embedding rotates, or 0
    interleaved: bool
    rope_offset: int  # the first of those channels

    @property
    def sides(self) -> int:
        """K and V, or a latent cache's K alone."""
        return 1 if self.latent else 2

    @property
    def kv_blocks(self) -> int:
        return self.sides * triton.cdiv(self.kv_heads, self.block_m)

    @property
    def blocks_per_token(self) -> int:
        return self.kv_blocks + (triton.cdiv(self.kv_heads * self.group, self.block_q) if self.pairs else 0)


if TYPE_CHECKING:  # like ConstSpec
    ConstAppendSpec = AppendSpec
else:
    ConstAppendSpec = tl.constexpr


class NewTokens(NamedTuple):
    k: View
    v: View  # None for a latent cache
    slots: tl.tensor  # None: each sequence's last positions, through the block table
    q: View  # with a rotary embedding, q is rotated here too, into q_rotated
    q_rotated: View
    end: EndMarker = None


@triton.jit(do_not_specialize=SIZES)
def append_kernel(
    new: NewTokens,
    kv: KVViews,
    rope: RopeTables,
    index: IndexTensors,
    size: int,
    q_size: int,
    k_size: int,
    table_stride: int,
    spec: ConstAppendSpec,
) -> None:
    append_block(tl.program_id(0), new, kv, rope, Batch(index, size, q_size, k_size, table_stride), spec)


@triton.jit
def append_block(
    number: tl.tensor, new: NewTokens, kv: KVViews, rope: RopeTables, batch: Batch, spec: ConstAppendSpec
) -> None:
    """A block is some heads of one token's K, or V, or q."""
    block, token = number % spec.blocks_per_token, number // spec.blocks_per_token
    seq_id, token = token // batch.q_size, token % batch.q_size

    if new.slots is None:
        seq = sequence(batch, seq_id)
        position = seq.k_start + seq.k_len - batch.q_size + token
        real = position >= seq.k_start
        page, slot = page_and_slot(batch, seq_id, position, 0, real, kv.page_size, spec)
    else:
        slot = tl.load(new.slots + token)
        real, page, slot = slot >= 0, slot // kv.page_size, slot % kv.page_size
    if spec.pairs:
        if rope.positions is not None:
            position = tl.load(at(rope.positions, seq_id, token, 0))

    if block >= spec.kv_blocks:
        if spec.pairs:
            q_head = (block - spec.kv_blocks) * spec.block_q + tl.arange(0, spec.block_q)
            is_head = q_head < spec.kv_heads * spec.group
            q = load_rows(at(new.q, seq_id, token, q_head), is_head, spec.k)
            q = rotary_embedding(q, rope, position, spec.pairs, spec.interleaved, spec.rope_offset)
            store_rows(at(new.q_rotated, seq_id, token, q_head), q, is_head, spec.k)
    elif real and page >= 0 and page < kv.pages:
        head = block // spec.sides * spec.block_m + tl.arange(0, spec.block_m)
        exists = head < spec.kv_heads
        if block % spec.sides == 0:
            k = load_rows(at(new.k, seq_id, token, head), exists, spec.k)
            if spec.pairs:
                k = rotary_embedding(k, rope, position, spec.pairs, spec.interleaved, spec.rope_offset)
            if kv.k_offset is not None:
                k -= load_offset(kv, head, exists, spec.k)
            write(k, kv.k, kv.k_scale, page, slot, head, spec.k, spec)
        elif not spec.latent:
            v = load_rows(at(new.v, seq_id, token, head), exists, spec.v)
            write(v, kv.v, kv.v_scale, page, slot, head, spec.v, spec)


@triton.jit
def write(
    x: tl.tensor,
    cache: View,
    scales: View,
    page: tl.tensor,
    slot: tl.tensor,
    head: tl.tensor,
    channels: ConstChannels,
    spec: ConstAppendSpec,
) -> None:
    exists = head < spec.kv_heads
    if spec.rotate:
        x = hadamard(x.to(tl.float32), channels.dim)
    rows = at(cache, page, slot, head)
    if not channels.quantised:
        store_rows(rows, x, exists, channels)
    elif channels.parts == 4:
        pairs, scale = encode_int4(x.to(tl.float32), channels.dim)
        pointers, mask = row_elements(rows, exists, channels.align, channels.dim // 2, channels.block_d // 2)
        tl.store(pointers, pairs, mask)
    else:
        x = x.to(tl.float32)
        if channels.token_scales:
            scale = fitting_scale(x, channels.codec.largest)  # type: ignore[union-attr]
        else:
            scale = tl.load(at(scales, 0, 0, head), exists, 1.0)
        x = tl.where(x == 0, x, tl.div_rn(x, scale[:, None]))  # a fixed scale may be 0
        store_rows(rows, encode(x, channels.codec), exists, channels)
    if channels.token_scales:
        tl.store(at(scales, page, slot, head), scale, exists)


@triton.jit
def block_count(batch: Batch, spec: ConstAppendSpec) -> tl.tensor:
    return batch.size * batch.q_size * spec.blocks_per_token


@triton.jit
def append_by_ticket(
    new: NewTokens, kv: KVViews, rope: RopeTables, batch: Batch, counters: tl.tensor, spec: ConstAppendSpec
) -> None:
    """Append blocks until none is left. Each then belongs to a running program, so it is safe to wait for all."""
    stored = 0
    number = tl.atomic_add(counters + TICKETS, 1, sem="relaxed")
    while tl.condition(number < block_count(batch, spec), disable_licm=True):
        append_block(number, new, kv, rope, batch, spec)
        stored += 1
        number = tl.atomic_add(counters + TICKETS, 1, sem="relaxed")
    if stored > 0:
        tl.debug_barrier()  # one thread makes the atomic, and it releases the others' stores only after a barrier
        tl.atomic_add(counters + FINISHED, stored, sem="release")


@triton.jit
def await_append(batch: Batch, counters: tl.tensor, spec: ConstAppendSpec) -> None:
    """Wait for every block, and not only for one's own sequence: rows that share pages may read each other's tokens."""
    while tl.atomic_add(counters + FINISHED, 0, sem="acquire") < block_count(batch, spec):
        pass


@triton.jit
def reset_append(batch: Batch, counters: tl.tensor, spec: ConstAppendSpec) -> None:
    """Each program counts itself as finished too, and the last one sets the counters back to zero."""
    if tl.atomic_add(counters + FINISHED, 1, sem="acq_rel") == block_count(batch, spec) + tl.num_programs(0) - 1:
        tl.store(counters + TICKETS, 0)
        tl.store(counters + FINISHED, 0)
