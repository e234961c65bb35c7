"""The config for a bucket that no table lists. These were chosen from compiled code, not from timings."""

import functools

import torch

from tileattn.config import BackwardConfig, Bucket, Choice, Config, DecodeConfig, PrefillConfig
from tileattn.gpu import KIB, Gpu
from tileattn.launch.arguments import power_of_two

# (block_m, block_n, num_warps, buffers) by padded head dim: the largest tiles whose inner loop does not spill.
PREFILL = {
    "hopper": {64: (128, 64, 8, 3), 128: (128, 128, 8, 3), 256: (128, 64, 8, 2)},
    "hopper, paged": {64: (128, 64, 8, 2), 128: (128, 64, 8, 2), 256: (128, 32, 8, 2)},
    "ampere": {64: (128, 64, 4, 3), 128: (128, 64, 8, 3), 256: (64, 32, 8, 2)},
    "small": {64: (128, 64, 8, 2), 128: (64, 64, 4, 2), 256: (32, 32, 4, 2)},
    "fp32": {64: (64, 32, 8, 2), 128: (32, 32, 8, 2), 256: (16, 16, 4, 2)},
}
# (block_m, block_n, dq_block_n, num_warps, num_stages). dq has one accumulator where dk and dv have two.
BACKWARD = {
    "hopper": {64: (128, 64, 64, 8, 3), 128: (128, 32, 64, 8, 3), 256: (64, 32, 32, 8, 2)},
    "ampere": {64: (128, 32, 64, 8, 3), 128: (128, 32, 32, 8, 3), 256: (32, 32, 32, 8, 2)},
    "small": {64: (64, 32, 64, 4, 2), 128: (64, 32, 32, 4, 2), 256: (32, 16, 16, 4, 2)},
    "fp32": {64: (32, 32, 32, 8, 2), 128: (32, 16, 16, 8, 1), 256: (16, 16, 16, 8, 1)},
}


@functools.cache
def default_choices(bucket: Bucket, gpu: Gpu) -> tuple[Choice, Choice]:
    """The second is for a card or a mix of options that the first does not fit."""
    config = {"prefill": _prefill, "backward": _backward, "decode": _decode}[bucket.kernel](bucket, gpu)
    smallest = type(config)(block_m=16, block_n=16, num_stages=1)
    return Choice(config, "default", bucket), Choice(smallest, "default", bucket)


def _family(bucket: Bucket, gpu: Gpu) -> str:
    if bucket.dtype == "float32":  # true fp32 products do not use the tensor cores
        return "fp32"
    return "small" if gpu.shared_bytes < 128 * KIB else "hopper" if gpu.arch >= 90 else "ampere"


def _padded_dim(bucket: Bucket) -> int:
    return max(power_of_two(bucket.head_dim), 64)


def _stages(buffers: int, bucket: Bucket) -> int:
    """A page lookup takes stages of its own."""
    return 2 * buffers + 1 if bucket.paged else buffers + 1


def _prefill(bucket: Bucket, gpu: Gpu) -> Config:
    family = _family(bucket, gpu)
    paged = family == "hopper" and bucket.paged
    block_m, block_n, warps, buffers = PREFILL["hopper, paged" if paged else family][_padded_dim(bucket)]
    if bucket.rows <= 64 < block_m:
        block_m, warps = 64, 4
    stages = _stages(min(buffers, 1 if family in ("small", "fp32") else 2), bucket) if bucket.paged else buffers
    return PrefillConfig(block_m=block_m, block_n=block_n, num_warps=warps, num_stages=stages)


def _backward(bucket: Bucket, gpu: Gpu) -> Config:
    block_m, block_n, dq_block_n, warps, stages = BACKWARD[_family(bucket, gpu)][_padded_dim(bucket)]
    return BackwardConfig(block_m=block_m, block_n=block_n, dq_block_n=dq_block_n, num_warps=warps, num_stages=stages)


def _decode(bucket: Bucket, gpu: Gpu) -> Config:
    """Two buffers of K and V for each program, and as many programs on an SM as then fit."""
    family, dim = _family(bucket, gpu), _padded_dim(bucket)
    row_bytes = 2 * dim * getattr(torch, bucket.kv_dtype).itemsize
    block_m = 16 if family == "fp32" else min(max(bucket.rows, 16), 64, 8192 // dim)
    longest = 32 if family == "fp32" else 128 if block_m == 16 else 64
    block_n = min(max((16 if family == "small" else 32) * KIB // row_bytes, 16), longest)
    shared_bytes = 2 * block_n * (row_bytes + 16) + 2 * block_m * (dim + block_n) + 2 * KIB
    many_registers = block_m > 16 or dim == 256 or family == "fp32"
    programs = min(2 if many_registers else 3, max((gpu.shared_bytes + KIB) // shared_bytes, 1))
    return DecodeConfig(block_m=block_m, block_n=block_n, num_stages=_stages(2, bucket), programs_per_sm=programs)
