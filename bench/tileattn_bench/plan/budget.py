"""Computes a plan: the memory used on one GPU, and the time that a decode step needs to read it."""

import bisect
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tileattn_bench import costs
from tileattn_bench.plan.model import Role, Stack
from tileattn_bench.plan.precision import bytes_per_param
from tileattn_bench.plan.setup import LIMITS, Setup


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The memory and the speed bounds of a setup.

    Sizes are in bytes on the fullest GPU. A figure is None if it needs a count that is not known, such as the model's
    parameters. The speeds are also None if the setup does not fit.

    Attributes:
        setup: What was planned.
        kv_bytes_per_token: K and V of one token in all layers, before sharding and without scales.
        cache_bytes_per_token: The same with its scales, which is what one more token costs.
        weight_bytes: The weights.
        cache_bytes: K and V of the whole batch.
        scale_bytes: Their per-token scales.
        page_rounding_bytes: The unused slots of partly filled pages.
        state_bytes: The batch's state in recurrent layers and compressors, which does not grow with the context.
        total_bytes: The sum of those five sizes and the reserve.
        fits: Whether the total fits the GPU.
        largest_batch: The largest batch that fits at the setup's context.
        longest_context: The longest context that fits at the setup's batch, up to the model's positions.
        tokens_per_second_per_user: The upper bound on one sequence's decode speed, at the datasheet's bandwidth.
        tokens_per_second: The same bound for the whole batch.
        tokens_per_second_at_measured_bandwidth: The batch's bound at `setup.measured_bandwidth`.
        naive_score_bytes: The 16-bit score matrix that naive attention would build for one full-length prompt.
        notes: Caveats, as sentences.
        capped: If the model has a sliding window or chunks, the plan for an engine that frees the pages outside them.
    """

    setup: Setup
    kv_bytes_per_token: int
    weight_bytes: int | None
    cache_bytes: int
    scale_bytes: int
    page_rounding_bytes: int
    total_bytes: int | None
    fits: bool | None
    largest_batch: int | None
    longest_context: int | None
    tokens_per_second_per_user: float | None
    tokens_per_second: float | None
    tokens_per_second_at_measured_bandwidth: float | None
    naive_score_bytes: int | None
    notes: tuple[str, ...]
    capped: "Plan | None" = None
    cache_bytes_per_token: int = 0
    state_bytes: int = 0


class CacheBytes(NamedTuple):
    values: int
    scales: int
    rounding: int
    state: int


def plan(setup: Setup) -> Plan:
    """Work out how much memory a scenario needs, whether it fits, and the bounds on its decode speed.

    Args:
        setup: The model, the GPUs, the batch and the context.
    """
    result = _plan(setup, capped=False)
    if any(stack.window for stack in setup.model.stacks):
        return dataclasses.replace(result, capped=_plan(setup, capped=True))
    return result


def _plan(setup: Setup, *, capped: bool) -> Plan:
    model, batch = setup.model, setup.batch
    weights = model.params and round(model.params * bytes_per_param(model, setup.weight_dtype) / setup.gpus)
    room = setup.card.capacity - setup.reserve - (weights or 0)
    sequence = _cache(setup, setup.context, capped=capped)
    fits = batch * sum(sequence) <= room if weights else None

    def per_second(bandwidth: float | None, tokens: int = batch) -> float | None:
        step = _step(setup)
        return tokens / costs.floor_seconds(step, bandwidth) if fits and step and bandwidth else None

    def longest() -> int:
        contexts = range(1, (model.max_context or LIMITS["context"]) + 1)
        return bisect.bisect(contexts, room, key=lambda context: batch * sum(_cache(setup, context, capped=capped)))

    heads = model.heads and -(-model.heads // setup.gpus)
    return Plan(
        setup=setup,
        kv_bytes_per_token=sum(_entry(setup, stack, 1)[0] // stack.stride for stack in model.stacks),
        cache_bytes_per_token=sum(sum(_entry(setup, stack, 1)) // stack.stride for stack in model.stacks),
        weight_bytes=weights,
        cache_bytes=batch * sequence.values,
        scale_bytes=batch * sequence.scales,
        page_rounding_bytes=batch * sequence.rounding,
        state_bytes=batch * sequence.state,
        total_bytes=weights and weights + batch * sum(sequence) + setup.reserve,
        fits=fits,
        largest_batch=weights and int(max(room, 0) // sum(sequence)),
        longest_context=weights and longest(),
        tokens_per_second_per_user=per_second(setup.card.bandwidth, tokens=1),
        tokens_per_second=per_second(setup.card.bandwidth),
        tokens_per_second_at_measured_bandwidth=per_second(setup.measured_bandwidth),
        naive_score_bytes=heads and costs.score_bytes(1, setup.context, setup.context, heads, itemsize=2),
        notes=(*model.notes, *_notes(setup, fits)),
    )


def _entry(setup: Setup, stack: Stack, gpus: int) -> tuple[int, int]:
    """Return the size of one entry of a stack's cache, and of its scales."""
    k_bits, v_bits = setup.bits
    rows = [(stack.dim, max(k_bits, 8) if stack.index else k_bits), *[(stack.v_dim, v_bits)] * bool(stack.v_dim)]
    values = sum(costs.row_bytes(dim, bits, token_scale=False) for dim, bits in rows)
    scales = sum(bits < 8 or (bits, setup.scales) == (8, "token") for _, bits in rows) * costs.FP32_BYTES
    return stack.heads_on_gpu(gpus) * values, stack.heads_on_gpu(gpus) * scales


def _cache(setup: Setup, context: int, *, capped: bool) -> CacheBytes:
    """Return the cache size of one sequence on the fullest GPU."""
    page = setup.page_size
    values = scales = rounding = 0
    for stack in setup.model.stacks:
        entries = -(-context // stack.stride)
        pages = costs.pages(entries, page)
        if capped and stack.window:  # A window may start anywhere in its first page.
            entries, pages = min(entries, stack.window), min(pages, 1 + costs.pages(stack.window - 1, page))
        value, scale = _entry(setup, stack, setup.gpus)
        values += entries * value
        scales += entries * scale
        rounding += (pages * page - entries) * (value + scale)
    buffers = sum(stack.layers * stack.buffer_bytes for stack in setup.model.stacks)  # whole on every GPU
    return CacheBytes(values, scales, rounding, buffers + -(-setup.model.state_bytes // setup.gpus))


def _step(setup: Setup) -> costs.Cost | None:
    """Return the cost of one decode step.

    It reads the weights once, and each sequence's state and visible keys, however many pages the engine keeps.
    Sparse attention also reads the slot of each key that was selected.
    """
    model, dtype = setup.model, setup.weight_dtype
    if not model.params or not (read := model.params_read(setup.batch)):
        return None
    used = model.params * (1 - model.fraction(Role.IDLE))
    weights = used * bytes_per_param(model, dtype, Role.LINEAR, Role.EXPERT, Role.KEPT)
    weights -= (used - read) * bytes_per_param(model, dtype, Role.EXPERT)
    sequence, flops = model.state_bytes // setup.gpus, 2 * round(model.params_read(1) or 0)
    for stack in model.stacks:
        entries = -(-setup.context // stack.stride)
        visible = min(entries, stack.window or entries, stack.selected or entries)
        sequence += visible * sum(_entry(setup, stack, setup.gpus))
        sequence += visible * stack.layers * costs.INDEX_BYTES * bool(stack.selected)
        if not stack.index:  # With many heads on one latent, these products can take longer than reading it.
            channels = stack.dim + (stack.v_dim or stack.dim - stack.rotary_dim)
            flops += 2 * visible * stack.layers * (model.heads or 0) * channels
    return costs.Cost(round(weights / setup.gpus) + setup.batch * sequence, setup.batch * flops // setup.gpus)


def _notes(setup: Setup, fits: bool | None) -> Iterator[str]:
    model, card, gpus, step = setup.model, setup.card, setup.gpus, _step(setup)
    if not model.params:
        yield f"The parameters are not counted, as {model.uncounted}: give --params for the weights, fit and speed."
    elif not step:
        yield "This is a mixture of experts: give --active-params for the speed."
    elif fits and model.active_params and setup.batch > 1:
        read = (model.params_read(setup.batch) or 0) / model.params
        yield f"With uniform routing, a step at this batch reads {read:.0%} of the weights."
    if model.params and model.uncounted and bytes_per_param(model, setup.weight_dtype) < 2:
        yield f"All the weights are taken as quantised, even the embeddings, as {model.uncounted}."
    if fits and step:
        seconds = costs.floor_seconds(step, card.bandwidth, card.tflops)
        if seconds > step.bytes / card.bandwidth:
            yield f"At this batch the GPU's 16-bit TFLOP/s allow only {setup.batch / seconds:,.0f} tokens/s in total."
    if not model.splits_evenly(gpus):
        yield f"The heads do not divide among {gpus} GPUs, which most engines refuse. Sizes are for the fullest GPU."
    elif gpus > (kv_heads := min((stack.kv_heads for stack in model.stacks if not stack.index), default=gpus)):
        yield f"GPUs outnumber KV heads, so the cache is replicated {gpus // kv_heads} times."
    if model.max_context and setup.context > model.max_context:
        yield f"The context is past the {model.max_context:,} positions in the model's config."
