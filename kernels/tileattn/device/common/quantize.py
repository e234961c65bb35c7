"""Converts fp32 to a cache's codes. Additions do the rounding, since Triton's FP8 cast rounds twice on some cards."""

import triton
import triton.language as tl

from tileattn.device.common.unpack import even_and_odd

SMALLEST_NORMAL = tl.constexpr(2.0**-126)

# 8-bit tiles are multiplied in fp16, whose range is narrow, so the other operand is scaled to just under 2**15.
FP16_EXPONENT = tl.constexpr(14)

# A row is measured in this many steps of its largest magnitude before it is cut to 4 bits.
FINE_STEPS = tl.constexpr(1024)
# A step is gain / 2**13 of a bin. At a gain of 64 the 16 bins just span the row, and a larger gain clips it.
FIRST_GAIN, LAST_GAIN, GAIN_STEP, GAIN_BITS = (tl.constexpr(each) for each in (58, 78, 4, 13))


@triton.jit
def bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def exponent(x: tl.tensor) -> tl.tensor:
    """Return floor(log2(|x|)), and -127 for 0."""
    return ((bits(x) >> 23) & 0xFF) - 127


@triton.jit
def power_of_two(n: tl.tensor) -> tl.tensor:
    return ((n + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def row_exponent(x: tl.tensor, least: tl.tensor) -> tl.tensor:
    """Return the exponent of each row's largest value, or `least` if that is more."""
    return tl.maximum(exponent(tl.max(tl.abs(x.to(tl.float32)), 1)), least)


@triton.jit
def scale_to_fp16(q: tl.tensor, min_exponent: tl.tensor) -> tuple:
    """Return the rows scaled to fill fp16's range, and the powers of two that undo that.

    A row whose largest value is below 2**min_exponent is scaled as if it were that large.
    """
    excess = row_exponent(q, min_exponent) - FP16_EXPONENT
    return (q * power_of_two(-excess)[:, None]).to(tl.float16), power_of_two(excess)


@triton.jit
def fitting_scale(x: tl.tensor, largest: tl.constexpr) -> tl.tensor:
    """Return each row's scale. Magnitudes are compared as integers, so a NaN is the largest and reaches the scale."""
    amax = tl.max(bits(x) & 0x7FFFFFFF, 1).to(tl.float32, bitcast=True)
    scale = tl.div_rn(amax, tl.full([], largest, tl.float32))
    return tl.where(scale < SMALLEST_NORMAL, SMALLEST_NORMAL, scale)


@triton.jit
def encode(x: tl.tensor, codec: tl.constexpr) -> tl.tensor:
    """Round to 8 bits, to nearest even, and saturate."""
    if codec.mantissa_bits == 0:
        # Near 1.5 * 2**23 an fp32's spacing is 1, so the sum's low byte is the rounded value.
        byte = tl.where(x == x, bits(tl.minimum(tl.maximum(x, -1.0 - codec.largest), codec.largest) + 12582912.0), 0)
    else:
        magnitude = tl.minimum(tl.abs(x), codec.largest)
        binade = tl.maximum(exponent(magnitude), codec.min_exponent)
        # Near the anchor an fp32's spacing is the format's. A count that overflows carries into the exponent.
        anchor = power_of_two(binade + (23 - codec.mantissa_bits))
        byte = bits(magnitude + anchor) - bits(anchor) + ((binade - codec.min_exponent) << codec.mantissa_bits)
        byte = tl.where(x == x, byte | ((bits(x) >> 24) & 0x80), 0x7F)
    return (byte & 0xFF).to(tl.uint8)


@triton.jit
def int4_codes(fine: tl.tensor, gain: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum((fine * gain >> GAIN_BITS) + 8, 0), 15)


@triton.jit
def encode_int4(x: tl.tensor, dim: tl.constexpr) -> tuple:
    """Return each row's codes, two to a byte, and its scale. Channels past `dim` must be 0.

    The codes are those of the gain whose levels make the smallest angle with the row. The scale is Σx² / Σ(x · level),
    which leaves the error at right angles to it. The sums are of integers, so their order changes no bit.
    """
    step = fitting_scale(x, FINE_STEPS)
    fine = tl.floor(tl.div_rn(x, step[:, None]))
    fine = tl.where(fine == fine, fine, 0.0).to(tl.int32)  # a NaN or an infinity reaches the scale through `step`
    best_gain, best_fit = tl.full(step.shape, 0, tl.int32), tl.full(step.shape, -1.0, tl.float32)
    for gain in range(FIRST_GAIN, LAST_GAIN + 1, GAIN_STEP):
        level = 2 * int4_codes(fine, gain) - 15  # doubled, to be whole
        along = tl.sum(fine * level, 1).to(tl.float32)
        fit = tl.div_rn(along * along, (tl.sum(level * level, 1) - (x.shape[1] - dim)).to(tl.float32))
        best_gain, best_fit = tl.where(fit > best_fit, gain, best_gain), tl.maximum(fit, best_fit)
    code = int4_codes(fine, best_gain[:, None])
    squares, products = tl.sum(fine * fine, 1), tl.sum(fine * (2 * code - 15), 1)
    scale = step * tl.div_rn(2.0 * squares.to(tl.float32), tl.maximum(products, 1).to(tl.float32))
    low, high = even_and_odd(code)
    return (low | (high << 4)).to(tl.uint8), scale
