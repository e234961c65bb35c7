"""One tl.dot, added to an accumulator in place."""

import triton
import triton.language as tl


@triton.jit
def dot_kernel(a, b, c, a_strides, b_strides, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    m, n, k = tl.arange(0, M), tl.arange(0, N), tl.arange(0, K)
    left = tl.load(a + m[:, None] * a_strides[0] + k[None, :] * a_strides[1])
    right = tl.load(b + k[:, None] * b_strides[0] + n[None, :] * b_strides[1])
    sums = c + m[:, None] * N + n[None, :]
    tl.store(sums, tl.dot(left, right, tl.load(sums), out_dtype=c.dtype.element_ty))


def dot(a, b, c):
    dot_kernel[(1,)](a, b, c, a.stride(), b.stride(), *c.shape, len(b))
    return c
