"""Jobs for worker processes, which cannot import test modules."""

import os
import time

import torch
import triton
import triton.language as tl

from tileattn.runtime import Launch
from tileattn.runtime.gpu import ARCHITECTURES
from tileattn_bench.cuda import Timing
from tileattn_bench.inspect.compiler import examine

_faulted = False


def act(action):
    """As with CUDA, nothing works in a process after a fault."""
    global _faulted
    _faulted |= action == "fault"
    if _faulted:
        raise RuntimeError("CUDA error:\n  an illegal memory access")
    if action == "abort":
        os.abort()
    if action == "hang":
        time.sleep(600)
    return os.getpid(), triton.knobs.runtime.interpret


def act_on_sample(sample):
    case = sample.case
    faults = case.rotate and case.q_len == 4
    return str(act("hang" if case.kv_dtype == "e5m2" else "fault" if faults else "abort" if case.softcap else ""))


def cache_keys(order):
    from tileattn.device.triton.backward import dq_kernel
    from tileattn.device.triton.decode import decode_kernel

    return {kernel.__name__: kernel.cache_key for kernel in [dq_kernel, decode_kernel][::order]}


def nothing(case):
    pass


def measure_with_faults(measurement):
    config = measurement.config
    act({32: "fault", 128: "abort"}.get(config.block_n, "work"))
    return Timing(1 / config.block_n, 0.0)


@triton.jit
def bad_tile(x):
    return x + tl.arange(0, 24)


@triton.jit
def bad_kernel(x):
    tl.store(bad_tile(x), 0.0)


def compile_bad_kernel(_):
    return examine(Launch(bad_kernel, 1, (torch.empty(24, device="meta"),), {}), ARCHITECTURES[90])
