"""Runs the rotary kernel on some of a tensor's heads, in place or not, with a gradient."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileattn import Rope
from tileattn.api.checks import check_writable
from tileattn.ops import operators
from tileattn.ops.refusals import refuse_tangents


class Part(NamedTuple):
    heads: int | slice  # an index on axis 2, which leaves (batch, tokens, heads, dim)
    rope: Rope  # already checked, and with no offset


ALL_HEADS = slice(None)


def rotate(x: Tensor, parts: list[Part], inplace: bool = False) -> Tensor:
    """Return x with its parts rotated.

    If x needs a gradient, autograd does not see a write in place, and only the result has the right history. That is
    how flash-attn can rotate a leaf, or one of several views of a projection.
    """
    tables = [table for part in parts for table in part.rope[:2]]
    refuse_tangents("the rotary embedding", x, *tables)
    if torch.is_grad_enabled() and any(table.requires_grad for table in tables):
        raise ValueError("cos and sin get no gradient, so they must not require one; detach them")
    if inplace:
        check_writable("a tensor that is rotated in place", x)
    if not (x.requires_grad and torch.is_grad_enabled()):
        return _launch(x, parts, inplace)
    if inplace and torch.compiler.is_compiling():  # it cannot trace a Function that writes to its input
        out = _Rotation.apply(x, parts, False)
        x.detach().copy_(out.detach())
        return out
    return _Rotation.apply(x, parts, inplace)


def _launch(x: Tensor, parts: list[Part], inplace: bool) -> Tensor:
    if not inplace and parts[0].heads == ALL_HEADS:
        operators.rotate(out := x.new_empty(x.shape), x, *parts[0].rope[:4])
        return out
    out = x if inplace else x.clone(memory_format=torch.contiguous_format)
    for heads, rope in parts:
        operators.rotate(out[:, :, heads][..., : 2 * rope.cos.shape[1]], None, *rope[:4])
    return out


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, parts: list[Part], inplace: bool) -> Tensor:
        return _launch(x.data if inplace else x, parts, inplace)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.layout = [(heads, rope.interleaved) for heads, rope in inputs[1]]
        ctx.save_for_backward(*[x for _, rope in inputs[1] for x in (rope.cos, rope.sin, rope.positions)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        parts, saved = [], ctx.saved_tensors
        for i, (heads, interleaved) in enumerate(ctx.layout):
            cos, sin, positions = saved[3 * i : 3 * i + 3]
            parts.append(Part(heads, Rope(cos, -sin, interleaved, positions)))
        return rotate(gradient, parts), None, None
