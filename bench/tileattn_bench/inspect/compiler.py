"""Compiles a public call's launches for a GPU that need not be present, and reads the binaries. Runs in a worker."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from tileattn.config import Config
from tileattn.runtime import Launch, occupancy
from tileattn.runtime.gpu import KIB, Gpu, assume
from tileattn_bench.costs import Cost
from tileattn_bench.inspect import assembler, model, pipeline, prediction, sass
from tileattn_bench.inspect.partitions import Body, PartitionCode, read_partitions
from tileattn_bench.inspect.prediction import KernelPrediction
from tileattn_bench.inspect.source_lines import Attribution, Origins
from tileattn_bench.workload import Case, Workload

DUMPED = ("ttir", "ttgir", "llir", "ptx", "cubin")


class Candidate(NamedTuple):
    """One combination of shape, GPU and config to compile."""

    case: Case
    gpu: Gpu
    config: Config
    dump: Path | None = None  # a folder for the IR, PTX, SASS and cubin


@dataclass(frozen=True)
class Loop:
    """What one warp runs for one tile."""

    instructions: int
    per_kib: float | None  # decode only: the instructions of all warps, per KiB of K and V
    per_matrix: float  # instructions per matrix instruction
    buffers: int | None
    spills: int
    loads: dict[str, int]
    matrix: dict[str, int]
    opcodes: dict[str, int]
    partition: int
    inner: bool  # otherwise it is an edge loop


@dataclass(frozen=True)
class Partition:
    """Warps that run the same code. Only a warp-specialised kernel has more than one partition."""

    warps: int
    registers: int  # the limit per thread
    role: str  # "products", "unpacks", "copies", or "" if it has no loop that does one of these
    instructions: int  # in its inner loop
    spills: int  # likewise


@dataclass(frozen=True)
class KernelReport:
    name: str
    tiled: bool  # whether the config applies to it
    programs: int
    warps: int
    registers: int
    spills: int  # instructions, in the whole kernel
    spill_bytes: int  # per thread
    shared_bytes: int
    blocks_per_sm: int  # 0 if it does not fit
    limited_by: str
    waves: float | None
    last_wave: float | None  # how full it is, from 0 to 1
    loops: list[Loop]  # those with matrix instructions: each partition's inner loop, then the edge loops
    partitions: list[Partition] = field(default_factory=list)
    serialised: str | None = None  # why ptxas made each wgmma wait for the one before it
    modelled: dict[str, model.Estimate] | None = None  # by the depth of the wgmma queue, if asked for
    prediction: KernelPrediction | None = None  # likewise if asked for
    instructions: int = 0  # in the whole binary
    warnings: list[str] = field(default_factory=list)  # ptxas's, if asked for
    source: list[Attribution] = field(default_factory=list)  # the inner loops by line of Python, likewise

    @property
    def spills_in_inner_loop(self) -> bool:
        return any(partition.spills for partition in self.partitions)

    @property
    def flag(self) -> str:
        if not self.blocks_per_sm:
            return f"does not fit {self.limited_by}"
        if self.serialised:
            return f"has its wgmma serialised by ptxas, due to {self.serialised}"
        if self.spills_in_inner_loop:
            return "spills in the inner loop"
        return "spills outside the inner loop" if self.spills else ""


class TargetOnlyDriver:
    """All that Triton asks of a driver in order to compile."""

    def __init__(self, arch: int) -> None:
        self.arch = arch

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, occupancy.WARP_SIZE)

    def get_current_device(self) -> int:
        return self.arch  # Triton keeps one target and one set of kernels for each device

    def get_current_stream(self, device: int) -> int:
        return 0


def compile_candidate(candidate: Candidate, modelled: bool = False, explained: bool = False) -> list[KernelReport]:
    case, gpu, config, dump = candidate
    with assume(gpu):
        launches = Workload(case, "meta").launches(config)
    token_bytes = case.row_bytes if case.kernel == "decode" else None
    return [examine(launch, gpu, token_bytes, dump, modelled, case, explained) for launch in launches]


def examine(
    launch: Launch,
    gpu: Gpu,
    token_bytes: int | None = None,
    dump: Path | None = None,
    modelled: bool = False,
    work: Case | Cost | None = None,
    explained: bool = False,
) -> KernelReport:
    """From here on, this process compiles for `gpu`. `token_bytes` is the size of one head's key and value.

    `modelled` also runs the performance model, which takes about a second. `work` is as for `predict_kernel`.
    `explained` adds ptxas's warnings and the source lines.
    """
    triton.runtime.driver.set_active(TargetOnlyDriver(gpu.arch))
    compiled, name = assembler.keeping_log(launch.compile), launch.kernel.__name__
    listing, usage = assembler.disassemble(compiled.asm["cubin"]), occupancy.resource_usage(compiled.asm["cubin"])
    origins = Origins(compiled.asm["ptx"], launch.kernel.fn.__code__.co_filename) if explained else None
    if dump:
        stages = {stage: compiled.asm[stage] for stage in DUMPED if stage in compiled.asm}  # Gluon has no ttir
        _keep(dump / name, stages | {"sass": origins.annotate(listing) if origins else listing})
    code, facts = sass.parse(listing), compiled.metadata
    blocks, limit = occupancy.blocks_per_sm(gpu, facts.num_warps, usage["REG"], facts.shared, facts.tmem_size or 0)
    wave = blocks * gpu.sm_count
    tile_kib = None
    if token_bytes and launch.choice:
        tile_kib = launch.choice.config.block_n * token_bytes / KIB
    partitions = read_partitions(code, compiled.asm["ttgir"])
    binary = prediction.Binary(launch, code, partitions, compiled.asm["ttgir"], blocks)
    return KernelReport(
        name=name,
        tiled=launch.choice is not None,
        programs=launch.programs,
        warps=facts.num_warps,
        registers=usage["REG"],
        spills=sass.spills(code),
        spill_bytes=usage["STACK"],
        shared_bytes=facts.shared,
        blocks_per_sm=blocks,
        limited_by=limit,
        waves=launch.programs / wave if wave else None,
        last_wave=((launch.programs - 1) % wave + 1) / wave if wave else None,
        loops=_matrix_loops(partitions, tile_kib, pipeline.tile_buffers(compiled.asm["ttgir"])),
        partitions=[
            Partition(each.warps, each.registers or usage["REG"], each.role, len(each.inner), sass.spills(each.inner))
            for each in partitions
        ],
        serialised=assembler.why_serialised(code, compiled),
        modelled=model.estimate(partitions, blocks) if modelled else None,
        prediction=prediction.predict_kernel(binary, gpu, work) if modelled else None,
        instructions=len(sass.unpadded(code)),
        warnings=assembler.warnings(compiled) if explained else [],
        source=origins.attribute(code, partitions) if origins else [],
    )


def _matrix_loops(partitions: list[PartitionCode], tile_kib: float | None, buffers: list[int]) -> list[Loop]:
    depths = iter(buffers)
    loops = [
        _loop(body, tile_kib, next(depths, None), index, partitions)
        for index, partition in enumerate(partitions)
        if partition.role == "products"
        for body in partition.loops
    ]
    return sorted(loops, key=lambda loop: not loop.inner)


def _loop(
    body: Body, tile_kib: float | None, buffers: int | None, partition: int, partitions: list[PartitionCode]
) -> Loop:
    matrix, own = sass.matrix_instructions(body), partitions[partition]
    all_warps = sum(each.warps * len(body if each is own else each.inner) for each in partitions)
    return Loop(
        instructions=len(body),
        per_kib=all_warps / tile_kib if tile_kib else None,
        per_matrix=len(body) / sum(matrix.values()),
        buffers=buffers,
        spills=sass.spills(body),
        loads=sass.global_loads(body),
        matrix=matrix,
        opcodes=sass.opcodes(body),
        partition=partition,
        inner=body is own.inner,
    )


def _keep(stem: Path, stages: dict[str, Any]) -> None:
    stem.parent.mkdir(parents=True, exist_ok=True)
    for stage, content in stages.items():
        stem.with_suffix(f".{stage}").write_bytes(content.encode() if isinstance(content, str) else content)
