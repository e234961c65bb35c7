"""fp32 to 8-bit codes. Additions do the rounding, since Triton's own FP8 cast rounds twice on some cards."""

import triton
import triton.language as tl

SMALLEST_NORMAL = tl.constexpr(2.0**-126)


@triton.jit
def bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def exponent(x: tl.tensor) -> tl.tensor:
    """floor(log2(|x|)), and -127 for 0."""
    return ((bits(x) >> 23) & 0xFF) - 127


@triton.jit
def power_of_two(n: tl.tensor) -> tl.tensor:
    return ((n + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def largest(S: tl.constexpr) -> tl.tensor:
    return tl.full([], 127.0 if S.code == "int8" else 57344.0 if S.code == "e5m2" else 448.0, tl.float32)


@triton.jit
def fitting_scale(x: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """For each row. Compared as integers, a NaN is the largest magnitude and so reaches the scale."""
    amax = tl.max(bits(x) & 0x7FFFFFFF, 1).to(tl.float32, bitcast=True)
    scale = tl.div_rn(amax, largest(S))
    return tl.where(scale < SMALLEST_NORMAL, SMALLEST_NORMAL, scale)


@triton.jit
def encode(x: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Round to nearest even and saturate."""
    if S.code == "int8":
        # Beside 1.5 * 2**23 an fp32 counts in ones, so the sum's low byte is the rounded value.
        byte = tl.where(x == x, bits(tl.minimum(tl.maximum(x, -128.0), 127.0) + 12582912.0), 0)
    else:
        mantissa: tl.constexpr = 2 if S.code == "e5m2" else 3
        lowest: tl.constexpr = -14 if S.code == "e5m2" else -6
        size = tl.minimum(tl.abs(x), largest(S))
        binade = tl.maximum(exponent(size), lowest)
        # Beside this an fp32 counts in the format's steps. A count that overflows carries into the exponent.
        anchor = power_of_two(binade + (23 - mantissa))
        byte = bits(size + anchor) - bits(anchor) + ((binade - lowest) << mantissa)
        byte = tl.where(x == x, byte | ((bits(x) >> 24) & 0x80), 0x7F)
    return (byte & 0xFF).to(tl.uint8)
