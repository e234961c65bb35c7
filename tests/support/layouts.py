"""Tensors as other people lay them out, inside memory that is NaN wherever nothing was put."""

import math

import torch


def poisoned(shape, dtype, device):
    """Every bit set: NaN in each floating-point type."""
    size = math.prod(shape) * dtype.itemsize
    return torch.full((size,), 255, dtype=torch.uint8, device=device).view(dtype).view(shape)


def memory(tensor):
    """All the bytes of the buffer that a tensor views, its gaps included."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


# Each takes an allocator and the shape (..., tokens, heads, dim).
STRIDES = {
    "contiguous": lambda new, *shape: new(*shape),
    "heads_first": lambda new, *s: new(*s[:-3], s[-2], s[-3], s[-1]).transpose(-2, -3),
    "packed": lambda new, *s: new(*s[:-3], s[-3] + 1, 3, *s[-2:])[..., 1:, 1, :, :],
    "odd": lambda new, *s: new(*s[:-1], s[-1] + 1)[..., 1:],
    "shifted": lambda new, *s: new(math.prod(s) + 2)[2:].view(s),  # aligned strides, but not the address
    "dim_first": lambda new, *s: new(*s[:-2], s[-1], s[-2]).transpose(-1, -2),
}


def restrided(x, strides):
    return STRIDES[strides](lambda *shape: poisoned(shape, x.dtype, x.device), *x.shape).copy_(x)


def _apart(k, v):
    return lambda new, *shape: (STRIDES[k](new, *shape), STRIDES[v](new, *shape))


def _side_by_side(gap):
    return lambda new, p, s, h, d: [x[..., :d] for x in new(p, h, s, 2 * (d + gap)).transpose(1, 2).chunk(2, -1)]


# Each gives K and V of a cache, from an allocator and (pages, page_size, kv_heads, dim).
LAYOUTS = {
    "hnd": _apart("heads_first", "heads_first"),
    "nhd": _apart("contiguous", "contiguous"),
    "vllm": _side_by_side(0),
    "vllm_inline_scales": _side_by_side(4),
    "flashinfer_nhd": lambda new, p, s, h, d: new(p, 2, s, h, d).unbind(1),
    "flashinfer_hnd": lambda new, p, s, h, d: new(p, 2, h, s, d).transpose(2, 3).unbind(1),
    "odd": _apart("odd", "odd"),
    "shifted": _apart("shifted", "shifted"),
    "unlike": _apart("packed", "odd"),
}


def token_scales(cache, layout):
    """Room for one scale a token and head: in the four bytes after each row where the layout keeps it there."""
    rows = cache.shape[:3]
    if layout == "vllm_inline_scales":
        after = cache.as_strided((*rows, 4), cache.stride(), cache.storage_offset() + cache.shape[3])
        return after.view(torch.float32)[..., 0]
    strides = {"hnd": "heads_first", "odd": "odd"}.get(layout, "contiguous")
    return STRIDES[strides](lambda *shape: poisoned(shape, torch.float32, cache.device), *rows, 1)[..., 0]
