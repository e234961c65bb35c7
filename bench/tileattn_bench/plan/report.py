"""Plans as tables and as JSON."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from tileattn_bench.output import TableRow, print_table
from tileattn_bench.plan.budget import Plan
from tileattn_bench.plan.precision import SHIPPED
from tileattn_bench.plan.setup import LIMITS, Setup
from tileattn_bench.units import format_bytes, format_count


def as_json(result: Plan) -> dict[str, Any]:
    setup = result.setup
    fields = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    inputs = vars(setup) | {"model": setup.model.name, "card": setup.card.name}
    inputs |= {"params": setup.model.params, "capacity": setup.card.capacity, "bandwidth": setup.card.bandwidth}
    inputs |= {"active_params": setup.model.active_params, "shipped": setup.model.shipped}
    return fields | {"setup": inputs, "capped": result.capped and as_json(result.capped)}


def hardware(setup: Setup) -> str:
    return f"{setup.gpus} x {setup.card.name}"


def precision(setup: Setup) -> str:
    return f"{setup.model.shipped or 'bf16'} (as shipped)" if setup.weight_dtype == SHIPPED else setup.weight_dtype


def print_plan(result: Plan) -> None:
    setup, model = result.setup, result.setup.model
    counts = {"parameters": model.params, "used by a token": model.active_params}
    sizes = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    print(f"{model.name}:", "; ".join(filter(None, [sizes, *map(str, model.stacks)])))
    print(f"{hardware(setup)}, batch {setup.batch:,}, context {setup.context:,}, ", end="")
    print(f"{precision(setup)} weights, {setup.cache_name} cache in pages of {setup.page_size:,}\n")

    notes = list(result.notes)
    versions = {"": result}
    if result.capped:
        versions = {"uncapped": result, "capped": result.capped}
        notes.append("Capped: the engine frees the pages outside a window or chunk. Uncapped: it keeps them, unread.")
    memory = {
        f"{name} {system}".strip(): {
            line: _size(size, binary=system == "binary") for line, size in _sizes(each).items()
        }
        for name, each in versions.items()
        for system in ("decimal", "binary")
    }
    _print_columns(memory, corner="per GPU")
    _print_columns({name or "result": _answers(each) for name, each in versions.items()}, notes=notes)


def print_comparison(results: Mapping[str, Plan]) -> None:
    columns = {}
    for name, each in results.items():
        heads = " and ".join(dict.fromkeys(str(stack.kv_heads) for stack in each.setup.model.stacks if not stack.index))
        columns[name] = {"KV heads": heads} | _totals(each) | _answers(each)
    _print_columns(columns, title="Kinds of cache, with the same weights; sizes are per GPU")


def print_sweep(results: Sequence[Plan], over: str) -> None:
    rows = [
        {over: format_count(getattr(each.setup, over))} | _totals(each) | _verdict(each) | _speeds(each)
        for each in results
    ]
    print_table(rows, title=f"By {over}; sizes are per GPU and speeds are bounds")


def print_search(results: Sequence[Plan], setup: Setup) -> None:
    rows = [
        {"GPUs": each.setup.gpus, "weights": precision(each.setup), "cache": each.setup.cache_name}
        | _totals(each) | {"largest batch": each.largest_batch} | _speeds(each)
        for each in results
    ]  # fmt: skip
    nothing = "Nothing fits, on any number of GPUs that the heads divide among."
    print_table(
        rows,
        title=f"The fewest {setup.card.name}s for each precision; sizes are per GPU and speeds are bounds",
        notes=[nothing] * (not rows),
    )


def _print_columns(
    columns: Mapping[str, TableRow], *, corner: str = "", title: str = "", notes: Sequence[str] = ()
) -> None:
    lines = next(iter(columns.values()))
    rows = [{corner: line} | {name: column[line] for name, column in columns.items()} for line in lines]
    print_table(rows, title=title, notes=notes)


def _size(count: float | None, *, binary: bool = False) -> str | None:
    return None if count is None else format_bytes(count, binary=binary)


def _sizes(result: Plan) -> dict[str, float | None]:
    state = "recurrent state" if result.setup.model.state_bytes else "compressor buffers"
    return {
        "weights": result.weight_bytes,
        "KV cache": result.cache_bytes,
        "scales": result.scale_bytes,
        "page rounding": result.page_rounding_bytes,
        **({state: result.state_bytes} if result.state_bytes else {}),
        "reserve": result.setup.reserve,
        "total": result.total_bytes,
        "capacity": result.setup.card.capacity,
    }


def _totals(result: Plan) -> dict[str, object]:
    row: dict[str, object] = {"KV cache": _size(result.cache_bytes), "total": _size(result.total_bytes)}
    return row | ({"capped total": _size(result.capped.total_bytes)} if result.capped else {})


def _verdict(result: Plan) -> dict[str, object]:
    return {"fits": result.fits} | ({"fits capped": result.capped.fits} if result.capped else {})


def _speeds(result: Plan) -> dict[str, object]:
    row: dict[str, object] = {
        "tokens/s per user": result.tokens_per_second_per_user,
        "tokens/s total": result.tokens_per_second,
    }
    if result.capped:
        row["capped tokens/s"] = result.capped.tokens_per_second
    if result.setup.measured_bandwidth:
        row["total at measured bandwidth"] = result.tokens_per_second_at_measured_bandwidth
    return row


def _answers(result: Plan) -> dict[str, object]:
    setup, longest = result.setup, result.longest_context
    at_limit: dict[int | None, str] = {LIMITS["context"]: "no limit"}
    if positions := setup.model.max_context:
        at_limit[positions] = f"all {positions:,}"
    row: dict[str, object] = {
        "bytes per token with scales, unsharded": result.cache_bytes_per_token,
        "fits": result.fits,
        f"largest batch at context {setup.context:,}": result.largest_batch,
        f"longest context at batch {setup.batch:,}": at_limit.get(longest, longest),
    }
    for label, bandwidth, total in (
        ("", setup.card.bandwidth, result.tokens_per_second),
        ("measured ", setup.measured_bandwidth, result.tokens_per_second_at_measured_bandwidth),
    ):
        if bandwidth:
            at = f"bound at {label}{format_bytes(bandwidth)}/s"
            row |= {f"tokens/s per user, {at}": total and total / setup.batch, f"tokens/s total, {at}": total}
    if result.naive_score_bytes:
        row["naive score matrix of one prompt, per GPU"] = _size(result.naive_score_bytes, binary=True)
    return row
