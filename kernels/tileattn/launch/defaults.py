"""The config for a bucket that no table lists. These come from compiled code, not from timings."""

import functools

from tileattn.config import BackwardConfig, Bucket, Choice, Config, DecodeConfig, PrefillConfig
from tileattn.gpu import Gpu


@functools.cache
def default_choices(bucket: Bucket, gpu: Gpu) -> tuple[Choice, ...]:
    config = {"prefill": _prefill, "backward": _backward, "decode": _decode}[bucket.kernel](bucket, gpu)
    smallest = type(config)(block_m=16, block_n=16, num_stages=1)
    return Choice(config, "default", bucket), Choice(smallest, "default", bucket)


def _prefill(bucket: Bucket, gpu: Gpu) -> Config:
    return PrefillConfig(block_m=128, block_n=128, num_warps=8, num_stages=3)


def _backward(bucket: Bucket, gpu: Gpu) -> Config:
    return BackwardConfig(block_m=128, block_n=64, num_warps=8, num_stages=3)


def _decode(bucket: Bucket, gpu: Gpu) -> Config:
    return DecodeConfig(
        block_m=min(max(bucket.rows, 16), 64), block_n=64 if bucket.dtype == bucket.kv_dtype else 128, programs_per_sm=3
    )
