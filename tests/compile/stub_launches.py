"""Runs public calls through Triton's real launcher, with CPU tensors and stub_cuda.c for a driver.

It checks that the bytes that reach the driver are what each compiled kernel's parameters call for.
"""

import ctypes
import re
import struct
from itertools import pairwise

import torch
import triton
from triton.backends.nvidia import driver
from triton.tools.tensor_descriptor import TensorDescriptor

import tileattn
from tileattn import gpu, runtime
from tileattn.launch import paged
from tileattn_bench.inspect.compiler import TargetOnlyDriver

compiled_ptx, received = {}, []


class StubDriver(TargetOnlyDriver):
    def __init__(self):
        super().__init__(90)
        self.utils, self.launcher_cls = driver.CudaUtils(), driver.CudaLauncher

    def get_current_device(self):
        return 0


@ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_uint, ctypes.POINTER(ctypes.c_void_p))
def on_launch(function, programs, parameters):
    entry = re.search(r"\.entry[^)]*", compiled_ptx[function])[0]
    types = re.findall(r"\.param .*?\.[ubfs](\d+) .*?_param_\d+(\[128\])?", entry)
    sizes = [0 if tensor_map else int(bits) // 8 for bits, tensor_map in types[:-2]]  # Triton adds two of its own
    received.append((function, programs, [ctypes.string_at(parameters[i], size) for i, size in enumerate(sizes)]))


def leaves(value, nested=False):
    """What is left of an argument once Triton has made constants of None and of a nested 1."""
    if isinstance(value, tuple):
        return [leaf for item in value for leaf in leaves(item, True)]
    if isinstance(value, TensorDescriptor):
        return [value, *value.shape, *value.strides]
    return [] if value is None or (nested and type(value) is int and value == 1) else [value]


def assert_received(launches, replayed=False):
    """A replay has scratch of its own."""
    assert len(received) == len(launches)
    moved = {}
    for launch, (function, programs, parameters) in zip(launches, received, strict=True):
        assert (function, programs) == (launch.compile().function, launch.programs)
        for leaf, raw in zip([x for arg in launch.args for x in leaves(arg)], parameters, strict=True):
            number = int.from_bytes(raw, "little", signed=True)
            if replayed and hasattr(leaf, "is_scratch"):
                assert moved.setdefault(id(leaf), (number, leaf.nbytes))[0] == number and number % 16 == 0
            elif isinstance(leaf, float):
                assert raw == struct.pack("f", leaf)
            elif not isinstance(leaf, TensorDescriptor):
                assert number == (leaf.data_ptr() if torch.is_tensor(leaf) else leaf)
    assert all(start + size <= following for (start, size), (following, _) in pairwise(sorted(moved.values())))
    received.clear()


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def training():
    qkv = [zeros(2, 300, heads, 128).requires_grad_() for heads in (32, 8, 8)]
    return lambda: tileattn.attention(*qkv, causal=True).sum().backward()


def merge():
    return lambda: tileattn.merge_states(zeros(2, 5, 64), zeros(2, 5, dtype=torch.float32))


def decode(strided=False):
    cache = tileattn.PagedKV.allocate(8, 16, 8, 128, dtype=torch.bfloat16, device="cpu")
    q, out, table = zeros(32, 1, 32, 128), zeros(32, 1, 32, 128), zeros(32, 512, dtype=torch.int32)
    lengths = table[:, 1] if strided else table[:, 1].clone()
    return lambda: tileattn.paged_attention(q, cache, table, lengths, out=out)


def step(shared_scale=False):
    pages, scales = zeros(2, 8, 16, 2, 64, dtype=torch.float8_e4m3fn), zeros(2, 4, dtype=torch.float32)[:, :2]
    form = {"k_scale": scales[0], "v_scale": scales[1 - shared_scale], "k_offset": zeros(2, 64, dtype=torch.float32)}
    cache, (q, k, v) = tileattn.PagedKV(*pages, **form), zeros(4, 1, 12, 64).split([8, 2, 2], 2)
    paging = zeros(4, 9, dtype=torch.int64), zeros(4, dtype=torch.int32)
    options = {"rope": tileattn.Rope(*zeros(2, 9, 32)), "sinks": zeros(8), "window": (1, 0), "out": zeros(4, 1, 8, 64)}
    return lambda: tileattn.decode_step(q, k, v, cache, *paging, **options)


def launches_of(call):
    received.clear()
    with runtime.record() as launches:
        call()
    return launches


def main():
    triton.runtime.driver.set_active(StubDriver())
    ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "on_launch").value = ctypes.cast(
        on_launch, ctypes.c_void_p
    ).value
    launch_anew, plans, forward = runtime.Launch.__call__, [], paged.forward
    paged.forward = lambda *args: plans.append(args) or forward(*args)

    def loading_first(launch):
        kernel = launch.compile()
        kernel._init_handles()
        compiled_ptx[kernel.function] = kernel.asm["ptx"]
        launch_anew(launch)

    runtime.Launch.__call__ = loading_first
    for make in training, merge:
        assert_received(launches_of(make()))

    # The first of each pair leaves a script that the second must use only if it is right for it.
    for first, second, replays in [
        (decode(), decode(), True),
        (decode(strided=True), decode(strided=True), False),
        (step(shared_scale=True), step(), False),
        (step(), step(), True),
    ]:
        first()
        assert_received(launches := launches_of(second))
        plans.clear()
        second()
        assert bool(plans) != replays
        if replays:
            assert_received(launches, replayed=True)
    print("checked")


if __name__ == "__main__":
    with gpu.assume(gpu.ARCHITECTURES[90]), runtime.emulating():
        main()
