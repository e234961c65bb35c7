"""Peak memory against length, and the roofline."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tileattn_bench import costs
from tileattn_bench.bench.peers import PEERS
from tileattn_bench.bench.results import OURS, Row, Run
from tileattn_bench.bench.tables import label
from tileattn_bench.plotting import COLOURS, count_axis, figure, label_points, log_ticks
from tileattn_bench.units import format_bytes

NAMES = (OURS, *(name for name in PEERS if name != "sdpa"))
PALETTE = (*COLOURS, "#882255", "#999933", "#332288", "#117733")
USERS_COLOURS = ("#000000", "#AA4499", "#44AA99", "#661100")
LABEL_INCHES, MAX_LABELS = 0.2, 48
KERNEL_NAMES = {"bandwidth": "decode", "prefill": "prefill", "backward": "backward"}
MARKERS = {"bandwidth": "o", "prefill": "^", "backward": "s"}


def growth_exponent(lengths: Sequence[int], peaks: Sequence[int]) -> float:
    """Return the slope of the least-squares line on log-log axes."""
    return statistics.linear_regression([*map(math.log, lengths)], [*map(math.log, peaks)]).slope


def plot(run: Run, path: Path) -> None:
    """Draw one panel for the memory table and one for the speed tables, if the run has them."""
    memory = [row for row in run.rows if row.table == "memory" and row.case.kernel == "prefill"]
    speed = [row for row in run.rows if row.table in MARKERS and row.status == "ok" and _point(run, row)]
    panels = [(draw, rows) for draw, rows in ((_memory, memory), (_roofline, speed)) if rows]
    if not panels:
        raise ValueError(f"{path} was not drawn: the run has no measurement to plot")
    labels = len(speed) if not run.measured and len(speed) <= MAX_LABELS else 0
    size = (8.0, max(4.6, 1.4 + labels * LABEL_INCHES)) if labels else (6.4, 4.2)
    with figure(path, panels=len(panels), size=size) as axes:
        for panel, (draw, rows) in zip(axes if len(panels) > 1 else [axes], panels, strict=True):
            draw(panel, run, rows)


def _colour(run: Run, implementation: str) -> str:
    """Return a fixed colour per implementation. Ours has the first, and "sdpa" shares that of "sdpa-flash"."""
    name = "sdpa-flash" if implementation == "sdpa" else implementation
    if name in NAMES:
        return PALETTE[NAMES.index(name)]
    return USERS_COLOURS[_users(run).index(name) % len(USERS_COLOURS)]


def _users(run: Run) -> list[str]:
    return list(dict.fromkeys(row.implementation for row in run.rows if row.implementation not in (OURS, *PEERS)))


def _memory(axes: Any, run: Run, rows: list[Row]) -> None:
    first = rows[0].case  # If the run has several shapes, only the first is plotted.
    rows = [row for row in rows if dataclasses.replace(first, seq=row.case.seq) == row.case]
    rows.sort(key=lambda row: row.case.seq)
    for name, style in (("naive", "o-"), ("sdpa", "s-"), (OURS, "o-"), *((name, "d--") for name in _users(run))):
        own = [row for row in rows if row.implementation == name]
        points = {row.case.seq: row.peak_bytes for row in own if row.status == "ok" and row.peak_bytes}
        lengths, peaks = list(points), list(points.values())
        fit = f": exponent {growth_exponent(lengths, peaks):.2f}" if len(points) > 1 else ""
        if points:
            axes.plot(
                lengths,
                peaks,
                style,
                color=_colour(run, name),
                label=name + fit,
                mfc="none" if name == "sdpa" else None,
            )
        if name == "naive" and own:
            analytic = [row.case.seq for row in own], [row.analytic_bytes for row in own]
            axes.plot(*analytic, ":", color=_colour(run, name), label="two score matrices, expected")
        if full := [(row.case.seq, row.analytic_bytes) for row in own if row.status == "out of memory"]:
            axes.plot(*zip(*full, strict=True), "x", color=_colour(run, name), ms=9, label=f"{name}: out of memory")
    count_axis(axes, "sequence length (tokens)")
    axes.set_yscale("log")
    log_ticks(axes.yaxis, lambda value: format_bytes(value).replace(".00", ""))
    axes.set_ylabel("peak memory of one call")
    axes.set_title(
        f"Peak memory against length, on {run.gpu or 'CPU'}\nbatch {first.batch}, {', '.join(first.phrases)}"
    )
    axes.legend(loc="best")


def _point(run: Run, row: Row) -> tuple[float, float] | None:
    """Return a row's FLOPs per byte and TFLOP/s: as timed on a GPU, and otherwise the bound for its counted bytes."""
    cost = row.case.cost
    if run.measured:
        return (cost.intensity, cost.flops / row.seconds / 1e12) if row.seconds else None
    if not row.moved_bytes or not run.datasheet:
        return None
    counted = cost._replace(bytes=row.moved_bytes + (row.scratch_bytes or 0))
    seconds = costs.floor_seconds(counted, run.datasheet.bandwidth, run.datasheet.tflops)
    return counted.intensity, cost.flops / seconds / 1e12


def _roofline(axes: Any, run: Run, rows: list[Row]) -> None:
    points = [(row, point) for row in rows if (point := _point(run, row))]
    intensities = [x for _, (x, _) in points]
    for roofs, style, name in ((run.measured, "-", "measured"), (run.datasheet, "--", f"{run.card} datasheet")):
        if roofs:
            ridge = roofs.tflops * 1e12 / roofs.bandwidth
            xs = [min(*intensities, ridge) / 2, ridge, max(*intensities, ridge) * 2]
            text = f"{name}: {roofs.bandwidth / 1e12:.2f} TB/s, {roofs.tflops:,.0f} TFLOP/s"
            axes.plot(xs, [min(x / ridge, 1) * roofs.tflops for x in xs], style, color="0.3", lw=1, label=text)
    for row, point in points:
        own = row.implementation == OURS
        axes.plot(
            *point, MARKERS[row.table], zorder=3 if own else 2,
            color=_colour(run, row.implementation), ms=7 if own else 5, mfc=None if run.measured else "none",
        )  # fmt: skip
    for name in dict.fromkeys(row.implementation for row in rows):
        axes.plot([], [], color=_colour(run, name), lw=5, label=name)
    for table in dict.fromkeys(row.table for row in rows):
        axes.plot([], [], MARKERS[table], color="0.3", mfc="none", label=KERNEL_NAMES[table])
    axes.set(xscale="log", yscale="log")
    for axis in (axes.xaxis, axes.yaxis):
        log_ticks(axis, "{:,g}".format)
    if run.measured:
        axes.set(title=f"Roofline on {run.gpu}", xlabel="arithmetic intensity (FLOPs per byte)", ylabel="TFLOP/s")
        axes.legend(loc="lower right", fontsize="small")
        return
    axes.set_title("Roofline bound from each kernel's counted bytes\nno GPU: nothing was timed")
    axes.set(xlabel="useful FLOPs per byte loaded or stored", ylabel="bound on TFLOP/s, if no load hits a cache")
    axes.set_ylim(top=4 * axes.get_ylim()[1])  # room for the legend
    axes.legend(loc="upper left", fontsize="small")
    if len(points) <= MAX_LABELS:
        label_points(axes, [(point, _label(run, row), _colour(run, row.implementation)) for row, point in points])


def _label(run: Run, row: Row) -> str:
    return f"{KERNEL_NAMES[row.table]} {label(row.case, run.cases(row.table))}"
