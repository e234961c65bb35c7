"""Errors for the derivatives that tileattn lacks, which would otherwise be dropped or come out as zero."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tileattn.ops.define import register


def refuse_tangents(function: str, *tensors: object) -> None:
    if forward_ad._current_level < 0:  # torch.func.jvp opens a level too
        return
    if any(isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise NotImplementedError(f"{function} has no forward-mode derivative (jvp), and an input has a tangent")


def _refuse_backward(gradient: Tensor) -> Tensor:
    raise RuntimeError(
        "sparse_attention, paged_attention, decode_step and append_kv have no backward, and one of their inputs needs "
        "a gradient; detach that input, or train with attention or varlen_attention"
    )


# An operator, so that compiling a model is no error, and only running this backward pass is.
refuse_backward = register("refuse_backward", "(Tensor gradient) -> Tensor", _refuse_backward, torch.empty_like)


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(result: Tensor, *inputs: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.inputs = [(x.shape, x.dtype, x.device) for x in inputs[1:]]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        never = refuse_backward(gradient.detach()).sum()
        return None, *(never.to(device, dtype).expand(shape) for shape, dtype, device in ctx.inputs)


def without_gradient(out: Tensor, lse: Tensor | None, *inputs: Tensor | None) -> Any:
    """Return a paged call's result, through which a backward pass fails if it needs the gradient of an input."""
    if torch.is_grad_enabled() and (tracked := [x for x in inputs if x is not None and x.requires_grad]):
        out = _NoBackward.apply(out, *tracked)
        lse = None if lse is None else _NoBackward.apply(lse, *tracked)
    return out if lse is None else (out, lse)
