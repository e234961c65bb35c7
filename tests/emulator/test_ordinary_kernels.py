"""Kernels of the kinds that people write, against PyTorch."""

from contextvars import copy_context
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

import tileattn

pytestmark = pytest.mark.emulator

both_archs = pytest.mark.parametrize("arch", ["sm_80", "sm_90"])


@triton.jit
def softmax_kernel(x, out, running, width, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    place, exists = tl.program_id(0) * width + column, column < width
    row = tl.load(x + place, exists, -float("inf"))
    weights = tl.exp(row - tl.max(row))
    weights /= tl.sum(weights)
    tl.store(out + place, weights, exists)
    tl.store(running + place, tl.cumsum(weights), exists)


@both_archs
def test_softmax_and_scan(arch):
    x, out, running = torch.randn(3, 5, 777)
    softmax_kernel[(5,)](x, out, running, 777, 1024, num_warps=8)
    torch.testing.assert_close((out, running), (x.softmax(1), x.softmax(1).cumsum(1)), atol=1e-7, rtol=1e-5)


@triton.jit
def layer_norm_kernel(x, d_out, out, d_weight, lock, WIDTH: tl.constexpr):
    """The rows add their shares of the weight's gradient under a lock."""
    column = tl.arange(0, WIDTH)
    place = tl.program_id(0) * WIDTH + column
    row = tl.load(x + place).to(tl.float32)
    centred = row - tl.sum(row) / WIDTH
    normal = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + 1e-5)
    tl.store(out + place, normal)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(d_weight + column, tl.load(d_weight + column) + normal * tl.load(d_out + place))
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


@pytest.mark.parametrize("schedule", range(4))
def test_layer_norm_with_a_lock(schedule):
    x, d_out, out = torch.randn(3, 40, 256).half()
    d_weight = torch.zeros(256)
    with tileattn.emulator.card("sm_90", schedule=schedule):
        layer_norm_kernel[(40,)](x, d_out, out, d_weight, torch.zeros(1, dtype=torch.int32), 256)
    expected = torch.nn.functional.layer_norm(x.float(), [256])
    torch.testing.assert_close(out, expected.half())
    torch.testing.assert_close(d_weight, (expected * d_out).sum(0), atol=1e-4, rtol=1e-5)


@triton.jit
def dropout_kernel(x, out, bits, seed, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.where(tl.rand(seed, i) > 0.25, tl.load(x + i) / 0.75, 0))
    tl.store(bits + i, tl.randint(seed, i))


def test_dropout():
    x, out, bits = torch.randn(8192), torch.empty(8192), torch.empty(8192, dtype=torch.int32)
    dropout_kernel[(8,)](x, out, bits, 0, 1024)
    assert bits[0] == 0x6627E8D5  # Philox4x32-10 of a zero counter and a zero key
    assert abs((out == 0).float().mean() - 0.25) < 0.02
    torch.testing.assert_close(out[out != 0], x[out != 0] / 0.75)


@triton.autotune([triton.Config({"BLOCK": 64}, num_stages=3), triton.Config({"BLOCK": 32}, num_warps=2)], key=[])
@triton.jit
def matmul_kernel(a, b, c, m, n, k, BLOCK: tl.constexpr):
    step = tl.arange(0, BLOCK)
    rows, columns = tl.program_id(0) * BLOCK + step[:, None], tl.program_id(1) * BLOCK + step[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, k, BLOCK):
        depth = start + step
        left = tl.load(a + rows * k + depth[None, :], (rows < m) & (depth[None, :] < k), 0)
        right = tl.load(b + depth[:, None] * n + columns, (columns < n) & (depth[:, None] < k), 0)
        total = tl.dot(left, right, total)
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


@both_archs
def test_an_autotuned_matmul(card):
    a, b, c = torch.randn(144, 208).half(), torch.randn(208, 80).half(), torch.empty(144, 80)
    matmul_kernel[lambda meta: [triton.cdiv(size, meta["BLOCK"]) for size in c.shape]](a, b, c, 144, 80, 208)
    torch.testing.assert_close(c, a.float() @ b.float(), atol=1e-4, rtol=1e-5)
    assert card.launches[-1].grid == (3, 2, 1) and "cp.async" in card.launches[-1].ptx


@triton.jit
def specialised_kernel(a, b, c, depth):
    total = tl.zeros((64, 128), tl.float32)
    for start in tl.range(0, depth, 64, warp_specialize=True):
        total = tl.dot(a.load([0, start]), b.load([start, 0]), total)
    c.store([0, 0], total.to(tl.float16))


def test_a_matmul_that_triton_specialises_by_itself(card):
    a, b, c = (torch.randint(-2, 3, shape).half() for shape in ((64, 328), (328, 72), (64, 72)))
    boxes = (a, [64, 64]), (b, [64, 128]), (c, [64, 128])
    specialised_kernel[(1,)](*(TensorDescriptor.from_tensor(*box) for box in boxes), 328)
    assert torch.equal(c.float(), a.float() @ b.float()) and "setmaxnreg" in card.launches[0].ptx


@triton.jit
def descriptor_kernel(x, sums, rows):
    source = tl.make_tensor_descriptor(x, [rows, 40], [40, 1], [16, 64])
    target = tl.make_tensor_descriptor(sums, [16, 40], [40, 1], [16, 64])
    target.atomic_add([0, 0], source.load([16 * tl.program_id(0), 0]))


def test_tma_with_descriptors_made_on_the_device(card):
    def launch():
        triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8))
        descriptor_kernel[(4,)](x, sums, 50)

    x, sums = torch.randint(9, (50, 40)).float(), torch.zeros(16, 40)
    copy_context().run(launch)
    assert torch.equal(sums, torch.cat([x, torch.zeros(14, 40)]).view(4, 16, 40).sum(0))
    assert "cp.reduce.async.bulk.tensor" in card.launches[0].ptx and card.loaded(x) == x.nbytes


@triton.jit(noinline=True)
def sine_and_gamma(x):
    return tl.sin(x), libdevice.lgamma(x)


@triton.jit
def library_kernel(x, out, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(out + i, tl.sin(tl.load(x + i)))
    sine, gamma = sine_and_gamma(tl.load(x))
    tl.store(out + BLOCK, sine + gamma)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_calls_local_memory_and_lanes_that_part(dtype):
    """A large argument of sin takes a slow path, with a table in global memory and an array in local memory."""
    x, out = (torch.rand(128) * 10.0 ** torch.randint(20, (128,))).to(dtype), torch.empty(129, dtype=dtype)
    x[0] = 4.5
    library_kernel[(1,)](x, out, 128)
    torch.testing.assert_close(out, torch.cat([x.double().sin().to(dtype), x[:1].sin() + x[:1].lgamma()]))


@triton.jit
def gather_kernel(addresses, out):
    row = tl.load(addresses + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(out + tl.program_id(0), tl.sum(tl.load(row + tl.arange(0, 32))))


def test_a_tensor_of_pointers():
    row, matrix, out = torch.ones(32), torch.arange(3.0)[:, None].repeat(1, 32), torch.empty(2)
    gather_kernel[(2,)](torch.tensor([row.data_ptr(), matrix[2].data_ptr()]), out)
    assert out.tolist() == [32, 64]


@triton.jit
def histogram_kernel(x, counts, largest, BLOCK: tl.constexpr):
    values = tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
    tl.atomic_add(counts + values, 1)
    tl.atomic_max(largest, tl.max(values).to(tl.float32), sem="relaxed")


def test_atomics():
    x, counts, largest = torch.randint(50, (4096,)), torch.zeros(50, dtype=torch.int32), torch.zeros(1)
    histogram_kernel[(16,)](x, counts, largest, 256)
    assert counts.tolist() == x.bincount().tolist() and largest == x.max()


@triton.jit
def printing_kernel(x, label: tl.constexpr):
    tl.device_print(label, tl.load(x + tl.arange(0, 32)))


def test_device_print(capsys):
    printing_kernel[(1,)](torch.arange(32) - 1.5, "x", num_warps=1)
    assert capsys.readouterr().out.splitlines()[:2] == [f"pid (0, 0, 0) idx ( {n}) x: {n - 1.5:f}" for n in range(2)]
    printing_kernel[(1,)](torch.ones(32), "50%said", num_warps=1)
    assert "50%said" in capsys.readouterr().out


def test_ctrl_c_while_printing_stops_the_launch(monkeypatch):
    monkeypatch.setattr("builtins.print", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        printing_kernel[(1,)](torch.ones(32), "x", num_warps=1)
