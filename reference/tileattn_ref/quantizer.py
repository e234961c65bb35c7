"""Quantisation, with one scale per vector along the last axis.

With 8 bits, value = stored * scale. With 4, value = (code - 7.5) * scale, and a uint8 holds two codes: that of an even
channel in its low half, and that of the next channel in its high half.
"""

import torch
from torch import Tensor

from tileattn_ref.precision import at_least_fp32

QMAX = {torch.float8_e4m3fn: 448.0, torch.float8_e5m2: 57344.0, torch.int8: 127.0}
FP8_NAN = 0x7F
INT4 = torch.uint8
INT4_GAINS = range(58, 79, 4)  # The 16 bins reach to 64 / gain of the largest magnitude, on each side of 0.
NAMED = {"int4": INT4, "int8": torch.int8, "fp8": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def quantize(x: Tensor, dtype: torch.dtype | str, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Quantise x to 8 bits, rounding to nearest even and saturating, or to 4 bits.

    Args:
        x: (..., dim).
        dtype: torch.int8, torch.float8_e4m3fn or torch.float8_e5m2; or "int8", "fp8", "e5m2" or "int4".
        scale: A fixed scale that broadcasts to (...). By default each vector gets its own scale: its largest magnitude
            divided by the largest value of `dtype`. int4 has a rule of its own, and takes no fixed scale.

    Returns:
        The stored values, (..., dim) in `dtype`, and the scale: the one given, or else (...) in fp32. int4 is stored
        as (..., dim / 2) in uint8.
    """
    dtype = NAMED[dtype] if isinstance(dtype, str) else dtype
    if dtype == INT4:
        if scale is not None:
            raise ValueError("int4 takes no fixed scale")
        return quantize_int4(x.float())
    x, limit = x.float(), QMAX[dtype]
    if scale is None:
        amax = x.abs().amax(-1)
        # The divisor is a tensor, because on CUDA torch divides by a Python number by multiplying with its reciprocal.
        scale = (amax / torch.full_like(amax, limit)).clamp(min=2.0**-126)
    x = torch.where(x == 0, x, x / scale[..., None])  # A fixed scale may be 0.
    if dtype == torch.int8:
        return x.clamp(-128, 127).round().nan_to_num(0).to(dtype), scale
    codes = x.clamp(-limit, limit).to(dtype).view(torch.uint8)
    return codes.masked_fill(x.isnan(), FP8_NAN).view(dtype), scale


def quantize_int4(x: Tensor) -> tuple[Tensor, Tensor]:
    """Cut x into 16 equal bins, of whichever width gives the levels that make the smallest angle with x.

    The scale is Σx² / Σ(x · level), so that scores keep their size. x is first counted in steps of amax / 1024. The
    sums are then of integers, and their order changes no bit.
    """
    step = (x.abs().amax(-1) / 1024).clamp(min=2.0**-126)
    fine = (x / step[..., None]).floor().nan_to_num(0).int()

    def codes_for(gain: Tensor | int) -> Tensor:
        return (fine * gain // (128 * 64) + 8).clamp(0, 15)

    def fit(levels: Tensor) -> Tensor:
        return (fine * levels).sum(-1).float().square() / (levels * levels).sum(-1).float()

    best = torch.stack([fit(2 * codes_for(gain) - 15) for gain in INT4_GAINS], -1).argmax(-1, keepdim=True)
    codes = codes_for(INT4_GAINS.start + INT4_GAINS.step * best.int())
    squares, products = (fine * fine).sum(-1), (fine * (2 * codes - 15)).sum(-1)
    scale = step * (2 * squares.float() / products.clamp(min=1).float())
    return (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8), scale


def dequantize(stored: Tensor, scale: Tensor | None, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return stored * scale.

    Args:
        stored: (..., dim), or int4 as (..., dim / 2) in uint8.
        scale: Broadcasts to (...). With None, `stored` is only converted to `dtype`.
        dtype: The dtype of the result. The product is computed in fp32 or wider.

    Returns:
        The values, (..., dim).
    """
    if stored.dtype == INT4:
        stored = torch.stack([stored & 15, stored >> 4], -1).flatten(-2) - 7.5
    if scale is None:
        return stored.to(dtype)
    return (stored.to(at_least_fp32(dtype)) * scale[..., None]).to(dtype)
