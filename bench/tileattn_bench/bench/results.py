"""A benchmark run, and the JSON file that keeps it."""

import dataclasses
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

from tileattn.files import Kind, document, read_document
from tileattn_bench import costs
from tileattn_bench.executor import EXECUTORS
from tileattn_bench.inspect.summary import check_summary
from tileattn_bench.user_function import names_function
from tileattn_bench.workload import DTYPES, Case

KIND = Kind("benchmark run", format=1)
OURS = "tileattn"
TABLES = ("memory", "bandwidth", "prefill", "backward")
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Roofs:
    """The two ceilings of the roofline: peak memory bandwidth and peak matmul throughput."""

    bandwidth: float  # bytes per second
    tflops: float


@dataclass(kw_only=True)
class Row:
    """One implementation on one case. A figure that was not measured is None."""

    table: str
    case: Case
    implementation: str
    status: str = "skipped"  # or "ok", "wrong", "out of memory", "unsupported", "not installed", "failed"
    reason: str | None = None
    config: str | None = None
    config_source: str | None = None
    error: float | None = None  # the largest absolute error against the float64 reference
    error_limit: float | None = None
    peak_bytes: int | None = None
    # On a GPU.
    seconds: float | None = None
    spread: float | None = None
    host_seconds: float | None = None
    launch_seconds: float | None = None  # host time of the bare Triton launches
    # In the emulator or the interpreter.
    moved_bytes: int | None = None  # global memory traffic, loads plus stores, without the traffic to decode's scratch
    scratch_bytes: int | None = None  # traffic to the scratch that holds decode's splits
    kv_loaded_bytes: int | None = None  # loads of K, V and their scales
    instructions: int | None = None  # PTX instructions executed, counted once per warp; only in the emulator
    compiled: dict | None = None  # the Summary of our kernels' machine code, if the run recorded it

    def __post_init__(self) -> None:
        check_summary(self.compiled or {})

    @property
    def is_users(self) -> bool:
        """Whether the implementation is the user's own function."""
        return names_function(self.implementation)

    @property
    def analytic_bytes(self) -> int:
        """The expected peak memory: the score matrices for naive, a 16-bit cache for unfused, else the outputs."""
        case, itemsize = self.case, DTYPES[self.case.dtype].itemsize
        keys_and_values = case.batch * case.seq * case.unquantised_bytes
        if self.implementation == "unfused":
            return keys_and_values
        if self.implementation == "naive" and not case.paged:
            matrices = 3 if case.kernel == "backward" else 2  # probabilities, their gradient and that of the scores
            return matrices * costs.score_bytes(case.batch, case.queries, case.seq, case.heads, itemsize)
        if self.implementation == "naive":  # It gathers K and V for one sequence at a time, or for one token.
            return min(case.seq, case.top_k or case.seq) * case.kv_heads * sum(case.dims) * itemsize
        rows = case.batch, case.queries, case.heads
        out = costs.output_bytes(*rows, case.dims[1], itemsize, lse=not case.paged)
        return out + (case.kernel == "backward") * (costs.output_bytes(*rows, case.dim, itemsize) + keys_and_values)


@dataclass(kw_only=True)
class Run:
    gpu: str | None  # None for a run with no GPU
    executor: str = ""  # absent from the first release's files, whose runs were on a GPU or in the interpreter
    fallback: str | None = None  # why the interpreter ran in place of the emulator
    arch: int | None = None  # the launches were planned for this compute capability,
    sm_count: int | None = None  # and this many SMs
    versions: dict
    card: str | None  # the GPU model that `datasheet` describes
    datasheet: Roofs | None
    measured: Roofs | None  # from a device-to-device copy and a large matmul
    rows: list[Row] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.executor = self.executor or ("cuda" if self.gpu else "interpreter")
        if self.executor not in EXECUTORS:
            raise ValueError(f"executor must be one of {', '.join(EXECUTORS)}, got {self.executor!r}")

    @property
    def target(self) -> str:
        return f"sm_{self.arch} with {self.sm_count} SMs"

    def failures(self) -> list[Row]:
        """The rows that fail the run. A built-in peer's fault is reported, but is not the user's to mend."""
        own = [row for row in self.rows if row.implementation == OURS or row.is_users]
        return [row for row in own if row.status in ("wrong", "failed")]

    def cases(self, table: str) -> dict[Case, dict[str, Row]]:
        """The table's rows, by case and implementation."""
        cases: dict[Case, dict[str, Row]] = {}
        for row in self.rows:
            if row.table == table:
                cases.setdefault(row.case, {})[row.implementation] = row
        return cases

    def figures(self, row: Row) -> dict[str, Any]:
        """Return the figures derived from a row's case and time. floor_seconds is a bound, not a measurement."""
        cost, roofs, seconds = row.case.cost, self.measured or self.datasheet, row.seconds
        floor = roofs and costs.floor_seconds(cost, roofs.bandwidth, roofs.tflops)
        return {
            "analytic_bytes": row.analytic_bytes,
            "fewest_bytes": cost.bytes,
            "flops": cost.flops,
            "floor_seconds": floor,
            "bandwidth": cost.bytes / seconds if seconds else None,
            "tflops": cost.flops / seconds / 1e12 if seconds else None,
            "roofline_share": floor / seconds if floor and seconds else None,
        }

    def as_document(self) -> dict[str, Any]:
        rows = [dataclasses.asdict(row) | self.figures(row) for row in self.rows]
        return document(KIND, **dataclasses.asdict(self)) | {"rows": rows}


def read_run(path: Path) -> Run:
    content = read_document(path, KIND)
    try:
        roofs = {name: content[name] and _checked(Roofs, content[name]) for name in ("datasheet", "measured")}
        if any(min(each.bandwidth, each.tflops) <= 0 for each in roofs.values() if each):
            raise ValueError("a roof is not positive")
        rows = [_checked(Row, row | {"case": _checked(Case, row["case"])}) for row in content["rows"]]
        header = {name: value for name, value in content.items() if name != "rows"}
        run = _checked(Run, header | roofs | {"card": content["card"]})
    except KeyError as error:
        raise ValueError(f"{path} is damaged: it lacks {error}") from error
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    return dataclasses.replace(run, rows=rows)


def _checked(kind: type[T], values: Any) -> T:
    """Build a `kind` from JSON and check its types. Unknown keys, such as the derived figures, are ignored."""
    if not isinstance(values, dict):
        raise TypeError(f"expected the fields of a {kind.__name__.lower()}, got {values!r}")
    known = {name: accepted for name, accepted in get_type_hints(kind).items() if name in values}
    for name, accepted in known.items():
        value = float(values[name]) if type(values[name]) is int and isinstance(0.0, accepted) else values[name]
        if not isinstance(value, accepted) or (isinstance(value, int | float) and not 0 <= value < math.inf):
            raise ValueError(f"{name} cannot be {value!r}")
    return kind(**{name: values[name] for name in known})
