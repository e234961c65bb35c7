"""The config for a bucket that no table lists: large tiles whose inner loop does not spill. None has been timed."""

import dataclasses
import functools

import torch

from tileattn.config import BackwardConfig, Bucket, Choice, Config, DecodeConfig, PrefillConfig
from tileattn.gpu import KIB, Gpu
from tileattn.launch.arguments import power_of_two

# By padded head dim, (block_m, block_n, num_warps, num_stages). A page lookup takes stages of its own, and unpacking
# 8 bits takes registers.
PREFILL = {
    ("hopper", "dense"): {64: (128, 64, 8, 3), 128: (128, 128, 8, 3), 256: (128, 64, 8, 2)},
    ("hopper", "paged"): {64: (128, 64, 8, 5), 128: (128, 128, 8, 5), 256: (128, 64, 8, 3)},
    ("hopper", "8-bit"): {64: (128, 64, 8, 5), 128: (128, 64, 8, 5), 256: (64, 32, 8, 5)},
    ("ampere", "dense"): {64: (128, 64, 4, 3), 128: (128, 64, 8, 3), 256: (64, 32, 4, 3)},
    ("ampere", "paged"): {64: (128, 64, 4, 5), 128: (128, 64, 8, 5), 256: (64, 32, 8, 5)},
    ("ampere", "8-bit"): {64: (128, 32, 8, 5), 128: (128, 32, 8, 5), 256: (64, 32, 8, 5)},
    ("small", "dense"): {64: (128, 64, 4, 3), 128: (128, 32, 8, 3), 256: (32, 32, 4, 3)},
    ("small", "paged"): {64: (128, 64, 4, 5), 128: (128, 32, 8, 5), 256: (32, 32, 4, 5)},
    ("small", "8-bit"): {64: (128, 32, 8, 5), 128: (128, 32, 8, 5), 256: (32, 32, 4, 5)},
}
FP32_PREFILL = {64: (64, 32, 8, 2), 128: (32, 32, 8, 2), 256: (16, 16, 4, 2)}

# (block_m, block_n, dq_block_n, num_warps, num_stages). dq has one accumulator where dk and dv have two.
BACKWARD = {
    "hopper": {64: (128, 64, 64, 8, 3), 128: (128, 32, 64, 8, 3), 256: (64, 16, 32, 8, 3)},
    "ampere": {64: (128, 32, 64, 8, 3), 128: (128, 32, 32, 8, 3), 256: (64, 32, 32, 8, 3)},
    "small": {64: (128, 32, 64, 8, 3), 128: (64, 32, 32, 4, 3), 256: (32, 16, 16, 4, 3)},
    "fp32": {64: (32, 32, 32, 8, 2), 128: (32, 16, 16, 8, 1), 256: (16, 16, 16, 8, 1)},
}


@functools.cache
def default_choices(bucket: Bucket, gpu: Gpu) -> tuple[Choice, ...]:
    """The later ones are for a card or a mix of options that the first does not fit."""
    config = {"prefill": _prefill, "backward": _backward, "decode": _decode}[bucket.kernel](bucket, gpu)
    narrower = dataclasses.replace(config, block_n=max(config.block_n // 2, 16))
    smallest = type(config)(block_m=16, block_n=16, num_stages=1)
    return tuple(Choice(each, "default", bucket) for each in dict.fromkeys([config, narrower, smallest]))


def _family(bucket: Bucket, gpu: Gpu) -> str:
    if bucket.dtype == "float32":  # true fp32 products do not use the tensor cores
        return "fp32"
    return "small" if gpu.shared_bytes < 128 * KIB else "hopper" if gpu.arch == 90 else "ampere"


def _padded_dim(bucket: Bucket) -> int:
    return max(power_of_two(bucket.head_dim), 64)


def _prefill(bucket: Bucket, gpu: Gpu) -> Config:
    family = _family(bucket, gpu)
    keys = "8-bit" if bucket.kv_dtype != bucket.dtype else "paged" if bucket.paged else "dense"
    block_m, block_n, warps, stages = (FP32_PREFILL if family == "fp32" else PREFILL[family, keys])[_padded_dim(bucket)]
    if bucket.rows <= 64 < block_m:
        block_m, warps = 64, 4
    return PrefillConfig(block_m=block_m, block_n=block_n, num_warps=warps, num_stages=stages)


def _backward(bucket: Bucket, gpu: Gpu) -> Config:
    block_m, block_n, dq_block_n, warps, stages = BACKWARD[_family(bucket, gpu)][_padded_dim(bucket)]
    return BackwardConfig(block_m=block_m, block_n=block_n, dq_block_n=dq_block_n, num_warps=warps, num_stages=stages)


def _decode(bucket: Bucket, gpu: Gpu) -> Config:
    """Two buffers of up to 32 KiB of K and V for each program, and as many programs on an SM as then fit."""
    family, dim = _family(bucket, gpu), _padded_dim(bucket)
    row_bytes = 2 * dim * getattr(torch, bucket.kv_dtype).itemsize
    block_m = 16 if family == "fp32" else min(max(bucket.rows, 16), 64, 8192 // dim)
    widest = 32 if family == "fp32" else 128 if block_m < 64 else 64 if family == "hopper" else 32
    block_n = min(max((16 if family == "small" else 32) * KIB // row_bytes, 16), widest)
    warps = 4
    if (block_m, row_bytes) == (32, 128):  # Triton spreads this shape's warps over its rows, and two cover them
        block_n, warps = 64, 2
    shared_bytes = 2 * block_n * (row_bytes + 8) + 2 * block_m * (dim + block_n) + 2 * KIB
    many_registers = block_m > 16 or dim == 256 or family == "fp32"
    programs = min(2 if many_registers else 3, max((gpu.shared_bytes + KIB) // shared_bytes, 1))
    tiles = {"block_m": block_m, "block_n": block_n, "num_warps": warps, "num_stages": 5 if bucket.paged else 3}
    return DecodeConfig(**tiles, programs_per_sm=programs * 4 // warps)
