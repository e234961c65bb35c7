"""The plain forward kernels' default tiles for head dims above 256, where shared memory sets their size."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tileattn.planning.defaults import bytes_per_score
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


def wide_tile(problem: Problem, gpu: Gpu, rows: int) -> WideTile:
    """Return the tallest tile that fits, of at most this many rows. A shorter one would read the keys again."""
    heights = [16] if problem.fp32 else [height for height in (64, 32, 16) if height <= rows]
    tiles = [tile for height in heights for tile in _tiles(problem, gpu, height)]
    return next((tile for tile in tiles if tile.shared_bytes <= gpu.shared_bytes), tiles[-1])


def _tiles(problem: Problem, gpu: Gpu, block_m: int) -> Iterator[WideTile]:
    """Yield those of one height, best first."""
    kv, spec = problem.kv, spec_of(problem, gpu, block_m, 16)
    wgmma = uses_wgmma(problem, gpu, block_m) and not spec.keys_first
    k, v = sum(piece.block_d for piece in spec.k_pieces), 0 if kv.latent else spec.v.block_d
    loaded = kv.k_format.row_bytes(k) + kv.v_format.row_bytes(v) + block_m * bytes_per_score(problem)
    # Some products read a copy of their own: wgmma the buffer that is in use, and others the unpacked codes.
    copied = k + v if wgmma or (kv.quantised and problem.fp32) else k * (kv.k_format.quantised and spec.keys_first)
    shapes = [(32, 2), (32, 1), (16, 2), (16, 1)] if wgmma else [(32, 2), (16, 2), (16, 1)]
    for block_n, buffers in shapes[1:] if problem.fp32 else shapes:
        elements = block_m * k + block_n * copied + block_m * block_n  # q, that copy, and the weights
        shared_bytes = elements * problem.dtype.itemsize + buffers * block_n * loaded + SPARE_BYTES
        yield WideTile(block_m, block_n, 8 if block_m == 64 or problem.fp32 else 4, buffers, shared_bytes)
