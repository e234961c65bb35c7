"""The operators. The public functions have checked the arguments' types, shapes and devices."""

import torch
from torch import Tensor

from tileattn.mods import Mods
from tileattn.operands import KV, WRITTEN, Gradients, Lengths, Masking, Operands, Options, Paging, Step, Tuning
from tileattn.ops import index_checks
from tileattn.ops.define import operator
from tileattn.planning.arguments import unit_stride
from tileattn.planning.kernels import append, merge, rotary, summaries
from tileattn.planning.kernels.keep_pattern import write_pattern
from tileattn.planning.plan import plan
from tileattn.runtime import Launch
from tileattn.runtime.hints import Hint


def _output_and_lse(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, ...]:
    return q.new_empty((*q.shape[:-1], v.shape[-1])), q.new_empty(q.shape[:-1], dtype=torch.float32)


@operator(allocate=_output_and_lse, check=index_checks.attention)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    masking: Masking,
    lengths: Lengths,
    options: Options,
    mods: Mods,
    tuning: Tuning,
    *,
    out: Tensor,
    lse: Tensor,
) -> list[Launch]:
    q, k, v = map(unit_stride, (q, k, v))
    return plan(Operands(q, out, lse, KV(k, v), lengths, options, tuning, masking=masking, mods=mods))


def _gradients(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, *rest: object) -> tuple[Tensor, ...]:
    d_sinks, train_bias = q.new_empty(q.shape[:-1], dtype=torch.float32), rest[-1]
    return (
        *(x.new_empty(x.shape) for x in (q, k, v)),
        d_sinks,
        bias.new_empty(bias.shape) if train_bias else q.new_empty(0),
    )


@operator(allocate=_gradients)
def attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    masking: Masking,
    lengths: Lengths,
    options: Options,
    mods: Mods,
    tuning: Tuning,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
    more_keys: bool,
    train_sinks: bool,
    train_bias: bool,
    *,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    d_sinks: Tensor,  # each row's share of its sink's gradient; left unwritten unless `train_sinks`
    d_bias: Tensor,  # empty unless `train_bias`
) -> list[Launch]:
    q, k, v, out, d_out = map(unit_stride, (q, k, v, out, d_out))
    gradients = Gradients(d_out, d_lse, dq, dk, dv, d_sinks if train_sinks else None, d_bias if train_bias else None)
    operands = Operands(q, out, lse, KV(k, v), lengths, options, tuning, None, None, gradients, masking, mods)
    return plan(operands._replace(more_keys=more_keys))


@operator(writes=("out", "lse"), check=index_checks.paged_attention)
def paged_attention(
    q: Tensor,
    out: Tensor,
    lse: Tensor | None,
    kv: KV,
    paging: Paging,
    lengths: Lengths,
    options: Options,
    tuning: Tuning,
) -> list[Launch]:
    return plan(Operands(unit_stride(q), out, lse, kv, lengths, options, tuning, paging))


@operator(writes=("out", "lse", *WRITTEN), check=index_checks.decode_step)
def decode_step(
    q: Tensor,
    out: Tensor,
    lse: Tensor | None,
    kv: KV,
    paging: Paging,
    lengths: Lengths,
    options: Options,
    tuning: Tuning,
    step: Step,
) -> list[Launch]:
    return plan(Operands(unit_stride(q), out, lse, kv, lengths, options, tuning, paging, _with_unit_strides(step)))


def _with_unit_strides(step: Step) -> Step:
    return step._replace(k=unit_stride(step.k), v=None if step.v is None else unit_stride(step.v))


# Each argument of an operator costs host time, so the two above leave these to operators of their own.
@operator(writes=("out", "lse"), check=index_checks.paged_attention_with_mods)
def paged_attention_with_mods(
    q: Tensor,
    out: Tensor,
    lse: Tensor | None,
    kv: KV,
    paging: Paging,
    lengths: Lengths,
    options: Options,
    tuning: Tuning,
    tree_mask: Tensor | None,
    mods: Mods,
) -> list[Launch]:
    operands = Operands(unit_stride(q), out, lse, kv, lengths, options, tuning, paging)
    return plan(operands._replace(tree_mask=tree_mask, mods=mods))


@operator(writes=("out", "lse", *WRITTEN), check=index_checks.decode_step)
def decode_step_with_mods(
    q: Tensor,
    out: Tensor,
    lse: Tensor | None,
    kv: KV,
    paging: Paging,
    lengths: Lengths,
    options: Options,
    tuning: Tuning,
    step: Step,
    tree_mask: Tensor | None,
    mods: Mods,
) -> list[Launch]:
    operands = Operands(unit_stride(q), out, lse, kv, lengths, options, tuning, paging, _with_unit_strides(step))
    return plan(operands._replace(tree_mask=tree_mask, mods=mods))


@operator(writes=("out", "lse"), check=index_checks.sparse_attention)
def sparse_attention(
    q: Tensor, out: Tensor, lse: Tensor | None, kv: KV, slots: Tensor, options: Options, tuning: Tuning
) -> list[Launch]:
    """Each token becomes a sequence with one query."""
    q, out, lse = unit_stride(q)[:, None], out[:, None], None if lse is None else lse[:, None]
    lengths = Lengths(None, None, Hint("max_seqlen_q", 1), Hint("top_k", slots.shape[1]))
    return plan(Operands(q, out, lse, kv, lengths, options, tuning, slots=slots))


@operator(writes=("summary",))
def summarise_mask(summary: Tensor, mask: Tensor | None, q_len: int, k_len: int, mods: Mods) -> list[Launch]:
    return [summaries.summarise(summary, mask, q_len, k_len, mods)]


@operator(writes=("pattern",))
def keep_pattern(pattern: Tensor, seed: Tensor, dropout: float) -> list[Launch]:
    return [write_pattern(pattern, seed, dropout)]


@operator(writes=WRITTEN, check=index_checks.append_kv)
def append_kv(kv: KV, k: Tensor, v: Tensor | None, slots: Tensor) -> list[Launch]:
    return [append.at_slots(kv, _with_unit_strides(Step(k, v)), slots)]


@operator(writes=("out",), check=index_checks.rotate)
def rotate(
    out: Tensor, x: Tensor | None, cos: Tensor, sin: Tensor, interleaved: bool, positions: Tensor | None
) -> list[Launch]:
    """With no x, `out` is rotated in place."""
    return [rotary.rotate(out if x is None else unit_stride(x), out, cos, sin, interleaved, positions)]


def _merged_state(outs: Tensor, lses: Tensor) -> tuple[Tensor, ...]:
    return outs.new_empty(outs.shape[1:]), lses.new_empty(lses.shape[1:])


@operator(allocate=_merged_state)
def merge_states(outs: Tensor, lses: Tensor, *, out: Tensor, lse: Tensor) -> list[Launch]:
    return [merge.merge(outs, lses, out, lse)]
