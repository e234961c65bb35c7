"""The bytes on one GPU, and the time that it takes to read them."""

import bisect
import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from tileattn_bench import costs
from tileattn_bench.cards import DEFAULT_CARD, Card
from tileattn_bench.plan.model import Model, whole
from tileattn_bench.units import LARGEST

WEIGHT_BITS = {"fp32": 32, "bf16": 16, "fp16": 16, "fp8": 8, "int8": 8, "fp4": 4, "int4": 4}
KV_ITEMSIZES = {"fp32": 4, "bf16": 2, "fp16": 2, "fp8": 1, "e5m2": 1, "int8": 1}
CHOICES = {"weight_dtype": tuple(WEIGHT_BITS), "kv_dtype": tuple(KV_ITEMSIZES), "scales": ("token", "head", "tensor")}
MOST = {"context": 2**32, "batch": 2**32, "gpus": 2**12, "page_size": 2**24}


@dataclass(frozen=True)
class Setup:
    model: Model
    _: dataclasses.KW_ONLY
    context: int = 8192
    batch: int = 1
    card: Card = DEFAULT_CARD
    gpus: int = 1
    weight_dtype: str = "bf16"
    kv_dtype: str = "bf16"
    scales: str = "token"  # an 8-bit cache has one for each of these; only those for tokens take room
    page_size: int = 16
    reserve: int = 2 * 10**9  # bytes on each GPU for activations and the CUDA context
    measured_bandwidth: float | None = None

    def __post_init__(self) -> None:
        for name, kind, maker in (("model", Model, "load_model"), ("card", Card, "find_card or Card")):
            if not isinstance(getattr(self, name), kind):
                raise TypeError(f"{name} must come from {maker}, got {getattr(self, name)!r}")
        for name, accepted in CHOICES.items():
            if getattr(self, name) not in accepted:
                raise ValueError(f"{name} must be one of {', '.join(accepted)}, got {getattr(self, name)!r}")
        for name, most in (MOST | {"reserve": LARGEST}).items():
            object.__setattr__(self, name, whole(name, getattr(self, name), most, least=int(name != "reserve")))
        sizes = {"capacity": self.card.capacity, "bandwidth": self.card.bandwidth}
        for name, value in (sizes | {"measured_bandwidth": self.measured_bandwidth}).items():
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be positive, got {value!r}")

    def at(self, axis: str, value: Any) -> "Setup":
        return dataclasses.replace(self, **{axis: value})


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Sizes are for the fullest GPU, except `kv_bytes_per_token`. What needs an unknown parameter count is None."""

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
    capped: "Plan | None" = None  # the same for an engine that frees what has left a sliding window


class Cache(NamedTuple):
    values: int
    scales: int
    rounding: int


def plan(setup: Setup) -> Plan:
    result = _plan(setup, capped=False)
    if any(stack.window for stack in setup.model.stacks):
        return dataclasses.replace(result, capped=_plan(setup, capped=True))
    return result


def _plan(setup: Setup, *, capped: bool) -> Plan:
    model, batch = setup.model, setup.batch
    weights = model.params and math.ceil(_weight_bytes(setup, model.params))
    room = setup.card.capacity - setup.reserve - (weights or 0)
    sequence = _cache(setup, setup.context, capped=capped)

    def per_second(bandwidth: float | None, tokens: int = batch) -> float | None:
        step = _step(setup)
        return tokens / costs.floor_seconds(step, bandwidth) if step and bandwidth else None

    def longest() -> int:
        return _most(lambda context: batch * sum(_cache(setup, context, capped=capped)) <= room)

    heads = model.heads and -(-model.heads // setup.gpus)
    return Plan(
        setup=setup,
        kv_bytes_per_token=sum(stack.token_bytes(KV_ITEMSIZES[setup.kv_dtype]) for stack in model.stacks),
        weight_bytes=weights,
        cache_bytes=batch * sequence.values,
        scale_bytes=batch * sequence.scales,
        page_rounding_bytes=batch * sequence.rounding,
        total_bytes=weights and weights + batch * sum(sequence) + setup.reserve,
        fits=batch * sum(sequence) <= room if weights else None,
        largest_batch=weights and int(max(room, 0) // sum(sequence)),
        longest_context=weights and longest(),
        tokens_per_second_per_user=per_second(setup.card.bandwidth, tokens=1),
        tokens_per_second=per_second(setup.card.bandwidth),
        tokens_per_second_at_measured_bandwidth=per_second(setup.measured_bandwidth),
        naive_score_bytes=heads and costs.score_bytes(1, setup.context, setup.context, heads, itemsize=2),
        notes=(*model.notes, *_notes(setup)),
    )


def _weight_bytes(setup: Setup, params: float) -> float:
    return params * WEIGHT_BITS[setup.weight_dtype] / (8 * setup.gpus)


def _cache(setup: Setup, context: int, *, capped: bool) -> Cache:
    """Of one sequence."""
    itemsize, page = KV_ITEMSIZES[setup.kv_dtype], setup.page_size
    values = scales = rounding = 0
    for stack in setup.model.stacks:
        tokens, pages = context, costs.pages(context, page)
        if capped and stack.window:  # a window starts anywhere in its first page
            tokens, pages = min(tokens, stack.window), min(pages, 1 + costs.pages(stack.window - 1, page))
        value = stack.token_bytes(itemsize, setup.gpus)
        scale = stack.token_bytes(itemsize, setup.gpus, scales=True) if (itemsize, setup.scales) == (1, "token") else 0
        values += tokens * value
        scales += tokens * scale
        rounding += (pages * page - tokens) * (value + scale)
    return Cache(values, scales, rounding)


def _step(setup: Setup) -> costs.Cost | None:
    """A decode step reads the weights once and each sequence's visible cache, whatever the engine keeps."""
    model = setup.model
    if not (read := model.params_read(setup.batch)):
        return None
    visible = _cache(setup, setup.context, capped=True)
    moved = round(_weight_bytes(setup, read)) + setup.batch * (visible.values + visible.scales)
    return costs.Cost(moved, 2 * setup.batch * round(model.params_read(1) or 0) // setup.gpus)


def _most(fits: Callable[[int], bool]) -> int:
    return bisect.bisect_left(range(1, MOST["context"] + 1), True, key=lambda count: not fits(count))


def _notes(setup: Setup) -> Iterator[str]:
    model, card, gpus, step = setup.model, setup.card, setup.gpus, _step(setup)
    if not model.params:
        yield "The parameter count is not known: give --params for the weights, the fit and the speed."
    elif not step:
        yield "This is a mixture of experts: give --active-params for the speed."
    elif (read := model.params_read(setup.batch) or 0) > (model.active_params or model.params):
        yield f"With even routing, a step at this batch reads {read / model.params:.0%} of the weights."
    if step and (seconds := costs.floor_seconds(step, card.bandwidth, card.tflops)) > step.bytes / card.bandwidth:
        yield f"At this batch the card's 16-bit arithmetic allows only {setup.batch / seconds:,.0f} tokens/s in all."
    if not model.splits_evenly(gpus):
        yield f"The heads do not divide among {gpus} GPUs, which most engines refuse. Sizes are for the fullest GPU."
    elif gpus > (kv_heads := min(stack.kv_heads for stack in model.stacks)):
        yield f"GPUs outnumber KV heads, so the cache is held {gpus // kv_heads} times over."
    if model.max_context and setup.context > model.max_context:
        yield f"The context is past the {model.max_context:,} positions in the model's config."
