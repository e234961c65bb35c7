"""The kernel that stores new tokens in a paged cache. It has no config."""

from typing import Any

from torch import Tensor

from tileattn.device.common.sequences import IndexTensors
from tileattn.device.triton.append import AppendSpec, NewTokens, append_kernel
from tileattn.operands import KV, Step
from tileattn.planning.arguments import Arguments, kv_views, rope_tables, view
from tileattn.planning.sizes import cdiv, channels_of, power_of_two, static_page_size
from tileattn.problem import KVLayout, Problem, alignment, layout_of
from tileattn.runtime import Launch
from tileattn.runtime.gpu import Gpu, gpu_of
from tileattn.runtime.scratch import scratch

HEADS_PER_PROGRAM = 8
WARP_ELEMENTS = 256  # 16 bytes per thread


def at_slots(kv: KV, step: Step, slots: Tensor) -> Launch:
    """Return the launch of `append_kv`."""
    layout, k, v = layout_of(kv, paged=True), step.k, step.v
    new = NewTokens(view(k, True), view(v, True), slots.contiguous(), view(None), view(None))
    spec = _spec(layout, 1, alignment(kv.k_cache, kv.values), step, gpu_of(k.device))
    return _launch(
        len(k), (new, kv_views(kv, layout), None, IndexTensors(None, None, None, None), 1, len(k), 0, 0), spec
    )


def add_new_tokens(args: Arguments) -> None:
    """Add a decode step's k and v to `args`. With a rotary embedding, `args.queries` then points at the rotated q."""
    q, step = args.operands.q, args.operands.step
    assert step is not None
    new, rope = NewTokens(view(step.k), view(step.v), None, view(None), view(None)), None
    if step.cos is not None and step.sin is not None:
        new = new._replace(q=args.queries.q, q_rotated=view(scratch(q.shape, q.dtype, q.device)))
        args.queries = args.queries._replace(q=new.q_rotated)
        rope = rope_tables(step.cos, step.sin, step.positions)
    args.new_tokens = new, rope


def step_spec(problem: Problem, gpu: Gpu, args: Arguments, num_warps: int = 0) -> AppendSpec:
    """`num_warps` is that of a kernel that appends besides its own work."""
    step = args.operands.step
    assert step is not None
    return _spec(problem.kv, problem.group, problem.align, step, gpu, num_warps)


def before_attention(problem: Problem, gpu: Gpu, args: Arguments) -> Launch:
    """Return the first launch of a `decode_step` with so many queries that a prefill kernel runs."""
    new, rope = args.new_tokens
    values = new, args.kv, rope, args.index._replace(taken=None), *args.sizes
    return _launch(problem.batch * problem.q_size, values, step_spec(problem, gpu, args))


def _spec(layout: KVLayout, group: int, align: int, step: Step, gpu: Gpu, num_warps: int = 0) -> AppendSpec:
    """No option of the attention enters it, so that one compilation serves them all."""
    k, v = channels_of(layout, min(align, alignment(step.k, step.k if step.v is None else step.v)), gpu)
    heads = min(power_of_two(layout.kv_heads), HEADS_PER_PROGRAM)
    if num_warps:
        heads = cdiv(num_warps * WARP_ELEMENTS, k.block_d)
    return AppendSpec(
        kv_heads=layout.kv_heads,
        group=group,
        k=k,
        v=v,
        block_m=heads,
        block_n=1,
        block_q=min(power_of_two(layout.kv_heads * group), 4 * heads),
        rotate=layout.rotate,
        page_size=static_page_size(layout),
        latent=layout.latent,
        pairs=0 if step.cos is None else step.cos.shape[1],
        interleaved=step.interleaved,
        rope_offset=step.offset,
    )


def _launch(tokens: int, values: tuple[Any, ...], spec: AppendSpec) -> Launch:
    warps = min(cdiv(spec.block_m * spec.k.block_d, WARP_ELEMENTS), 4)
    return Launch(append_kernel, tokens * spec.blocks_per_token, values, {"spec": spec, "num_warps": warps})
