"""Compiles the launches of a public call for a card that need not be here, and reads the result. Runs in a worker."""

import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from tileattn import occupancy
from tileattn.config import Config
from tileattn.gpu import KIB, Gpu, assume
from tileattn.runtime import Launch
from tileattn_bench.inspect import pipeline, sass
from tileattn_bench.workload import KV_DTYPES, Case, Workload

DUMPED = ("ttir", "ttgir", "llir", "ptx", "cubin")


class Variant(NamedTuple):
    """One thing to compile."""

    case: Case
    gpu: Gpu
    config: Config
    dump: Path | None = None  # a folder for the IR, PTX, SASS and cubin


@dataclass(frozen=True)
class Loop:
    """What one warp runs for one tile."""

    instructions: int
    per_kib: float | None  # decode only: instructions of all warps, for each KiB of K and V
    per_matrix: float
    buffers: int | None
    spills: int
    loads: dict[str, int]
    matrix: dict[str, int]
    opcodes: dict[str, int]


@dataclass(frozen=True)
class Kernel:
    name: str
    tiled: bool  # whether the config applies to it
    programs: int
    warps: int
    registers: int
    spills: int  # instructions, in the whole kernel
    spill_bytes: int  # a thread
    shared_bytes: int
    blocks_per_sm: int  # 0: it does not fit
    limited_by: str
    waves: float | None
    last_wave: float | None  # how full it is, from 0 to 1
    loops: list[Loop]  # the inner loop, then edge loops; none in a kernel without matrix instructions

    @property
    def flag(self) -> str:
        if not self.blocks_per_sm:
            return f"does not fit {self.limited_by}"
        if self.loops and self.loops[0].spills:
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


def compile_variant(variant: Variant) -> list[Kernel]:
    case, gpu, config, dump = variant
    with assume(gpu):
        launches = Workload(case, "meta").launches(config)
    token_bytes = 2 * case.dim * KV_DTYPES[case.cache_dtype].itemsize if case.kernel == "decode" else None
    return [examine(launch, gpu, token_bytes, dump) for launch in launches]


def examine(launch: Launch, gpu: Gpu, token_bytes: int | None = None, dump: Path | None = None) -> Kernel:
    """From here on, this process compiles for `gpu`. `token_bytes` is the size of one head's key and value."""
    triton.runtime.driver.set_active(TargetOnlyDriver(gpu.arch))
    compiled, name = launch.compile(), launch.kernel.__name__
    listing, usage = _disassemble(compiled.asm["cubin"]), occupancy.resource_usage(compiled.asm["cubin"])
    if dump:
        _keep(dump / name, {stage: compiled.asm[stage] for stage in DUMPED} | {"sass": listing})
    code, facts = sass.parse(listing), compiled.metadata
    blocks, limit = occupancy.blocks_per_sm(gpu, facts.num_warps, usage["REG"], facts.shared, facts.tmem_size or 0)
    wave = blocks * gpu.sm_count
    warp_kib = None
    if token_bytes and launch.choice:
        warp_kib = launch.choice.config.block_n * token_bytes / KIB / facts.num_warps
    buffers = iter(pipeline.tile_buffers(compiled.asm["ttgir"]))
    return Kernel(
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
        loops=[_loop(body, warp_kib, next(buffers, None)) for body in sass.matrix_loops(code)],
    )


def _loop(body: list[sass.Instruction], warp_kib: float | None, buffers: int | None) -> Loop:
    matrix = sass.matrix_instructions(body)
    return Loop(
        instructions=len(body),
        per_kib=len(body) / warp_kib if warp_kib else None,
        per_matrix=len(body) / sum(matrix.values()),
        buffers=buffers,
        spills=sass.spills(body),
        loads=sass.global_loads(body),
        matrix=matrix,
        opcodes=sass.opcodes(body),
    )


def _disassemble(cubin: bytes) -> str:
    tool = triton.knobs.nvidia.nvdisasm.path
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        return subprocess.check_output([tool, "-c", file.name], text=True, stderr=subprocess.PIPE)


def _keep(stem: Path, stages: dict[str, Any]) -> None:
    stem.parent.mkdir(parents=True, exist_ok=True)
    for stage, content in stages.items():
        stem.with_suffix(f".{stage}").write_bytes(content.encode() if isinstance(content, str) else content)
