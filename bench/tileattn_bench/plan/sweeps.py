"""Sweeps, comparisons and searches: lists of plans that differ in one respect."""

from dataclasses import replace

from tileattn_bench.plan.budget import Plan, plan
from tileattn_bench.plan.precision import bytes_per_param
from tileattn_bench.plan.setup import LIMITS, Setup

# For each axis: where a sweep starts, where it ends if nothing is known to fit, and the furthest that it goes.
AXES = {"context": (1024, 2**17, 2**24), "batch": (1, 64, 2**16)}
USUAL_GROUP = 4  # query heads per KV head
MAX_GPUS = 128


def sweep(setup: Setup, over: str) -> list[Plan]:
    """Plan `setup` at doubling contexts or batches, until it no longer fits or the model has no more positions.

    Args:
        setup: The scenario. Its own context or batch is among the results.
        over: "context" or "batch".

    Returns:
        The plans, in increasing order of `over`.
    """
    if over not in AXES:
        raise ValueError(f"over must be one of {', '.join(AXES)}, got {over!r}")
    (value, usual, most), base = AXES[over], plan(setup)
    fitting = getattr(base, "largest_batch" if over == "batch" else "longest_context")
    own = getattr(setup, over)
    last = min(max(own, usual if not fitting else min(fitting + 1, most)), LIMITS[over])
    values = {own, value}
    while value < last:
        values.add(value := 2 * value)
    if over == "context" and (positions := setup.model.max_context):
        values = {own} | {min(value, positions) for value in values}
    return [plan(setup.at(over, value)) for value in sorted(values)]


def compare(setup: Setup) -> dict[str, Plan]:
    """Plan the same weights with multi-head attention, with grouped-query attention, and with a quantised cache.

    Args:
        setup: The scenario. The quantised cache is its own if it has one, and otherwise INT8. A model with latent
            attention is compared only with its quantised version.

    Returns:
        The plans by name, such as "multi-head", "grouped-query" and "grouped-query, int8".
    """
    model, heads = setup.model, setup.model.heads
    quantised = min(setup.bits) <= 8
    wide, narrow = (_with_cache(setup, "bf16"), setup) if quantised else (setup, _with_cache(setup, "int8"))

    def regrouped(kv_heads: int) -> Setup:
        stacks = tuple(replace(stack, kv_heads=kv_heads) if stack.v_dim else stack for stack in model.stacks)
        return replace(wide, model=replace(model, stacks=stacks))

    if not model.stacks:
        raise ValueError(f"{model.name} has no KV cache to compare")
    if not any(stack.v_dim for stack in model.stacks):
        variants = {"latent": wide}
    elif not heads:
        raise ValueError("comparing with multi-head attention needs the number of query heads; give --heads")
    elif any(stack.kv_heads < heads for stack in model.stacks if stack.v_dim):
        variants = {"multi-head": regrouped(heads), "grouped-query": wide}
    else:
        group = next(size for size in (*range(USUAL_GROUP, heads), heads) if heads % size == 0)
        variants = {"multi-head": wide, "grouped-query": regrouped(heads // group)}
    name, last = list(variants.items())[-1]
    variants[f"{name}, {narrow.cache_name}"] = replace(narrow, model=last.model)
    return {name: plan(each) for name, each in variants.items()}


def search(setup: Setup) -> list[Plan]:
    """Find the fewest GPUs that fit, for each precision of the weights and the cache.

    Args:
        setup: The scenario. Its `gpus` is ignored, and its model must have a parameter count.

    Returns:
        One plan per pair of precisions, ordered by GPU count and then from the most precise. A pair that does not fit
        on MAX_GPUS GPUs is left out.
    """
    if not setup.model.params:
        raise ValueError(f"searching needs the parameter count, and {setup.model.uncounted}; give --params")
    counts = [gpus for gpus in range(1, MAX_GPUS + 1) if setup.model.splits_evenly(gpus)]
    # Try one dtype of each width. The setup's own dtype stands for its width.
    weights = {
        round(8 * bytes_per_param(setup.model, name)): name for name in ("bf16", "fp8", "int4", setup.weight_dtype)
    }
    caches = {each.bits: each for each in (_with_cache(setup, "bf16"), _with_cache(setup, "int8"), setup)}
    found = []
    for _, weight_dtype in sorted(weights.items(), reverse=True):
        for _, cached in sorted(caches.items(), reverse=True):
            plans = (plan(replace(cached, weight_dtype=weight_dtype, gpus=gpus)) for gpus in counts)
            if fewest := next((each for each in plans if each.fits), None):
                found.append(fewest)
    return sorted(found, key=lambda each: each.setup.gpus)


def _with_cache(setup: Setup, dtype: str) -> Setup:
    return replace(setup, kv_dtype=dtype, v_dtype=None)
