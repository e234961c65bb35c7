"""The speed and memory targets, the shapes that they are measured on, and how each is judged."""

import dataclasses
import math
from typing import NamedTuple

from tileattn_bench import costs
from tileattn_bench.bench.peers import PEERS
from tileattn_bench.bench.results import OURS, Row, Run
from tileattn_bench.bench.suites import MLA, K
from tileattn_bench.gpu_check.verdicts import TargetVerdict
from tileattn_bench.units import format_count
from tileattn_bench.workload import Case
from tileattn_bench.workload.patterns import PATTERNS

# (heads, kv_heads, dim): Llama 8B, 70B whole and as one shard of eight, multi-head, Qwen2.5-7B, and two other dims.
HEADLINE_SHAPE, *OTHER_SHAPES = [
    (32, 8, 128), (64, 8, 128), (8, 1, 128), (32, 32, 128), (28, 4, 128), (64, 8, 64), (16, 8, 256)
]  # fmt: skip
LARGE_CACHE = 10**9  # bytes
DECODE_PEERS = tuple(name for name in PEERS if name not in ("naive", "sdpa", "unfused"))

# What a target measures.
BANDWIDTH = "share of the copy bandwidth"
OVER_PEER = "speed over a peer"
OVER_16_BIT = "speed over the 16-bit kernel"
OVER_DENSE = "speed over the dense forward"
HOST_TIME = "host time over the bare launches"
PEAK = "peak memory over the output and LSE"
GROWTH = "peak memory over a shorter context's"


class Target(NamedTuple):
    measure: str
    case: Case
    goal: float | None  # None for a ratio that is only recorded
    peers: tuple[str, ...] = ()  # The target is against the fastest of these that works.
    baseline: Case | None = None  # another case of our own kernels, which the ratio is against

    @property
    def table(self) -> str:
        if self.measure in (PEAK, GROWTH):
            return "memory"
        return "bandwidth" if self.case.kernel == "decode" else self.case.kernel


class TargetGroup(NamedTuple):
    """Targets that are measured together, so that both sides of a ratio come from the same GPU."""

    targets: list[Target]
    headline: bool = False


def decode_groups() -> dict[str, TargetGroup]:
    one, short = Case(kernel="decode", seq=128 * K), Case(kernel="decode", seq=16 * K)
    groups = {
        "decode, even": TargetGroup(_large_decode(HEADLINE_SHAPE, "even"), headline=True),
        "decode, ragged": TargetGroup(_large_decode(HEADLINE_SHAPE, "ragged"), headline=True),
        "decode, batch 1": TargetGroup([Target(BANDWIDTH, one, 0.8), Target(HOST_TIME, one, 1.5)], headline=True),
        "memory": TargetGroup(
            [Target(PEAK, Case(seq=8 * K), 1), Target(GROWTH, one, 1, baseline=short)], headline=True
        ),
    }
    for shape, lengths in zip(OTHER_SHAPES, ["even", "ragged"] * 3, strict=True):
        groups[f"decode, {_words(shape)}"] = TargetGroup(_large_decode(shape, lengths))
    groups["decode, pages of 256"] = TargetGroup(_large_decode(HEADLINE_SHAPE, "even", page_size=256))
    few_heads = [Target(BANDWIDTH, _latent(16), 0.85), *_latent_ratios(16)]
    groups["decode, latent, 16 heads"] = TargetGroup(few_heads, headline=True)
    groups |= {f"decode, latent, {heads} heads": TargetGroup(_latent_ratios(heads)) for heads in (64, 128)}
    groups["decode, 4 bits"] = TargetGroup(_four_bits())
    groups["decode, sparse"] = TargetGroup(_sparse_decode())
    awkward = [Case(kernel="decode", batch=256, seq=512), dataclasses.replace(one, batch=256, lengths="skewed")]
    return groups | {"decode, short and skewed": TargetGroup([Target(BANDWIDTH, case, None) for case in awkward])}


def prefill_groups() -> dict[str, TargetGroup]:
    dense = _training("prefill", HEADLINE_SHAPE, 8 * K)
    paged = [
        Target(OVER_DENSE, dataclasses.replace(dense, kv_dtype=kv_dtype), goal, baseline=dense)
        for kv_dtype, goal in {"bf16": 0.9, "fp8": 0.75, "int8": 0.75}.items()
    ]
    groups = {
        "forward, dense and paged": TargetGroup(_forward(HEADLINE_SHAPE, 8 * K) + paged, headline=True),
        "backward": TargetGroup(_backward(HEADLINE_SHAPE), headline=True),
        "forward, 4k": TargetGroup(_forward(HEADLINE_SHAPE, 4 * K), headline=True),
        "forward, 16k": TargetGroup(_forward(HEADLINE_SHAPE, 16 * K), headline=True),
    }
    for pattern in PATTERNS:
        groups[f"pattern {pattern}"] = TargetGroup(_with_pattern(pattern))
    for shape in OTHER_SHAPES:
        groups[f"forward, {_words(shape)}"] = TargetGroup(_forward(shape, 8 * K))
        groups[f"backward, {_words(shape)}"] = TargetGroup(_backward(shape))
    return groups


GROUPS = {"decode-targets": decode_groups, "prefill-targets": prefill_groups}


def _large_decode(shape: tuple[int, int, int], lengths: str, page_size: int = 16) -> list[Target]:
    heads, kv_heads, dim = shape
    batch = math.ceil(2.5 * LARGE_CACHE / costs.kv_bytes(32 * K, kv_heads, dim, 2))  # It is large even when ragged.
    wide = Case(
        kernel="decode", batch=batch, seq=32 * K, heads=heads, kv_heads=kv_heads, dim=dim,
        lengths=lengths, page_size=page_size,
    )  # fmt: skip
    narrow = [dataclasses.replace(wide, kv_dtype=kv_dtype) for kv_dtype in ("fp8", "int8")]
    return [
        Target(BANDWIDTH, wide, 0.92),
        Target(OVER_PEER, wide, 1, DECODE_PEERS),
        *(Target(OVER_16_BIT, case, 1.8, baseline=wide) for case in narrow),
    ]


def _latent(heads: int, top_k: int | None = None) -> Case:
    return Case(kernel="decode", batch=128, seq=8 * K, heads=heads, top_k=top_k, **MLA)


def _latent_ratios(heads: int) -> list[Target]:
    wide = _latent(heads)
    narrow = dataclasses.replace(wide, kv_dtype="fp8")
    return [Target(OVER_PEER, wide, None, ("flash-mla",)), Target(OVER_16_BIT, narrow, None, baseline=wide)]


def _four_bits() -> list[Target]:
    wide = Case(kernel="decode", batch=64, seq=16 * K)
    narrow = [dataclasses.replace(wide, kv_dtype=kv_dtype, v_dtype="int4") for kv_dtype in ("int8", "int4")]
    return [Target(OVER_16_BIT, case, None, baseline=wide) for case in narrow]


def _sparse_decode() -> list[Target]:
    return [Target(BANDWIDTH, _latent(16, 2 * K), None), Target(OVER_PEER, _latent(128, 2 * K), None, ("flash-mla",))]


def _forward(shape: tuple[int, int, int], seq: int) -> list[Target]:
    case, goals = _training("prefill", shape, seq), {"sdpa-cudnn": 1, "flash-attn-3": 0.95, "sdpa-flash": None}
    return [Target(OVER_PEER, case, goal if case.dim == 128 else None, (peer,)) for peer, goal in goals.items()]


def _backward(shape: tuple[int, int, int]) -> list[Target]:
    case, goals = _training("backward", shape, 8 * K), {"sdpa-flash": 1.3, "sdpa-cudnn": 0.9}
    return [Target(OVER_PEER, case, goal, (peer,)) for peer, goal in goals.items()]


def _with_pattern(pattern: str) -> list[Target]:
    if pattern == "tree":
        cases = [Case(kernel="decode", batch=16, seq=8 * K, pattern=pattern)]
    else:  # T5's whole bias would take 4 GiB at 8k.
        seq = 2 * K if pattern == "t5" else 8 * K
        cases = [Case(kernel=kernel, batch=2, seq=seq, pattern=pattern) for kernel in ("prefill", "backward")]
    goals = {"flex": 1, "sdpa-cudnn": None}
    return [Target(OVER_PEER, case, goal, (peer,)) for case in cases for peer, goal in goals.items()]


def _training(kernel: str, shape: tuple[int, int, int], seq: int) -> Case:
    heads, kv_heads, dim = shape
    return Case(kernel=kernel, batch=2, seq=seq, heads=heads, kv_heads=kv_heads, dim=dim)


def _words(shape: tuple[int, int, int]) -> str:
    return "heads {}/{}, dim {}".format(*shape)


class _NoRatio(Exception):
    pass


def judge(target: Target, run: Run) -> TargetVerdict:
    ratio: float | None
    try:
        ratio, note = _ratio(target, run)
    except _NoRatio as error:
        ratio, note = None, str(error)
    words = target.measure
    if target.peers:
        words = f"speed over {target.peers[0] if len(target.peers) == 1 else 'the fastest peer'}"
    return TargetVerdict(
        words, _label(target.case), ratio, target.goal, target.measure in (HOST_TIME, PEAK, GROWTH), note
    )


def _label(case: Case) -> str:
    usual = Case(kernel=case.kernel, kv_dtype=case.dtype if case.paged else None).phrases
    kernel = "paged prefill" if case.kernel == "prefill" and case.paged else case.kernel
    unusual = (phrase for phrase in case.phrases if phrase not in usual)
    return ", ".join([f"{kernel} {case.batch}x{format_count(case.seq)}", *unusual])


def _ratio(target: Target, run: Run) -> tuple[float, str]:
    """Return the target's measured ratio and a note. A speed ratio is the other side's time divided by ours."""
    cases = run.cases(target.table)
    ours, baseline = _ours(cases[target.case]), _ours(cases[target.baseline or target.case])
    if target.table == "memory":
        allowed = baseline.peak_bytes if target.baseline else ours.analytic_bytes
        if not ours.peak_bytes or not allowed:
            raise _NoRatio("no peak was measured")
        return ours.peak_bytes / allowed, ""
    if not run.measured or not ours.seconds or not baseline.seconds:
        raise _NoRatio("only a GPU gives a time")
    if target.measure == BANDWIDTH:
        bandwidth = target.case.cost.bytes / ours.seconds
        return bandwidth / run.measured.bandwidth, f"{bandwidth / 1e9:,.0f} of {run.measured.bandwidth / 1e9:,.0f} GB/s"
    if target.measure == HOST_TIME:
        if not ours.host_seconds or not ours.launch_seconds:
            raise _NoRatio("no host time was measured")
        return ours.host_seconds / ours.launch_seconds, f"{ours.host_seconds * 1e6:.0f} us per call"
    if target.baseline:
        return baseline.seconds / ours.seconds, ""
    peers = [row for name, row in cases[target.case].items() if name in target.peers]
    times = {row.implementation: row.seconds for row in peers if row.status == "ok" and row.seconds}
    if not times:
        raise _NoRatio(f"no peer works ({', '.join(f'{row.implementation}: {row.status}' for row in peers)})")
    if len(target.peers) == 1:
        note = f"ours does {target.case.cost.flops / ours.seconds / 1e12:.0f} TFLOP/s"
    else:
        note = f"{min(times, key=times.__getitem__)}, of {', '.join(times)}"
    return min(times.values()) / ours.seconds, note


def _ours(rows: dict[str, Row]) -> Row:
    if rows[OURS].status != "ok":
        raise _NoRatio(f"our kernel: {rows[OURS].status}")
    return rows[OURS]
