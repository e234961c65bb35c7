"""What autograd does with each operator."""

from math import inf
from typing import Any

import torch
from torch import Tensor

from tileattn import ops
from tileattn.launch.call import Options, Packing


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, cu_q, cu_k, max_q, max_k, slopes, sinks, *ctx.numbers, _, ctx.config = inputs
    ctx.maxima = max_q, max_k
    ctx.save_for_backward(q, k, v, *output, cu_q, cu_k, slopes, sinks)
    ctx.set_materialize_grads(False)


def _attention_gradients(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    q, k, v, out, lse, cu_q, cu_k, slopes, sinks = ctx.saved_tensors
    train_sinks = sinks is not None and sinks.requires_grad
    settings = *Packing(cu_q, cu_k, *ctx.maxima), *Options(slopes, sinks, *ctx.numbers), ctx.config, train_sinks
    d_out = torch.zeros_like(out) if d_out is None else d_out
    dq, dk, dv, shares = ops.attention_backward(q, k, v, out, lse, d_out, d_lse, *settings)
    d_sinks = shares.sum(list(range(lse.ndim - 1)), dtype=torch.float64).to(sinks.dtype) if train_sinks else None
    return dq, dk, dv, *[None] * 5, d_sinks, *[None] * 6


def _save_merge(ctx: Any, inputs: tuple[Tensor, Tensor], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs)


def _merge_gradients(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor, Tensor]:
    outs, lses = ctx.saved_tensors
    empty = lses == -inf
    weights = lses.masked_fill(empty.all(0), 0).softmax(0).masked_fill(empty, 0)
    d_weights = (outs.float() * d_out).sum(-1).masked_fill(empty, 0)
    return (weights[..., None] * d_out).to(outs.dtype), weights * (d_weights - (weights * d_weights).sum(0) + d_lse)


def _no_second_derivative(ctx: Any, *gradients: Tensor) -> None:
    raise RuntimeError("tileattn's attention has no second derivative")


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *inputs: Tensor) -> Tensor:
        ctx.inputs = [(x.shape, x.dtype) for x in inputs]
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        never = ops.no_backward(gradient).sum()
        return None, *(never.to(dtype).expand(shape) for shape, dtype in ctx.inputs)


def without_gradient(out: Tensor, lse: Tensor | None, *inputs: Tensor | None) -> Any:
    """A paged call's result. A backward pass through it fails, where otherwise it would drop gradients unnoticed."""
    if torch.is_grad_enabled() and (tracked := [x for x in inputs if x is not None and x.requires_grad]):
        out = _NoBackward.apply(out, *tracked)
        lse = None if lse is None else _NoBackward.apply(lse, *tracked)
    return out if lse is None else (out, lse)


torch.library.register_autograd(ops.attention, _attention_gradients, setup_context=_save_attention)
torch.library.register_autograd(ops.attention_backward, _no_second_derivative)
torch.library.register_autograd(ops.merge_states, _merge_gradients, setup_context=_save_merge)
