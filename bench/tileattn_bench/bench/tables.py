"""Formats a run as tables that fit 120 columns."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from tileattn_bench.bench.results import OURS, TABLES, Roofs, Row, Run
from tileattn_bench.executor import NO_EMULATOR
from tileattn_bench.output import print_table
from tileattn_bench.units import format_bytes, format_count
from tileattn_bench.workload import KERNELS, Case

Cases = dict[Case, dict[str, Row]]  # the rows of each, by implementation
Lines = Iterator[dict[str, Any]]

ABSENT = ("not installed", "unsupported")  # Such peers are listed once at the end, and not under each case.
MEMORY_TITLES = {"prefill": "forward", "backward": "forward and backward", "decode": "decode"}
SPEED_TITLES = {"bandwidth": "Bandwidth of paged decode", "prefill": "Prefill", "backward": "Backward"}
SHORT_SETTINGS = {
    "block_m=": "", ",block_n=": "x", ",dq_block_n=": "/",
    ",num_warps=": " w", ",num_stages=": " s", ",programs_per_sm=": " p",
    ",num_splits=0": "", ",num_splits=": " n", ",tma=true": " tma", ",tma=false": "",
    ",scores_ahead=true": " ahead", ",scores_ahead=false": "",
    ",head_splits=0": "", ",head_splits=": " n", " --variant": "",
}  # fmt: skip
NOTES = {
    "memory": [
        "Each implementation's column is the measured peak memory of one call, without its inputs.",
        "expected: the calculated size of naive's score matrices, or for decode of the K and V that it gathers.",
        "outputs: the calculated size of the results, which any implementation must allocate.",
    ],
    "timed": [
        "GB/s: the minimum memory traffic divided by the time. spread: the 10th to 90th percentile of the time.",
        "roofline: the roofline's lower bound on the time, divided by the time. speedup: the peer's time / ours.",
    ],
    "bandwidth": [
        "bound: that lower bound, which is not a measurement. host: the CPU time of one eager call.",
        "naive, sdpa, flex and unfused read a contiguous cache.",
    ],
    "traced": [
        "error: the largest absolute error against float64, its limit and the verdict.",
        "traffic: the global memory bytes that Triton kernels loaded and stored. minimum: the least traffic possible.",
        "bound: the roofline's lower bound on the time, which is not a measurement.",
    ],
    "scratch": [
        "KV read: the bytes of K, V and scales loaded, as a percentage of their minimum.",
        "scratch: the traffic to the splits' partial results, which the traffic column leaves out.",
    ],
    "rereads": [
        "peak: the peak memory of one call.",
        "Each tile of queries loads K and V again. On a GPU, L2 serves most of those loads.",
    ],
    "legend": [
        "case: batch x sequence length, and how the case differs from the table's title.",
        "Of two dims or two formats, as in 192/128 or int8/int4, the first is K's and the second V's.",
        "config: block_m x block_n / dq_block_n, w warps, s stages, p programs per SM, n splits, variant, source.",
    ],
}


class Section(NamedTuple):
    title: str
    rows: list[dict[str, Any]]
    notes: list[str]


def print_run(run: Run) -> None:
    for title, rows, notes in sections(run):
        print_table(rows, title=title, notes=notes)


def sections(run: Run) -> Iterator[Section]:
    yield Section("", [], _heading(run))
    for kernel in KERNELS:
        cases = {case: rows for case, rows in run.cases("memory").items() if case.kernel == kernel}
        if cases:
            notes = [*NOTES["memory"], *_closest(cases)]
            yield from _by_kind(f"Memory, {MEMORY_TITLES[kernel]}", cases, functools.partial(_memory_lines, run), notes)
    for table in TABLES[1:]:
        if cases := run.cases(table):
            decode = table == "bandwidth"
            keys = (
                ["timed", *["bandwidth"] * decode] if run.measured else ["traced", "scratch" if decode else "rereads"]
            )
            notes = [*(note for key in keys for note in NOTES[key]), *(_closest(cases) if run.measured else ())]
            yield from _by_kind(SPEED_TITLES[table], cases, functools.partial(_speed_lines, run), notes)
    yield Section("", [], NOTES["legend"])
    failures = run.failures()
    others = [row for row in run.rows if row.status != "ok" and row not in failures]
    if problems := Counter((row.implementation, row.status, row.reason) for row in others):
        lines = [{"implementation": key[0], "status": key[1], "rows": n, "why": key[2]} for key, n in problems.items()]
        yield Section("Not measured", lines, [])
    if failures:
        yield Section("Failures", [], list(_failure_lines(failures)))


def _by_kind(name: str, cases: Cases, lines_of: Callable[..., Lines], notes: list[str]) -> Iterator[Section]:
    """Latent and sparse cases get sections of their own, whose titles say what their labels have no room for."""
    kinds: dict[tuple[bool, bool], Cases] = {}
    for case, rows in cases.items():
        kinds.setdefault((case.latent, bool(case.top_k)), {})[case] = rows
    for number, alike in enumerate(kinds.values(), 1):
        lines = [line for case, rows in alike.items() for line in lines_of(label(case, alike), rows)]
        yield Section(f"{name}: {', '.join(next(iter(alike)).phrases)}", lines, notes * (number == len(kinds)))


def _failure_lines(failures: list[Row]) -> Iterator[str]:
    """Name each failure's case. Cases that fail alike, as with a compile error, share their reason."""
    alike: dict[tuple[str, str | None], dict[Case, None]] = {}
    for row in sorted(failures, key=lambda row: (row.implementation != OURS, row.implementation)):
        alike.setdefault((row.implementation, row.reason), {})[row.case] = None
    for (implementation, reason), cases in alike.items():
        yield from (f"{implementation} failed on {case}" for case in cases)
        yield f"  {reason}"


def _closest(cases: Cases) -> Iterator[str]:
    """For a table that has no room for an error column, yield a note on the error that is largest beside its limit."""
    checked = [row for rows in cases.values() for row in rows.values() if row.error is not None and row.error_limit]
    if checked:
        row = max(checked, key=lambda row: (row.error or 0) / (row.error_limit or 1))
        yield f"The worst error for its limit: {_verdict(row)}, by {row.implementation} at {label(row.case, cases)}."


def _verdict(row: Row) -> str:
    if row.error_limit is None or row.status not in ("ok", "wrong"):
        return row.status
    error = "inf" if row.error is None else f"{row.error:.1e}"
    return f"{error} {'<=' if row.status == 'ok' else '>'} {row.error_limit:.1e} {row.status}"


def label(case: Case, cases: Iterable[Case]) -> str:
    """Name `case` by how it differs from the first of `cases`, which the table's title describes."""
    usual = next(iter(cases)).phrases
    return " ".join([f"{case.batch}x{format_count(case.seq)}", *(word for word in case.phrases if word not in usual)])


def format_seconds(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    unit, size = next((each for each in (("s", 1), ("ms", 1e-3), ("us", 1e-6)) if seconds >= each[1]), ("ns", 1e-9))
    return f"{seconds / size:.4g} {unit}"


def _heading(run: Run) -> list[str]:
    def describe(roofs: Roofs) -> str:
        return f"{roofs.bandwidth / 1e9:,.0f} GB/s, {roofs.tflops:,.0f} TFLOP/s"

    lines = [", ".join([run.gpu or "No GPU", *(f"{name} {version}" for name, version in run.versions.items())])]
    if run.measured:
        lines.append(f"Roofline measured in this run (device copy, bf16 matmul): {describe(run.measured)}")
    else:
        lines += ["No time or bandwidth is shown, because only a GPU can give one.", *_what_ran(run)]
    return lines + ([f"{run.card} datasheet: {describe(run.datasheet)}"] if run.datasheet else [])


def _what_ran(run: Run) -> Iterator[str]:
    if run.executor == "emulator":
        yield f"The kernels were compiled for {run.target}, with its configs and limits, and ran in the emulator."
        return
    planned = f", with the plain kernels' configs for {run.target}" if run.arch else ""
    yield f"The kernels' source ran in the interpreter{planned}."
    yield "It checks that a config fits only if --gpu names a card."
    if run.fallback:
        yield f"{NO_EMULATOR} {run.fallback}"


def _memory_lines(run: Run, name: str, rows: dict[str, Row]) -> Lines:
    case = next(iter(rows.values())).case
    line: dict[str, Any] = {"case": name} | ({"cache": format_bytes(case.kv_bytes)} if case.paged else {})
    for implementation in ("naive", "sdpa", OURS):
        # SDPA cannot read a quantised cache, so its column shows "unfused", which dequantises and then calls SDPA.
        row = rows.get(implementation) or (rows.get("unfused") if implementation == "sdpa" else None)
        if row:
            column = "sdpa/unfused" if case.paged and implementation == "sdpa" else implementation
            line[column] = _bytes(row.peak_bytes) if row.status == "ok" else row.status
            if implementation != "sdpa":
                line["expected" if implementation == "naive" else "outputs"] = format_bytes(row.analytic_bytes)
    line |= {
        name: _bytes(row.peak_bytes) if row.status == "ok" else row.status for name, row in rows.items() if row.is_users
    }
    yield line | {"config": _config(run, rows.get(OURS))}


def _speed_lines(run: Run, name: str, rows: dict[str, Row]) -> Lines:
    ours = rows[OURS].seconds if OURS in rows else None
    for row in rows.values():
        if row.status not in ABSENT:
            figures = run.figures(row)
            cells = _timed(row, figures, ours) if run.measured else _traced(row, figures)
            case = name if row.implementation == OURS else f"vs {row.implementation}"
            yield {"case": case, **cells, "config": _config(run, row)}


def _timed(row: Row, figures: dict[str, Any], ours: float | None) -> dict[str, Any]:
    decode, own = row.table == "bandwidth", row.implementation == OURS
    line: dict[str, Any] = {"time": format_seconds(row.seconds) or row.status, "spread": _percent(row.spread)}
    line |= {} if decode else {"TFLOP/s": figures["tflops"]}
    line["GB/s"] = figures["bandwidth"] and figures["bandwidth"] / 1e9
    if decode:
        line["bound"] = format_seconds(figures["floor_seconds"]) if own else ""
    else:
        line["FLOP/B"] = row.case.cost.intensity if own else ""
    line["roofline"] = _percent(figures["roofline_share"], digits=0)
    line["speedup"] = f"{row.seconds / ours:.2f}x" if ours and row.seconds and not own else ""
    if decode:
        line["host"] = format_seconds(row.host_seconds) if own else ""
    return line


def _traced(row: Row, figures: dict[str, Any]) -> dict[str, Any]:
    line: dict[str, Any] = {
        "error": _verdict(row),
        **({} if row.table == "bandwidth" else {"peak": _bytes(row.peak_bytes)}),  # The decode table has no room.
        "traffic": _bytes(row.moved_bytes),
        "minimum": _bytes(figures["fewest_bytes"]),
    }
    if row.table == "bandwidth":
        line["KV read"] = _percent(row.kv_loaded_bytes and row.kv_loaded_bytes / row.case.kv_bytes)
        line["scratch"] = _bytes(row.scratch_bytes)
    else:
        line["FLOP/B"] = row.case.cost.intensity
    return line | {"bound": format_seconds(figures["floor_seconds"])}


def _config(run: Run, row: Row | None) -> str:
    if not row or not row.config:
        return ""
    has_tma = not run.arch or run.arch >= 90  # Older cards ignore the setting.
    text = row.config if has_tma else row.config.replace(",tma=true", "")
    for setting, short in SHORT_SETTINGS.items():
        text = text.replace(setting, short)
    return f"{text} {row.config_source}"


def _bytes(count: int | None) -> str | None:
    return None if count is None else format_bytes(count)


def _percent(share: float | None, digits: int = 1) -> str | None:
    return None if share is None else f"{share:.{digits}%}"
