"""Stores new tokens in the cache: rotary embedding, offset, rotation and quantisation in one pass."""

from typing import NamedTuple

import triton
import triton.language as tl

from tileattn.device.keys import Keys, load_offset
from tileattn.device.quantize import encode, fitting_scale
from tileattn.device.rotations import Rotary, hadamard, rotary_embedding
from tileattn.device.sequences import SIZES, Batch, Index, page_and_slot, sequence
from tileattn.device.views import Seal, View, at, load_rows, store_rows


class Tokens(NamedTuple):
    k: View
    v: View
    slots: tl.tensor  # None: each sequence's last positions, through the block table
    q: View  # with a rotary embedding, q is turned here too, into q_turned
    q_turned: View
    seal: Seal = None


@triton.jit(do_not_specialize=SIZES)
def append_kernel(
    new: Tokens,
    keys: Keys,
    rope: Rotary,
    index: Index,
    size: int,
    q_size: int,
    k_size: int,
    table_stride: int,
    pairs: tl.constexpr,
    interleaved: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """A program takes block_m heads of one token's K, or V, or q."""
    kv_blocks: tl.constexpr = triton.cdiv(S.kv_heads, S.block_m)
    blocks: tl.constexpr = 2 * kv_blocks + (triton.cdiv(S.kv_heads * S.group, S.block_m) if pairs else 0)
    block, token = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    id, token = token // q_size, token % q_size

    if new.slots is None:
        batch = Batch(index, size, q_size, k_size, table_stride)
        position = sequence(batch, id).k_len - q_size + token
        real = position >= 0
        page, slot = page_and_slot(batch, id, position, 0, real, keys.page_size, S)
    else:
        slot = tl.load(new.slots + token)
        real, page, slot = slot >= 0, slot // keys.page_size, slot % keys.page_size
    if pairs:
        if rope.positions is not None:
            position = tl.load(at(rope.positions, id, token, 0))

    if block >= 2 * kv_blocks:
        if pairs:
            q_head = (block - 2 * kv_blocks) * S.block_m + tl.arange(0, S.block_m)
            is_head = q_head < S.kv_heads * S.group
            q = load_rows(at(new.q, id, token, q_head), is_head, S)
            store_rows(
                at(new.q_turned, id, token, q_head), rotary_embedding(q, rope, position, pairs, interleaved), is_head, S
            )
    elif real and page >= 0 and page < keys.pages:
        head = block // 2 * S.block_m + tl.arange(0, S.block_m)
        exists = head < S.kv_heads
        if block % 2 == 0:
            k = load_rows(at(new.k, id, token, head), exists, S)
            if pairs:
                k = rotary_embedding(k, rope, position, pairs, interleaved)
            if keys.k_offset is not None:
                k -= load_offset(keys, head, exists, S)
            write(k, keys.k, keys.k_scale, S.k_token_scales, page, slot, head, S)
        else:
            v = load_rows(at(new.v, id, token, head), exists, S)
            write(v, keys.v, keys.v_scale, S.v_token_scales, page, slot, head, S)


@triton.jit
def write(
    x: tl.tensor,
    cache: View,
    scales: View,
    token_scales: tl.constexpr,
    page: tl.tensor,
    slot: tl.tensor,
    head: tl.tensor,
    S: tl.constexpr,
) -> None:
    exists = head < S.kv_heads
    if S.rotate:
        x = hadamard(x.to(tl.float32), S)
    if S.quantised:
        x = x.to(tl.float32)
        if token_scales:
            scale = fitting_scale(x, S)
            tl.store(at(scales, page, slot, head), scale, exists)
        else:
            scale = tl.load(at(scales, 0, 0, head), exists, 1.0)
        x = encode(tl.where(x == 0, x, tl.div_rn(x, scale[:, None])), S)  # a fixed scale may be 0
    store_rows(at(cache, page, slot, head), x, exists, S)
