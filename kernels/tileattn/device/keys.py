"""Loads a tile of K and V from dense tensors or through a block table."""

from typing import NamedTuple

import triton
import triton.language as tl

from tileattn.device.sequences import Batch, Sequence, page_and_slot
from tileattn.device.tiles import Span, within
from tileattn.device.unpack import load_halves
from tileattn.device.views import Seal, View, at, channels, load_rows, load_tile, load_values


class Keys(NamedTuple):
    k: View
    v: View
    k_scale: View  # these three may be None
    v_scale: View
    k_offset: View
    pages: int
    page_size: int
    seal: Seal = None


class Tile(NamedTuple):
    k: tl.tuple  # one (block_n, block_d), or from an 8-bit cache the even and the odd channels
    v: tl.tuple
    k_scale: tl.tensor  # (block_n,): ones unless the cache has a scale for each token
    v_scale: tl.tensor


@triton.jit
def load_keys(
    keys: Keys,
    tma: tl.tuple,
    batch: Batch,
    seq: Sequence,
    head: tl.tensor,
    span: Span,
    start: tl.tensor,
    edge: tl.constexpr,
    S: tl.constexpr,
) -> Tile:
    step = tl.arange(0, S.block_n)
    mask = within(span, start + step) if edge else None
    k_scale = tl.full([S.block_n], 1.0, tl.float32)
    v_scale = k_scale
    if batch.tensors.table is None:
        k = (load_tile(keys.k, tma[0], seq.id, seq.k_start + start, head, mask, S),)
        v = (load_tile(keys.v, tma[1], seq.id, seq.k_start + start, head, mask, S),)
    else:
        page, slot = page_and_slot(batch, seq.id, start, step, mask, keys.page_size, S)
        page = tl.minimum(page.to(tl.uint32), tl.cast(keys.pages - 1, tl.uint32))  # a wrong id stays in the cache
        k_rows, v_rows = at(keys.k, page, slot, head), at(keys.v, page, slot, head)
        if S.quantised:
            k, v = load_halves(k_rows, mask, S), load_halves(v_rows, mask, S)
        else:
            k, v = (load_rows(k_rows, mask, S),), (load_rows(v_rows, mask, S),)
        if S.k_token_scales:
            k_scale = load_values(at(keys.k_scale, page, slot, head), mask)
        if S.v_token_scales:
            v_scale = load_values(at(keys.v_scale, page, slot, head), mask)
    return Tile(k, v, k_scale, v_scale)


@triton.jit
def load_offset(keys: Keys, head: tl.tensor, mask: tl.tensor, S: tl.constexpr) -> tl.tensor:
    pointers, exists = channels(at(keys.k_offset, 0, 0, head), mask, 4, S.dim, S.block_d)
    return tl.load(pointers, exists, 0)
