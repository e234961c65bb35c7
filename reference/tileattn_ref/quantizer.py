"""value = stored * scale, with one scale for each row along the last axis."""

import torch
from torch import Tensor

from tileattn_ref.precision import at_least_fp32

QMAX = {torch.float8_e4m3fn: 448.0, torch.float8_e5m2: 57344.0, torch.int8: 127.0}
FP8_NAN = 0x7F


def quantize(x: Tensor, dtype: torch.dtype, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Round to nearest even and saturate. `scale` broadcasts to x.shape[:-1]; by default it fits each row."""
    x, limit = x.float(), QMAX[dtype]
    if scale is None:
        amax = x.abs().amax(-1)
        # By a tensor, since on CUDA torch divides by a Python number through its reciprocal.
        scale = (amax / torch.full_like(amax, limit)).clamp(min=2.0**-126)
    x = torch.where(x == 0, x, x / scale[..., None])  # a fixed scale may be 0
    if dtype == torch.int8:
        return x.clamp(-128, 127).round().nan_to_num(0).to(dtype), scale
    codes = x.clamp(-limit, limit).to(dtype).view(torch.uint8)
    return codes.masked_fill(x.isnan(), FP8_NAN).view(dtype), scale


def dequantize(stored: Tensor, scale: Tensor | None, dtype: torch.dtype = torch.float32) -> Tensor:
    if scale is None:
        return stored.to(dtype)
    return (stored.to(at_least_fp32(dtype)) * scale[..., None]).to(dtype)
