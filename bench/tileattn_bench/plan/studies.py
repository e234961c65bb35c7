"""Several plans that differ in one respect."""

from dataclasses import replace

from tileattn_bench.plan.budget import KV_ITEMSIZES, MOST, WEIGHT_BITS, Plan, Setup, plan

AXES = {"context": (1024, 2**17, 2**24), "batch": (1, 64, 2**16)}  # the first, and the least and most that is last
USUAL_GROUP = 4  # query heads to a KV head
MOST_GPUS = 128


def sweep(setup: Setup, over: str) -> list[Plan]:
    """Doubles the context or the batch until it no longer fits. The setup's own is among the results."""
    if over not in AXES:
        raise ValueError(f"over must be one of {', '.join(AXES)}, got {over!r}")
    (value, usual, most), base = AXES[over], plan(setup)
    fitting = getattr(base, "largest_batch" if over == "batch" else "longest_context")
    own = getattr(setup, over)
    last = min(max(own, usual if not fitting else min(fitting + 1, most)), MOST[over])
    values = {own, value}
    while value < last:
        values.add(value := 2 * value)
    return [plan(setup.at(over, value)) for value in sorted(values)]


def compare(setup: Setup) -> dict[str, Plan]:
    """The same weights with a KV head for every query head, with grouped queries, and with that in 8 bits."""
    model, heads = setup.model, setup.model.heads
    wide = replace(setup, kv_dtype=setup.kv_dtype if KV_ITEMSIZES[setup.kv_dtype] > 1 else "bf16")
    narrow = setup.kv_dtype if KV_ITEMSIZES[setup.kv_dtype] == 1 else "int8"

    def regrouped(kv_heads: int) -> Setup:
        stacks = tuple(replace(stack, kv_heads=kv_heads) for stack in model.stacks)
        return replace(wide, model=replace(model, stacks=stacks))

    if any(stack.latent for stack in model.stacks):
        variants = {"latent": wide}
    elif not heads:
        raise ValueError("comparing with multi-head attention needs the number of query heads; give --heads")
    elif any(stack.kv_heads < heads for stack in model.stacks):
        variants = {"multi-head": regrouped(heads), "grouped-query": wide}
    else:
        group = next(size for size in (*range(USUAL_GROUP, heads), heads) if heads % size == 0)
        variants = {"multi-head": wide, "grouped-query": regrouped(heads // group)}
    name, last = list(variants.items())[-1]
    return {
        name: plan(each) for name, each in (variants | {f"{name}, {narrow}": replace(last, kv_dtype=narrow)}).items()
    }


def search(setup: Setup) -> list[Plan]:
    """For each precision of the weights and the cache, the plan on the fewest GPUs; fewest first, then most precise.

    A precision that no count up to MOST_GPUS can hold is left out.
    """
    if not setup.model.params:
        raise ValueError("searching needs the parameter count; give --params")
    counts = [gpus for gpus in range(1, MOST_GPUS + 1) if setup.model.splits_evenly(gpus)]
    # One type of each width, and for its width the setup's own.
    weights = {WEIGHT_BITS[name]: name for name in ("bf16", "fp8", "int4", setup.weight_dtype)}
    caches = {KV_ITEMSIZES[name]: name for name in ("bf16", "int8", setup.kv_dtype)}
    found = []
    for _, weight_dtype in sorted(weights.items(), reverse=True):
        for _, kv_dtype in sorted(caches.items(), reverse=True):
            plans = (plan(replace(setup, weight_dtype=weight_dtype, kv_dtype=kv_dtype, gpus=gpus)) for gpus in counts)
            if fewest := next((each for each in plans if each.fits), None):
                found.append(fewest)
    return sorted(found, key=lambda each: each.setup.gpus)
