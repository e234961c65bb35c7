"""The float types that NumPy lacks. Triton's interpreter holds them as unsigned integers."""

import numpy as np
import triton.language as tl


def _fp8_values(mantissa_bits: int, bias: int, specials: list[float]) -> np.ndarray:
    exponent, mantissa = np.divmod(np.arange(128 - len(specials)), 2**mantissa_bits)
    finite = np.ldexp((exponent > 0) + mantissa / 2**mantissa_bits, np.maximum(exponent, 1) - bias)
    positive = np.concatenate([finite, specials], dtype=np.float32)
    return np.concatenate([positive, -positive])


FP8_VALUES = {"fp8e4nv": _fp8_values(3, 7, [np.nan]), "fp8e5": _fp8_values(2, 15, [np.inf, np.nan, np.nan, np.nan])}
HELD_AS_BITS = {"bf16", *FP8_VALUES}
NUMPY_TYPES = {
    name: np.dtype(
        {"int1": "bool", "bf16": "uint16"}.get(name, "uint8" if "fp8" in name else name.replace("fp", "float"))
    )
    for name in tl.dtype.SINT_TYPES + tl.dtype.UINT_TYPES + tl.dtype.FP_TYPES
}


def decode(data: np.ndarray, dtype: tl.dtype) -> np.ndarray:
    """The numbers that `data` stands for."""
    if dtype.name == "bf16":
        return (data.astype(np.uint32) << 16).view(np.float32)
    return FP8_VALUES[dtype.name].take(data) if dtype.name in FP8_VALUES else data


def encode(values: np.ndarray, dtype: tl.dtype) -> np.ndarray:
    """Convert as a GPU does: floats round to nearest even, and FP8 saturates."""
    if dtype.name == "bf16":
        bits = values.astype(np.float32, copy=False).view(np.uint32)
        rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
        return np.where(np.isnan(values), 0x7FFF, rounded).astype(np.uint16)
    if dtype.name in FP8_VALUES:
        positive = FP8_VALUES[dtype.name][:128]
        finite = positive[np.isfinite(positive)]
        midpoints = (finite[:-1] + finite[1:]) / 2
        # The two searches differ only on a tie.
        down, up = (np.searchsorted(midpoints, np.abs(values), side) for side in ("left", "right"))
        codes = np.where(down % 2, up, down) + 128 * np.signbit(values)
        return np.where(np.isnan(values), 0x7F, codes).astype(np.uint8)
    return values.astype(NUMPY_TYPES[dtype.name], copy=False)


def encode_towards_zero(values: np.ndarray, dtype: tl.dtype) -> np.ndarray:
    nearest = encode(values, dtype)
    too_large = np.abs(decode(nearest, dtype)) > np.abs(values)
    return (nearest.view(f"u{nearest.itemsize}") - too_large).view(nearest.dtype)
