"""The plain forward kernels' default tiles for head dims above 256, where shared memory sets their size."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tileattn.planning.defaults import bytes_per_score, family
from tileattn.planning.sizes import spec_of, uses_wgmma
from tileattn.problem import Problem
from tileattn.runtime.gpu import KIB, Gpu

SPARE_BYTES = 2 * KIB


class WideTile(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    buffers: int  # into which K and V are loaded ahead
    shared_bytes: int

    def settings(self, problem: Problem) -> dict[str, Any]:
        """Return a config's fields. A page lookup takes a stage for each buffer."""
        stages = 1 + self.buffers * (2 if problem.paged else 1)
        return {"block_m": self.block_m, "block_n": self.block_n, "num_warps": self.warps, "num_stages": stages}


def wide_tile(problem: Problem, gpu: Gpu, rows: int, decodes: bool = False) -> WideTile:
    """Return the tallest tile that fits, of at most this many rows. A shorter one would read the keys again."""
    if _overfills_tensor_memory(problem, gpu) and not decodes:
        rows = min(rows, 32)
    heights = [16] if problem.fp32 else [height for height in (64, 32, 16) if height <= rows]
    tiles = [tile for height in heights for tile in _tiles(problem, gpu, height, decodes)]
    return next((tile for tile in tiles if tile.shared_bytes <= gpu.shared_bytes), tiles[-1])


def _overfills_tensor_memory(problem: Problem, gpu: Gpu) -> bool:
    """Whether, with 64 rows, the parts of the accumulator leave no tensor memory for the weights."""
    return family(problem, gpu) == "sm_100" and problem.kv.v_format.quantised


def _tiles(problem: Problem, gpu: Gpu, block_m: int, decodes: bool) -> Iterator[WideTile]:
    """Yield those of one height, best first."""
    kv, spec = problem.kv, spec_of(problem, gpu, block_m, 16, decodes)
    k, v = sum(piece.block_d for piece in spec.k_pieces), spec.v.block_d
    loaded = kv.k_format.row_bytes(k) + (0 if kv.latent else kv.v_format.row_bytes(v))
    loaded += block_m * bytes_per_score(problem)
    # wgmma and fp32 products keep a tile of their own beside the buffers, as do keys that all warps unpack together.
    wgmma = uses_wgmma(problem, gpu, block_m)
    copies_k = kv.k_format.quantised if spec.keys_first or problem.fp32 else wgmma
    copied = k * copies_k + v * (wgmma or (problem.fp32 and kv.v_format.quantised))
    shapes = [(32, 2), (32, 1), (16, 2), (16, 1)] if wgmma else [(32, 2), (16, 2), (16, 1)]
    warps = 8 if block_m == 64 or problem.fp32 else 4
    if block_m == 64 and _overfills_tensor_memory(problem, gpu):
        warps = 16  # Triton uses tensor memory only with 4 or 8, so these keep the accumulator in registers.
    for block_n, buffers in shapes[1:] if problem.fp32 else shapes:
        elements = block_m * k + block_n * copied + block_m * block_n  # q, those tiles, and the weights
        shared_bytes = elements * problem.dtype.itemsize + buffers * block_n * loaded + SPARE_BYTES
        yield WideTile(block_m, block_n, warps, buffers, shared_bytes)
