"""Benchmarks the shapes that the speed targets are about, and judges the run against each target."""

import dataclasses
import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tileattn.files import write_atomically
from tileattn_bench import costs
from tileattn_bench.bench import roofs
from tileattn_bench.bench.measure import add_rows, measure
from tileattn_bench.bench.peers import PEERS
from tileattn_bench.bench.results import OURS, Row, Run
from tileattn_bench.bench.save import save
from tileattn_bench.bench.suites import CACHES, K, choose_cases, sweep
from tileattn_bench.bench.tables import print_run
from tileattn_bench.output import format_table
from tileattn_bench.workload import Case

# (heads, kv_heads, dim): Llama 8B, 70B whole and as one shard of eight, multi-head, Qwen2.5-7B, and two other dims.
SHAPES = [(32, 8, 128), (64, 8, 128), (8, 1, 128), (32, 32, 128), (28, 4, 128), (64, 8, 64), (16, 8, 256)]
LARGE_CACHE = 10**9  # bytes
PEER_SECONDS = 360  # no peer that compiles starts later
TABLES = {"decode": ["bandwidth", "memory"], "prefill": ["prefill", "backward"]}


class Verdict(NamedTuple):
    target: str
    case: Case
    ratio: float
    goal: float
    at_most: bool = False

    @property
    def met(self) -> bool:
        return self.ratio <= self.goal if self.at_most else self.ratio >= self.goal


def cases_on_a_card() -> dict[str, list[Case]]:
    tables = {
        "bandwidth": [
            *sweep("decode", batch=1, seq=128 * K),
            *sweep("decode", batch=256, seq=[512, K]),
            *sweep("decode", batch=256, seq=128 * K, lengths="skewed"),
            *sweep("decode", batch=32, seq=16 * K, page_size=256, kv_dtype=CACHES),
        ],
        "memory": sweep("prefill", seq=8 * K) + sweep("decode", seq=[16 * K, 128 * K]),
        "prefill": [],
        "backward": [],
    }
    for heads, kv_heads, dim in SHAPES:
        shape = {"heads": heads, "kv_heads": kv_heads, "dim": dim}
        batch = math.ceil(2.5 * LARGE_CACHE / costs.kv_bytes(32 * K, kv_heads, dim, 2))  # large even when ragged
        lengths = ["even", "ragged"]
        tables["bandwidth"] += sweep("decode", batch=batch, seq=32 * K, lengths=lengths, kv_dtype=CACHES, **shape)
        tables["prefill"] += sweep("prefill", batch=2, seq=[4 * K, 8 * K, 16 * K], **shape)
        tables["backward"] += sweep("backward", batch=2, seq=8 * K, **shape)
    return {table: [Case(**fields) for fields in listed] for table, listed in tables.items()}


def verdicts(run: Run) -> Iterator[Verdict]:
    """On whatever the run measured. A ratio of times is the other's over ours."""
    done = [row for row in run.rows if row.status == "ok"]
    for row in (row for row in done if row.implementation == OURS):
        table = [other for other in done if other.table == row.table]
        peers = {each.implementation: each.seconds for each in table if each.case == row.case and each is not row}
        ratios = {name: seconds / row.seconds for name, seconds in peers.items() if seconds and row.seconds}
        if row.table == "memory":
            yield from _memory(row, table)
        elif row.table == "bandwidth":
            yield from _decode(run, row, table, ratios)
        elif row.case.causal and (row.table == "backward" or row.case.dim == 128):
            goals = {"sdpa-flash": 1.1} if row.table == "backward" else {"sdpa-flash": 1.3, "sdpa-cudnn": 0.8}
            for name in sorted(goals.keys() & ratios.keys()):
                yield Verdict(f"speed over {name}", row.case, ratios[name], goals[name])


def _memory(row: Row, table: list[Row]) -> Iterator[Verdict]:
    if row.case.kernel == "prefill" and row.peak_bytes:
        yield Verdict("peak over output and LSE", row.case, row.peak_bytes / row.analytic_bytes, 1, at_most=True)
    elif row.case.kernel == "decode" and row.peak_bytes:
        for shorter in (each for each in table if each.implementation == OURS and each.case.seq < row.case.seq):
            if shorter.peak_bytes and dataclasses.replace(shorter.case, seq=row.case.seq) == row.case:
                yield Verdict("peak over a shorter context's", row.case, row.peak_bytes / shorter.peak_bytes, 1, True)


def _decode(run: Run, row: Row, table: list[Row], ratios: dict[str, float]) -> Iterator[Verdict]:
    if not run.measured or not row.seconds:
        return
    case, wide = row.case, dataclasses.replace(row.case, kv_dtype=None)
    share = case.cost.bytes / row.seconds / run.measured.bandwidth
    if wide.kv_bytes >= LARGE_CACHE and case.quantised:
        for other in table:
            if (other.case, other.implementation) == (wide, OURS) and other.seconds:
                yield Verdict("speed over 16-bit", case, other.seconds / row.seconds, 1.8)
    elif wide.kv_bytes >= LARGE_CACHE:
        yield Verdict("share of copy bandwidth", case, share, 0.92)
        if ratios:
            yield Verdict("speed over the fastest peer", case, min(ratios.values()), 1)
    elif (case.batch, case.seq, case.kv_heads, case.quantised) == (1, 128 * K, 8, False):
        yield Verdict("share of copy bandwidth", case, share, 0.8)
        if row.host_seconds and row.launch_seconds:
            yield Verdict("host time over bare launches", case, row.host_seconds / row.launch_seconds, 1.5, True)


def report(found: list[Verdict]) -> str:
    rows = [
        {"met": each.met, "target": each.target, "ratio": each.ratio}
        | {"goal": f"at {'most' if each.at_most else 'least'} {each.goal}", "case": str(each.case)}
        for each in found
    ]
    return format_table(rows, markdown=True) + "\n"


def main(part: str, folder: Path) -> int:
    device = roofs.bench_device()
    cases = (
        cases_on_a_card() if device.type == "cuda" else choose_cases(TABLES[part], {"seq": [128, 256]}, on_gpu=False)
    )
    run = roofs.start_run(device)
    add_rows(run, {table: cases[table] for table in TABLES[part]}, [name for name in PEERS if name != "naive"])
    for _ in measure(run, device, {}, time.monotonic() + PEER_SECONDS):  # saved as it goes, in case time runs out
        save(run, folder / f"{part}.json")
        write_atomically(folder / f"{part}-targets.md", report(list(verdicts(run))))
    print_run(run)
    found, faults = list(verdicts(run)), sum(row.implementation == OURS and row.status != "ok" for row in run.rows)
    met = sum(each.met for each in found)
    print(f"{report(found)}\n{met} of {len(found)} targets met; {faults} of our rows failed")
    return int(met < len(found) or faults > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], Path(sys.argv[2])))
